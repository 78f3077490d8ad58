"""Attach on TP rank 0, and keep the daemon's histories equal to the engine's, whatever it does.

A prompt goes to the client's `open` and a response to its `propose`, each token once: that is how
the daemon knows what may enter the corpus.
"""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Final

from ngramd.integration.core.engine import Engine, Sampling
from ngramd.integration.core.options import AdapterOptions
from ngramd.integration.core.request_options import RequestOptions
from ngramd.integration.distributed.broadcast import Ranks, RowDrafts
from ngramd.shm import DaemonError, DraftOptions
from ngramd.shm.options import DRAFTERS

_UNKNOWN_LEN: Final = sys.maxsize  # Longer than any history, so the request is started over.


@dataclass(slots=True)
class Batch:
    """This is a step's batch as the engine sees it. The first four fields have an item per row."""

    keys: list[Any]  # They identify the requests. The core keeps this list, so do not edit it.
    history_lens: list[int]  # These include the new tokens.
    new_counts: list[int]  # It is 0 during an unfinished prefill, which gets no draft.
    new_tokens: Any  # Each row is a list, or part of an array that is padded with -1.
    k: int
    read_history: Callable[[int, int], Any]  # Given (row, length), it returns an array of tokens.


class AdapterCore:
    """Every rank of the group builds one. Only one that `is_attached` may open or draft."""

    def __init__(self, engine: Engine, options: AdapterOptions, ranks: Ranks) -> None:
        self.is_attached = ranks.is_leader
        self.takes_chunks = DRAFTERS[options.draft.drafter].takes_chunks
        self._logger = engine.logger
        with contextlib.ExitStack() as resources:
            with ranks.shared_failure():
                if ranks.is_leader:
                    from ngramd.integration.core.attaching import attach  # It loads numba.

                    self._request_options = RequestOptions(options, engine)
                    self.client = attach(engine, options, resources)
            self._resources = resources.pop_all()
        # A dict for each field lets a step go through its rows without a loop in Python.
        self._handles: dict[Hashable, int] = {}  # A request that the client refused has none.
        self._options: dict[Hashable, DraftOptions] = {}
        self._history_lens: dict[Hashable, int] = {}
        # The last batch is cached, as it often repeats. Its lengths supersede `_history_lens`.
        self._batch_keys: list[Hashable] = []
        self._batch_handles: list[Any] = []
        self._batch_lens: list[Any] = []

    def is_open(self, key: Hashable) -> bool:
        return key in self._handles

    def is_idle(self) -> bool:
        return not self._handles

    def shares(self, key: Hashable) -> bool:
        """Return whether the request is open and its response goes into a namespace."""
        return key in self._handles and bool(self._options[key].namespace)

    def handles_of(self, keys: list[Any]) -> list[int]:
        """Return each request's handle in the client, or 0 if it is not open."""
        return list(map(self._handles.get, keys, itertools.repeat(0)))

    def open(
        self, key: Hashable, history: Any, prompt_len: int, sampling: Sampling | None, borrow: bool
    ) -> None:
        """Open a request. Call this before its first step, and whenever it gets a new prompt."""
        self._start(key, history, self._request_options.choose(sampling, prompt_len), borrow)

    def resume(self, key: Hashable, history: Any) -> None:
        """Give an open request its whole history again. This is for engines with async steps."""
        try:
            self.client.resume(self._handles[key], history, self._options[key])
        except BaseException:
            self.finish(key)
            raise

    def complete(self, key: Hashable, prompt_len: int, response: list[int]) -> None:
        """Store any last tokens of a response that no step has sent. Call this before `finish`."""
        if self.shares(key):
            with self.guard("ngramd could not store the end of a response"):
                self._enter_batch([])
                if missed := response[max(self._history_lens[key] - prompt_len, 0) :]:
                    self.client.propose([self._handles[key]], [missed], 0)

    def finish(self, key: Hashable) -> None:
        with self.guard("ngramd could not end a request"):
            self._enter_batch([])
            self._history_lens.pop(key, None)
            if key in self._handles:
                del self._options[key]
                self.client.finish(self._handles.pop(key))

    def finish_all(self) -> None:
        self._enter_batch([])
        for key in list(self._history_lens):
            self.finish(key)

    def close(self) -> None:
        self.is_attached = False
        self._handles.clear()  # A request may still end, and must not reach the closed client.
        with self.guard("ngramd could not detach"):
            self._resources.close()

    @contextlib.contextmanager
    def guard(self, message: str) -> Iterator[None]:
        """Log any exception with `message`. A lost draft only slows the engine; a raise ends it."""
        try:
            yield
        except Exception:
            self._logger.exception(message)

    def draft(self, batch: Batch) -> "RowDrafts | None":
        try:
            if batch.keys != self._batch_keys:
                self._enter_batch(batch.keys)
            old_lens = list(map(operator.sub, batch.history_lens, batch.new_counts))
            if old_lens != self._batch_lens:
                self._catch_up(batch, old_lens)
            self._batch_lens = batch.history_lens
            if all(self._batch_handles) and all(batch.new_counts):
                return None, self.client.propose(self._batch_handles, batch.new_tokens, batch.k)
            return self._draft_some_rows(batch)
        except DaemonError:  # The client has taken the tokens, and sends them when it can.
            raise
        except BaseException:  # After Ctrl-C too, the client may or may not have the tokens.
            self._enter_batch([])
            self._history_lens.update(dict.fromkeys(batch.keys, _UNKNOWN_LEN))
            raise

    def _start(self, key: Hashable, history: Any, options: DraftOptions, borrow: bool) -> None:
        """Start a request, or start it over. `borrow` is as for `Client.open`."""
        self.finish(key)
        try:
            self._handles[key] = self.client.open(history, options, borrow=borrow)
        except (ValueError, MemoryError) as error:
            self._logger.warning("ngramd will not draft for a request: %s", error)
        else:
            self._options[key] = options
        self._history_lens[key] = len(history)

    def _draft_some_rows(self, batch: Batch) -> "RowDrafts | None":
        handles, tokens = self._batch_handles, batch.new_tokens
        if not all(batch.new_counts):
            self.client.flush()
        rows = [row for row, count in enumerate(batch.new_counts) if count and handles[row]]
        if not rows:
            return None
        tokens = [tokens[row] for row in rows] if isinstance(tokens, list) else tokens[rows]
        return rows, self.client.propose([handles[row] for row in rows], tokens, batch.k)

    def _enter_batch(self, keys: list[Hashable]) -> None:
        self._history_lens.update(zip(self._batch_keys, self._batch_lens, strict=True))
        self._batch_keys = keys
        self._batch_handles = list(map(self._handles.get, keys))
        self._batch_lens = list(map(self._history_lens.get, keys))

    def _catch_up(self, batch: Batch, old_lens: list[int]) -> None:
        """Resync histories after the engine has skipped the proposer or taken tokens back."""
        self._enter_batch([])
        missed = {}
        for row, (key, old_len) in enumerate(zip(batch.keys, old_lens, strict=True)):
            if key not in self._handles:
                continue
            if self._history_lens[key] > old_len:
                self._start(key, batch.read_history(row, old_len), self._options[key], borrow=False)
            elif self._history_lens[key] < old_len:
                history = batch.read_history(row, old_len)
                missed[self._handles[key]] = history[self._history_lens[key] :].tolist()
                self._history_lens[key] = old_len
        self._enter_batch(batch.keys)
        if missed:
            self.client.propose(list(missed), list(missed.values()), 0)
