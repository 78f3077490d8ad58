"""Decode traces with the daemon's own kernels, in this process, and record what the scorer saw."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.drafters.suffix.candidates import NO_CANDIDATE, UNCHECKED, candidate_at
from ngramd.daemon.drafters.suffix.drafter import begin_draft, choose_token, take_token
from ngramd.daemon.drafters.suffix.indexing import (
    drop_table,
    extend_table,
    needs_table,
    replace_table,
)
from ngramd.daemon.drafters.suffix.requests import start_request, store_response
from ngramd.daemon.drafters.suffix.scorer import EVIDENCE_LEN, SITUATION_LEN, load_weights
from ngramd.daemon.drafters.suffix.state import SuffixRequest, Workspace
from ngramd.shm.namespaces import namespace_words
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.libc import memmove
from ngramd.shm.native.memory import Int32Array, address_of, struct_at, words
from ngramd.shm.native.token_buffer import TokenBuffer, release, reserve
from ngramd.shm.wire.records import CONFIDENCE_SCALE

K: Final = 8
_CORPUS_BYTES: Final = 64 << 20
_ROWS_MAX: Final = 1 << 21

Trace = Sequence[tuple[Int32Array, Int32Array]]  # Prompts and responses.


class Examples(NamedTuple):
    """A choice for each drafted token whose predecessors were right, with a row for a candidate."""

    situations: NDArray[np.float32]
    evidence: NDArray[np.float32]
    choices: NDArray[np.int64]  # Of each row.
    is_right: NDArray[np.bool_]


def simulate(
    trace: Trace, weights: dict[str, Any] | None, has_corpus: bool, recorded_share: float = 0.0
) -> tuple[float, Examples]:
    """Return the tokens per step, and the examples of a share of the steps."""
    corpus = CorpusMemory(_CORPUS_BYTES)
    space = Workspace.from_buffer(mmap.mmap(-1, ctypes.sizeof(Workspace)))
    space.sources.corpus = corpus.view()
    if weights:  # With none, every candidate scores the same.
        load_weights(space.scorer, weights)
    examples = Examples(
        np.empty((_ROWS_MAX, SITUATION_LEN), np.float32),
        np.empty((_ROWS_MAX, EVIDENCE_LEN), np.float32),
        np.empty(_ROWS_MAX, np.int64),
        np.empty(_ROWS_MAX, np.bool_),
    )
    filled = np.zeros(2, np.int64)  # Choices and rows.
    rng = np.random.default_rng(0)
    steps = 0
    for prompt, response in trace:
        request, history = SuffixRequest(), TokenBuffer()
        if has_corpus:
            namespace = namespace_words("fit")
            request.namespace.size = len(namespace)
            request.namespace.words[: len(namespace)] = namespace
        addresses = tuple(map(ctypes.addressof, (space, request, history)))
        text = np.concatenate([prompt, response])
        is_recorded = rng.random(len(text)) < recorded_share
        steps += _decode(addresses, text, len(prompt), is_recorded, examples, filled)
    tokens = sum(len(response) - 1 for _, response in trace)
    choices, rows = filled
    return tokens / steps, Examples(
        examples.situations[:choices],
        examples.evidence[:rows],
        examples.choices[:rows],
        examples.is_right[:rows],
    )


@numba.njit(error_model="numpy")  # type: ignore[untyped-decorator]
def _decode(
    addresses: tuple[int, int, int],
    text: Int32Array,
    prompt_len: int,
    is_recorded: NDArray[np.bool_],
    examples: Examples,
    filled: NDArray[np.int64],
) -> int:
    space = struct_at(Workspace, addresses[0])
    request = struct_at(SuffixRequest, addresses[1])
    history = struct_at(TokenBuffer, addresses[2])
    reserve(history, len(text))
    memmove(history.span.address, address_of(text), text.nbytes)
    start_request(request, prompt_len, prompt_len, False)
    history.length = prompt_len + 1
    steps = 0
    while history.length < len(text):
        store_response(space, request, history)
        if needs_table(request.index, history.length):
            replace_table(request.index, history.length, 1 << 40)
        while request.index.length < history.length:
            extend_table(request.index, space.tally, words(history.span), history.length)
        begin_draft(space, request, history)
        accepted, running = 0, 1.0
        for right in text[history.length : history.length + K]:
            number, confidence = choose_token(space, accepted, running)
            if number == NO_CANDIDATE:
                break
            if is_recorded[history.length]:
                _record(space, right, examples, filled)
            take_token(space, request, number, accepted)
            if candidate_at(space.candidates, number).token != right:
                break
            accepted += 1
            running *= confidence / CONFIDENCE_SCALE
        history.length = min(len(text), history.length + accepted + 1)
        steps += 1
    store_response(space, request, history)
    drop_table(request.index)
    release(history)
    return steps


@kernel
def _record(space: Workspace, right: int, examples: Examples, filled: NDArray[np.int64]) -> None:
    candidates = space.candidates
    if filled[1] + candidates.count > _ROWS_MAX:
        return
    situation = examples.situations[filled[0]]
    memmove(address_of(situation), address_of(candidates.situation), situation.nbytes)
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        if candidate.token != UNCHECKED:
            row = examples.evidence[filled[1]]
            memmove(address_of(row), address_of(candidate.evidence), row.nbytes)
            examples.choices[filled[1]] = filled[0]
            examples.is_right[filled[1]] = candidate.token == right
            filled[1] += 1
    filled[0] += 1
