"""Parse messages, as OpenAI, Anthropic, Gemini, OpenTelemetry and ShareGPT spell them."""

import contextlib
import re
import reprlib
import unicodedata
from typing import Any, Final

from ngramd.cli.logs.fields import Fields, names_in
from ngramd.cli.logs.records import Message, ToolCall
from ngramd.cli.logs.values import as_json, as_list, as_text, embedded

_ROLE: Final = names_in("role from speaker")
_CONTENT: Final = names_in("content value text parts refusal")
_REASONING: Final = names_in("reasoning_content reasoning thinking")
_CALLS: Final = names_in("tool_calls function_call")
_TYPED_ROLES: Final = ("human", "ai", "system", "tool")
# The Responses API lists items of these types beside messages.
_ITEM: Final = re.compile(r"reasoning|item_reference|mcp_\w+|\w+_(call|call_output)")
# These fields hold what the model wrote to a provider's built-in tool, whose call has no name.
_TOOL_INPUTS: Final = names_in("action operation code queries")
_SPELLED_PARTS: Final = re.compile(
    r"""\[\s*\{[^{}]*?["']type["']: ?["'](text|thinking|tool_use|tool_result|image|image_url)["']"""
)
_NOT_TEXT: Final = re.compile("image|audio|video|file|document|inline|redacted|blob|uri|signature")
_ROLE_ALIASES: Final = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
}


def is_message(value: Any) -> bool:
    fields = _fields_of(value)
    has_role = fields.has_any(_ROLE) or fields["type"] in _TYPED_ROLES or "parts" in fields
    return (has_role and fields.has_any(_CONTENT + _REASONING + _CALLS)) or _is_item(fields)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def is_addressed_to_a_model(value: Any) -> bool:
    """Return whether this is a chat with a model, and not, say, people's messages to sum up."""
    if not is_conversation(value):
        return False
    role = str(_fields_of(value[0]).first(*_ROLE) or "user").lower()
    return _ROLE_ALIASES.get(role, role) in ("system", "developer", "user", "assistant")


def parse_messages(value: Any) -> list[Message]:
    """Parse messages, joining a turn that comes as several items or as lines with one id."""
    messages: list[Message] = []
    before = Fields(None)
    for number, item in enumerate(as_list(value, "the messages"), start=1):
        try:
            message, fields = parse_message(item), Fields(item)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
        has_same_id = fields["id"] is not None and fields["id"] == before["id"]
        goes_on = _is_item(fields) or _is_item(before) or has_same_id
        if goes_on and messages and message.role == messages[-1].role == "assistant":
            message = messages.pop().joined(message)
        messages.append(message)
        before = fields
    return messages


def parse_message(value: Any, default_role: str | None = None) -> Message:
    if not isinstance(value, dict) or not (default_role or is_message(value)):
        raise ValueError('each message must have a "role" and a "content", or "from" and "value"')
    fields = _fields_of(value)
    if _is_item(fields):
        return _parse_part(value)
    typed = fields["type"] if fields["type"] in _TYPED_ROLES else None
    spelled = fields.first(*_ROLE) or typed or default_role or "user" * ("parts" in fields)
    role = unicodedata.normalize("NFKC", as_text(spelled, "the role")).strip().rstrip(".:").lower()
    role, content = _ROLE_ALIASES.get(role, role), fields.first(*_CONTENT)
    if not role:
        raise ValueError("the role is empty")
    if role in ("function_call", "tool_call"):
        return Message("assistant", "", tool_calls=_parse_calls(content))
    parts = parse_content(content, "tool" if role == "function" else role)
    reasoning = as_text(fields.first(*_REASONING), "the reasoning") or parts.reasoning
    calls = _parse_calls(fields.first(*_CALLS))
    calls += tuple(
        call for call in parts.tool_calls if not call.id or call.id not in [one.id for one in calls]
    )
    part_call_id = parts.tool_call_id if role == "tool" else ""
    call_id = as_text(fields["tool_call_id"], "tool_call_id") or part_call_id
    return Message(role, parts.content, reasoning, calls, call_id)


