"""`ngramd engine`."""

import click

from ngramd.cli.commands.parameters import name_option, valid_namespace
from ngramd.cli.commands.status import naming_other_daemons
from ngramd.cli.output import printable
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.switches import Switch, describe, set_switch
from ngramd.shm.limits import DRAFT_LEN_MAX, MODES

_engine_argument = click.argument("engine_name", metavar="NAME", callback=valid_namespace)


@click.group()
def engine() -> None:
    """Switch the drafts of running engines, by the name that `ngramd status` shows."""


@engine.command("set")
@_engine_argument
@click.option(
    "--mode",
    type=click.Choice(MODES),
    required=True,
    allow_from_autoenv=False,
    help="With shadow, the engine gets no drafts, and the gain that they would give is estimated.",
)
@click.option(
    "--max-draft-tokens",
    type=click.IntRange(0, DRAFT_LEN_MAX),
    allow_from_autoenv=False,
    help="Draft at most this many tokens. By default the engine's own ceiling applies.",
)
@name_option
def set_command(engine_name: str, mode: str, max_draft_tokens: int | None, name: str) -> None:
    """Set the mode of every engine of this name on the daemon, including later ones."""
    _switch(name, engine_name, Switch(mode, max_draft_tokens))


@engine.command()
@_engine_argument
@name_option
def reset(engine_name: str, name: str) -> None:
    """Remove an engine's switch, so that its own `mode` option applies again."""
    _switch(name, engine_name, None)


def _switch(daemon: str, engine_name: str, switch: Switch | None) -> None:
    with naming_other_daemons():
        set_switch(daemon, engine_name, switch)
    status = read_status(daemon)
    attached = [client.engine for client in status.clients]
    count = attached.count(engine_name)
    click.echo(printable(f"{engine_name!r} is {describe(switch)}: {count} client(s) attached"))
    if attached and not count:
        others = ", ".join(map(repr, sorted(set(attached))))
        click.echo(printable(f"Warning: the attached engines are called {others}"), err=True)
    if switch and status.corpus.snapshot_age_s is None:
        click.echo("The daemon has no --state-dir, so this lasts only until it stops.", err=True)
