"""Trees for SGLang's batches: rank 0 follows the requests and drafts, and all ranks get a copy."""

import json
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ngramd.integration.core.adapter import AdapterCore
from ngramd.integration.core.engine import Engine, Sampling
from ngramd.integration.core.options import AdapterOptions
from ngramd.integration.core.tracker import Batch, RequestTracker
from ngramd.integration.distributed.broadcast import Ranks, RowDrafts

_TOKEN_BYTES: Final = np.dtype(np.int64).itemsize


@dataclass(slots=True, eq=False)
class _Followed:
    """A request's key in the tracker. Its id may come again, and SGLang must be able to free it."""

    request: Callable[[], Any]  # A weak reference.
    prompt_len: int
    sent_len: int  # Of its response.
    retractions: int


class SglangProposer:
    """Every rank of the group builds one, and makes the same calls with SGLang's `Req` objects."""

    def __init__(
        self, engine: Engine, options: AdapterOptions, group: dist.ProcessGroup | None, nodes: int
    ) -> None:
        self._ranks = Ranks(group)
        self._logger, self._nodes = engine.logger, nodes
        self._followed: dict[str, _Followed] = {}
        self._keys: list[Any] = []  # Of the last step.
        self._core = AdapterCore(engine, options, self._ranks)
        with self._ranks.shared_failure():
            if self._ranks.is_leader:  # The other ranks need no numba.
                from ngramd.integration.sglang.masks import compile_masks, unpack_masked

                compile_masks()
                self._unpack_masked = unpack_masked

    def note_prefill(self, requests: Sequence[Any]) -> None:
        """Their prompts are indexed while the model reads them."""
        if client := self._core.client:
            with self._core.guard("ngramd could not open a request"):
                self.drop_ended()
                for request in requests:
                    self._follow(request)
                client.flush()

    def note_finish(self, request_id: str) -> None:
        """Its last tokens reach no step."""
        if followed := self._followed.pop(request_id, None):
            with self._core.guard("ngramd could not store the end of a response"):
                request = followed.request()
                if request is not None and request.retraction_count == followed.retractions:
                    response = list(request.output_ids_through_stop)
                    self._core.complete(followed, followed.prompt_len, response)
            self._core.finish(followed)

    def drop_ended(self) -> None:
        """SGLang tells of no abort, and of no end at a prefill. A retracted request stays open."""
        for request_id, followed in list(self._followed.items()):
            if (request := followed.request()) is None or request.finished():
                self.note_finish(request_id)

    def propose(
        self, requests: Sequence[Any], unlisted: Sequence[list[int]]
    ) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """Return flat tokens and masks. `unlisted` are accepted, and not yet in `output_ids`."""
        batch, nodes, message = len(requests), self._nodes, None
        if tracker := self._core.tracker:
            try:  # Not the core's `guard`, which would cost every step several calls.
                message = self._pack(batch, self._draft(tracker, requests, unlisted))
            except Exception:
                self._logger.exception("ngramd has no drafts for this step")
        if message is None:
            message = self._pack(batch, None) if tracker else self._new_message(batch)
        if self._ranks.has_others:
            self._ranks.broadcast(torch.frombuffer(message, dtype=torch.uint8))
        tokens, masks = self._split(message)
        # On each rank and outside the guard, since the output depends on them.
        tokens[::nodes] = [
            (newest or request.output_ids or request.origin_input_ids_unpadded)[-1]
            for request, newest in zip(requests, unlisted, strict=True)
        ]
        return tokens, masks

    def close(self) -> None:
        self._followed.clear()
        self._core.close()

    def _draft(
        self, tracker: RequestTracker, requests: Sequence[Any], unlisted: Sequence[list[int]]
    ) -> "RowDrafts | None":
        rows: list[tuple[_Followed | None, int, list[int]]] = []
        for request, newest in zip(requests, unlisted, strict=True):
            if request.finished():  # Under overlap, a batch may be chosen before that is known.
                rows.append((None, 0, []))
                continue
            followed = self._follow(request)
            new = request.output_ids[followed.sent_len :].tolist() + newest
            followed.sent_len += len(new)
            rows.append((followed, followed.prompt_len + followed.sent_len, new))
        keys, history_lens, new_tokens = map(list, zip(*rows, strict=True))
        if keys != self._keys:
            self._keys = keys
            self.drop_ended()
        counts = list(map(len, new_tokens))

        def read_history(row: int, length: int) -> NDArray[np.int64]:
            return _read_history(requests[row], length)

        batch = Batch(keys, history_lens, counts, new_tokens, self._nodes - 1, read_history)
        return tracker.draft(batch)

    def _pack(self, batch: int, row_drafts: "RowDrafts | None") -> bytearray:
        """In the form of `shm.client.masks`. A row that was not drafted for is all unused nodes."""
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

    def _follow(self, request: Any) -> _Followed:
        followed = self._followed.get(request.rid)
        if followed is None or followed.request() is not request:
            self.note_finish(request.rid)
            prompt_len = len(request.origin_input_ids_unpadded)
            followed = _Followed(weakref.ref(request), prompt_len, 0, request.retraction_count)
            self._followed[request.rid] = followed
            self._open(followed, request)
        elif followed.retractions != request.retraction_count:
            followed.retractions = request.retraction_count
            if followed.sent_len > len(request.output_ids):  # A step in flight was thrown away.
                followed.sent_len = len(request.output_ids)
                self._open(followed, request)
        return followed

    def _open(self, followed: _Followed, request: Any) -> None:
        history = _read_history(request, followed.prompt_len + followed.sent_len)
        self._core.open(followed, history, followed.prompt_len, _describe(request), borrow=True)


def _read_history(request: Any, length: int) -> NDArray[np.int64]:
    """Unpadded, since an image's padding is a key for the cache, and no token."""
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
