"""The flags that several commands take, and the parsers of their values."""

import contextlib
import functools
import grp
import re
from collections.abc import Callable, Collection
from typing import Any, Final, TypeAlias

import click
from click.core import ParameterSource

from ngramd.shm.limits import CORPUS_BYTES_MAX, DRAFT_LEN_MAX, RETENTION_S_MAX, WORKERS_MAX
from ngramd.shm.namespaces import check_namespace
from ngramd.shm.segment.file import check_name
from ngramd.shm.segment.mapping import DEFAULT_NAME

Command: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Command], Command]

DEFAULT_K: Final = 8
UNIT_SECONDS: Final = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SIZE_BYTES_MIN: Final = 1 << 20
_SIZE_BYTES_MAX: Final = 1 << 50

K: Final = click.IntRange(1, DRAFT_LEN_MAX)
WORKERS: Final = click.IntRange(1, WORKERS_MAX)

json_option: Final = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class GivenPath(click.Path):
    """A path that is not empty. An unset variable expands to "", which would mean this folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("the path is empty", param, ctx)
        return super().convert(value, param, ctx)


def parsed_by(parse: Callable[[str], object]) -> Callable[[object, object, str | None], object]:
    """Return a click callback that reports the parser's `ValueError` against the option.

    If `parse` only checks the text and returns None, the option's value is the text.
    """

    def callback(_context: object, _option: object, text: str | None) -> object:
        try:
            value = None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
        return text if value is None else value

    return callback


def stacked(*parameters: Decorator) -> Decorator:
    """Combine several parameter decorators into one."""
    return lambda command: functools.reduce(
        lambda so_far, add: add(so_far), parameters[::-1], command
    )


def is_given(name: str, as_flag: bool = False) -> bool:
    """Return whether the user set an option. With `as_flag`, its variable does not count."""
    source = click.get_current_context().get_parameter_source(name)
    return source is ParameterSource.COMMANDLINE or (
        source is ParameterSource.ENVIRONMENT and not as_flag
    )


def warn_unused(names: Collection[str], reason: str) -> None:
    """Warn if any of these options is given as a flag. A variable may be for another command."""
    for option in click.get_current_context().command.params:
        if option.name in names and is_given(str(option.name), as_flag=True):
            click.echo(f"Warning: {option.opts[0]} has no effect: {reason}", err=True)


def number_from(lowest: float, highest: float, default: str) -> dict[str, Any]:
    """Return the arguments of an option that takes a number. `click.FloatRange` accepts NaN."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= float(text) <= highest:
                return float(text)
        raise ValueError(f"{text[:40]!a} is not a number from {lowest} to {highest}")

    return {"type": str, "metavar": "NUMBER", "default": default, "callback": parsed_by(parse)}


def parse_size(text: str) -> int:
    """Return a size in bytes. As in Kubernetes, G is a power of 1000 and Gi one of 1024."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise ValueError(f"{text[:40]!a} is not a size such as 512MiB or 4GB")
    number, unit, is_binary = match.groups()
    size_bytes = int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(unit or " "))
    if not _SIZE_BYTES_MIN <= size_bytes <= _SIZE_BYTES_MAX:
        raise ValueError(f"{text!a} is not from 1MiB to 1024TiB")
    return size_bytes


def parse_corpus_size(text: str) -> int:
    if (size_bytes := parse_size(text)) > CORPUS_BYTES_MAX:
        raise ValueError(f"{text!a} is above {CORPUS_BYTES_MAX >> 30}GiB, a corpus's limit")
    return size_bytes


def parse_duration(text: str) -> int:
    """Return a duration in seconds. A capital M is refused, as it may mean months."""
    part = r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdwSHDW]) ?"
    if not re.fullmatch(f"(?:{part}){{1,5}}", text.strip()):
        raise ValueError(f"{text[:40]!a} is not a duration such as 90s, 30m, 12h, 7d or 1d12h")
    parts = re.findall(part, text)
    seconds = round(sum(float(number) * UNIT_SECONDS[unit.lower()] for number, unit in parts))
    if not 1 <= seconds <= RETENTION_S_MAX:
        raise ValueError(f"{text!a} is not from 1s to {RETENTION_S_MAX // UNIT_SECONDS['d']}d")
    return seconds


def parse_cpus(text: str) -> list[int]:
    cpus: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{text[:40]!a} is not a list of CPUs such as 0-3,8")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(cpus)


def parse_group(text: str) -> int:
    try:
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {text[:40]!a}") from None


valid_name: Final = parsed_by(check_name)
valid_namespace: Final = parsed_by(check_namespace)
name_option: Final = click.option(
    "--name", default=DEFAULT_NAME, callback=valid_name, help="The daemon's name."
)
