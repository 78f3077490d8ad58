"""What an attempt to queue a call returns. All but the first mean that nothing was queued."""

from typing import Final

QUEUED: Final = 0
CLOSED: Final = -1
QUEUE_FULL: Final = -2
STEP_UNCOLLECTED: Final = -3
UNCOMMON_FORM: Final = -4
UNKNOWN_HANDLE: Final = -5
REPEATED_HANDLE: Final = -6
TOKEN_AFTER_PADDING: Final = -7
HISTORY_TOO_LONG: Final = -8
OUT_OF_MEMORY: Final = -9
OUT_OF_SLOTS: Final = -10
