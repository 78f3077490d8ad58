"""`ngramd corpus list`, `import`, `export` and `forget`."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Final

import click

from ngramd.cli.log_options import log_options, read_log, scope_to_log
from ngramd.cli.output import format_corpus, format_namespaces, note, progress_bar
from ngramd.cli.parameters import (
    GivenPath,
    is_given,
    json_option,
    name_option,
    parse_namespace,
    parsed_by,
    warn_unused,
)
from ngramd.shm.admin.control import is_usable, read_status
from ngramd.shm.admin.corpus import (
    Imported,
    check_pins,
    export_corpus,
    forget_namespace,
    import_snapshot,
    list_holdings,
    list_namespaces,
)
from ngramd.shm.errors import NotRunningError
from ngramd.shm.namespaces import Forgotten, stem_of

if TYPE_CHECKING:
    from ngramd.integration.replay.recorded import RecordedRequest
    from ngramd.integration.replay.traces import Log

_NAMES_SHOWN: Final = 10


@click.group()
def corpus() -> None:
    """Manage the responses that a running daemon drafts from."""


@corpus.command("list")
@name_option
@json_option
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
@click.option("--pin", is_flag=True, help="Keep these responses until they are forgotten.")
@click.option("--restore", is_flag=True, help="Bring back what a snapshot has that was forgotten.")
def import_command(
    log: "Log", name: str, namespace: str | None, unscoped: bool, pin: bool, restore: bool
) -> None:
    """Add the responses of a log, or of a file from `export`. Prompts are not stored."""
    from ngramd.daemon.corpus.snapshot import is_snapshot

    read_status(name)  # Fail now if there is no daemon, and not after a long read.
    snapshots = [path for path in log.paths if is_snapshot(path)]
    if snapshots and (namespace is not None or len(snapshots) < len(log.paths)):
        raise click.UsageError("import snapshots with no log and no --namespace")
    if snapshots:
        context = click.get_current_context()
        warn_unused(context.params.keys() - {"paths", "name", "pin", "restore"}, "it is for logs")
        _import_snapshots(name, snapshots, pin, restore)
    elif namespace is None:
        raise click.UsageError(f"{log.name} is not a snapshot, so it needs a --namespace")
    else:
        warn_unused(["restore"], "a log is imported whatever was forgotten")
        _import_log(name, log, namespace, unscoped, pin)


@corpus.command()
@click.argument("path", metavar="FILE", type=GivenPath(dir_okay=False, path_type=Path))
@name_option
@click.option("--namespace", callback=parsed_by(parse_namespace), help="Export only this one.")
def export(path: Path, name: str, namespace: str | None) -> None:
    """Write the corpus as a snapshot, for `import` or a --state-dir."""
    from ngramd.daemon.corpus.forgetting import nearest_names
    from ngramd.daemon.corpus.snapshot import write_atomically

    if path.exists() and not path.is_file():
        raise click.BadParameter(f"{str(path)!a} is not a regular file", param_hint="FILE")
    only = None
    if namespace is not None:
        held = [size.namespace for size in list_namespaces(name)]
        if not (only := [one for one in held if namespace in (one, stem_of(one))]):
            raise _no_such_namespace(namespace, nearest_names(namespace, held))
    try:
        write_atomically(Path(os.path.realpath(path)), export_corpus(name, only))
    except OSError as error:
        raise click.ClickException(f"cannot write {str(path)!a}: {error.strerror}") from None
    note(f"wrote {path.stat().st_size} bytes to {path}")


@corpus.command()
@click.argument("namespace", callback=parsed_by(parse_namespace))
@name_option
@click.option("--recursive", is_flag=True, help="Also those below it, such as NAMESPACE/ada.")
@click.option(
    "--state-dir",
    type=GivenPath(path_type=Path),
    help="Erase it from this folder of a stopped daemon.",
)
def forget(namespace: str, name: str, recursive: bool, state_dir: Path | None) -> None:
    """Erase a namespace, under every tokenizer, from memory, the state folder and the fleet."""
    # A service's environment names its folder whether or not its daemon is running.
    if state_dir is None or (not is_given("state_dir", as_flag=True) and is_usable(name)):
        outcome = _forget_in_daemon(name, namespace, recursive)
    else:
        warn_unused(["name"], "it forgets in a folder")
        outcome = _forget_in_folder(state_dir, namespace, recursive)
    for warning in outcome.warnings:
        note(f"Warning: {warning}")
    for forgotten in outcome.namespaces:
        note(f"forgot {forgotten!r}")
    if outcome.related:
        hint = "" if recursive else " --recursive takes those below a name."
        note(f"These have a like name, and are kept: {_some(outcome.related)}.{hint}")
    if not outcome.namespaces:
        raise _no_such_namespace(namespace, outcome.nearest)


def _forget_in_daemon(name: str, namespace: str, recursive: bool) -> Forgotten:
    try:
        return forget_namespace(name, namespace, recursive)
    except NotRunningError as error:
        raise NotRunningError(f"{error} Or give a stopped daemon's --state-dir.") from None


def _forget_in_folder(folder: Path, namespace: str, recursive: bool) -> Forgotten:
    from ngramd.daemon.corpus.forgetting import forget_in_folder
    from ngramd.daemon.corpus.state_dir import FolderInUseError

    try:
        return forget_in_folder(folder, namespace, recursive)
    except FolderInUseError:
        raise click.UsageError(
            f"a running daemon keeps its state in {str(folder)!a}: give its --name, and no folder"
        ) from None


def _no_such_namespace(namespace: str, nearest: Sequence[str]) -> click.ClickException:
    advice = f"The nearest: {_some(nearest)}" if nearest else "See `ngramd corpus list`"
    return click.ClickException(f"the corpus holds nothing of {namespace!r}. {advice}.")


def _some(namespaces: Sequence[str]) -> str:
    rest = len(namespaces) - _NAMES_SHOWN
    return ", ".join(map(repr, namespaces[:_NAMES_SHOWN])) + f" and {rest} more" * (rest > 0)


def _import_snapshots(name: str, paths: Sequence[Path], pin: bool, restore: bool) -> None:
    from ngramd.daemon.corpus.batch import SnapshotError
    from ngramd.daemon.corpus.snapshot import encode, open_snapshot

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
    from ngramd.daemon.corpus.batch import identify
    from ngramd.daemon.corpus.forgetting import now_ms
    from ngramd.daemon.corpus.snapshot import encode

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
