"""Look after the corpus for the supervisor: load it, save it, and answer `ngramd corpus`.

Each job runs in a process of its own, at a low priority, so that it stalls neither a step nor the
supervisor. Jobs run one at a time, so a save cannot bring back what was forgotten meanwhile.
"""

import functools
import json
import os
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

from ngramd.daemon.corpus.contents import Contents, erase_namespace, read_contents
from ngramd.daemon.corpus.layout import CorpusMemory
from ngramd.daemon.corpus.snapshot import encode
from ngramd.daemon.corpus.state_dir import StateDir
from ngramd.daemon.supervisor.children import fork_child
from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.status import count_stored_tokens
from ngramd.shm.client.client import Client
from ngramd.shm.client.warming import store_responses
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import logger
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment

_JOB_NICENESS: Final = 10


class CorpusJobs:
    def __init__(self, config: DaemonConfig, segment: Segment) -> None:
        self._segment = segment
        self._state_dir = None if config.state_dir is None else StateDir(Path(config.state_dir))
        self._interval_s = config.snapshot_interval_s
        self._next_save_s = time.monotonic() + self._interval_s
        self._is_loaded = False  # Until it is, a save would replace the snapshot with less.
        self._saved_tokens: int | None = 0  # The count at the last save; None if it failed.
        self._served_serial = 0
        self._job_pid = 0
        self._job_serial: int | None = None
        self.corpus = CorpusMemory(config.corpus_bytes)
        segment.control.header.corpus_bytes = config.corpus_bytes

    def load(self) -> list[str]:
        """Call once the workers run. Return the warnings for whoever started the daemon."""
        found = self._state_dir.load() if self._state_dir else None
        if isinstance(found, Contents):
            with Client(Segment.attach(self._segment.name, ready=False), None) as client:
                sizes = store_responses(client, found.responses())
            logger.info("loaded %d responses of %d tokens from the snapshot", *sizes)
        self._is_loaded, self._saved_tokens = True, count_stored_tokens(self._segment)
        return [found] if isinstance(found, str) else []

    def tend(self) -> None:
        if self._job_pid:
            self._reap_job()
        if self._job_pid or not self._is_loaded:
            return
        if found := mailbox.find_command(self._segment, self._served_serial):
            self._served_serial = found[0]
            self._start_job(functools.partial(self._serve, *found), found[0])
        elif time.monotonic() >= self._next_save_s and self._needs_save():
            self._next_save_s = time.monotonic() + self._interval_s
            self._saved_tokens = count_stored_tokens(self._segment)
            self._start_job(self._save, None)

    def stop(self) -> None:
        """Call once the workers have ended."""
        if self._job_pid:
            os.kill(self._job_pid, signal.SIGKILL)
            os.waitpid(self._job_pid, 0)
            self._note_failure(None)
        if self._needs_save():
            self._save()

    def _needs_save(self) -> bool:
        is_changed = self._saved_tokens != count_stored_tokens(self._segment)
        return self._state_dir is not None and self._is_loaded and is_changed

    def _start_job(self, job: Callable[[], None], serial: int | None) -> None:
        def run() -> None:
            os.nice(_JOB_NICENESS)
            try:
                job()
            except (DaemonError, MemoryError, ValueError) as error:
                logger.error("%s", error)
                if serial is not None:
                    mailbox.refuse(self._segment, serial, str(error) or repr(error))
                raise SystemExit from None

        self._job_serial = serial
        try:
            self._job_pid = fork_child("a corpus job", run)
        except OSError as error:
            self._note_failure(f"fork fails: {error.strerror}")

    def _reap_job(self) -> None:
        pid, status = os.waitpid(self._job_pid, os.WNOHANG)
        if pid:
            self._job_pid = 0
            if os.WIFSIGNALED(status):
                self._note_failure(f"it ended with signal {os.WTERMSIG(status)}")
            elif status:
                self._note_failure(None)

    def _note_failure(self, cause: str | None) -> None:
        """`cause` is None if there is nothing more to tell."""
        self._saved_tokens = None
        if self._state_dir:
            self._state_dir.remove_partial_files()
        if cause is not None:
            logger.warning("a corpus job failed: %s", cause)
            if self._job_serial is not None:
                mailbox.refuse(self._segment, self._job_serial, f"the daemon's job failed: {cause}")

    def _save(self) -> None:
        if self._state_dir:
            self._state_dir.save(read_contents(self.corpus))

    def _serve(self, serial: int, command: bytes) -> None:
        pieces: Iterable[bytes | memoryview] = ()
        match json.loads(command):
            case {"action": "list"}:
                pieces = [json.dumps(read_contents(self.corpus).sizes()).encode()]
            case {"action": "export", "namespaces": list() | None as only}:
                pieces = encode(read_contents(self.corpus, only))
            case {"action": "forget", "namespace": str(namespace)}:
                erase_namespace(self.corpus, namespace)
                self._save()
            case _:
                raise DaemonError("the daemon does not know this command")
        mailbox.answer(self._segment, serial, pieces)
