"""Parse messages, as the providers' APIs, OpenTelemetry, ShareGPT and coding agents spell them."""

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
_CALL_ID: Final = names_in("call_id tool_call_id tool_use_id id")
_TYPED_ROLES: Final = ("human", "ai", "system", "tool")
# The Responses API lists items of these types beside messages.
_ITEM: Final = re.compile(r"reasoning|item_reference|mcp_\w+|\w+_(call|call_output)")
# These fields hold what the model wrote to a provider's built-in tool, whose call has no name.
_TOOL_INPUTS: Final = names_in("action operation code queries")
_SPELLED_PARTS: Final = re.compile(
    r"""\[\s*\{[^{}]*?["']type["']: ?["'](text|thinking|tool_use|tool_result|image|image_url)["']"""
)
_NOT_TEXT: Final = re.compile(
    "image|audio|video|file|document|inline|redacted|blob|uri|signature|cache_?point"
)
# A part of one of these types that cannot be read is an error. One of any other type is left out.
_KNOWN_PART: Final = re.compile(r"(\w+_)?(text|tool_use|tool_call|function_call|tool_result)")
_WORD_BREAK: Final = re.compile(r"(?<=[a-z])(?=[A-Z])|-")
# A part may be nested under one of these names, and then has this type.
_NESTED_PARTS: Final = {
    **{name: name for name in ("tool_use", "tool_call", "tool_result")},
    **dict.fromkeys(("reasoning_content", "reasoning_text"), "reasoning"),
    **dict.fromkeys(("text", "guard_content"), "text"),
}
_ROLE_ALIASES: Final = {
    "human": "user",
    **dict.fromkeys(("observation", "toolresult", "tool_result"), "tool"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "gemini", "model", "bot", "ai"), "assistant"
    ),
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
    before, turn = Fields(None), 0  # `turn` is the last assistant message's index.
    turn_id: str | int | None = None
    for number, item in enumerate(as_list(value, "the messages"), start=1):
        try:
            message, fields = parse_message(item), Fields(item)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
        own_id = fields["id"] if type(fields["id"]) in (str, int) and fields["id"] != "" else None
        has_same_id = own_id is not None and own_id == turn_id
        follows_item = (_is_item(fields) or _is_item(before)) and turn == len(messages) - 1
        if message.role != "assistant":
            turn_id = None if has_same_id else turn_id  # Then it is the conversation's id.
            if not (message.tool_call_id and message in messages[turn:]):  # It may be saved again.
                messages.append(message)
        elif follows_item and messages[turn].role == "assistant":
            messages[turn], turn_id = messages[turn].joined(message), own_id
        elif has_same_id and _goes_on(messages[turn], message, len(messages) - turn - 1):
            messages[turn] = _merged(messages[turn], message)
        else:
            turn, turn_id = len(messages), own_id
            messages.append(message)
        before = fields
    return messages


def _goes_on(turn: Message, part: Message, messages_between: int) -> bool:
    """Return whether a part with a turn's id belongs to it. Tools may run while it is streamed."""
    return messages_between <= len(turn.tool_calls) or bool(turn.tool_calls and not part.content)


def _merged(turn: Message, part: Message) -> Message:
    """Add a part to a turn, less what it repeats: some agents save a turn again as it grows."""
    known = {call.id for call in turn.tool_calls if call.id}
    return turn._replace(
        content="" if part.content.startswith(turn.content) else turn.content,
        reasoning="" if part.reasoning.startswith(turn.reasoning) else turn.reasoning,
    ).joined(part._replace(tool_calls=tuple(one for one in part.tool_calls if one.id not in known)))


