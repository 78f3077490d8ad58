"""Notes and progress, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any, Final

import click

_ITEMS_A_REDRAW: Final = 64
_BAR_CHARS: Final = 14  # With its label it must fit a line, or each redraw leaves one behind.


def printable(message: str) -> str:
    """A message may quote a file or its name, which must not steer the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in message
    )


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def progress_bar(label: str, length: int | None = None, items: Iterable[Any] | None = None) -> Any:
    """Give a `length` to update it, or `items` to iterate over it. Into a file, only the label."""
    return click.progressbar(
        items,
        length,
        printable(label),
        file=sys.stderr,
        width=_BAR_CHARS,
        show_pos=length is None,
        update_min_steps=1 if length else _ITEMS_A_REDRAW,
    )
