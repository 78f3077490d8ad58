"""The life of a `suffix` request in a worker: its start, its new tokens and its end."""

import ctypes
from typing import Final

from ngramd.daemon.drafters.suffix.indexing import drop_table, store_tokens
from ngramd.daemon.drafters.suffix.sources import HISTORY
from ngramd.daemon.drafters.suffix.state import SuffixRequest, Workspace
from ngramd.daemon.drafters.suffix.trail import set_copy
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import free, malloc
from ngramd.shm.native.memory import address_of, clear, words
from ngramd.shm.native.token_buffer import TokenBuffer

REQUEST_BYTES: Final = ctypes.sizeof(SuffixRequest)
_PREDICTION_TRUST: Final = 16  # A prediction starts out as good as a copy of this length.


@kernel
def allocate_request() -> int:
    """The address of a blank SuffixRequest, or 0 if memory ran out."""
    address: int = malloc(REQUEST_BYTES)
    if address:
        clear(address, REQUEST_BYTES)
    return address


@kernel
def start_request(
    request: SuffixRequest, prompt_len: int, stored_len: int, has_prediction: bool
) -> None:
    request.prompt_len = request.followed_len = prompt_len
    request.stored_len = stored_len
    if has_prediction:  # It lies at the history's start, after one separator.
        set_copy(request.trail.current, HISTORY, 1, _PREDICTION_TRUST)


@kernel
def store_response(space: Workspace, request: SuffixRequest, history: TokenBuffer) -> int:
    """Add to the corpus what the response has gained, and return how many tokens that is."""
    start, stop = request.stored_len, history.length
    if request.namespace.size == 0 or start >= stop:
        return 0
    sources, tokens = space.sources, words(history.span)
    store_tokens(sources, space.tally, request, tokens, start, stop)
    request.stored_len = stop
    return stop - start


@kernel
def free_request(request: SuffixRequest) -> None:
    drop_table(request.index)
    free(address_of(request))
