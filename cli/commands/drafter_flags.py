"""A flag for each option of each drafter."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from ngramd.shm.options import OWN_OPTIONS, Choice, Count, OptionKind, Switch

CommandT = TypeVar("CommandT", bound=Callable[..., None])


def click_type(kind: OptionKind) -> Any:
    match kind:
        case Count(highest):
            return click.IntRange(1, highest)
        case Choice(choices):
            return click.Choice(choices)
    return click.FloatRange(0, 1)


def drafter_flags(
    *, with_defaults: bool, type_of: Callable[[Any], Any] = click_type, hidden: Collection[str] = ()
) -> Callable[[CommandT], CommandT]:
    def add_flags(command: CommandT) -> CommandT:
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
