"""Find requests that sample the same prompt together.

They often write the same words at the same time, so their tokens are stored before the reply.
"""

from typing import Final

from ngramd.daemon.drafters.interface import Request
from ngramd.daemon.worker.state import BEGUN_MAX, ServedRequest, WorkerState
from ngramd.shm.namespaces import KEY_WORDS, Namespace
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, struct_at, words

_COMPARED_LEN_MAX: Final = 256  # A wrong guess costs only a little time.


@kernel
def find_sibling(state: WorkerState, request: ServedRequest) -> None:
    """Its response begins. Compare it with the last one that did after a prompt of this length."""
    place = request.shown.prompt_len & (BEGUN_MAX - 1)
    address = state.begun[place]
    state.begun[place] = address_of(request)
    if address and address != address_of(request):
        other = struct_at(ServedRequest, address)
        if _have_one_prompt(request.shown, other.shown):
            request.has_sibling = other.has_sibling = True


@kernel
def _have_one_prompt(own: Request, other: Request) -> bool:
    """`other` may have finished since, and its slot may hold any request."""
    end = own.prompt_len
    if other.namespace == 0 or other.prompt_len != end:
        return False
    if min(own.history.length, other.history.length) < end:
        return False
    own_key = struct_at(Namespace, own.namespace).words
    other_key = struct_at(Namespace, other.namespace).words
    for index in range(KEY_WORDS):
        if own_key[index] != other_key[index]:  # Or drafts would tell of another tenant's prompt.
            return False
    own_tokens, other_tokens = words(own.history.span), words(other.history.span)
    for position in range(max(end - _COMPARED_LEN_MAX, own.missing_len, other.missing_len), end):
        if own_tokens[position] != other_tokens[position]:
            return False
    return True