def parse_message(value: Any, default_role: str | None = None) -> Message:
    if not isinstance(value, dict) or not (default_role or is_message(value)):
        raise ValueError(
            'each message must have a "role" and a "content", or "from" and "value". For other '
            "shapes, use --select"
        )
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
    if isinstance(content, list) and content and all(Fields(one)["tool_result"] for one in content):
        role = "tool"  # Bedrock's Converse has no such role.
    parts = parse_content(content, "tool" if role == "function" else role)
    reasoning = as_text(fields.first(*_REASONING), "the reasoning") or parts.reasoning
    calls = _parse_calls(fields.first(*_CALLS))
    calls += tuple(
        call for call in parts.tool_calls if not call.id or call.id not in [one.id for one in calls]
    )
    part_call_id = parts.tool_call_id if role == "tool" else ""
    call_id = as_text(fields["tool_call_id"], "tool_call_id") or part_call_id
    return Message(role, parts.content, reasoning, calls, call_id, parts.unknown_parts)


def parse_content(content: Any, role: str = "user") -> Message:
    """Parse a message's content, without images or sound. An object that is not text is JSON."""
    if role != "tool" and isinstance(content, str) and _SPELLED_PARTS.match(content):
        with contextlib.suppress(ValueError):  # The text may only look like a list of parts.
            if not (joined := _join_parts(as_list(content, "the content"), role)).unknown_parts:
                return joined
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
    found, is_cited = [_parse_or_omit(part, role) for part in parts], False
    if role == "assistant":
        found = [one for one in found if one.role != "tool"]  # The provider wrote those results.
        # Anthropic cuts a sentence at each citation.
        is_cited = any(isinstance(Fields(part)["citations"], list) for part in parts)
    return Message("assistant", "").joined(*found, separator="" if is_cited else "\n")


def _parse_or_omit(part: Any, role: str) -> Message:
    """Parse a content part, or leave it out if its type is unknown."""
    try:
        return _parse_part(part)
    except ValueError:
        fields = Fields(part)
        if role == "tool" and "type" not in fields:  # A tool may return any data.
            return Message("assistant", as_json(fields.first("json") or part))
        nested = (key for key, value in fields.record.items() if isinstance(value, dict))
        kind = _kind_of(fields) or str(next(nested, ""))
        if not kind or _KNOWN_PART.fullmatch(_in_snake_case(kind)):
            raise
        return Message("assistant", "", unknown_parts=(kind,))


def _kind_of(part: Fields) -> str:
    return _in_snake_case(str(part["type"] or ""))


def _in_snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()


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
    for name, nested_kind in _NESTED_PARTS.items():
        if isinstance(fields[name], dict):
            return _parse_part({**fields[name], "type": nested_kind})
    kind, value = _kind_of(fields), fields.first("text", "value", "content", "refusal")
    if kind == "tool_reference":
        return Message("assistant", as_text(fields.first("tool_name", "name"), "a tool's name"))
    if kind in ("thinking", "reasoning") or fields["thought"] is True:
        thought = fields.first(*_REASONING) or value or fields["summary"]
        return Message("assistant", "", parse_content(thought).content)
    outcome = fields.first("function_response", "code_execution_result")
    if re.search("result|output$|response", kind) or outcome:
        result = Fields(outcome or part)
        found = result.first("content", "text", "value", "output", "result", "response")
        if isinstance(found, dict) and found.keys() == {"type", "value"}:
            found = found["value"]
        is_content = kind == "tool_result" or _is_parts(found)
        parsed = parse_content(found if is_content else as_json(found), "tool")
        call_id = as_text(result.first(*_CALL_ID), "an id")
        return Message("tool", parsed.content, "", (), call_id, parsed.unknown_parts)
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
    if not (name := function.first("name", "tool_name")):
        raise ValueError(f"a tool call must have a name: {reprlib.repr(value)}")
    arguments = function.first("arguments", "partial_json", "input", "parameters", "args") or {}
    return ToolCall(
        as_text(name, "a tool's name"),
        arguments if isinstance(arguments, str) else as_json(arguments),
        as_text(call.first(*_CALL_ID), "a tool call's id"),
    )
