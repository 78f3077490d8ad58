"""Find the records in what a file holds: unbundle them, select from them, and gather messages."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any, Final

from ngramd.cli.logs import sglang
from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.fields import MESSAGES, FieldNames, Fields
from ngramd.cli.logs.messages import is_message
from ngramd.cli.logs.records import BadRecord, Record, Records
from ngramd.cli.logs.threads import split_threads
from ngramd.cli.logs.values import as_json

_BUNDLES: Final = ("data", "records", "rows", "items", "examples", "instances", "results", "logs")
_NO_MODEL: Final = "<synthetic>"  # Claude Code writes its own errors as this model's messages.


def gather(found: Iterable[Record | BadRecord], names: FieldNames) -> Records:
    """Yield whole records. A run of lone messages becomes the conversations that it holds."""

    def is_turn(one: Record | BadRecord) -> bool:
        return isinstance(one, Record) and not _is_whole(one.value, names) and is_message(one.value)

    if names.select:
        found, names = _select(found, names.select), dataclasses.replace(names, select=None)
    for are_turns, run in itertools.groupby(_traffic_in(found, names), is_turn):
        if are_turns:
            yield from split_threads(one for one in run if isinstance(one, Record))
        else:
            for one in run:
                yield from _unbundle(one, names) if isinstance(one, Record) else [one]


def _traffic_in(found: Iterable[Record | BadRecord], names: FieldNames) -> Records:
    """Drop the lines that no model saw or wrote, and make messages of an agent's own notes."""
    for one in found:
        if isinstance(one, BadRecord) or not isinstance(value := one.value, dict):
            yield one
        elif sglang.is_other_event(value) or value.get("model") == _NO_MODEL:
            continue
        elif _is_note(value, names):
            yield one._replace(value={"role": "user", "content": [{"type": value["role"]}]})
        else:
            yield one


def _is_note(value: dict[Any, Any], names: FieldNames) -> bool:
    """Return whether this has an agent's own role, such as "bashExecution", and no content."""
    role = value.get("role")
    is_own = isinstance(role, str) and bool(re.fullmatch(r"[a-z]+([A-Z][a-z]+)+", role))
    return is_own and not is_message(value) and not _is_whole(value, names)


def _is_whole(value: Any, names: FieldNames) -> bool:
    return isinstance(value, dict) and names.are_among([*value])


def _select(found: Iterable[Record | BadRecord], source: str) -> Records:
    try:
        program = import_extra("jq", "logs", "--select").compile(source)
    except ValueError as error:
        raise ReplayError(f"--select is not a jq program: {error}") from None
    for one in found:
        if isinstance(one, BadRecord):
            yield one
            continue
        try:
            # An array on one line is split into items, as one that spans lines already is.
            for item in one.value if isinstance(one.value, list) else [one.value]:
                values = program.input_text(as_json(item))
                kept = (value for value in values if value is not None)
                yield from (one._replace(value=value, source=item) for value in kept)
        except (ValueError, RecursionError) as error:
            yield BadRecord(one.location, f"--select fails: {str(error)[:300]}")


def _unbundle(record: Record, names: FieldNames) -> Records:
    """Yield the records in a value, which may be a list of them or a wrapper like {"data": []}."""
    items, fields = record.value, Fields(record.value)
    lists = [value for value in fields.record.values() if isinstance(value, list)]
    is_own = fields.has_any(MESSAGES) or _is_whole(items, names)
    items = lists[0] if fields.has_any(_BUNDLES) and len(lists) == 1 and not is_own else items
    if not isinstance(items, list):
        yield record
    elif _is_call(items):
        yield Record(record.location, {"request": items[0], "response": items[1]})
    else:
        inner = (Record(f"{record.location}: record {n}", one) for n, one in enumerate(items, 1))
        yield from gather(inner, names)


def _is_call(items: list[Any]) -> bool:
    """Return whether this is [request, response, metadata?] from OpenAI's parallel processor."""
    asks = [Fields(item).has_any(("messages", "prompt")) for item in items[:4]]
    is_pair = len(asks) in (2, 3) and asks[0] and not asks[1]
    return is_pair and (isinstance(items[1], list) or "choices" in Fields(items[1]))
