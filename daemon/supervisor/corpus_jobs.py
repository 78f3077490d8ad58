"""Maintain the corpus for the supervisor: sweep it, expire it, and schedule its jobs.

Each job runs in a process of its own, so that it stalls neither a step nor the supervisor. Jobs run
one at a time, so a save cannot bring back what was forgotten meanwhile. Commands take turns with
upkeep (saves and purges), so that neither starves the other.
"""

import contextlib
import functools
import mmap
import os
import signal
import time
from collections.abc import Callable
from typing import Final

from ngramd.daemon.corpus.deletion.memory import Expiry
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
_SWEEPING_S: Final = 0.05  # The sweep takes at most this much of each tick.
_GATHERING_S: Final = 0.005  # Gathering huge pages takes this much of each tick.
_RETRY_S: Final = 5.0  # Upkeep waits this long after a job has failed.
# A save for expiry alone writes the whole corpus, so it waits this multiple of a save's duration.
_EXPIRY_SAVE_SPACING: Final = 10
_EXPIRY_SAVE_INTERVAL_S_MAX: Final = 60.0


class CorpusJobs:
    def __init__(self, config: DaemonConfig, segment: Segment) -> None:
        self._segment = segment
        self._work = CorpusWork(config, segment)
        self.store, self._state_dir = self._work.store, self._work.state_dir
        self.corpus, self.deleter = self.store.corpus, self._work.deleter
        self._expiry = Expiry(self.store, segment) if config.retention_s else None
        self._interval_s = config.snapshot_interval_s
        self._next_save_s = time.monotonic() + self._interval_s
        self._next_retry_s = self._next_expiry_save_s = 0.0
        # Nothing is saved until the snapshot is loaded, or a partial corpus would replace it.
        self.is_loaded = self._state_dir is None
        self.warnings: list[str] = []  # The load's warnings, for whoever started the daemon.
        self._saved_changes: int | None = 0  # The count at the last save; None if it failed.
        self._served_serial = 0
        self._tried_forgets = 0  # The ledger's length when the last upkeep began.
        self._job_pid = 0
        self._job_serial: int | None = None  # The serial of the latest job's command, if any.
        self._save_began_s: float | None = None  # This is set while the job only writes files.
        self._is_cancelled = False
        self._note = mmap.mmap(-1, _NOTE_BYTES)  # A job leaves its warning or its error here.

    def poll(self) -> None:
        """Do one tick's work. Raise `DaemonError` if the snapshot cannot be loaded."""
        if self._job_pid:
            pid, status = os.waitpid(self._job_pid, os.WNOHANG)
            if pid:
                self._note_end(os.waitstatus_to_exitcode(status))
        if self._expiry and self.is_loaded:
            self._expiry.advance(is_being_read=self._job_pid != 0)
        if not self._job_pid:
            self._start_next_job()
        elif self._save_began_s is not None and self._is_forget_waiting():
            self._cancel_job()  # The forget would only have to write the snapshot again.
        self._sweep()
        self._work.show_figures()
        self._gather_pages()

    def stop(self) -> None:
        """Cancel any job and make the last save. Call this once the workers have ended."""
        if self._job_pid:
            self._cancel_job()
            os.waitpid(self._job_pid, 0)
            self._invalidate_last_save()
        self.store.audit_log.flush()
        if self._needs_save() or (self.is_loaded and self.deleter.needs_deletion()):
            with showing_progress(self._segment):
                self.deleter.save()

    def _start_next_job(self) -> None:
        if not self.is_loaded:
            self._start_job(self._work.load, None)
            return
        serial = mailbox.find_command(self._segment, self._served_serial)
        upkeep = self._find_upkeep()
        if serial and (not upkeep or self._job_serial is None or self._is_forget_command(serial)):
            self._served_serial = serial
            self._start_job(functools.partial(self._work.serve, serial), serial)
        elif upkeep:
            now_s = time.monotonic()
            self._next_save_s, self._saved_changes = now_s + self._interval_s, self._count_changes()
            self._save_began_s = None if self.deleter.needs_erasing() else now_s
            self._start_job(upkeep, None)

    def _find_upkeep(self) -> Callable[[], None] | None:
        """Return the purge or the save that is due, if one is."""
        now_s, deleter = time.monotonic(), self.deleter
        may_retry = now_s >= self._next_retry_s
        if self._has_new_forget() or (may_retry and deleter.needs_purge()):
            return deleter.purge
        if may_retry and now_s >= self._next_expiry_save_s and deleter.has_expired_files():
            return deleter.save
        if now_s >= self._next_save_s and self._needs_save():
            return deleter.save
        return None

    def _has_new_forget(self) -> bool:
        """Return whether the fleet has brought a forget that no job has tried to carry out."""
        ledger = self.store.ledger
        return self.deleter.needs_erasing() and self._tried_forgets < len(ledger.forgets)

    def _is_forget_command(self, serial: int) -> bool:
        return mailbox.peek_action(self._segment, serial) == "forget"

    def _is_forget_waiting(self) -> bool:
        serial = mailbox.find_command(self._segment, self._served_serial)
        return self._has_new_forget() or bool(serial and self._is_forget_command(serial))

    def _cancel_job(self) -> None:
        self._is_cancelled = True
        os.kill(self._job_pid, signal.SIGKILL)  # noqa: TID251 - our child, not yet reaped.

    def _sweep(self) -> None:
        control = self.corpus.control
        if (pid := control.lock_holder) and not _is_our_child(pid) and control.lock_holder == pid:
            control.lock_holder = 0  # That process was killed while it was sweeping.
        stop_s = time.monotonic() + _SWEEPING_S
        while self.corpus.is_used and self.store.editor.sweep() and time.monotonic() < stop_s:
            pass

    def _gather_pages(self) -> None:
        """Move the corpus to huge pages. No worker does, as Linux may have to compact memory."""
        corpus, stop_s = self.corpus, time.monotonic() + _GATHERING_S
        while corpus.is_used and time.monotonic() < stop_s and corpus.mapping.gather_page():
            pass

    def _count_changes(self) -> int:
        return count_stored_tokens(self._segment) + self.corpus.control.finishes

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
        if serial is None:
            self._tried_forgets = len(self.store.ledger.forgets)
        self._note[:] = bytes(_NOTE_BYTES)
        try:
            self._job_pid = fork_child("a corpus job", run)
        except OSError as error:
            self._save_began_s = None
            self._note_failure(f"a corpus job cannot start: {error.strerror}")

    def _note_end(self, exit_code: int) -> None:
        now_s, note = time.monotonic(), self._note[:].rstrip(b"\0").decode(errors="replace")
        self._job_pid = 0
        if self._is_cancelled:
            self._invalidate_last_save()
        elif exit_code:
            self._note_failure(note or f"a corpus job ended with {describe_end(exit_code)}")
        elif not self.is_loaded:
            self.is_loaded, self._saved_changes = True, self._count_changes()
            self.warnings = [note] if note else []
        elif self._save_began_s is not None:
            took_s = now_s - self._save_began_s
            pause_s = max(self.store.expiry_interval_s, took_s * _EXPIRY_SAVE_SPACING)
            self._next_expiry_save_s = now_s + min(pause_s, _EXPIRY_SAVE_INTERVAL_S_MAX)
        self._save_began_s, self._is_cancelled = None, False

    def _note_failure(self, cause: str) -> None:
        if not self.is_loaded:
            raise DaemonError(f"{cause}. The snapshot was not loaded, and is unharmed.")
        self._invalidate_last_save()
        self._next_retry_s = time.monotonic() + _RETRY_S
        logger.error("%s", cause)
        figures, serial = self._segment.control.corpus, self._job_serial
        if serial is None:
            figures.save_failures += 1
            figures.is_deletion_stuck = self.deleter.needs_deletion()
        else:
            mailbox.refuse(self._segment, serial, cause)

    def _invalidate_last_save(self) -> None:
        self._saved_changes = None
        if self._state_dir:
            with contextlib.suppress(DaemonError):  # The next save tries again, and reports it.
                self._state_dir.remove_partial_files()


def _is_our_child(pid: int) -> bool:
    """Return whether `pid` is a child of this process that has not been reaped."""
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
