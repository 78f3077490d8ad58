"""Look after the corpus for the supervisor: load it, save it, and answer `ngramd corpus`.

Each job runs in a process of its own, so that it stalls neither a step nor the supervisor. Jobs run
one at a time, so a save cannot bring back what was forgotten meanwhile.
"""

import functools
import io
import json
import mmap
import os
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

from ngramd.daemon.corpus.contents import Contents, erase_namespace, read_contents
from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.corpus.snapshot import decode, encode
from ngramd.daemon.corpus.state_dir import StateDir
from ngramd.daemon.corpus.storing import compile_loader
from ngramd.daemon.supervisor.children import describe_end, fork_child
from ngramd.daemon.supervisor.progress import showing_progress
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.status import count_stored_tokens
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment

_JOB_NICENESS: Final = 10
_NOTE_BYTES: Final = 8192


class CorpusJobs:
    def __init__(self, config: DaemonConfig, segment: Segment) -> None:
        self._segment = segment
        self._state_dir = None if config.state_dir is None else StateDir(Path(config.state_dir))
        self._interval_s = config.snapshot_interval_s
        self._next_save_s = time.monotonic() + self._interval_s
        # Until it is, a save would replace the snapshot with less.
        self.is_loaded = self._state_dir is None
        self.warnings: list[str] = []  # Of the load, for whoever started the daemon.
        self._saved_tokens: int | None = 0  # The count at the last save; None if it failed.
        self._served_serial = 0
        self._job_pid = 0
        self._job_serial: int | None = None
        self._note = mmap.mmap(-1, _NOTE_BYTES)  # A job's warning, or why it failed.
        self.corpus = CorpusMemory(config.corpus_bytes)
        segment.control.header.corpus_bytes = config.corpus_bytes

    def tend(self) -> None:
        """Raises `DaemonError` if the snapshot cannot be loaded."""
        if self._job_pid:
            pid, status = os.waitpid(self._job_pid, os.WNOHANG)
            if pid:
                self._note_end(os.waitstatus_to_exitcode(status))
        if self._job_pid:
            return
        if not self.is_loaded:
            self._start_job(self._load, None)
        elif serial := mailbox.find_command(self._segment, self._served_serial):
            self._served_serial = serial
            self._start_job(functools.partial(self._serve, serial), serial)
        elif time.monotonic() >= self._next_save_s and self._needs_save():
            self._next_save_s = time.monotonic() + self._interval_s
            self._saved_tokens = count_stored_tokens(self._segment)
            self._start_job(self._save, None)

    def stop(self) -> None:
        """Call once the workers have ended."""
        if self._job_pid:
            os.kill(self._job_pid, signal.SIGKILL)  # noqa: TID251 - our child, not yet reaped.
            os.waitpid(self._job_pid, 0)
            self._forget_last_save()
        if self._needs_save():
            with showing_progress(self._segment):
                self._save()

    def _needs_save(self) -> bool:
        is_changed = self._saved_tokens != count_stored_tokens(self._segment)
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
            self.is_loaded, self._saved_tokens = True, count_stored_tokens(self._segment)
            self.warnings = [note] if note else []

    def _note_failure(self, cause: str) -> None:
        if not self.is_loaded:
            raise DaemonError(f"{cause}. The snapshot was not loaded, and is unharmed.")
        self._forget_last_save()
        logger.error("%s", cause)
        if self._job_serial is not None:
            mailbox.refuse(self._segment, self._job_serial, cause)

    def _forget_last_save(self) -> None:
        self._saved_tokens = None
        if self._state_dir:
            self._state_dir.remove_partial_files()

    def _load(self) -> str | None:
        found = self._state_dir.load() if self._state_dir else None
        if not isinstance(found, Contents):
            return found
        self._store(found)
        sizes = len(found.lengths), len(found.tokens)
        logger.info("loaded %d responses of %d tokens from the snapshot", *sizes)
        return None

    def _store(self, contents: Contents) -> None:
        compile_loader()(self.corpus, contents)  # The supervisor has compiled it.
        self._segment.control.header.loaded_tokens += len(contents.tokens)

    def _save(self) -> None:
        if self._state_dir:
            self._state_dir.save(read_contents(self.corpus))

    def _serve(self, serial: int) -> None:
        conversation = mailbox.Conversation(self._segment, serial)
        pieces: Iterable[bytes | memoryview] = ()
        command, data = conversation.read_command()
        match command:
            case {"action": "list"}:
                pieces = [json.dumps(read_contents(self.corpus).sizes()).encode()]
            case {"action": "export", "namespaces": list() | None as only}:
                pieces = encode(read_contents(self.corpus, only))
            case {"action": "import"}:
                self._store(decode(io.BytesIO(data)))
            case {"action": "forget", "namespace": str(namespace)}:
                erase_namespace(self.corpus, namespace)
                self._save()
            case _:
                raise DaemonError("the daemon does not know this command")
        conversation.answer(pieces)
