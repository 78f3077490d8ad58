"""`Client`: open requests on a daemon, and get their drafts step by step."""

import ctypes
import itertools
import math
import operator
import time
import weakref
from collections.abc import Collection, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ngramd.shm import arguments
from ngramd.shm.client import intake
from ngramd.shm.client.attachment import LIVENESS_CHECK_S, Attachment
from ngramd.shm.client.drafts import Drafts, compile_unpack
from ngramd.shm.client.placement import LOADS
from ngramd.shm.client.state import CLOSED, SUBMITTED, Request
from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import (
    DEFAULT_DEADLINE_MS,
    DRAFT_LEN_MAX,
    HISTORY_LEN_MAX,
    PADDING,
    REQUESTS_MAX,
    TOKEN_MAX,
)
from ngramd.shm.namespaces import namespace_words
from ngramd.shm.native.structs import WORD_BYTES
from ngramd.shm.native.token_buffer import TokenBuffer
from ngramd.shm.options import DraftOptions
from ngramd.shm.segment.mapping import DEFAULT_NAME, Segment
from ngramd.shm.wire.records import MIN_CONFIDENCE_SCALE

Tokens: TypeAlias = Sequence[int] | ArrayLike
TokenRows: TypeAlias = Sequence[Sequence[int]] | ArrayLike

PATIENCE_S: Final = 60  # With no deadline, a daemon this slow is taken to be stuck.
_OVERSLEEP_MS: Final = 0.3  # A wait ends this much early, as waking from it takes time.
_NAP_NS_MAX: Final = int(LIVENESS_CHECK_S * 1e9)
_DEFAULT_OPTIONS: Final = DraftOptions()

_new_object: Final = object.__new__
_serials = itertools.count(1)  # Shared, so that one client's handle means nothing to another.


