"""Decode traces with the daemon's own kernels, in this process, and record what the scorer saw."""

import ctypes
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.blocks import Response
from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.corpus.storing import Writer, store_tokens
from ngramd.daemon.drafters.interface import Request
from ngramd.daemon.drafters.suffix.candidates import NO_CANDIDATE, UNCHECKED, candidate_at
from ngramd.daemon.drafters.suffix.drafter import (
    Workspace,
    begin_draft,
    choose_token,
    state_of,
    take_token,
)
from ngramd.daemon.drafters.suffix.indexing import drop_table, extend_table, uncounted_len
from ngramd.daemon.drafters.suffix.scorer import EVIDENCE_LEN, SITUATION_LEN, load_weights
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, address_of, copy_bytes, struct_at
from ngramd.shm.native.structs import allocate
from ngramd.shm.native.token_buffer import release, reserve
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
    writer, space = Writer(corpus=corpus.view()), allocate(Workspace)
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
    namespace, steps = Namespace.of("fit"), 0
    for prompt, response in trace:
        request = Request(prompt_len=len(prompt), workspace=ctypes.addressof(space))
        request.namespace = ctypes.addressof(namespace) if has_corpus else 0
        stored = Response()
        addresses = tuple(map(ctypes.addressof, (request, writer, stored)))
        text = np.concatenate([prompt, response])
        is_recorded = rng.random(len(text)) < recorded_share
        steps += _decode(addresses, text, is_recorded, examples, filled)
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
    is_recorded: NDArray[np.bool_],
    examples: Examples,
    filled: NDArray[np.int64],
) -> int:
    request = struct_at(Request, addresses[0])
    writer, response = struct_at(Writer, addresses[1]), struct_at(Response, addresses[2])
    space, state = struct_at(Workspace, request.workspace), state_of(request)
    history = request.history
    reserve(history, len(text))
    copy_bytes(history.span.address, address_of(text), text.nbytes)
    state.followed_len = stored_len = request.prompt_len
    history.length = request.prompt_len + 1
    steps = 0
    while True:
        if request.namespace:
            namespace = struct_at(Namespace, request.namespace)
            store_tokens(writer, namespace, response, text, stored_len, history.length)
            stored_len = history.length
        if history.length == len(text):
            break
        while uncounted_len(state.index, history.length):
            extend_table(state.index, space.tally, history, 0, 1 << 40)
        begin_draft(space, request)
        accepted, running = 0, 1.0
        for right in text[history.length : history.length + K]:
            number, confidence = choose_token(space, accepted, running)
            if number == NO_CANDIDATE:
                break
            if is_recorded[history.length]:
                _record(space, right, examples, filled)
            take_token(space, state, number, accepted)
            if candidate_at(space.candidates, number).token != right:
                break
            accepted += 1
            running *= confidence / CONFIDENCE_SCALE
        history.length = min(len(text), history.length + accepted + 1)
        steps += 1
    drop_table(state.index)
    release(history)
    return steps


@kernel
def _record(space: Workspace, right: int, examples: Examples, filled: NDArray[np.int64]) -> None:
    candidates = space.candidates
    if filled[1] + candidates.count > _ROWS_MAX:
        return
    situation = examples.situations[filled[0]]
    copy_bytes(address_of(situation), address_of(candidates.situation), situation.nbytes)
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        if candidate.token != UNCHECKED:
            row = examples.evidence[filled[1]]
            copy_bytes(address_of(row), address_of(candidate.evidence), row.nbytes)
            examples.choices[filled[1]] = filled[0]
            examples.is_right[filled[1]] = candidate.token == right
            filled[1] += 1
    filled[0] += 1
