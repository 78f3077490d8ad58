"""Write the log of a daemon's processes to standard error or to its log file."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator

from ngramd.shm.admin.config import DaemonConfig
from ngramd.shm.admin.log_file import open_log_file
from ngramd.shm.errors import DaemonError
from ngramd.shm.log import events, logger


def log_to(descriptor: int | None, config: DaemonConfig) -> None:
    """Send this process's log, and its children's, to `descriptor` or else to `sys.stderr`."""
    handler: logging.Handler = logging.StreamHandler()
    if descriptor is not None:
        handler = _SharedFileHandler(descriptor, config.log_file, config.log_bytes_max)
    line_format = f"%(asctime)s ngramd[{config.name}]: %(message)s"
    logging.basicConfig(handlers=[handler], format=line_format)
    is_temporary = config.is_private and not (config.state_dir or config.fleet)  # As in `replay`.
    logger.setLevel(logging.WARNING if is_temporary else logging.INFO)


@contextlib.contextmanager
def logging_fatal_error() -> Iterator[None]:
    """Log the error that ends the daemon, bypassing the rate limit, and raise it again."""
    try:
        yield
    except DaemonError as error:
        events.error("exiting: %s", error)
        raise
    except Exception:
        events.exception("exiting on an unexpected error")
        raise


class _SharedFileHandler(logging.Handler):
    """Append to a file that forked processes share, and follow its path when it is rotated.

    The standard handlers do not fit. They rotate safely in one process only, and keep a line that
    a full disk refused in a buffer, which each fork would write again.
    """

    def __init__(self, descriptor: int, path: str | None, bytes_max: int | None) -> None:
        super().__init__()
        self._descriptor, self._path, self._bytes_max = descriptor, path, bytes_max
        self._lost_lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = f"{self.format(record)}\n"
        except Exception:
            self.handleError(record)
            return
        if self._lost_lines:  # The last of them may have been cut short.
            text = f"\n({self._lost_lines} line(s) could not be written)\n{text}"
        line, written = text.encode(errors="backslashreplace"), 0
        if self._path:
            with contextlib.suppress(OSError):  # The old file is better than none.
                self._follow(self._path)
                if self._bytes_max and os.fstat(self._descriptor).st_size >= self._bytes_max:
                    self._rotate(self._path)
        with contextlib.suppress(OSError):
            written = os.write(self._descriptor, line)
        self._lost_lines = 0 if written == len(line) else self._lost_lines + 1

    def _is_open(self, path: str) -> bool:
        try:
            return os.path.samestat(os.stat(path), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False

    def _follow(self, path: str) -> None:
        if not self._is_open(path):
            # Keep the descriptor's number: it may be standard error, where a crash is reported.
            os.dup2(reopened := open_log_file(path), self._descriptor)
            os.close(reopened)

    def _rotate(self, path: str) -> None:
        # Of the processes that find the file full, one renames it. The others do not wait.
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            if self._is_open(path):
                os.replace(path, f"{path}.1")
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        self._follow(path)
