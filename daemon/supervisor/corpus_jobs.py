"""Look after the corpus for the supervisor: sweep it, and say when each of its jobs is to run.

Each job runs in a process of its own, so that it stalls neither a step nor the supervisor. Jobs run
one at a time, so a save cannot bring back what was forgotten meanwhile.
"""

import functools
import mmap
import os
import signal
import time
from collections.abc import Callable
from typing import Final

from ngramd.daemon.corpus.editing import Editor
from ngramd.daemon.supervisor.children import describe_end, fork_child
from ngramd.daemon.supervisor.corpus_work import CorpusWork
from ngramd.daemon.supervisor.progress import showing_progress
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.status import count_stored_tokens
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment

_JOB_NICENESS: Final = 10
_NOTE_BYTES: Final = 8192
_SWEEPING_S: Final = 0.05  # Of each tick, at most.
_RETRY_S: Final = 5.0  # After a purge has failed.
# What has expired is erased at most so often: a hundred times in the retention, within these.
_EXPIRY_INTERVALS_S: Final = (0.5, 60.0)


class CorpusJobs:
    def __init__(self, config: DaemonConfig, segment: Segment) -> None:
        self._segment = segment
        self._work = CorpusWork(config, segment)
        self.store, self._state_dir = self._work.store, self._work.state_dir
        self.corpus = self.store.corpus
        self._interval_s = config.snapshot_interval_s
        self._next_save_s = time.monotonic() + self._interval_s
        self._next_purge_s = self._next_expiry_s = 0.0
        # Until it is, a save would replace the snapshot with less.
        self.is_loaded = self._state_dir is None
        self.warnings: list[str] = []  # Of the load, for whoever started the daemon.
        self._saved_changes: int | None = 0  # The count at the last save; None if it failed.
        self._served_serial = 0
        self._job_pid = 0
        self._job_serial: int | None = None
        self._note = mmap.mmap(-1, _NOTE_BYTES)  # A job's warning, or why it failed.

    def tend(self) -> None:
        """Raises `DaemonError` if the snapshot cannot be loaded."""
        if self._job_pid:
            pid, status = os.waitpid(self._job_pid, os.WNOHANG)
            if pid:
                self._note_end(os.waitstatus_to_exitcode(status))
        if not self._job_pid:
            self._start_next_job()
        self._sweep()
        self._work.show_figures()

    def stop(self) -> None:
        """Call once the workers have ended."""
        if self._job_pid:
            os.kill(self._job_pid, signal.SIGKILL)  # noqa: TID251 - our child, not yet reaped.
            os.waitpid(self._job_pid, 0)
            self._forget_last_save()
        self.store.ledger.read_on()
        if self._needs_save() or (self.is_loaded and (self.owes_purge() or self._has_expired())):
            with showing_progress(self._segment):
                self._work.save()

    def owes_purge(self) -> bool:
        self.store.ledger.read_on()
        return self.corpus.header.purged_forgettings < len(self.store.ledger.forgettings)

    def _start_next_job(self) -> None:
        now_s = time.monotonic()
        if not self.is_loaded:
            self._start_job(self._work.load, None)
        elif self.owes_purge() and now_s >= self._next_purge_s:
            self._start_job(self._work.purge, None)
        elif self._has_expired() and now_s >= self._next_expiry_s:
            lowest_s, highest_s = _EXPIRY_INTERVALS_S
            interval_s = min(max((self.store.retention_s or 0) / 100, lowest_s), highest_s)
            self._next_expiry_s = now_s + interval_s
            self._start_job(self._work.purge, None)
        elif serial := mailbox.find_command(self._segment, self._served_serial):
            self._served_serial = serial
            self._start_job(functools.partial(self._work.serve, serial), serial)
        elif now_s >= self._next_save_s and self._needs_save():
            self._next_save_s = now_s + self._interval_s
            self._saved_changes = self._count_changes()
            self._start_job(self._work.save, None)

    def _sweep(self) -> None:
        header = self.corpus.header
        if (sweeper := header.sweeper) and not _is_our_child(sweeper) and header.sweeper == sweeper:
            header.sweeper = 0  # It was killed in its turn.
        stop_s = time.monotonic() + _SWEEPING_S
        while self.corpus.is_used and self._editor.sweep() and time.monotonic() < stop_s:
            pass

    @functools.cached_property
    def _editor(self) -> Editor:
        return Editor(self.corpus)

    def _has_expired(self) -> bool:
        return self.corpus.header.oldest_ms <= self.store.expired_until_ms()

    def _count_changes(self) -> int:
        return count_stored_tokens(self._segment) + self.corpus.header.finishes

    def _needs_save(self) -> bool:
        is_changed = self._saved_changes != self._count_changes()
        return self._state_dir is not None and self.is_loaded and is_changed

    def _start_job(self, job: Callable[[], str | None], serial: int | None) -> None:
        def write_note(text: str) -> None:
            note = text.encode(errors="backslashreplace")[:_NOTE_BYTES]
            self._note[: len(note)] = note

        def run() -> None:
            os.nice(_JOB_NICENESS if self.is_loaded else 0)
            try:
                with showing_progress(self._segment):
                    write_note(job() or "")
            except mailbox.CallerLeftError:
                pass
            except (DaemonError, MemoryError, ValueError) as error:
                write_note(str(error) or repr(error))
                raise SystemExit from None

        self._job_serial = serial
        self._note[:] = bytes(_NOTE_BYTES)
        try:
            self._job_pid = fork_child("a corpus job", run)
        except OSError as error:
            self._note_failure(f"a corpus job cannot start: {error.strerror}")

    def _note_end(self, exit_code: int) -> None:
        self._job_pid = 0
        note = self._note[:].rstrip(b"\0").decode(errors="replace")
        if exit_code:
            self._note_failure(note or f"a corpus job ended with {describe_end(exit_code)}")
        elif not self.is_loaded:
            self.is_loaded, self._saved_changes = True, self._count_changes()
            self.warnings = [note] if note else []

    def _note_failure(self, cause: str) -> None:
        if not self.is_loaded:
            raise DaemonError(f"{cause}. The snapshot was not loaded, and is unharmed.")
        self._forget_last_save()
        self._next_purge_s = time.monotonic() + _RETRY_S
        if self.store.retention_s:  # A purge may have lost track of the oldest response.
            self.corpus.header.oldest_ms = 0
        logger.error("%s", cause)
        self._segment.control.corpus.save_failures += self._job_serial is None
        if self._job_serial is not None:
            mailbox.refuse(self._segment, self._job_serial, cause)

    def _forget_last_save(self) -> None:
        self._saved_changes = None
        if self._state_dir:
            self._state_dir.remove_partial_files()


def _is_our_child(pid: int) -> bool:
    """One that has not been reaped."""
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
