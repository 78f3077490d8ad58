"""Generate a command-line flag for each option of each drafter."""

from collections.abc import Callable, Collection
from typing import Any

import click

from ngramd.cli.commands.parameters import Command, Decorator
from ngramd.shm.options import OWN_OPTIONS, Choice, Count, OptionKind, Switch


def click_type(kind: OptionKind) -> Any:
    match kind:
        case Count(highest):
            return click.IntRange(1, highest)
        case Choice(choices):
            return click.Choice(choices)
    return click.FloatRange(0, 1)


def drafter_flags(
    *, with_defaults: bool, type_of: Callable[[Any], Any] = click_type, hidden: Collection[str] = ()
) -> Decorator:
    def add_flags(command: Command) -> Command:
        for name, option in reversed(OWN_OPTIONS.items()):
            is_switch = isinstance(option.kind, Switch)
            command = click.option(
                f"--{name.replace('_', '-')}",
                **{"is_flag": True} if is_switch else {"type": type_of(option.kind)},
                default=option.default if with_defaults else None,
                hidden=name in hidden,
                help=f"For {option.drafter}: {option.meaning}.",
            )(command)
        return command

    return add_flags
