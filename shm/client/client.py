"""Open requests on a daemon, and get their drafts step by step.

Each change of state is one compiled call, so an exception, such as Ctrl-C, cannot split one.
"""

import ctypes
import itertools
import operator
import secrets
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final, TypeAlias, TypeVar

from numpy.typing import ArrayLike

from ngramd.shm import arguments, limits
from ngramd.shm.client import codes
from ngramd.shm.client.attachment import Attachment
from ngramd.shm.client.drafts import Drafts, compile_unpack
from ngramd.shm.client.state import Request, Step, WaitPolicy
from ngramd.shm.client.upload import NEWEST_LEN, BorrowedPrompts, queue_prompt
from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import BRANCHED, DRAFT_LEN_MAX, PADDING, PLAIN, SCORED, TOKEN_MAX
from ngramd.shm.log import logger
from ngramd.shm.namespaces import check_namespace
from ngramd.shm.options import DRAFTERS, DraftOptions, EngineOptions, load_of
from ngramd.shm.segment.mapping import DEFAULT_NAME, Segment
from ngramd.shm.wire.records import encode_options

if TYPE_CHECKING:
    from ngramd.shm.client.async_step import AsyncStep

Tokens: TypeAlias = Sequence[int] | ArrayLike
TokenRows: TypeAlias = Sequence[Sequence[int]] | ArrayLike
_Self = TypeVar("_Self", bound="Client")

UNNAMED: Final = "unnamed"
BLOCKING_TIMEOUT_S: Final = 60  # With no deadline, a daemon this slow is taken to be stuck.
STUCK_S: Final = 1.0  # A lane on which nothing moves for this long is reset.
_OVERSLEEP_MS: Final = 0.3  # A wait ends this much early, as waking from it takes time.
_TOKENS_SENT_PER_MS: Final = 1024  # Per ms of deadline, a step hardly notices this many tokens.
_DEFAULT_OPTIONS: Final = DraftOptions()

_new_object: Final = object.__new__
_serials = itertools.count(1)  # Shared, so that one client's handle means nothing to another.


