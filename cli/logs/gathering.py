"""Find the records in what a file holds: unbundle them, select from them, and gather messages."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, Final

from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.fields import MESSAGES, FieldNames, Fields
from ngramd.cli.logs.messages import is_message
from ngramd.cli.logs.records import BadRecord, Record, Records
from ngramd.cli.logs.values import as_json

_BUNDLES: Final = ("data", "records", "rows", "items", "examples", "instances", "results", "logs")


def gather(found: Iterable[Record | BadRecord], names: FieldNames) -> Records:
    """Yield whole records. A run of lone messages becomes one conversation."""

    def is_turn(one: Record | BadRecord) -> bool:
        return isinstance(one, Record) and not _is_whole(one.value, names) and is_message(one.value)

    if names.select:
        found, names = _select(found, names.select), dataclasses.replace(names, select=None)
    for are_turns, run in itertools.groupby(found, is_turn):
        if are_turns:
            first, *others = run
            assert isinstance(first, Record)
            yield Record(first.location, [one[1] for one in (first, *others)], source=first.source)
        else:
            for one in run:
                yield from _unbundle(one, names) if isinstance(one, Record) else [one]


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
