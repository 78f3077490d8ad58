"""Tell a record's shape, and find the exchanges in it."""

import reprlib
from collections.abc import Iterator
from typing import Any, Final

from ngramd.integration.replay.logs import fields as usual
from ngramd.integration.replay.logs.api_calls import as_request_body, as_response_body, parse_call
from ngramd.integration.replay.logs.exchanges import Chat, Exchange, Message
from ngramd.integration.replay.logs.fields import FIELDS_HINT, FieldNames, Fields
from ngramd.integration.replay.logs.json_text import embedded_or_text
from ngramd.integration.replay.logs.messages import (
    as_text,
    is_conversation,
    is_message,
    parse_message,
    parse_messages,
)
from ngramd.integration.replay.logs.records import Record
from ngramd.integration.replay.logs.token_ids import is_ids, parse_id_pair

_BUNDLES: Final = ("data", "records", "rows", "items", "examples", "instances", "results", "logs")
_NEEDS: Final = "a record must have a prompt and a response, or messages"


def unbundle(record: Record, names: FieldNames) -> Iterator[Record]:
    """One value may hold many records: a list of them, or such as {"data": [...]}."""
    items = record.value
    if isinstance(items, dict) and (inner := Fields(items)).has_any(_BUNDLES):
        lists = [value for value in items.values() if isinstance(value, list)]
        if len(lists) == 1 and not inner.has_any(usual.MESSAGES) and not names.are_among([*items]):
            items = lists[0]
    if isinstance(items, list) and not is_conversation(items) and not _is_call(items):
        for number, item in enumerate(items, start=1):
            yield Record(f"{record.place}: record {number}", item)
    else:
        yield record


def parse_record(record: Record, names: FieldNames) -> list[Exchange]:
    """Raise `TypeError` or `ValueError` if the record is bad."""
    value = record.value
    if is_conversation(value):
        return [Chat(parse_messages(value))]
    if _is_call(value):
        return parse_call(value[0], value[1])
    if not isinstance(value, dict):
        raise ValueError(f"{_NEEDS}, and this one is {reprlib.repr(value)}")
    fields = Fields(value)
    if not names.given:
        ids = fields.first(usual.PROMPT_IDS), fields.first(usual.RESPONSE_IDS)
        if None not in ids:
            return [parse_id_pair(*ids)]
        if fields["choices"] and as_request_body(value) and _is_flat_call(fields):
            return parse_call(value, value)
    messages = fields.at(names.messages) if names.messages else fields.first(usual.MESSAGES)
    if names.messages or (not names.prompt and is_conversation(embedded_or_text(messages))):
        return _parse_conversation(messages, fields, names)
    if (names.prompt or fields.has_any(usual.PROMPT)) and _has_response(fields, names):
        return _parse_pair(fields, names, record.is_row_of_text)
    if messages is not None:
        return _parse_conversation(messages, fields, names)
    if fields["error"] or fields.has_any(usual.MESSAGES):
        return []
    raise ValueError(f"{_NEEDS}, and this one has {fields.describe()}. {FIELDS_HINT}")


def _is_call(value: Any) -> bool:
    """[request, response], as OpenAI's parallel processor writes it, perhaps with metadata."""
    if not isinstance(value, list) or len(value) not in (2, 3):
        return False
    asks = [isinstance(part, dict) and ("messages" in part or "prompt" in part) for part in value]
    is_answer = isinstance(value[1], list) or (type(value[1]) is dict and "choices" in value[1])
    return asks[0] and not asks[1] and is_answer


def _is_flat_call(fields: Fields) -> bool:
    """A request's fields beside its response's. A quiz with an answer has choices too."""
    return not fields.has_any(usual.RESPONSE) and bool(
        as_response_body({"choices": fields["choices"]})
    )


def _has_response(fields: Fields, names: FieldNames) -> bool:
    return bool(names.response) or fields.has_any(usual.RESPONSE)


def _response(fields: Fields, names: FieldNames) -> Any:
    if names.response:
        return fields.at(names.response)
    return fields.only(usual.RESPONSE, "--response-field")