class Client:
    """One engine's connection to a daemon. Get one from `connect`; use it from one thread."""

    _logger = logger

    def __init__(
        self,
        segment: Segment,
        deadline_ms: float | None,
        engine_name: str = UNNAMED,
        mode: int = limits.ON,
    ) -> None:
        self._is_blocking = deadline_ms is None
        wait_ms = BLOCKING_TIMEOUT_S * 1000 if deadline_ms is None else deadline_ms
        wait_ns = int(max(wait_ms - _OVERSLEEP_MS, wait_ms / 2) * 1e6)
        self._whole_len_max = max(NEWEST_LEN, int(wait_ms * _TOKENS_SENT_PER_MS))
        stuck_ns = int(STUCK_S * 1e9)
        wait_policy = WaitPolicy(wait_ns, stuck_ns, self._whole_len_max, self._is_blocking, True)
        self._attachment = attachment = Attachment(
            segment, wait_policy, self._logger, engine_name, mode
        )
        self._close = weakref.finalize(self, attachment.close)
        self._borrowed = BorrowedPrompts(attachment)
        self._owes_collect = False
        self._origin = secrets.randbits(60)  # A response's id is this plus its request's serial.
        # A step takes about a microsecond, so attribute look-ups count.
        self._caller, self._step = attachment.state.caller, attachment.state.step
        self._address = attachment.address
        self._propose = attachment.entries.propose
        self._queue_step, self._run = attachment.entries.queue_step, attachment.entries.run
        compile_unpack()
        attachment.await_lanes()

    @classmethod
    def connect(
        cls,
        name: str = DEFAULT_NAME,
        deadline_ms: float | None = limits.DEFAULT_DEADLINE_MS,
        *,
        engine_name: str = UNNAMED,
    ) -> "Client":
        """Attach to the daemon `name`, or raise `DaemonError`.

        A step waits at most `deadline_ms`, and drafts that are not there by then are empty. With
        None it waits for every draft, and raises `DaemonError` if the daemon is gone or stuck.
        The daemon's metrics count its steps under `engine_name`.
        """
        arguments.check_deadline(deadline_ms)
        check_namespace(engine_name, "engine_name")
        segment = Segment.attach(name)
        try:
            return cls(segment, deadline_ms, engine_name)
        except BaseException:
            segment.close()
            raise

    def open(
        self, prompt_tokens: Tokens, options: DraftOptions | None = None, *, borrow: bool = False
    ) -> int:
        """Start a request and return its handle, without waiting for the daemon.

        With `borrow`, a long prompt may be read in chunks during later steps, and not now. Its
        tokens must then stay as they are until the request is finished.
        """
        self._check_open()
        options = _DEFAULT_OPTIONS if options is None else options
        if not isinstance(options, DraftOptions):
            raise TypeError(f"options must be a DraftOptions, not {type(options).__name__}")
        # Refuse a huge prompt before reading it.
        arguments.check_history_len(operator.length_hint(prompt_tokens), "prompt_tokens")
        newest: Any = prompt_tokens
        missing_len = 0
        is_borrowed = borrow and _takes_chunks(options) and arguments.can_slice(newest)
        if is_borrowed and len(newest) > self._whole_len_max:
            missing_len = len(newest) - NEWEST_LEN
            newest = newest[missing_len:]
        handle = self._open(newest, options, missing_len)
        if handle < 0:
            raise self._explain(handle, "the prompt with its prediction")
        if missing_len:
            self._borrowed.add(handle, prompt_tokens)
        return handle

    def propose(self, requests: Sequence[int], new_tokens: TokenRows, k: int) -> Drafts:
        """Add each request's new tokens to its history, and draft up to `k` more.

        `new_tokens` is a list of lists or a 2-D integer array, and its rows may be padded with
        -1. If the arguments are refused, no history has changed.
        """
        packed = self._propose(self._address, requests, new_tokens, k)
        if packed is None:
            if self._caller.status != codes.QUEUED:
                self._queue_step_slowly(requests, new_tokens, k)
            packed = self._collect()
        drafts = _new_object(Drafts)  # A Python `__init__` would take a tenth of a small step.
        drafts._packed = packed
        return drafts

    def submit(self, requests: Sequence[int], new_tokens: TokenRows, k: int) -> None:
        """Start a step as `propose` does, without waiting for its drafts."""
        if self._queue_step(self._address, requests, new_tokens, k):
            self._queue_step_slowly(requests, new_tokens, k)
        self._attachment.drain()
        self._owes_collect = True

    def collect(self) -> Drafts:
        """Return the submitted step's drafts. The deadline excludes the time since `submit`."""
        self._owes_collect = False
        return Drafts(self._collect())

    def finish(self, request: int) -> None:
        """End a request, and free what it holds here and in the daemon."""
        self._check_open()
        handle = arguments.as_int(request, "a request's handle")
        if not 0 < handle < 1 << 63 or self._attachment.queue_call(codes.FINISH_CALL, handle):
            raise _unknown_handle(handle)
        self._borrowed.prompts.pop(handle, None)

    def close(self) -> None:
        """End every request and detach. It waits up to 1 s for responses to be stored."""
        self._close()
        self._borrowed.prompts.clear()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _open(self, prompt: Any, options: DraftOptions, missing_len: int, resumed: int = 0) -> int:
        # To the drafter a prediction is earlier text, fenced off by tokens that no draft holds.
        fenced = [PADDING, *options.prediction, PADDING] if options.prediction else []
        traits, end_tokens, end_len = DRAFTERS[options.drafter], [], 0
        if isinstance(options, EngineOptions):
            end_tokens, end_len = list(options.end_tokens), options.end_len or TOKEN_MAX
        # The model gives an end token itself, as the one that follows a draft.
        token_sets = list(options.stop_tokens), [*options.banned_tokens, *end_tokens], end_tokens
        serial, began_ms = next(_serials), 0
        if options.namespace:
            began_ms = time.time_ns() // 1_000_000
            self._attachment.watch_unacked()
        encoded_options = encode_options(options, self._origin + serial, began_ms)
        draft_len_max = options.max_draft_tokens
        template = Request(
            missing_len=missing_len,
            prediction_len=len(fenced),
            max_model_len=len(fenced) + (options.max_model_len or TOKEN_MAX),
            end_len=len(fenced) + end_len if end_len else 0,
            vocab_size=options.vocab_size or TOKEN_MAX + 1,
            draft_len_max=DRAFT_LEN_MAX if draft_len_max is None else draft_len_max,
            load=load_of(options.drafter, options.tree),
            wants_trees=options.tree,
            takes_chunks=_takes_chunks(options),
            shares=options.namespace is not None,
        )
        sections = BRANCHED if options.tree else SCORED if traits.gives_confidences else PLAIN
        entry, address = self._attachment.entries.queue_open, ctypes.addressof(template)

        def queue(tokens: Any) -> int:
            parts = [fenced, tokens, *token_sets, encoded_options]
            return self._attachment.call(entry, serial, resumed, address, parts, sections)

        return queue_prompt(queue, prompt)

    def _queue_step_slowly(self, requests: Any, new_tokens: Any, k: Any) -> None:
        """Queue a step that compiled code refused: convert its arguments, or raise the error."""
        self._check_open()
        if self._owes_collect:
            self._owes_collect = False  # An exception may have kept the caller from collecting.
            raise RuntimeError(
                "the last step was submitted and not collected: call collect(), or try again to "
                "drop its drafts"
            )
        if self._caller.has_step:
            self._attachment.queue_call(codes.ABANDON_CALL)
            self._await_drafts()
        k = arguments.as_int_in_range(k, "k", 0, DRAFT_LEN_MAX)
        listed = arguments.as_list(requests, "requests")
        handles = [arguments.as_int(handle, "a request's handle") for handle in listed]
        rows = arguments.as_new_tokens(new_tokens, len(handles))
        status = self._attachment.call(self._queue_step, handles, rows, k)
        row = self._caller.refused_row
        if status in (codes.UNKNOWN_HANDLE, codes.UNCOMMON_FORM):  # The latter is a huge handle.
            raise _unknown_handle(handles[row])
        if status == codes.REPEATED_HANDLE:
            raise ValueError(f"request {handles[row]} is in the batch twice")
        if status != codes.QUEUED:
            raise self._explain(status, f"new_tokens[{row}]")

    def _await_drafts(self) -> bytearray:
        while (packed := self._run(self._address, True)) is None:
            self._check_open()
            if not self._caller.has_step:
                raise RuntimeError("there is no step to collect: call submit() first")
        return packed

    def _collect(self) -> bytearray:
        attachment, step = self._attachment, self._step
        packed = self._await_drafts()
        if self._caller.has_borrowed:
            self._borrowed.read_more()
        self._report(step)
        if not (step.rows_missed or step.checks_daemon):
            return packed
        is_alive = attachment.is_daemon_alive()
        has_moved = not is_alive and attachment.try_reattach()
        if not (self._is_blocking and step.rows_missed):
            return packed
        if has_moved:  # Ask the new daemon for the drafts that its predecessor took with it.
            handles = [row.handle for row in step.rows[: step.batch]]
            if not attachment.call(self._queue_step, handles, [[]] * len(handles), step.k):
                return self._collect()
        self._give_up(is_alive)
        return packed

    def _give_up(self, is_alive: bool) -> None:
        fault = f"gave no draft in {BLOCKING_TIMEOUT_S} s" if is_alive else "is gone"
        raise DaemonError(f"daemon {self._attachment.name!r} {fault}")

    def _report(self, step: "Step | AsyncStep") -> None:
        name = self._attachment.name
        if step.workers_wanted:
            self._logger.warning(
                "daemon %r is overloaded, so drafts are hurried or shed in turns. %d requests per "
                "step need about %d workers, each with a core, or a longer deadline",
                *(name, step.batch, step.workers_wanted),
            )
        if step.rows_refused:
            self._logger.error("no memory for the histories of %d request(s)", step.rows_refused)
        if (late := step.late_workers) and self._attachment.is_daemon_alive():
            workers = ", ".join(f"worker {n}" for n in range(limits.WORKERS_MAX) if late >> n & 1)
            self._logger.warning("%s of daemon %r missed the deadline", workers, name)

    def _explain(self, status: int, what: str) -> Exception:
        self._check_open()
        match status:
            case codes.OUT_OF_SLOTS:
                return ValueError(f"this client has {limits.REQUESTS_MAX} open requests, its limit")
            case codes.TOKEN_AFTER_PADDING:
                return ValueError(f"{what} has a token after -1, which pads a row's end")
            case codes.HISTORY_TOO_LONG:
                limit = limits.HISTORY_LEN_MAX
                return ValueError(f"{what} would take its history past {limit} tokens, the limit")
        return MemoryError(f"no memory for {what}")

    def _check_open(self) -> None:
        if self._caller.is_closed:
            raise RuntimeError("this client is closed, or was inherited through a fork")


def _takes_chunks(options: DraftOptions) -> bool:
    """Return whether the history may go newest first. A prediction at its start can't wait."""
    return DRAFTERS[options.drafter].takes_chunks and not options.prediction


def _unknown_handle(handle: int) -> ValueError:
    return ValueError(f"{handle} is not an open request of this client: finished, or never opened")
