"""Draft trees for SGLang's batches: rank 0 tracks the requests, and broadcasts their drafts."""

import json
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ngramd.integration.core.adapter import AdapterCore, Batch
from ngramd.integration.core.engine import Engine, Sampling
from ngramd.integration.core.options import AdapterOptions
from ngramd.integration.distributed.broadcast import Ranks, RowDrafts

_TOKEN_BYTES: Final = np.dtype(np.int64).itemsize


@dataclass(slots=True, eq=False)
class _Tracked:
    """This is a request's key in the core, since SGLang may reuse a request's id."""

    request: Callable[[], Any]  # The reference is weak, so that SGLang can free the request.
    prompt_len: int
    sent_len: int  # How many tokens of the response the daemon has been sent.
    retractions: int


class SglangProposer:
    """Every rank of the group builds one, and makes the same calls with SGLang's `Req` objects."""

    def __init__(
        self, engine: Engine, options: AdapterOptions, group: dist.ProcessGroup | None, nodes: int
    ) -> None:
        self._ranks = Ranks(group)
        self._logger, self._nodes = engine.logger, nodes
        self._tracked: dict[str, _Tracked] = {}
        self._keys: list[Any] = []  # These are the last step's rows.
        self._core = AdapterCore(engine, options, self._ranks)
        with self._ranks.shared_failure():
            if self._ranks.is_leader:  # The other ranks need no numba.
                from ngramd.integration.sglang.masks import compile_masks, unpack_masked

                compile_masks()
                self._unpack_masked = unpack_masked

    def note_prefill(self, requests: Sequence[Any]) -> None:
        """Open the requests, so that the daemon indexes their prompts during the prefill."""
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

    def propose(
        self, requests: Sequence[Any], pending: Sequence[list[int]]
    ) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """Return flat tokens and masks. `pending` has accepted tokens not yet in `output_ids`."""
        batch, nodes, message = len(requests), self._nodes, None
        if is_attached := self._core.is_attached:
            try:  # Not the core's `guard`, which would cost every step several calls.
                message = self._pack(batch, self._draft(requests, pending))
            except Exception:
                self._logger.exception("ngramd has no drafts for this step")
        if message is None:
            message = self._pack(batch, None) if is_attached else self._new_message(batch)
        if self._ranks.has_others:
            self._ranks.broadcast(torch.frombuffer(message, dtype=torch.uint8))
        tokens, masks = self._split(message)
        # Every rank sets the roots itself, outside the `try`, since the output depends on them.
        tokens[::nodes] = [
            (newest or request.output_ids or request.origin_input_ids_unpadded)[-1]
            for request, newest in zip(requests, pending, strict=True)
        ]
        return tokens, masks

    def close(self) -> None:
        self._tracked.clear()
        self._core.close()

    def _draft(self, requests: Sequence[Any], pending: Sequence[list[int]]) -> "RowDrafts | None":
        rows: list[tuple[_Tracked | None, int, list[int]]] = []
        for request, newest in zip(requests, pending, strict=True):
            if request.finished():  # Under overlap, it may have ended after it was scheduled.
                rows.append((None, 0, []))
                continue
            tracked = self._track(request)
            new = request.output_ids[tracked.sent_len :].tolist() + newest
            tracked.sent_len += len(new)
            rows.append((tracked, tracked.prompt_len + tracked.sent_len, new))
        keys, history_lens, new_tokens = map(list, zip(*rows, strict=True))
        if keys != self._keys:
            self._keys = keys
            self.drop_ended()
        counts = list(map(len, new_tokens))

        def read_history(row: int, length: int) -> NDArray[np.int64]:
            return _read_history(requests[row], length)

        batch = Batch(keys, history_lens, counts, new_tokens, self._nodes - 1, read_history)
        return self._core.draft(batch)

    def _pack(self, batch: int, row_drafts: "RowDrafts | None") -> bytearray:
        """Return the drafts in the layout of `masks.py`. An undrafted row has only unused nodes."""
        if row_drafts and row_drafts[0] is None:
            return self._unpack_masked(row_drafts[1])
        nodes, message = self._nodes, self._new_message(batch)
        tokens, masks = self._split(message)
        masks.reshape(batch, nodes, nodes)[:] = np.tri(nodes)
        if row_drafts:
            rows, drafted = row_drafts[0], self._split(self._unpack_masked(row_drafts[1]))
            tokens.reshape(batch, nodes)[rows] = drafted[0].reshape(-1, nodes)
            masks.reshape(batch, nodes, nodes)[rows] = drafted[1].reshape(-1, nodes, nodes)
        return message

    def _new_message(self, batch: int) -> bytearray:
        return bytearray(batch * self._nodes * (_TOKEN_BYTES + self._nodes))

    def _split(self, message: bytearray) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        count = len(message) // (_TOKEN_BYTES + self._nodes)
        tokens = np.frombuffer(message, np.int64, count)
        return tokens, np.frombuffer(message, np.uint8, -1, tokens.nbytes)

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
        history = _read_history(request, tracked.prompt_len + tracked.sent_len)
        self._core.open(tracked, history, tracked.prompt_len, _describe(request), borrow=True)


def _read_history(request: Any, length: int) -> NDArray[np.int64]:
    """Return the history without multimodal padding, whose ids are cache keys and not tokens."""
    parts = request.origin_input_ids_unpadded, request.output_ids
    return np.concatenate([np.array(part, np.int64) for part in parts])[:length]


def _describe(request: Any) -> Sampling:
    params, tokenizer = request.sampling_params, request.tokenizer
    end_tokens = {
        *(params.stop_token_ids or ()),
        *(request.eos_token_ids or ()),
        *(getattr(tokenizer, "additional_stop_token_ids", None) or ()),
        getattr(tokenizer, "eos_token_id", None),
    }
    extras = params.custom_params or {}
    ends = () if params.ignore_eos else end_tokens
    return Sampling(extras, ends, params.max_new_tokens, _read_salt(request))


def _read_salt(request: Any) -> str | None:
    """Return what the caller gave to keep its prefix cache apart: `cache_salt` and `extra_key`."""
    salt: str | None = request._user_cache_salt  # SGLang mixes media digests into `cache_salt`.
    extra_key = (request.extra_key or "").removesuffix(request.lora_id or "")
    return json.dumps({"cache_salt": salt, "extra_key": extra_key}) if extra_key else salt
