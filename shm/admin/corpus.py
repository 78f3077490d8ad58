"""List, export, import and forget what a running daemon's corpus holds."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ngramd.shm.namespaces import check_namespace
from ngramd.shm.segment.mailbox import ask


class NamespaceSize(NamedTuple):
    namespace: str
    responses: int
    tokens: int


def list_namespaces(daemon_name: str) -> list[NamespaceSize]:
    answer = b"".join(ask(daemon_name, {"action": "list"}))
    return [NamespaceSize(*row) for row in json.loads(answer)]


def export_corpus(daemon_name: str, namespaces: Sequence[str] | None = None) -> Iterator[bytes]:
    """Yield a snapshot, of everything or of these namespaces, in parts."""
    return ask(daemon_name, {"action": "export", "namespaces": namespaces})


def import_snapshot(daemon_name: str, snapshot: bytes) -> None:
    """Return once its responses are in the corpus. It must fit a command."""
    b"".join(ask(daemon_name, {"action": "import"}, snapshot))


def forget_namespace(daemon_name: str, namespace: str) -> None:
    """Return once its responses have left the corpus, and the snapshot if there is one."""
    check_namespace(namespace)
    b"".join(ask(daemon_name, {"action": "forget", "namespace": namespace}))
