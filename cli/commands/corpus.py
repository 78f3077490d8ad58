"""The commands `ngramd corpus list`, `import` and `export`."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ngramd.cli.commands import parameters
from ngramd.cli.commands.forget import forget, no_such_namespace
from ngramd.cli.commands.log_options import (
    log_options,
    read_log,
    scope_to_log,
    warn_of_default_tokenizer,
)
from ngramd.cli.output import format_corpus, format_namespaces, note, progress_bar
from ngramd.shm.admin import corpus as admin
from ngramd.shm.admin.control import read_status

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
    namespaces = admin.list_namespace_info(name)
    if as_json:
        click.echo(json.dumps([one._asdict() for one in namespaces], indent=2))
    elif namespaces:
        click.echo(f"{format_namespaces(namespaces)}\n\n{format_corpus(read_status(name))}")
    else:
        click.echo("the corpus is empty")


@corpus.command("import")
@log_options
@parameters.name_option
@click.option(
    "--namespace",
    callback=parameters.valid_namespace,
    help="The namespace for a log's responses. A snapshot's responses keep their own.",
)
@click.option(
    "--unscoped",
    is_flag=True,
    help="Use the name as given, without the adapters' tokenizer scope. For your own Client.",
)
@click.option("--pin", is_flag=True, help="Keep these responses until they are forgotten.")
@click.option("--restore", is_flag=True, help="Also import a snapshot's forgotten responses.")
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
        log_flags = click.get_current_context().params.keys() - {"paths", "name", "pin", "restore"}
        parameters.warn_unused(log_flags, "it is for logs")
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
    callback=parameters.valid_namespace,
    help="Export only what `forget` of this name would erase.",
)
@click.option("--recursive", is_flag=True, help="Include nested names, such as NAMESPACE/ada.")
def export(path: Path, name: str, namespace: str | None, recursive: bool) -> None:
    """Write the corpus as a snapshot, for `import` or a --state-dir."""
    from ngramd.daemon.corpus.deletion.ledger import Forget, nearest_names
    from ngramd.daemon.corpus.persistence.snapshot import write_atomically

    if path.exists() and not path.is_file():
        raise click.BadParameter(f"{str(path)!a} is not a regular file", param_hint="FILE")
    parameters.warn_unused(["recursive"] * (namespace is None), "there is no --namespace")
    only = None
    if namespace is not None:
        held = [size.namespace for size in admin.list_namespace_info(name)]
        if not (only := list(filter(Forget(namespace, recursive, 0).covers, held))):
            raise no_such_namespace(namespace, nearest_names(namespace, held))
    try:
        write_atomically(Path(os.path.realpath(path)), admin.export_corpus(name, only))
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
            admin.check_pins(name, encode(batch for one in snapshots for batch in one.batches()))
        for path, snapshot in zip(paths, snapshots, strict=True):
            note(f"importing {path}")
            data = encode(snapshot.batches(), for_import=True)
            _report(admin.import_snapshot(name, data, pin=pin, restore=restore))


def _import_log(name: str, log: "Log", namespace: str, unscoped: bool, pin: bool) -> None:
    from ngramd.daemon.corpus.persistence.snapshot import encode
    from ngramd.daemon.corpus.store.batch import identify, now_ms

    def encoded(requests: Iterable["RecordedRequest"]) -> Iterator[bytes]:
        return encode(identify(((scoped, one.prompt, one.response) for one in requests), now_ms()))

    with read_log(log, needs_text=not unscoped) as spool:
        scoped = namespace if unscoped else scope_to_log(namespace, log)
        warn_of_default_tokenizer(log)
        if pin:
            admin.check_pins(name, encoded(spool))
        with progress_bar(f"importing into {scoped!r}", items=spool) as requests:
            # The user named this namespace, so an earlier forget of it does not apply.
            imported = admin.import_snapshot(name, encoded(requests), pin=pin, restore=True)
    _report(imported)


def _report(imported: admin.Imported) -> None:
    click.echo(f"imported {imported.responses} responses of {imported.tokens} tokens")
    for count, reason in (
        (imported.present, "the corpus has already"),
        (imported.expired, "are older than the daemon's --retention"),
        (imported.forgotten, "have been forgotten since. --restore brings them back"),
    ):
        if count:
            note(f"left out {count} that {reason}")
