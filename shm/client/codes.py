"""The kinds of call in a client's queue, and the status codes of an attempt to queue one."""

from typing import Final

# Each kind's comment gives its argument, or its purpose if it has none.
OPEN_CALL: Final = 1  # The address of a Request on the C heap, which the owner takes over.
STEP_CALL: Final = 2  # The address of a Step.
FINISH_CALL: Final = 3  # A handle.
ATTACH_CALL: Final = 4  # The address of a SlotAddresses.
HANDSHAKE_CALL: Final = 5  # Try to open the lanes now.
ABANDON_CALL: Final = 6  # End the step with the drafts that it has.
CLOSE_CALL: Final = 7  # The address of the Step, whose buffers are freed too.
CHUNK_CALL: Final = 8  # The address of a Chunk on the C heap, which the owner frees.
ASYNC_STEP_CALL: Final = 9  # The address of an AsyncStep. Only `run_async_step` carries it out.
FLUSH_CALL: Final = 10  # Send what is pending, as the end of a step would.
FINISH_SHARING_CALL: Final = 11  # Finish every request whose response joins the corpus.

# Any status but QUEUED means that nothing was queued.
QUEUED: Final = 0
CLOSED: Final = -1
QUEUE_FULL: Final = -2
STEP_UNCOLLECTED: Final = -3
UNCOMMON_FORM: Final = -4  # Python must convert an argument, or raise the error for it.
UNKNOWN_HANDLE: Final = -5
REPEATED_HANDLE: Final = -6
TOKEN_AFTER_PADDING: Final = -7
HISTORY_TOO_LONG: Final = -8
OUT_OF_MEMORY: Final = -9
OUT_OF_SLOTS: Final = -10
