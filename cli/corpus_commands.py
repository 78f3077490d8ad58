"""`ngramd corpus list`, `import`, `export` and `forget`."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Final

import click

from ngramd.cli.log_options import log_options, read_log, scope_to_log
from ngramd.cli.output import format_namespaces, note, progress_bar
from ngramd.cli.parameters import GivenPath, json_option, name_option, parse_namespace, parsed_by
from ngramd.integration.namespaces import DIGEST_LEN, SEPARATOR
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import (
    export_corpus,
    forget_namespace,
    import_snapshot,
    list_namespaces,
)

if TYPE_CHECKING:
    from ngramd.integration.replay.traces import Log

_BATCH_BYTES: Final = 16 << 20  # With the longest response on top, it fits one command.


@click.group()
def corpus() -> None:
    """Manage the responses that a running daemon drafts from."""


@corpus.command("list")
@name_option
@json_option
def list_command(name: str, as_json: bool) -> None:
    """Show each namespace, and how much of it the corpus holds."""
    sizes = list_namespaces(name)
    if as_json:
        click.echo(json.dumps([size._asdict() for size in sizes], indent=2))
    else:
        click.echo(format_namespaces(sizes))


@corpus.command("import")
@log_options
@name_option
@click.option(
    "--namespace",
    callback=parsed_by(parse_namespace),
    help="Where a log's responses go. A snapshot's keep their own.",
)
@click.option(
    "--unscoped",
    is_flag=True,
    help="Don't tie the namespace to the tokenizer, as the vLLM shims do. For your own Client.",
)
def import_command(log: "Log", name: str, namespace: str | None, unscoped: bool) -> None:
    """Add the responses of a log, or of a file from `export`. Prompts are not stored."""
    from ngramd.daemon.corpus.snapshot import is_snapshot

    read_status(name)  # Fail now if there is no daemon, and not after a long read.
    snapshots = [path for path in log.paths if is_snapshot(path)]
    if snapshots and (namespace is not None or len(snapshots) < len(log.paths)):
        raise click.UsageError("import snapshots with no log and no --namespace")
    if snapshots:
        _import_snapshots(name, snapshots)
    elif namespace is None:
        raise click.UsageError(f"{log.name} is not a snapshot, so it needs a --namespace")
    else:
        _import_log(name, log, namespace, unscoped)


@corpus.command()
@click.argument("path", metavar="FILE", type=GivenPath(dir_okay=False, path_type=Path))
@name_option
@click.option("--namespace", callback=parsed_by(parse_namespace), help="Export only this one.")
def export(path: Path, name: str, namespace: str | None) -> None:
    """Write the corpus as a snapshot, for `import` or a --state-dir."""
    from ngramd.daemon.corpus.snapshot import write_atomically

    if path.exists() and not path.is_file():
        raise click.BadParameter(f"{str(path)!a} is not a regular file", param_hint="FILE")
    only = None if namespace is None else _with_every_scope(name, namespace)
    if only == []:
        raise _no_such_namespace(namespace)
    try:
        write_atomically(Path(os.path.realpath(path)), export_corpus(name, only))
    except OSError as error:
        raise click.ClickException(f"cannot write {str(path)!a}: {error.strerror}") from None
    note(f"wrote {path.stat().st_size} bytes to {path}")


@corpus.command()
@click.argument("namespace", callback=parsed_by(parse_namespace))
@name_option
def forget(namespace: str, name: str) -> None:
    """Erase a namespace, under every tokenizer, from the corpus and its snapshot."""
    found = _with_every_scope(name, namespace)
    for scoped in found or [namespace]:  # The snapshot may hold what the corpus no longer does.
        forget_namespace(name, scoped)
    if not found:
        raise _no_such_namespace(namespace)
    for scoped in found:
        note(f"forgot {scoped!r}")


def _with_every_scope(name: str, namespace: str) -> list[str]:
    pattern = f"{re.escape(namespace)}({SEPARATOR}[0-9a-f]{{{DIGEST_LEN}}})?"
    names = (size.namespace for size in list_namespaces(name))
    return [found for found in names if re.fullmatch(pattern, found)]


def _no_such_namespace(namespace: str | None) -> click.ClickException:
    return click.ClickException(
        f"the corpus holds nothing of {namespace!r}: see `ngramd corpus list`"
    )


def _import_snapshots(name: str, paths: Sequence[Path]) -> None:
    from ngramd.daemon.corpus.snapshot import SnapshotError, read_snapshot

    for path in paths:
        try:
            contents = read_snapshot(path)
        except SnapshotError as error:
            raise click.ClickException(f"{str(path)!a} is damaged: {error}") from None
        _store(name, contents.responses(), str(path))


def _import_log(name: str, log: "Log", namespace: str, unscoped: bool) -> None:
    with read_log(log) as spool:
        if not unscoped:
            namespace = scope_to_log(namespace, log)
        _store(name, ((namespace, request.response) for request in spool), f"into {namespace!r}")


def _store(name: str, responses: Iterable[tuple[str, Sequence[int]]], label: str) -> None:
    from ngramd.daemon.corpus.contents import Contents
    from ngramd.daemon.corpus.snapshot import encode

    count = tokens = 0
    with progress_bar(f"importing {label}", items=responses) as counted:
        rest = iter(counted)
        while len((batch := Contents.of(_take_batch(rest))).lengths):
            import_snapshot(name, b"".join(encode(batch)))
            count += len(batch.lengths)
            tokens += len(batch.tokens)
    click.echo(f"imported {count} responses of {tokens} tokens")


def _take_batch(
    responses: Iterator[tuple[str, Sequence[int]]],
) -> Iterator[tuple[str, Sequence[int]]]:
    size_bytes = 0
    for namespace, tokens in responses:
        yield namespace, tokens
        size_bytes += len(json.dumps(namespace)) + 10 + 4 * len(tokens)  # At most, in a snapshot.
        if size_bytes >= _BATCH_BYTES:
            return
