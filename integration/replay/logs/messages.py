"""Parse the messages of a conversation, in OpenAI's form or ShareGPT's."""

import json
import re
import reprlib
import unicodedata
from typing import Any, Final

from ngramd.integration.replay.logs.exchanges import Message, ToolCall
from ngramd.integration.replay.logs.fields import Fields
from ngramd.integration.replay.logs.json_text import embedded_or_text, parse_embedded

_ROLE: Final = ("role", "from", "speaker")
_CONTENT: Final = ("content", "value", "text", "parts", "refusal")
_REASONING: Final = ("reasoningcontent", "reasoning", "thinking")
_CALLS: Final = ("toolcalls", "functioncall")
_CALLING_ROLES: Final = ("function_call", "tool_call")
_NOT_TEXT: Final = re.compile("image|audio|video|file|document|inline|redacted")
_ROLE_ALIASES: Final = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
}


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = Fields(value)
    return fields.has_any(_ROLE) and fields.has_any(_CONTENT + _REASONING + _CALLS)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def parse_messages(value: Any) -> list[Message]:
    messages = []
    for number, item in enumerate(as_list(value, "the messages"), start=1):
        try:
            messages.append(parse_message(item))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def parse_message(value: Any, default_role: str | None = None) -> Message:
    if not isinstance(value, dict) or not (default_role or is_message(value)):
        raise ValueError('each message must have a "role" and a "content", or "from" and "value"')
    fields = Fields(value)
    spelled = as_text(fields.first(_ROLE) or default_role, "the role")
    role = unicodedata.normalize("NFKC", spelled).strip().rstrip(".:").lower()
    content = fields.first(_CONTENT)
    if not role:
        raise ValueError("the role is empty")
    if role in _CALLING_ROLES:
        return Message("assistant", "", tool_calls=_parse_calls(content))
    text, thoughts, calls = _parse_content(content)
    return Message(
        _ROLE_ALIASES.get(role, role),
        text,
        as_text(fields.first(_REASONING), "the reasoning") or thoughts,
        _parse_calls(fields.first(_CALLS)) + calls,
        as_text(fields["tool_call_id"], "tool_call_id"),
    )


def as_text(value: Any, what: str) -> str:
    """A number is text too: a spreadsheet or a data frame makes one of the answer "42"."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{what} must be text, not {reprlib.repr(value)}")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{what} holds half of a surrogate pair") from None
    return "" if value != value else str(value)  # A data frame's empty cell is NaN.


def as_list(value: Any, what: str) -> list[Any]:
    if value is None or value == "":
        return []
    try:
        items = parse_embedded(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    if not isinstance(items, list):
        raise ValueError(f"{what} must be a list, not {reprlib.repr(value)}")
    return items


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _parse_content(content: Any) -> tuple[str, str, tuple[ToolCall, ...]]:
    """Return the text, the reasoning and the tool calls. Images and sound are left out."""
    if isinstance(content, dict):  # A tool's result.
        content = as_json(content)
    if not isinstance(content, list):
        return as_text(content, "the content"), "", ()
    texts: list[Any] = []
    thoughts: list[Any] = []
    calls: list[ToolCall] = []
    for part in content:
        fields = Fields(part if isinstance(part, dict) else {"text": part})
        kind, value = fields["type"], fields.first(("text", "value", "content", "refusal"))
        if kind in ("thinking", "reasoning"):
            thoughts.append(fields.first(_REASONING) or value)
        elif kind in ("tool_use", "tool_call"):
            calls += _parse_calls(value or part)
        elif kind == "tool_result":
            texts.append(_parse_content(value)[0])
        elif value is not None and not _NOT_TEXT.search(str(kind)):
            texts.append(value)
        elif "text" not in fields and not _NOT_TEXT.search(f"{kind} {fields.describe()}"):
            raise ValueError(f"a content part has no text: {reprlib.repr(part)}")
    return _join(texts), _join(thoughts), tuple(calls)


def _join(parts: list[Any]) -> str:
    return "\n".join(as_text(part, "a content part") for part in parts)  # As vLLM joins them.


def _parse_calls(value: Any) -> tuple[ToolCall, ...]:
    calls = embedded_or_text(value) or []
    return tuple(map(_parse_call, calls if isinstance(calls, list) else [calls]))


def _parse_call(value: Any) -> ToolCall:
    call = Fields(value if isinstance(value, dict) else {})
    inner = call.first(("function", "custom"))
    function = Fields(inner) if isinstance(inner, dict) else call
    if not function["name"]:
        raise ValueError(f"a tool call must have a name: {reprlib.repr(value)}")
    arguments = function.first(("arguments", "input", "parameters", "args")) or {}
    return ToolCall(
        as_text(function["name"], "a tool's name"),
        as_text(arguments if isinstance(arguments, str) else as_json(arguments), "a tool call"),
        as_text(call["id"], "a tool call's id"),
    )