class Client:
    """One engine's connection to a daemon. Get one from `connect`; use it from one thread."""

    def __init__(self, segment: Segment, deadline_ms: float | None) -> None:
        self._attachment = attachment = Attachment(segment)
        self._close = weakref.finalize(self, attachment.close)
        self._free_slots: list[int] = []
        # A step takes about a microsecond, so attribute look-ups count.
        self._state = attachment.state
        self._address = attachment.address
        self._submit = attachment.entries.submit
        self._collect = attachment.entries.collect
        self._state.is_patient = deadline_ms is None
        wait_ms = PATIENCE_S * 1000 if deadline_ms is None else deadline_ms
        self._state.wait_ns_max = int(max(wait_ms - _OVERSLEEP_MS, wait_ms / 2) * 1e6)
        compile_unpack()
        attachment.await_lanes()

    @classmethod
    def connect(
        cls, name: str = DEFAULT_NAME, deadline_ms: float | None = DEFAULT_DEADLINE_MS
    ) -> "Client":
        """Attach to the daemon `name`, or raise `DaemonError`.

        A step waits at most `deadline_ms`, and drafts that are not there by then are empty. With
        None it waits for every draft, and raises `DaemonError` if the daemon is gone or stuck.
        """
        arguments.check_deadline(deadline_ms)
        segment = Segment.attach(name)
        try:
            return cls(segment, deadline_ms)
        except BaseException:
            segment.close()
            raise

    def open(self, prompt_tokens: Tokens, options: DraftOptions | None = None) -> int:
        """Start a request and return its handle, without waiting for the daemon."""
        self._check_open()
        options = _DEFAULT_OPTIONS if options is None else options
        if not isinstance(options, DraftOptions):
            raise TypeError(f"options must be a DraftOptions, not {type(options).__name__}")
        slot = self._take_slot()
        request = self._state.requests[slot]
        try:
            self._fill(request.history, prompt_tokens, "prompt_tokens")
            if options.prediction:
                self._put_prediction_first(request.history, options.prediction)
            if options.namespace is not None:
                self._fill(request.namespace, list(namespace_words(options.namespace)), "namespace")
            if options.stop_tokens:
                self._fill(request.stop_tokens, list(options.stop_tokens), "stop_tokens")
        except BaseException:
            self._free_slot(slot)
            raise
        _apply_options(request, options)
        self._state.has_confidences |= request.is_suffix
        request.worker = self._attachment.placement.place(request.load)
        request.handle = handle = next(_serials) * REQUESTS_MAX + slot
        self._attachment.entries.sync_slot(self._address, slot)
        return handle

    def propose(self, requests: Sequence[int], new_tokens: TokenRows, k: int) -> Drafts:
        """Add each request's new tokens to its history, and draft up to `k` more.

        `new_tokens` is a list of lists or a 2-D integer array, and its rows may be padded with
        -1. If the arguments are refused, no history has changed.
        """
        if self._submit(self._address, requests, new_tokens, k):
            self._convert_and_submit(requests, new_tokens, k)
        packed = self._collect(self._address)
        if packed is None or self._state.rows_missed:
            packed = self._collect_slowly(packed)
        drafts = _new_object(Drafts)  # A Python `__init__` would take a tenth of a small step.
        drafts._packed = packed
        return drafts

    def submit(self, requests: Sequence[int], new_tokens: TokenRows, k: int) -> None:
        """The first half of `propose`. It does not wait."""
        if self._submit(self._address, requests, new_tokens, k):
            self._convert_and_submit(requests, new_tokens, k)

    def collect(self) -> Drafts:
        """The second half of `propose`. Time between the halves is not part of the deadline."""
        return Drafts(self._collect_slowly(self._collect(self._address)))

    def finish(self, request: int) -> None:
        """End a request, and free what it holds here and in the daemon."""
        self._check_open()
        handle = arguments.as_int(request, "a request's handle")
        slot = handle % REQUESTS_MAX
        entry = self._state.requests[slot]
        if handle == 0 or entry.handle != handle:
            raise _unknown_handle(handle)
        entry.handle = 0
        self._attachment.placement.remove(entry.worker, entry.load)
        self._free_slot(slot)

    def close(self) -> None:
        """Detach, and end every request. Closing twice is harmless."""
        self._close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        if self._state.slots_used == REQUESTS_MAX:
            raise ValueError(f"this client has {REQUESTS_MAX} open requests, its limit")
        self._state.slots_used += 1
        return self._state.slots_used - 1

    def _free_slot(self, slot: int) -> None:
        self._attachment.entries.sync_slot(self._address, slot)
        self._free_slots.append(slot)

    def _fill(self, buffer: TokenBuffer, tokens: Any, what: str) -> None:
        entries = self._attachment.entries
        arguments.check_history_len(operator.length_hint(tokens), what)  # Before it is read.
        if type(tokens) is list and entries.fill_from_list(ctypes.addressof(buffer), tokens):
            return
        if not hasattr(tokens, "__array__"):
            tokens = arguments.as_token_list(tokens, what)
        array = arguments.as_token_array(tokens, what, dimensions=1)
        arguments.check_history_len(len(array), what)
        if not entries.fill_from_array(ctypes.addressof(buffer), array.ctypes.data, len(array)):
            raise MemoryError(f"no memory for the {len(array)} tokens of {what}")

    def _put_prediction_first(self, history: TokenBuffer, prediction: Collection[int]) -> None:
        """To the drafter it is earlier text, fenced off by tokens that no draft holds."""
        prompt = ctypes.string_at(history.span.address, history.length * WORD_BYTES)
        fenced = np.array([PADDING, *prediction, PADDING], np.int32)
        tokens = np.concatenate([fenced, np.frombuffer(prompt, np.int32)])
        self._fill(history, tokens, "the prompt with its prediction")

    def _convert_and_submit(self, requests: Any, new_tokens: Any, k: Any) -> None:
        self._check_open()
        if self._state.phase == SUBMITTED:
            raise RuntimeError("the last step was submitted and not collected: call collect()")
        k = arguments.as_int_in_range(k, "k", 0, DRAFT_LEN_MAX)
        handles = [
            arguments.as_int(handle, "a request's handle")
            for handle in arguments.as_list(requests, "requests")
        ]
        rows = arguments.as_new_tokens(new_tokens, len(handles))
        verdict = self._submit(self._address, handles, rows, k)
        if verdict != intake.ACCEPTED:
            raise _explain_refusal(verdict, self._state.refused_row, handles)

    def _collect_slowly(self, packed: bytearray | None) -> bytearray:
        attachment, state = self._attachment, self._state
        if packed is None:
            packed = self._sleep_until_collected()
            if state.rows_missed and attachment.is_daemon_alive():
                attachment.log_timeout()
        if state.rows_missed:
            is_alive = attachment.is_daemon_alive()
            attachment.restart_stuck_lanes()
            has_moved = not is_alive and attachment.try_reattach()
            if state.is_patient and has_moved and (repeated := self._repeat_step()):
                return repeated
            if state.is_patient:
                fault = f"gave no draft in {PATIENCE_S} s" if is_alive else "is gone"
                raise DaemonError(f"daemon {attachment.segment.name!r} {fault}")
        return packed

    def _sleep_until_collected(self) -> bytearray:
        attachment, state = self._attachment, self._state
        try:
            while state.phase == SUBMITTED:
                if state.is_patient and not attachment.is_daemon_alive():
                    state.deadline_ns = time.monotonic_ns()
                elif state.nap_ns:
                    attachment.nap(min(state.nap_ns, _NAP_NS_MAX))
                    attachment.restart_stuck_lanes()
                if (packed := self._collect(self._address)) is not None:
                    return packed
        except BaseException:  # Such as Ctrl-C. End the step, so that the next one can begin.
            state.deadline_ns = time.monotonic_ns()
            self._collect(self._address)
            raise
        self._check_open()
        raise RuntimeError("there is no step to collect: call submit() first")

    def _repeat_step(self) -> bytearray | None:
        """Ask a new daemon for the drafts that its predecessor took with it."""
        state = self._state
        handles = [row.handle for row in state.rows[: state.batch]]
        if self._submit(self._address, handles, [[]] * len(handles), state.k):
            return None  # A request was finished in mid-step.
        return self._collect_slowly(None)

    def _check_open(self) -> None:
        if self._state.phase == CLOSED:
            raise RuntimeError("this client is closed, or was inherited through a fork")


