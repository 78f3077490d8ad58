"""`ngramd corpus list`, `import` and `export`."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ngramd.cli.commands import parameters
from ngramd.cli.commands.forget import forget, no_such_namespace
from ngramd.cli.commands.log_options import log_options, read_log, scope_to_log
from ngramd.cli.output import format_corpus, format_namespaces, note, progress_bar
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import (
    Imported,
    check_pins,
    export_corpus,
    import_snapshot,
    list_holdings,
)

if TYPE_CHECKING:
    from ngramd.cli.logs.recorded import RecordedRequest
    from ngramd.cli.logs.traces import Log


@click.group()
def corpus() -> None:
    """Manage the responses that a running daemon drafts from."""


@corpus.command("list")
@parameters.name_option
@parameters.json_option
def list_command(name: str, as_json: bool) -> None:
    """Show each namespace, and how much of it the corpus holds."""
    holdings = list_holdings(name)
    if as_json:
        click.echo(json.dumps([holding._asdict() for holding in holdings], indent=2))
    elif holdings:
        click.echo(f"{format_namespaces(holdings)}\n\n{format_corpus(read_status(name))}")
    else:
        click.echo("the corpus is empty")


@corpus.command("import")
@log_options
@parameters.name_option
@click.option(
    "--namespace",
    callback=parameters.parsed_by(parameters.parse_namespace),
    help="Where a log's responses go. A snapshot's keep their own.",
)
@click.option(
    "--unscoped",
    is_flag=True,
    help="Don't tie the namespace to the tokenizer, as the vLLM adapters do. For your own Client.",
)
@click.option("--pin", is_flag=True, help="Keep these responses until they are forgotten.")
@click.option("--restore", is_flag=True, help="Bring back what a snapshot has that was forgotten.")
def import_command(
    log: "Log", name: str, namespace: str | None, unscoped: bool, pin: bool, restore: bool
) -> None:
    """Add the responses of a log, or of a file from `export`. Prompts are not stored."""
    from ngramd.daemon.corpus.persistence.snapshot import is_snapshot

    read_status(name)  # Fail now if there is no daemon, and not after a long read.
    snapshots = [path for path in log.paths if is_snapshot(path)]
    if snapshots and (namespace is not None or len(snapshots) < len(log.paths)):
        raise click.UsageError("import snapshots with no log and no --namespace")
    if snapshots:
        context = click.get_current_context()
        parameters.warn_unused(
            context.params.keys() - {"paths", "name", "pin", "restore"}, "it is for logs"
        )
        _import_snapshots(name, snapshots, pin, restore)
    elif namespace is None:
        raise click.UsageError(f"{log.name} is not a snapshot, so it needs a --namespace")
    else:
        parameters.warn_unused(["restore"], "a log is imported whatever was forgotten")
        _import_log(name, log, namespace, unscoped, pin)


@corpus.command()
@click.argument("path", metavar="FILE", type=parameters.GivenPath(dir_okay=False, path_type=Path))
@parameters.name_option
@click.option(
    "--namespace",
    callback=parameters.parsed_by(parameters.parse_namespace),
    help="Export only what `forget` of this name would erase.",
)
@click.option("--recursive", is_flag=True, help="Also those below it, such as NAMESPACE/ada.")
def export(path: Path, name: str, namespace: str | None, recursive: bool) -> None:
    """Write the corpus as a snapshot, for `import` or a --state-dir."""
    from ngramd.daemon.corpus.deletion.coverage import nearest_names
    from ngramd.daemon.corpus.deletion.ledger import Forgetting
    from ngramd.daemon.corpus.persistence.snapshot import write_atomically

    if path.exists() and not path.is_file():
        raise click.BadParameter(f"{str(path)!a} is not a regular file", param_hint="FILE")
    parameters.warn_unused(["recursive"] * (namespace is None), "there is no --namespace")
    only = None
    if namespace is not None:
        held = [size.namespace for size in list_holdings(name)]
        if not (only := list(filter(Forgetting(namespace, recursive, 0).covers, held))):
            raise no_such_namespace(namespace, nearest_names(namespace, held))
    try:
        write_atomically(Path(os.path.realpath(path)), export_corpus(name, only))
    except OSError as error:
        raise click.ClickException(f"cannot write {str(path)!a}: {error.strerror}") from None
    note(f"wrote {path.stat().st_size} bytes to {path}")


corpus.add_command(forget)


def _import_snapshots(name: str, paths: Sequence[Path], pin: bool, restore: bool) -> None:
    from ngramd.daemon.corpus.persistence.snapshot import encode, open_snapshot
    from ngramd.daemon.corpus.store.batch import SnapshotError

    with contextlib.ExitStack() as files:
        snapshots = []
        for path in paths:
            try:
                snapshots.append(files.enter_context(open_snapshot(path)))
            except SnapshotError as error:
                raise click.ClickException(f"{str(path)!a} is damaged: {error}") from None
        if pin:
            check_pins(name, encode(batch for one in snapshots for batch in one.batches()))
        for path, snapshot in zip(paths, snapshots, strict=True):
            note(f"importing {path}")
            data, dated = encode(snapshot.batches()), snapshot.is_dated
            _report(import_snapshot(name, data, dated=dated, pin=pin, restore=restore))


def _import_log(name: str, log: "Log", namespace: str, unscoped: bool, pin: bool) -> None:
    from ngramd.daemon.corpus.persistence.snapshot import encode
    from ngramd.daemon.corpus.store.batch import identify, now_ms

    def encoded(requests: Iterable["RecordedRequest"]) -> Iterator[bytes]:
        return encode(identify(((scoped, one.prompt, one.response) for one in requests), now_ms()))

    with read_log(log, needs_text=not unscoped) as spool:
        scoped = namespace if unscoped else scope_to_log(namespace, log)
        if pin:
            check_pins(name, encoded(spool))
        with progress_bar(f"importing into {scoped!r}", items=spool) as requests:
            # To name the namespace is to ask for it back.
            imported = import_snapshot(name, encoded(requests), pin=pin, restore=True)
    _report(imported)


def _report(imported: Imported) -> None:
    click.echo(f"imported {imported.responses} responses of {imported.tokens} tokens")
    for count, reason in (
        (imported.present, "the corpus has already"),
        (imported.expired, "are older than the daemon's --retention"),
        (imported.forgotten, "have been forgotten since. --restore brings them back"),
    ):
        if count:
            note(f"left out {count} that {reason}")
