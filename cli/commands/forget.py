"""The command `ngramd corpus forget`, for one daemon, all of a host's, or a state folder."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final

import click

from ngramd.cli.commands import parameters
from ngramd.cli.output import note, printable
from ngramd.shm.admin.corpus import forget_namespace
from ngramd.shm.admin.discovery import find_daemons
from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.namespaces import Forgotten

_NAMES_SHOWN: Final = 10


@click.command()
@click.argument("namespace", callback=parameters.valid_namespace)
@click.option(
    "--name",
    callback=parameters.valid_name,
    show_default="every daemon of `ngramd list`",
    help="Forget only in this daemon.",
)
@click.option("--recursive", is_flag=True, help="Include nested names, such as NAMESPACE/ada.")
@click.option(
    "--state-dir",
    type=parameters.GivenPath(path_type=Path),
    help="Erase the namespace from this state folder of a stopped daemon.",
)
def forget(namespace: str, name: str | None, recursive: bool, state_dir: Path | None) -> None:
    """Erase a namespace, under every tokenizer, from memory, state folders and fleets."""
    outcomes: dict[str, Forgotten] = {}
    failures: list[str] = []

    def attempt(target: str, erase: Callable[[str, bool], Forgotten | None]) -> None:
        try:
            if outcome := erase(namespace, recursive):
                outcomes[target] = outcome
        except DaemonError as error:
            failures.append(f"in {target}: {error}")

    asked: set[str] = set()
    if parameters.is_given("state_dir", as_flag=True):
        parameters.warn_unused(["name"], "it forgets in a folder")
    else:
        # An engine may move to a new daemon meanwhile, and take its responses there.
        while waiting := [
            one for one in find_daemons() if name in (None, one) and one not in asked
        ]:
            asked.add(waiting[0])
            attempt(f"daemon {waiting[0]!r}", functools.partial(_forget_in_daemon, waiting[0]))
    # A service's environment names its folder whether or not its daemon is running.
    if state_dir is not None and not (name and asked):
        attempt(f"{str(state_dir)!a}", functools.partial(_forget_in_folder, state_dir, bool(asked)))
    if not (outcomes or failures):
        missing = f"no daemon named {name!r} is running" if name else "no daemon is running"
        raise click.ClickException(
            f"{missing}. See `ngramd list`, or give a stopped daemon's --state-dir."
        )
    _report(outcomes, recursive, is_only_target=len(outcomes) + len(failures) == 1)
    if name and asked and (others := [one for one in find_daemons() if one != name]):
        note(f"These daemons were not asked: {_some(others)}. Leave out --name to reach them.")
    if failures:
        raise click.ClickException("\n".join(map(printable, failures)))
    if not any(outcome.namespaces for outcome in outcomes.values()):
        nearest = [one for outcome in outcomes.values() for one in outcome.nearest]
        raise no_such_namespace(namespace, list(dict.fromkeys(nearest)))


def no_such_namespace(namespace: str, nearest: Sequence[str]) -> click.ClickException:
    advice = f"The nearest: {_some(nearest)}" if nearest else "See `ngramd corpus list`"
    return click.ClickException(f"the corpus holds nothing of {namespace!r}. {advice}.")


def _forget_in_daemon(name: str, namespace: str, recursive: bool) -> Forgotten:
    try:
        return forget_namespace(name, namespace, recursive)
    except NotRunningError:
        raise DaemonError("it ended before it was asked. Run the command again.") from None


def _forget_in_folder(
    folder: Path, may_be_in_use: bool, namespace: str, recursive: bool
) -> Forgotten | None:
    """Forget in a state folder. Return None if it is in use by a daemon that was perhaps asked."""
    from ngramd.daemon.corpus.deletion.folder import forget_in_folder
    from ngramd.daemon.corpus.persistence.state_dir import FolderInUseError

    try:
        return forget_in_folder(folder, namespace, recursive)
    except FolderInUseError:
        if may_be_in_use:
            return None
        raise click.UsageError(
            f"a running daemon keeps its state in {str(folder)!a}: give its --name, and no folder"
        ) from None


def _report(outcomes: dict[str, Forgotten], recursive: bool, is_only_target: bool) -> None:
    for target, outcome in outcomes.items():
        for warning in outcome.warnings:
            note(f"Warning: {warning}")
        for forgotten in outcome.namespaces:
            note(f"forgot {forgotten!r}" + f" in {target}" * (not is_only_target))
    if related := sorted({one for outcome in outcomes.values() for one in outcome.related}):
        hint = "" if recursive else " --recursive takes those below a name."
        note(f"These have a similar name, and are kept: {_some(related)}.{hint}")


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + f" and {rest} more" * (rest > 0)
