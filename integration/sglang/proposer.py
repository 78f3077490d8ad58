"""Draft trees for SGLang's batches: rank 0 tracks the requests, and broadcasts their drafts."""

import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ngramd.integration.core.adapter import AdapterCore, Batch
from ngramd.integration.core.engine import Engine
from ngramd.integration.core.options import AdapterOptions
from ngramd.integration.distributed.broadcast import Ranks, RowDrafts
from ngramd.integration.sglang.passes import Pass, PassLog
from ngramd.integration.sglang.requests import describe_sampling, read_history
from ngramd.shm.client.governor.verifier import Verifier

ON_DEVICE: Final = -1  # As a root, this stands for a token that the host has not read yet.
_TOKEN_BYTES: Final = np.dtype(np.int64).itemsize
_PLAN: Final = struct.Struct("ii")  # A broadcast begins with the width and the length of a rest.


class Trees(NamedTuple):
    tokens: NDArray[np.int64]  # `[batch, nodes]`, with the root first.
    masks: NDArray[np.uint8]  # `[batch, nodes, nodes]`, as in `masks.py`.


@dataclass(slots=True, eq=False)
class _Tracked:
    """This is a request's key in the core, since SGLang may reuse a request's id."""

    request: Callable[[], Any]  # The reference is weak, so that SGLang can free the request.
    prompt_len: int
    sent_len: int  # How many tokens of the response the daemon has been sent.
    retractions: int