def _parse_conversation(value: Any, fields: Fields, names: FieldNames) -> list[Exchange]:
    messages = parse_messages(value)
    ends_answered = bool(messages) and messages[-1].role == "assistant"
    if ends_answered and not names.response and not as_response_body(fields["response"]):
        return [_chat(messages, [], fields)]
    if not _has_response(fields, names):
        return [_chat(messages, [], fields)]
    response = _response(fields, names)
    if as_response_body(response) or (isinstance(response, dict) and "error" in response):
        return parse_call({"messages": value, "tools": fields["tools"]}, response)
    return _answer(messages, response, fields)


def _parse_pair(fields: Fields, names: FieldNames, is_row_of_text: bool) -> list[Exchange]:
    prompt, response = _prompt(fields, names), _response(fields, names)
    if as_response_body(response):
        if as_request_body(prompt):
            return parse_call(prompt, response)
        key = "messages" if is_conversation(embedded_or_text(prompt)) else "prompt"
        return parse_call({key: prompt, "tools": fields["tools"]}, response)
    if is_row_of_text or "request" in fields:
        inner = embedded_or_text(prompt)
        if is_ids(inner) and is_ids(response_ids := embedded_or_text(response)):
            prompt, response = inner, response_ids
        elif is_conversation(inner) or (isinstance(inner, dict) and as_request_body(inner)):
            prompt = inner
            if is_conversation(turns := embedded_or_text(response)):
                response = turns
    if is_ids(prompt) and (response is None or is_ids(response)):
        return [parse_id_pair(prompt, response)]
    if isinstance(prompt, dict):
        request = as_request_body(prompt)
        if request and request["messages"] and isinstance(embedded_or_text(response), str):
            return _answer(parse_messages(request["messages"]), response, request)
        return parse_call(prompt, response)
    if isinstance(prompt, list) and not is_ids(prompt):
        return _answer(parse_messages(prompt), response, fields)
    asked = Message("user", as_text(prompt, "the prompt"))
    return _answer([*_history(fields), asked], response, fields)


def _prompt(fields: Fields, names: FieldNames) -> Any:
    if len(names.prompt) == 1:
        return fields.at(names.prompt[0])
    if names.prompt:
        parts = [fields.at(name) for name in names.prompt]
    elif "instruction" in fields and "prompt" not in fields:  # Alpaca, and Dolly's form of it.
        fields.only([name for name in usual.PROMPT if name != "input"], "--prompt-field")
        parts = [fields["instruction"], fields.first(("input", "context"))]
    else:
        return fields.only(usual.PROMPT, "--prompt-field")
    return "\n\n".join(filter(None, (as_text(part, "the prompt") for part in parts)))


def _history(fields: Fields) -> list[Message]:
    """Alpaca's earlier turns, as pairs of texts."""
    turns = embedded_or_text(fields["history"])
    if is_conversation(turns):
        return parse_messages(turns)
    if not isinstance(turns, list) or not all(type(turn) is list for turn in turns):
        return []
    return [
        Message(role, as_text(text, "the history"))
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=False)
    ]


def _answer(sent: list[Message], response: Any, fields: Fields) -> list[Exchange]:
    if is_conversation(response):
        generated = parse_messages(response)
        # A preference data set may repeat the prompt at the start of each answer.
        return [
            _chat(
                sent,
                generated[len(sent) :] if generated[: len(sent)] == sent else generated,
                fields,
            )
        ]
    if isinstance(response, dict) and (is_message(response) or "content" in response):
        return [_chat(sent, [parse_message(response, "assistant")], fields)]
    is_samples = isinstance(response, list) and all(type(item) is str for item in response)
    return [
        _chat(sent, [Message("assistant", as_text(sample, "the response"))], fields)
        for sample in (response if is_samples else [response])
    ]


def _chat(sent: list[Message], generated: list[Message], fields: Fields) -> Chat:
    """With nothing in `generated`, all the assistant's messages count."""
    system = fields.first(usual.SYSTEM)
    if isinstance(system, str) and system and not (sent and sent[0].role == "system"):
        sent = [Message("system", as_text(system, "the system prompt")), *sent]
    tools = embedded_or_text(fields.first(("tools", "functions")))
    tools = tools if isinstance(tools, list) else []
    return Chat(sent + generated, tools, len(sent) if generated else 0)
