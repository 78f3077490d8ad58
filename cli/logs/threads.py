"""Sort a transcript's messages into conversations: one for each session and each sub-agent."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple

from ngramd.cli.logs.fields import names_in, plain_name
from ngramd.cli.logs.messages import parse_message
from ngramd.cli.logs.records import Record

_SESSION: Final = names_in("session_id conversation_id thread_id chat_id")


class _Line(NamedTuple):
    """A message, and what it or the line that it was selected from says of its conversation."""

    record: Record
    session: str
    agent: str | None  # It is None for the main agent, and "" for a sub-agent with no id.
    uuid: str
    parent: str | None  # It is None if the line has no such field, and "" if that is null.
    is_summary: bool  # It replaced the earlier messages when the context was compacted.


def split_threads(records: Iterable[Record]) -> Iterator[Record]:
    """Yield each conversation as a list of messages, in the order in which they began."""
    lines = list(map(_read_line, records))
    has_links = any(line.parent for line in lines)
    threads: list[list[Record]] = []
    latest: dict[tuple[str, str | None], list[Record]] = {}
    by_uuid: dict[tuple[str | None, str | None], list[Record]] = {}
    session = next((line.session for line in lines if line.session), "")
    for line in lines:
        session = line.session or session
        # Parallel sub-agents may differ only in their links, and a resumed session gets a new id.
        thread = by_uuid.get((line.parent, line.agent)) or latest.get((session, line.agent))
        if thread is None or _starts_anew(line, thread[-1].value, has_links):
            threads.append(thread := [])
        thread.append(line.record)
        latest[session, line.agent] = thread
        if line.uuid:
            by_uuid[line.uuid, line.agent] = thread
    for thread in threads:
        yield Record(thread[0].location, [one.value for one in thread], source=thread[0].source)


def _read_line(record: Record) -> _Line:
    objects = (one for one in (record.value, record.source) if isinstance(one, dict))
    marks = {plain_name(key): value for one in objects for key, value in one.items()}

    def text(*names: str) -> str:
        values = (marks.get(plain_name(name)) for name in names)
        return next((str(value) for value in values if value not in (None, "")), "")

    is_sidechain = text("is_sidechain").lower() in ("true", "1")
    return _Line(
        record,
        text(*_SESSION),
        text("parent_tool_use_id") or (text("agent_id") if is_sidechain else None),
        text("uuid"),
        text("parent_uuid") if plain_name("parent_uuid") in marks else None,
        text("is_compact_summary").lower() in ("true", "1"),
    )


def _starts_anew(line: _Line, previous: Any, has_links: bool) -> bool:
    if line.is_summary:
        return True
    if has_links and line.parent is not None:
        return not line.parent and line.record.value.get("role") == "user"
    if line.agent == "":  # A sub-agent gets one task, so a user's turn after its answer is another.
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # These show up later.
            last, message = parse_message(previous), parse_message(line.record.value)
            return last.role == "assistant" and not last.tool_calls and message.role == "user"
    return False
