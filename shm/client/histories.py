"""Grow a request's history, up to the end of its response.

The latest draft is kept just past the history's end, in runs of `untrimmed_len` words: its tokens,
their confidences if the client is governed, and their parents if the request wants trees.
"""

from ngramd.shm.client.state import Request
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Words, copy_words, words
from ngramd.shm.native.token_buffer import TokenBuffer, release, reserve


@kernel
def contains(tokens: TokenBuffer, token: int) -> bool:
    found = False
    for index in range(tokens.length):
        found |= words(tokens.span)[index] == token
    return found


@kernel
def saved_confidence_index(request: Request, position: int) -> int:
    return request.history.length + request.untrimmed_len + position


@kernel
def saved_parent_index(request: Request, position: int) -> int:
    return saved_confidence_index(request, request.untrimmed_len + position)


@kernel
def draft_parent(request: Request, position: int) -> int:
    if request.wants_trees:
        return int(words(request.history.span)[saved_parent_index(request, position)])
    return position - 1


@kernel
def count_accepted(request: Request, tokens: Words, first: int, count: int) -> int:
    """Return how many of the new tokens lie on a path of the request's latest draft."""
    draft, length, accepted = words(request.history.span), request.history.length, 0
    if not request.wants_trees:
        comparable = min(count, request.draft_len)
        while accepted < comparable and draft[length + accepted] == tokens[first + accepted]:
            accepted += 1
        return accepted
    reached = -1
    for position in range(request.draft_len):
        is_next = accepted < count and draft_parent(request, position) == reached
        if is_next and draft[length + position] == tokens[first + accepted]:
            reached, accepted = position, accepted + 1
    return accepted


@kernel
def extend_history(request: Request, tokens: Words, first: int, count: int, k: int) -> bool:
    """Append tokens, and reserve room for a draft of `k`. Return False if they do not fit."""
    history = request.history
    request.draft_len = request.untrimmed_len = 0
    if request.end_len:
        count = max(min(count, request.end_len - history.length), 0)
        for index in range(count if request.end_tokens.length else 0):
            if contains(request.end_tokens, tokens[first + index]):
                count, request.end_len = index + 1, history.length + index + 1
                break
    length = history.length + count
    if length > HISTORY_LEN_MAX or not reserve(history, length + 3 * k):
        return False
    copy_words(tokens, first, words(history.span), history.length, count)
    history.length = length
    return True


@kernel
def has_ended(request: Request) -> bool:
    return 0 < request.end_len <= request.history.length


@kernel
def useful_depth(request: Request, k: int) -> int:
    """Cap a draft's depth. The model adds a token itself, so a response's last is not drafted."""
    k = min(k, request.draft_len_max)
    return max(min(k, request.end_len - request.history.length - 1), 0) if request.end_len else k


@kernel
def useful_draft_len(request: Request, k: int) -> int:
    depth = useful_depth(request, k)
    return min(k, request.draft_len_max) if request.wants_trees and depth else depth


@kernel
def try_resume(request: Request, resumed: Request) -> bool:
    """Extend a history to that of `resumed`. Return False unless that only adds tokens."""
    length, tokens = request.history.length, words(resumed.history.span)
    if request.missing_len or request.is_refused or resumed.history.length < length:
        return False
    for index in range(length):
        if words(request.history.span)[index] != tokens[index]:
            return False
    request.is_out_of_sync = False
    return extend_history(request, tokens, length, resumed.history.length - length, 0)


@kernel
def release_buffers(request: Request) -> None:
    release(request.history)
    release(request.stop_tokens)
    release(request.banned_tokens)
    release(request.end_tokens)
    release(request.encoded_options)
    release(request.shadow.draft)
