"""List, export, import and forget what a running daemon's corpus holds."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ngramd.shm.namespaces import Forgotten, NamespaceInfo, check_namespace
from ngramd.shm.segment.mailbox import ANSWER_TIMEOUT_S, ask


class Imported(NamedTuple):
    responses: int
    tokens: int
    # These count the responses that were left out, by reason.
    present: int
    forgotten: int
    expired: int


def list_namespace_info(
    daemon_name: str, timeout_s: float = ANSWER_TIMEOUT_S
) -> list[NamespaceInfo]:
    return [NamespaceInfo(*row) for row in _call(daemon_name, {"action": "list"}, (), timeout_s)]


def export_corpus(daemon_name: str, namespaces: Sequence[str] | None = None) -> Iterator[bytes]:
    """Yield a snapshot in chunks, of the whole corpus or of these namespaces."""
    return ask(daemon_name, {"action": "export", "namespaces": namespaces, "uid": os.getuid()})


def check_pins(daemon_name: str, snapshot: Iterable[bytes]) -> None:
    """Raise `DaemonError` if there is no room to pin the snapshot's responses."""
    _call(daemon_name, {"action": "check_pins"}, snapshot)


def import_snapshot(
    daemon_name: str, snapshot: Iterable[bytes], *, pin: bool = False, restore: bool = False
) -> Imported:
    """Add a snapshot's responses to the corpus. With `restore`, add the forgotten ones too."""
    command = {"action": "import", "pin": pin, "restore": restore}
    return Imported(*_call(daemon_name, command, snapshot))


def forget_namespace(daemon_name: str, namespace: str, recursive: bool = False) -> Forgotten:
    """Erase a namespace. Return once it has left the daemon, its folder and its fleet's log."""
    check_namespace(namespace)
    command = {"action": "forget", "namespace": namespace, "recursive": recursive}
    return Forgotten(*_call(daemon_name, command))


def _call(
    daemon_name: str,
    command: dict[str, Any],
    data: Iterable[bytes] = (),
    timeout_s: float = ANSWER_TIMEOUT_S,
) -> Any:
    return json.loads(b"".join(ask(daemon_name, command | {"uid": os.getuid()}, data, timeout_s)))