def parse_content(content: Any, role: str = "user") -> Message:
    """Parse a message's content, without images or sound. An object that is not text is JSON."""
    if role != "tool" and isinstance(content, str) and _SPELLED_PARTS.match(content):
        with contextlib.suppress(ValueError):  # The text may only look like a list of parts.
            return _join_parts(as_list(content, "the content"), role)
    if isinstance(content, dict):
        fields = Fields(content)
        inner = None if role == "tool" else fields.first("parts", "text", "answer", "content")
        texts = [
            key for key, one in content.items() if isinstance(one, str | list) and one != inner
        ]
        if inner is None or set(texts) - {"type", "role", "content_type", "thought", "reasoning"}:
            return Message("assistant", as_json(content))
        thought = as_text(fields.first("thought", "reasoning"), "the reasoning")
        return Message("assistant", "", thought).joined(parse_content(inner, role))
    if not isinstance(content, list):
        return Message("assistant", as_text(content, "the content"))
    return _join_parts(content, role)


def _join_parts(parts: list[Any], role: str) -> Message:
    found, is_cited = list(map(_parse_part, parts)), False
    if role == "assistant":
        found = [one for one in found if one.role != "tool"]  # The provider wrote those results.
        # Anthropic cuts a sentence at each citation.
        is_cited = any(isinstance(Fields(part)["citations"], list) for part in parts)
    return Message("assistant", "").joined(*found, separator="" if is_cited else "\n")


def _fields_of(value: Any) -> Fields:
    """Return a message's fields, including those that LangChain nests."""
    fields = Fields(value)
    if fields["type"] in (*_TYPED_ROLES, "constructor"):
        named = re.search(r"'(\w+)Message'\]", str(fields["id"]))  # The id names the class.
        kind = {"type": named[1].lower()} if named else {}
        fields = Fields({**fields.record, **kind, **Fields(fields.first("data", "kwargs")).record})
    if hidden := Fields(fields["additional_kwargs"]).record:
        missing = {key: value for key, value in hidden.items() if not fields[key]}
        return Fields({**fields.record, **missing})
    return fields


def _is_item(fields: Fields) -> bool:
    return not fields.has_any(_ROLE) and bool(_ITEM.fullmatch(str(fields["type"])))


def _parse_part(part: Any) -> Message:
    fields = Fields(part if isinstance(part, dict) else {"text": part})
    kind, value = str(fields["type"] or ""), fields.first("text", "value", "content", "refusal")
    if kind in ("thinking", "reasoning") or fields["thought"] is True:
        thought = fields.first(*_REASONING) or value or fields["summary"]
        return Message("assistant", "", parse_content(thought).content)
    outcome = fields.first("function_response", "code_execution_result")
    if re.search("result|output$|response", kind) or outcome:
        result = Fields(outcome or part)
        found = result.first("content", "text", "value", "output", "result", "response")
        is_content = kind == "tool_result" or _is_parts(found)
        text = parse_content(found, "tool").content if is_content else as_json(found)
        return Message("tool", text, tool_call_id=as_text(result.first("call_id", "id"), "an id"))
    if re.search("tool_use|(tool|function|mcp)_call", kind) or fields["function_call"]:
        calls = _parse_calls(fields["function_call"] or value or part)
        return Message("assistant", "", tool_calls=calls)
    if written := fields.first(*_TOOL_INPUTS) if _is_item(fields) else fields["executable_code"]:
        call = {
            **part,
            "name": kind.removesuffix("_call") or "code_execution",
            "arguments": written,
        }
        return Message("assistant", "", tool_calls=_parse_calls(call))
    if kind == "document" and (source := Fields(fields["source"]))["type"] in ("text", "content"):
        return parse_content(source.first("data", "content"))
    is_other = bool(_NOT_TEXT.search(kind)) or _is_item(fields)
    if value is None and not (
        is_other or "text" in fields or _NOT_TEXT.search(fields.describe().lower())
    ):
        raise ValueError(f"a content part has no text: {reprlib.repr(part)}")
    return Message("assistant", "" if is_other else as_text(value, "a content part"))


def _is_parts(value: Any) -> bool:
    is_list = isinstance(value, list) and all("type" in Fields(part) for part in value)
    return is_list or isinstance(value, str | None)


def _parse_calls(value: Any) -> tuple[ToolCall, ...]:
    calls = embedded(value) or []
    return tuple(map(_parse_call, calls if isinstance(calls, list) else [calls]))


def _parse_call(value: Any) -> ToolCall:
    call = Fields(value)
    inner = call.first("function", "custom")
    function = Fields(inner) if isinstance(inner, dict) else call
    if not function["name"]:
        raise ValueError(f"a tool call must have a name: {reprlib.repr(value)}")
    arguments = function.first("arguments", "partial_json", "input", "parameters", "args") or {}
    return ToolCall(
        as_text(function["name"], "a tool's name"),
        arguments if isinstance(arguments, str) else as_json(arguments),
        as_text(call.first("call_id", "id"), "a tool call's id"),
    )