def _apply_options(request: Request, options: DraftOptions) -> None:
    request.lookup_min = options.prompt_lookup_min
    request.lookup_max = options.prompt_lookup_max
    request.latest = options.tie == "latest"
    request.load = LOADS[options.drafter]
    request.is_suffix = options.drafter == "suffix"
    request.prompt_len = request.stored_len = request.history.length
    request.min_confidence = math.ceil(options.min_confidence * MIN_CONFIDENCE_SCALE)
    request.has_prediction = bool(options.prediction)
    fenced_len = len(options.prediction) + 2 * request.has_prediction
    request.max_model_len = (options.max_model_len or TOKEN_MAX) + fenced_len
    request.vocab_size = options.vocab_size or TOKEN_MAX + 1


def _unknown_handle(handle: int) -> ValueError:
    return ValueError(f"{handle} is not an open request of this client: finished, or never opened")


def _explain_refusal(verdict: int, row: int, handles: list[int]) -> Exception:
    match verdict:
        case intake.OUT_OF_MEMORY:
            return MemoryError("no memory for this step's tokens")
        case intake.REPEATED_HANDLE:
            return ValueError(f"request {handles[row]} is in the batch twice")
        case intake.TOKEN_AFTER_PADDING:
            return ValueError(f"new_tokens[{row}] has a token after -1, which pads a row's end")
        case intake.HISTORY_TOO_LONG:
            return ValueError(
                f"new_tokens[{row}] would take its history past {HISTORY_LEN_MAX} tokens, the limit"
            )
    return _unknown_handle(handles[row])
