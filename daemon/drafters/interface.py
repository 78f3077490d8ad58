"""Define what a drafter must provide, as the `DRAFTER` in its folder's `drafter.py`."""

from collections.abc import Callable
from typing import Annotated, Any, Final, NamedTuple

from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.options import options_of
from ngramd.shm.wire.records import RECORDS_PER_PUBLISH, Reply

OWN_BYTES_MAX: Final = 176
GROUP_LEN_MAX: Final = RECORDS_PER_PUBLISH


@struct
class Request(Struct):
    """This is a drafter's view of a request. The drafter may change only `own`."""

    drafter: int
    namespace: int  # The address of a Namespace to draft from, or 0.
    base: int  # The address of a second Namespace to draft from, or 0.
    history: TokenBuffer  # A prediction, if there is one, comes first, between two -1s.
    own: Annotated[list[int], OWN_BYTES_MAX // 8]  # The drafter's `state`, zero before `open`.
    workspace: int  # The address of what the drafter's `new_workspace` returned.
    prompt_len: int  # Includes the prediction.
    planned_len: int  # The history will soon be this long.
    missing_len: int  # The history's tokens before this have not arrived, and must not be read.
    has_prediction: bool


@struct
class Turn(Struct):
    """This holds the parameters of one draft, in a group of requests that are drafted together."""

    k: int
    min_confidence: int  # Out of PROBABILITY_SCALE. The client would cut what is less likely.
    is_hurried: bool  # The step has no time for the best draft.
    index: int  # The request's index in the group, below GROUP_LEN_MAX.
    prepare_calls: int  # How often `prepare` has been called for this draft.


def options_layout(drafter: str) -> Any:
    """Return the struct that `open` reads: a word for each of the drafter's options, by name."""
    fields = dict.fromkeys(options_of(drafter), Int32)
    return struct(type("Options", (Struct,), {"__annotations__": fields}))


class Drafter(NamedTuple):
    """A drafter's functions are kernels that return within microseconds, but for the last.

    A kernel that is left out does nothing, and gives 0 or False.
    """

    state: type[Struct]
    """The drafter keeps this struct in each request's `own`."""
    open: Callable[[Request, int], bool]
    """Read the options at this address, each within its range. Return False if they conflict."""
    draft: Callable[[Request, Turn, Reply], int]
    """Put up to k tokens, and any confidences, into the reply, and return how many.

    For a tree, also give their parents, and make the reply's kind TREE_DRAFT.
    """
    prepare: Callable[[Request, Turn], bool] | None = None
    """Advance a draft to its next cache miss, prefetch that memory, and return True.

    A group's requests take turns at this until each returns False, so their misses overlap. It is
    not called for a request that is alone.
    """
    warm_cache: Callable[[Request, int], None] | None = None
    """Load the memory that an imminent draft of this length will use, and change nothing."""
    note_tokens: Callable[[Request], None] | None = None
    """React to tokens that were just appended to the history."""
    has_work: Callable[[Request], bool] | None = None
    """Return whether `work` should be called between steps."""
    lag: Callable[[Request], int] | None = None
    """Return how many tokens `work` must process before a draft is as good as it can be."""
    work: Callable[[Request, int], int] | None = None
    """Do a slice of work, allocating at most the given bytes. Return 0, or the bytes it needs."""
    size_bytes: Callable[[Request], int] | None = None
    """Return how much memory the drafter has allocated for the request."""
    free: Callable[[Request], None] | None = None
    new_workspace: Callable[[CorpusMemory], Struct] | None = None
    """Allocate scratch and constants, once, as the daemon starts. Each worker inherits a copy."""
