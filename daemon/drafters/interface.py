"""What a drafter is: the `DRAFTER` in the `drafter.py` of its folder."""

from collections.abc import Callable
from typing import Annotated, Any, Final, NamedTuple

from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.structs import Int32, Struct, struct
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.options import options_of
from ngramd.shm.wire.records import RECORDS_PER_PUBLISH, Reply

OWN_BYTES_MAX: Final = 176
GROUP_LEN_MAX: Final = RECORDS_PER_PUBLISH


@struct
class Request(Struct):
    """What a drafter is shown of a request. It may change only `own`."""

    drafter: int
    namespace: int  # The address of a Namespace to draft from, or 0.
    base: int  # Likewise, of a second one.
    history: TokenBuffer  # A prediction, if there is one, comes first, between two -1s.
    own: Annotated[list[int], OWN_BYTES_MAX // 8]  # The drafter's `state`: zeros until it opens.
    workspace: int  # The address of what its `new_workspace` made.
    prompt_len: int  # With the prediction.
    planned_len: int  # The history will soon be this long.
    missing_len: int  # The history's tokens before this have not come yet, and must not be read.
    has_prediction: bool


@struct
class Turn(Struct):
    """A request's turn to be drafted for, in a group that is drafted for together."""

    k: int
    min_confidence: int  # Out of PROBABILITY_SCALE. The client would cut what is less likely.
    is_hurried: bool  # The step has no time for the best draft.
    place: int  # In the group: below GROUP_LEN_MAX.
    links: int  # How often `prepare` has been called in this turn.


def options_layout(drafter: str) -> Any:
    """For `open`: a struct with a word for each of the drafter's options, under its name."""
    fields = dict.fromkeys(options_of(drafter), Int32)
    return struct(type("Options", (Struct,), {"__annotations__": fields}))


@kernel
def _nothing(_request: Request) -> None:
    pass


@kernel
def _zero(_request: Request) -> int:
    return 0


@kernel
def _never(_request: Request) -> bool:
    return False


@kernel
def _no_work(_request: Request, _granted_bytes: int) -> int:
    return 0


@kernel
def _no_link(_request: Request, _turn: Turn) -> bool:
    return False


@kernel
def _no_warming(_request: Request, _k: int) -> None:
    pass


class Drafter(NamedTuple):
    """Every function but the last is a kernel, which must return within microseconds."""

    state: type[Struct]
    """What it keeps in each request's `own`."""
    open: Callable[[Request, int], bool]
    """Read the options at this address, each in its range. False if they contradict each other."""
    draft: Callable[[Request, Turn, Reply], int]
    """Put up to k tokens, and any confidences, into the reply, and return how many.

    For a tree, also give their parents, and make the reply's kind TREE_DRAFT.
    """
    prepare: Callable[[Request, Turn], bool] = _no_link
    """Go on with a draft as far as its next cache miss, start that load, and return True.

    A group's requests take turns at this until each returns False, so their misses overlap. It is
    not called for a request that is alone.
    """
    warm_cache: Callable[[Request, int], None] = _no_warming
    """A step is about to come. Warm what a draft of this length will use, and change nothing."""
    note_tokens: Callable[[Request], None] = _nothing
    """Tokens were appended to the history."""
    has_work: Callable[[Request], bool] = _never
    """Whether `work` should be called between steps."""
    lag: Callable[[Request], int] = _zero
    """How many tokens `work` must get through before a draft is as good as it can be."""
    work: Callable[[Request, int], int] = _no_work
    """Do a slice of work, taking at most so many more bytes. Return 0, or the bytes it needs."""
    size_bytes: Callable[[Request], int] = _zero
    """What it has allocated for the request."""
    free: Callable[[Request], None] = _nothing
    new_workspace: Callable[[CorpusMemory], Struct] | None = None
    """Scratch and constants. Called once, at the daemon's start; each worker inherits a copy."""
