"""Decode traces with the daemon's own kernels, in this process, and record what the scorer saw.

No respelling is learned here, as the edit model calibrates itself and has no fitted weights.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from ngramd.daemon.corpus.index.contexts import LEAD_LEN
from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.corpus.store.storing import Response, store_tokens
from ngramd.daemon.corpus.store.writer import Writer
from ngramd.daemon.drafters.interface import Request, Turn
from ngramd.daemon.drafters.suffix import drafting
from ngramd.daemon.drafters.suffix.candidates import UNCHECKED, candidate_at, check_hints
from ngramd.daemon.drafters.suffix.drafter import Workspace, new_workspace
from ngramd.daemon.drafters.suffix.gathering import probe, start_probing
from ngramd.daemon.drafters.suffix.indexing import drop_table, extend_table, uncounted_len
from ngramd.daemon.drafters.suffix.scorer import (
    COPYING_LEN,
    EVIDENCE_LEN,
    SITUATION_LEN,
    load_weights,
)
from ngramd.daemon.drafters.suffix.tree import node_at
from ngramd.shm.namespaces import Namespace
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import Int32Array, address_of, copy_bytes, struct_at, words
from ngramd.shm.native.token_buffer import release, reserve

K: Final = 8
_CORPUS_BYTES: Final = 64 << 20
_ROWS_MAX: Final = 1 << 21

Trace = Sequence[tuple[Int32Array, Int32Array]]  # Prompts and responses.


class Examples(NamedTuple):
    """Each token drafted after a correct prefix is a choice, with a row for each candidate."""

    situations: NDArray[np.float32]
    evidence: NDArray[np.float32]
    choices: NDArray[np.int64]  # The choice that each row belongs to.
    is_right: NDArray[np.bool_]


class Outcome(NamedTuple):
    tokens_per_step: float
    look_ups: Examples
    copies: Examples  # Each has one row, and an empty situation.


class _Recording(NamedTuple):
    examples: Examples
    filled: NDArray[np.int64]  # How many choices and how many rows are recorded.


def simulate(
    trace: Trace,
    weights: dict[str, Any] | None,
    has_corpus: bool,
    recorded_share: float = 0.0,
    is_hurried: bool = False,
    tree_size: int = 0,
) -> Outcome:
    """Decode a trace, and record `recorded_share` of its steps. Tree size 0 drafts chains."""
    corpus = CorpusMemory(_CORPUS_BYTES)
    writer, space = Writer(corpus=corpus.view()), new_workspace(corpus)
    if weights:  # Without weights, every candidate scores the same.
        load_weights(space.scorers[tree_size > 0], weights)
    recordings = _new_recording(SITUATION_LEN, EVIDENCE_LEN), _new_recording(0, COPYING_LEN)
    rng = np.random.default_rng(0)
    namespace, turn, steps = Namespace.of("fit"), Turn(tree_size or K, is_hurried=is_hurried), 0
    for number, (prompt, response) in enumerate(trace):
        request = Request(prompt_len=len(prompt), workspace=ctypes.addressof(space))
        request.namespace = ctypes.addressof(namespace) if has_corpus else 0
        state = drafting.State.from_buffer(request.own)  # type: ignore[arg-type]
        state.wants_trees = tree_size > 0
        stored = Response(id=number, began_ms=1)
        addresses = tuple(map(ctypes.addressof, (request, turn, writer, stored)))
        text = np.concatenate([prompt, response])
        is_recorded = np.zeros(len(text), np.bool_)
        is_recorded[len(prompt) :] = rng.random(len(response)) < recorded_share
        steps += _decode(addresses, text, is_recorded, recordings)
    tokens = sum(len(response) - 1 for _, response in trace)
    return Outcome(tokens / steps, *map(_trim, recordings))


def _new_recording(situation_len: int, evidence_len: int) -> _Recording:
    examples = Examples(
        np.empty((_ROWS_MAX, situation_len), np.float32),
        np.empty((_ROWS_MAX, evidence_len), np.float32),
        np.empty(_ROWS_MAX, np.int64),
        np.empty(_ROWS_MAX, np.bool_),
    )
    return _Recording(examples, np.zeros(2, np.int64))


def _trim(recording: _Recording) -> Examples:
    (situations, evidence, choices, is_right), (count, rows) = recording
    return Examples(situations[:count], evidence[:rows], choices[:rows], is_right[:rows])


@numba.njit(error_model="numpy")  # type: ignore[untyped-decorator]
def _decode(
    addresses: tuple[int, int, int, int],
    text: Int32Array,
    is_recorded: NDArray[np.bool_],
    recordings: tuple[_Recording, _Recording],
) -> int:
    """Decode one request, and return how many steps it took."""
    request, turn = struct_at(Request, addresses[0]), struct_at(Turn, addresses[1])
    writer, response = struct_at(Writer, addresses[2]), struct_at(Response, addresses[3])
    scratch = struct_at(Workspace, request.workspace).count_scratch
    state, history = drafting.state_of(request), request.history
    reserve(history, len(text))
    copy_bytes(history.span.address, address_of(text), text.nbytes)
    state.index.settled_len = stored_len = request.prompt_len
    history.length = request.prompt_len + 1
    steps = 0
    while stored_len < len(text):
        accepted = 0
        if history.length < len(text):
            while uncounted_len(state.index, history.length):
                extend_table(state.index, scratch, history, 0, 1 << 40)
            accepted = _draft(request, turn, len(text), is_recorded[history.length], recordings)
            steps += 1
        if request.namespace:  # Store after the draft, as the daemon does.
            namespace = struct_at(Namespace, request.namespace)
            store_tokens(writer, namespace, response, text, request.prompt_len, history.length, 0)
        stored_len, history.length = history.length, min(len(text), history.length + accepted + 1)
    drop_table(state.index)
    release(history)
    return steps


@kernel
def _draft(
    request: Request,
    turn: Turn,
    text_len: int,
    is_recorded: bool,
    recordings: tuple[_Recording, _Recording],
) -> int:
    """Make one draft, and return how many tokens were right. A chain ends at a wrong one."""
    space, state = struct_at(Workspace, request.workspace), drafting.state_of(request)
    draft, scorer = space.drafts[0], space.scorers[int(state.wants_trees)]
    expected = words(request.history.span)[request.history.length : text_len]
    drafting.set_up(draft, request, turn, space.empty_bucket)
    drafting.begin(draft, request)
    accepted, reached, is_on_path, wants_more = 0, -1, True, True
    while wants_more and (is_on_path or draft.is_tree) and accepted < len(expected):
        right, size = expected[accepted], draft.tree.size if draft.is_tree else draft.length
        if drafting.is_worth_copying(draft, scorer):
            if is_recorded and is_on_path:
                _add_row(recordings[1], address_of(draft.copying), draft.copied_token == right)
                _end_choice(recordings[1], 0)
            wants_more = drafting.take_copy(draft, state)
        else:
            start_probing(draft.candidates, draft.sources, draft.window)
            while probe(draft.candidates, draft.sources, draft.window):
                pass
            drafting.read_tables(draft, request)
            check_hints(draft.candidates, draft.sources, draft.window)
            wants_more = drafting.take_candidate(draft, state, scorer)
            if is_recorded and is_on_path:
                _record_look_up(recordings[0], draft, right)
        if draft.is_tree:
            node = node_at(draft.tree, size)
            is_on_path = draft.tree.size > size and node.parent == reached and node.token == right
        else:
            is_on_path = draft.length > size and draft.window.tokens[LEAD_LEN + size] == right
        if is_on_path:
            accepted, reached = accepted + 1, size
    return accepted


@kernel
def _record_look_up(recording: _Recording, draft: drafting.Draft, right: int) -> None:
    candidates = draft.candidates
    for number in range(candidates.count):
        candidate = candidate_at(candidates, number)
        if candidate.token != UNCHECKED:
            _add_row(recording, address_of(candidate.evidence), candidate.token == right)
    _end_choice(recording, address_of(candidates.situation))


@kernel
def _add_row(recording: _Recording, evidence: int, is_right: bool) -> None:
    examples, (choice, row) = recording.examples, recording.filled
    if row < _ROWS_MAX:
        copy_bytes(address_of(examples.evidence[row]), evidence, examples.evidence[row].nbytes)
        examples.choices[row], examples.is_right[row] = choice, is_right
        recording.filled[1] += 1


@kernel
def _end_choice(recording: _Recording, situation: int) -> None:
    examples, (choice, rows) = recording.examples, recording.filled
    if rows and examples.choices[rows - 1] == choice:  # Drop a choice that has no recorded row.
        target = examples.situations[choice]
        copy_bytes(address_of(target), situation, target.nbytes)
        recording.filled[0] += 1
