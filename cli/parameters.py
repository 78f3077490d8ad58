"""Parameters that several commands take."""

from typing import Final

import click

from ngramd.shm.limits import DRAFT_LEN_MAX, LOOKUP_LEN_MAX, WORKERS_MAX
from ngramd.shm.segment import check_name

DEFAULT_K: Final = 8

K: Final = click.IntRange(1, DRAFT_LEN_MAX)
LOOKUP_LEN: Final = click.IntRange(1, LOOKUP_LEN_MAX)
WORKERS: Final = click.IntRange(1, WORKERS_MAX)

json_option: Final = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def validate_name(
    _context: click.Context, _option: click.Parameter, name: str | None
) -> str | None:
    try:
        if name is not None:
            check_name(name)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return name