class SglangProposer:
    """Every rank of the group builds one, and makes the same calls with SGLang's `Req` objects.

    Without the governor, every step has the widest of the widths in the engine's verifier.
    """

    def __init__(
        self, engine: Engine, options: AdapterOptions, group: dist.ProcessGroup | None
    ) -> None:
        self._ranks = Ranks(group)
        self._logger, self._verifier = engine.logger, engine.verifier
        self._is_governed = options.is_governed
        self._rest_steps = 0
        self._was_resting = False
        self._passes = PassLog() if self._is_governed and self._ranks.is_leader else None
        self._tracked: dict[str, _Tracked] = {}
        self._keys: list[Any] = []  # These are the last step's rows.
        self._core = AdapterCore(engine, options, self._ranks)
        with self._ranks.shared_failure():
            if self._ranks.is_leader:  # The other ranks need no numba.
                from ngramd.integration.sglang.masks import compile_masks, unpack_masked

                compile_masks()
                self._unpack_masked = unpack_masked

    def govern(self, verifier: Verifier) -> None:
        """Replace the engine's verifier, once its graphs are captured."""
        self._verifier = verifier
        if self._core.is_attached:
            self._core.client.govern(verifier)

    def note_prefill(self, requests: Sequence[Any], tokens: int) -> None:
        """Open the requests, so that the daemon indexes their prompts during the prefill."""
        if self._passes:
            self._passes.add(Pass(prefill_tokens=tokens))
        if self._core.is_attached:
            with self._core.guard("ngramd could not open a request"):
                self.drop_ended()
                for request in requests:
                    self._track(request)
                self._core.client.flush()

    def note_finish(self, request_id: str) -> None:
        """End a request, after storing its last tokens, which no step has seen."""
        if tracked := self._tracked.pop(request_id, None):
            with self._core.guard("ngramd could not store the end of a response"):
                request = tracked.request()
                if request is not None and request.retraction_count == tracked.retractions:
                    response = list(request.output_ids_through_stop)
                    self._core.complete(tracked, tracked.prompt_len, response)
            self._core.finish(tracked)

    def drop_ended(self) -> None:
        """End aborted requests and those that ended in prefill, neither of which SGLang reports."""
        for request_id, tracked in list(self._tracked.items()):
            if (request := tracked.request()) is None or request.finished():
                self.note_finish(request_id)

    def is_resting(self, batch: int) -> bool:
        """Return whether the next step must call `rest` and not `propose`. All ranks agree."""
        return self._rest_steps > 0 or self._find_widest(batch) == 0

    def has_graph(self, batch: int, width: int) -> bool:
        return batch <= self._verifier.widths[width]

    def propose(self, requests: Sequence[Any], pending: Sequence[list[int]]) -> Trees:
        """Return the step's trees. `pending` has accepted tokens not yet in `output_ids`."""
        batch = len(requests)
        k, message = self._find_widest(batch), None
        width = 0 if self._is_governed else k
        if self._core.is_attached:
            try:  # Not the core's `guard`, which would cost every step several calls.
                width, message = self._draft(requests, pending, k)
            except Exception:
                self._logger.exception("ngramd has no drafts for this step")
        if message is None and self._ranks.is_leader:
            message = self._pack(batch, width, None)
        if self._ranks.has_others:
            width, message = self._broadcast(batch, k, width, message)
        assert message is not None
        trees = _view_trees(message, batch, width)
        # Every rank sets the roots itself, outside the `try`, since the output depends on them.
        trees.tokens[:, 0] = [
            (newest or request.output_ids or request.origin_input_ids_unpadded)[-1]
            for request, newest in zip(requests, pending, strict=True)
        ]
        self._note_step(batch, width, is_rest=False)
        return trees

    def rest(self, requests: Sequence[Any], are_waiting: Sequence[bool], is_ahead: bool) -> Trees:
        """Return roots alone, without waiting for the daemon, the device or another rank.

        A request that is waiting has its last tokens only on the device. `is_ahead` says that the
        host has not waited for the device's last pass.
        """
        self._rest_steps = max(self._rest_steps - 1, 0)
        if self._core.is_attached:
            with self._core.guard("ngramd could not send a step's tokens"):
                self._report(requests, is_ahead)
        roots = [
            ON_DEVICE if is_waiting else (one.output_ids or one.origin_input_ids_unpadded)[-1]
            for one, is_waiting in zip(requests, are_waiting, strict=True)
        ]
        self._note_step(len(roots), 0, is_rest=True)
        return Trees(np.array(roots, np.int64)[:, None], np.ones((len(roots), 1, 1), np.uint8))

    def close(self) -> None:
        self._tracked.clear()
        self._core.close()

    def _find_widest(self, batch: int) -> int:
        nodes_max = self._verifier.tokens_max // batch
        return max((width for width in self._verifier.widths if width < nodes_max), default=0)

    def _note_step(self, batch: int, width: int, is_rest: bool) -> None:
        self._was_resting = is_rest
        if self._passes:
            missed = any(self._verifier.widths.values()) and not self.has_graph(batch, width)
            self._passes.add(Pass(batch=batch, verified=batch * width, missed_graph=missed))

    def _draft(
        self, requests: Sequence[Any], pending: Sequence[list[int]], k: int
    ) -> tuple[int, bytearray]:
        """Return the step's width and its packed trees, and start a rest if the governor asks."""
        new_tokens = self._collect(requests, pending)
        if self._was_resting and any(len(tokens) > 1 for tokens in new_tokens):
            # The governor would take the tokens that are late for accepted drafts.
            self._send(requests, [tokens[:-1] for tokens in new_tokens], 0)
            new_tokens = [tokens[-1:] for tokens in new_tokens]
        if self._passes:
            self._passes.describe(self._core.client, is_ahead=False)
        row_drafts, width = self._send(requests, new_tokens, k), 0 if self._is_governed else k
        if self._is_governed and row_drafts:
            plan = self._core.client.plan
            width, self._rest_steps = min(plan.width, k), plan.rest_steps
        return width, self._pack(len(requests), width, row_drafts)

    def _report(self, requests: Sequence[Any], is_ahead: bool) -> None:
        """Send the tokens that the host has, which under overlap are a step late."""
        assert self._passes
        new_tokens, client = self._collect(requests, [[]] * len(requests)), self._core.client
        self._passes.describe(client, is_ahead)
        if not all(new_tokens):  # The core leaves out such rows, which the governor must count.
            handles = list(filter(None, self._core.handles_of(self._keys)))
            client.propose(handles, [[]] * len(handles), 0)
        if any(new_tokens):
            self._send(requests, new_tokens, 0)

    def _collect(self, requests: Sequence[Any], pending: Sequence[list[int]]) -> list[list[int]]:
        """Make the requests the step's rows, and return their tokens that the daemon lacks."""
        # Under overlap, a request may have ended after it was scheduled.
        keys = [None if request.finished() else self._track(request) for request in requests]
        if keys != self._keys:
            self._keys = keys
            self.drop_ended()
        return [
            request.output_ids[key.sent_len :].tolist() + newest if key else []
            for key, request, newest in zip(keys, requests, pending, strict=True)
        ]

    def _send(
        self, requests: Sequence[Any], new_tokens: list[list[int]], k: int
    ) -> "RowDrafts | None":
        counts, history_lens = list(map(len, new_tokens)), []
        for key, count in zip(self._keys, counts, strict=True):
            if key:
                key.sent_len += count
            history_lens.append(key.prompt_len + key.sent_len if key else 0)

        def read_row(row: int, length: int) -> NDArray[np.int64]:
            return read_history(requests[row], length)

        batch = Batch(self._keys, history_lens, counts, new_tokens, k, read_row)
        return self._core.draft(batch)

    def _pack(self, batch: int, width: int, row_drafts: "RowDrafts | None") -> bytearray:
        """Return the drafts in the layout of `masks.py`. An undrafted row has only unused nodes."""
        if row_drafts and row_drafts[0] is None:
            return self._unpack_masked(row_drafts[1], width)
        message = bytearray(_count_bytes(batch, width))
        trees = _view_trees(message, batch, width)
        trees.masks[:] = np.tri(width + 1)
        if row_drafts and (rows := row_drafts[0]):
            drafted = self._unpack_masked(row_drafts[1], width)
            trees.tokens[rows], trees.masks[rows] = _view_trees(drafted, len(rows), width)
        return message

    def _broadcast(
        self, batch: int, k: int, width: int, message: bytearray | None
    ) -> tuple[int, bytearray]:
        """Give every rank rank 0's plan and trees, in room for the widest that they could be."""
        room = bytearray(_PLAN.size + _count_bytes(batch, k))
        if message is not None:
            _PLAN.pack_into(room, 0, width, self._rest_steps)
            room[_PLAN.size : _PLAN.size + len(message)] = message
        self._ranks.broadcast(torch.frombuffer(room, dtype=torch.uint8))
        width, self._rest_steps = _PLAN.unpack_from(room)
        return width, room[_PLAN.size : _PLAN.size + _count_bytes(batch, width)]

    def _track(self, request: Any) -> _Tracked:
        tracked = self._tracked.get(request.rid)
        if tracked is None or tracked.request() is not request:
            self.note_finish(request.rid)
            prompt_len = len(request.origin_input_ids_unpadded)
            tracked = _Tracked(weakref.ref(request), prompt_len, 0, request.retraction_count)
            self._tracked[request.rid] = tracked
            self._open(tracked, request)
        elif tracked.retractions != request.retraction_count:
            tracked.retractions = request.retraction_count
            if tracked.sent_len > len(request.output_ids):  # A step in flight was thrown away.
                tracked.sent_len = len(request.output_ids)
                self._open(tracked, request)
        return tracked

    def _open(self, tracked: _Tracked, request: Any) -> None:
        history = read_history(request, tracked.prompt_len + tracked.sent_len)
        sampling = describe_sampling(request)
        self._core.open(tracked, history, tracked.prompt_len, sampling, borrow=True)


def _count_bytes(batch: int, width: int) -> int:
    return batch * (width + 1) * (_TOKEN_BYTES + width + 1)


def _view_trees(message: bytearray, batch: int, width: int) -> Trees:
    tokens = np.ndarray((batch, width + 1), np.int64, message)
    masks = np.ndarray((batch, width + 1, width + 1), np.uint8, message, tokens.nbytes)
    return Trees(tokens, masks)
