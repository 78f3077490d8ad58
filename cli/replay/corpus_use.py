"""Give a replay a namespace of its own."""

import contextlib
import secrets
from collections.abc import Iterator

from ngramd.shm import DaemonError


@contextlib.contextmanager
def fresh_namespace(daemon_name: str) -> Iterator[str]:
    """It is forgotten afterwards, so that a log's text does not stay in a daemon that goes on."""
    from ngramd.shm.admin.corpus import forget_namespace

    namespace = f"replay-{secrets.token_hex(8)}"
    try:
        yield namespace
    except BaseException:
        with contextlib.suppress(DaemonError):  # The first error is the one to report.
            forget_namespace(daemon_name, namespace, recursive=True)
        raise
    forget_namespace(daemon_name, namespace, recursive=True)
