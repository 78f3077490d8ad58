"""Put a streamed response together again."""

import json
import re
from typing import Any, Final

from ngramd.cli.logs.fields import Fields
from ngramd.cli.logs.values import embedded

_EVENTS: Final = re.compile(
    r'\s*(event: ?\S+\s+)?data: ?\{.*"(choices|candidates|message_start|response\.created)"'
)
_EVENT: Final = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
_GROWING: Final = re.compile("text|content|reasoning(_content)?|thinking|arguments|partial_json")
_INDEXED: Final = ("choices", "candidates", "tool_calls", "content", "parts")


def unstreamed(value: Any) -> Any:
    """The body that a list of chunks or the text of their events stands for, or else `value`."""
    is_events = isinstance(value, str) and _EVENTS.match(value)
    chunks = list(map(json.loads, _EVENT.findall(value))) if is_events else embedded(value)
    first = Fields(chunks[0] if isinstance(chunks, list) and chunks else None)
    if first["type"] == "response.created":  # The Responses API ends with the whole.
        return Fields(chunks[-1])["response"]
    if first["type"] == "message_start":  # Anthropic's.
        events = (event for event in map(Fields, chunks) if "index" in event)
        blocks = [
            {"index": one["index"], **(one.first("content_block", "delta") or {})} for one in events
        ]
        return {"type": "message", "role": "assistant", "content": _join_field("content", [blocks])}
    return _join(chunks) if first.has_any(("choices", "candidates")) else value


def _join(chunks: list[Any]) -> dict[str, Any]:
    if not all(isinstance(chunk, dict) for chunk in chunks):
        raise ValueError("each chunk of a streamed response must be an object")
    pieces: dict[str, list[Any]] = {}
    for key, value in (item for chunk in chunks for item in chunk.items() if item[1] is not None):
        pieces.setdefault("message" if key == "delta" else key, []).append(value)
    return {key: _join_field(key, values) for key, values in pieces.items()}


def _join_field(key: str, values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds == {dict}:
        return _join(values)
    if kinds == {str} and _GROWING.fullmatch(key):
        return "".join(values)
    if kinds != {list} or key not in (*_INDEXED, "token_ids"):
        return values[0]
    items, by_index = [item for items in values for item in items], dict[str, list[Any]]()
    for number, item in enumerate(() if key == "token_ids" else items):
        fields = Fields(item)
        index = fields.first("index", "thought") if key != "parts" or "text" in fields else number
        by_index.setdefault(str(index), []).append(item)
    return items if key == "token_ids" else list(map(_join, by_index.values()))
