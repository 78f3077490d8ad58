"""Grow a request's history, up to the end of its response.

Its latest guess lies just past its end, in runs of `guess_len` words: the tokens, their confidences
if it is governed, and their parents if it wants trees.
"""

from ngramd.shm.client.state import Request
from ngramd.shm.limits import HISTORY_LEN_MAX
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Words, copy_words, words
from ngramd.shm.native.token_buffer import TokenBuffer, release, reserve


@kernel
def holds(tokens: TokenBuffer, token: int) -> bool:
    found = False
    for index in range(tokens.length):
        found |= words(tokens.span)[index] == token
    return found


@kernel
def confidence_position(request: Request, place: int) -> int:
    return request.history.length + request.guess_len + place


@kernel
def parent_position(request: Request, place: int) -> int:
    return confidence_position(request, request.guess_len + place)


@kernel
def guessed_parent(request: Request, place: int) -> int:
    if request.wants_trees:
        return int(words(request.history.span)[parent_position(request, place)])
    return place - 1


@kernel
def count_accepted(request: Request, tokens: Words, first: int, count: int) -> int:
    """How many of these new tokens lay on a path of the request's latest draft."""
    guess, length, right = words(request.history.span), request.history.length, 0
    if not request.wants_trees:
        comparable = min(count, request.draft_len)
        while right < comparable and guess[length + right] == tokens[first + right]:
            right += 1
        return right
    reached = -1
    for place in range(request.draft_len):
        is_next = right < count and guessed_parent(request, place) == reached
        if is_next and guess[length + place] == tokens[first + right]:
            reached, right = place, right + 1
    return right


@kernel
def extend_history(request: Request, tokens: Words, first: int, count: int, k: int) -> bool:
    """Leave room for a guess of `k` tokens. False if there is none."""
    history = request.history
    request.draft_len = request.guess_len = 0
    if request.end_len:
        count = max(min(count, request.end_len - history.length), 0)
        for index in range(count if request.end_tokens.length else 0):
            if holds(request.end_tokens, tokens[first + index]):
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
    """The model adds a token of its own, so a response's last is never worth drafting."""
    k = min(k, request.draft_len_max)
    return max(min(k, request.end_len - request.history.length - 1), 0) if request.end_len else k


@kernel
def useful_draft_len(request: Request, k: int) -> int:
    depth = useful_depth(request, k)
    return min(k, request.draft_len_max) if request.wants_trees and depth else depth


@kernel
def carry_on(request: Request, resumed: Request) -> bool:
    """Bring a request up to the history that it was resumed with, if that only adds to its own."""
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
