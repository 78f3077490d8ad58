"""Recognise a record's shape, and find the exchanges in it."""

import contextlib
import json
import re
import reprlib
from typing import Any, Final

from ngramd.cli.logs import api_calls, sglang
from ngramd.cli.logs import fields as usual
from ngramd.cli.logs.api_calls import body_of, chat, is_response_body, parse_call, unstreamed
from ngramd.cli.logs.fields import FIELDS_HINT, FieldNames, Fields
from ngramd.cli.logs.messages import (
    is_addressed_to_a_model,
    is_conversation,
    is_message,
    parse_message,
    parse_messages,
)
from ngramd.cli.logs.records import Chat, Completion, Exchange, Message, Record
from ngramd.cli.logs.values import as_ids, as_text, check_uncut, embedded, is_ids

_NEEDS: Final = "a record must have a prompt and a response, or messages"
_JOIN: Final = (
    "jq -c --slurpfile q QUESTIONS '. as $a | $q[] | select(.question_id == $a.question_id) | "
    '{messages: [[.turns, $a.choices[0].turns] | transpose[] | {role: "user", content: .[0]}, '
    '{role: "assistant", content: .[1]}]}\' ANSWERS'
)
_PIPELINE_OUTPUT: Final = re.compile(r"""(\[+\s*\{\s*["']|\{')generated_text["']:""")
_HALVES: Final = {  # Advice for a log that holds half of each exchange, by a field that shows so.
    "question_id": f"Questions and answers that lie in two files must be joined first: {_JOIN}",
    "generated_texts": "It holds no prompts, as in the results of `vllm bench serve`",
}


def parse_record(record: Record, names: FieldNames) -> list[Exchange]:
    """Return a record's exchanges. Raise `TypeError` or `ValueError` if the record is bad."""
    exchanges = _parse_shape(record, names)
    for exchange in exchanges:
        if isinstance(exchange, Completion):
            check_uncut(*exchange)
            continue
        for one in exchange.messages:
            check_uncut(one.content, one.reasoning, *(call.arguments for call in one.tool_calls))
    return exchanges


def _parse_shape(record: Record, names: FieldNames) -> list[Exchange]:
    value = record.value
    if is_conversation(value):
        return [Chat(parse_messages(value))]
    if not isinstance(value, dict):
        raise ValueError(f"{_NEEDS}, and this one is {reprlib.repr(value)}")
    fields = Fields(value)
    if "gen_ai.input.messages" in (attributes := Fields(fields["attributes"])):
        fields = attributes
    if not names.given:
        if sglang.is_finished_request(fields):
            return sglang.parse_finished_request(fields)
        prompt_ids = fields.first(*usual.PROMPT_IDS)
        response_ids = fields.first(*usual.RESPONSE_IDS)
        if prompt_ids is not None and response_ids is not None:
            return [Completion(as_ids(prompt_ids, "prompt"), as_ids(response_ids, "response"))]
        has_choices = fields.first("choices", "candidates") and not fields.response_names()
        if has_choices and fields.has_any(api_calls.SENT) and is_response_body(value):
            return parse_call(fields, value)  # One object has the request and the response.
    has_response = names.response or fields.response_names()
    messages = (
        fields.at(names.messages) if names.messages else fields.first(*usual.MESSAGES, "contents")
    )
    is_chat = names.messages or (not names.prompt and is_conversation(embedded(messages)))
    # Beside a request or messages, even empty ones, "user" says who sent them.
    has_sender = fields.has_any(("messages", "request", "requestbody"))
    prompts = [name for name in usual.PROMPT if name != "user" or not has_sender]
    if not is_chat and has_response and (names.prompt or fields.has_any(prompts)):
        prompt = _prompt(fields, names, prompts)
        return _parse_pair(prompt, _response(fields, names), fields, record)
    if is_chat or messages is not None:
        if embedded(messages) == {}:
            raise ValueError(f"its messages are empty, so it may hold no text. {FIELDS_HINT}")
        sent = parse_messages(messages)
        is_answered = sent and sent[-1].role == "assistant" and not names.response
        if not has_response or (is_answered and not is_response_body(fields["response"])):
            return [chat(sent, [], fields)]
        request = {**fields.record, "messages": messages}
        return _parse_pair(request, _response(fields, names), fields, record)
    if fields["error"] or fields.has_any(usual.MESSAGES):
        return []
    hint = next((hint for name, hint in _HALVES.items() if name in fields), FIELDS_HINT)
    raise ValueError(f"{_NEEDS}, and this one has {fields.describe()}. {hint}")


def _response(fields: Fields, names: FieldNames) -> Any:
    if names.response:
        return _unwrapped(fields.at(names.response))
    return _unwrapped(fields.only(fields.response_names(), "--response-field"))


def _unwrapped(response: Any) -> Any:
    """Return what is in `[{"generated_text": ...}]`, as a transformers pipeline returns it."""
    is_spelled = isinstance(response, str) and _PIPELINE_OUTPUT.match(response)
    value = embedded(response) if is_spelled else response
    if isinstance(value, dict):
        output = Fields(value)
        return output.first("generated_text") if "generated_text" in output else value
    if not (isinstance(value, list) and value and isinstance(value[0], dict | list)):
        return value
    samples = [one if isinstance(one, str) else _unwrapped(one) for one in value]
    return samples[0] if len(samples) == 1 and samples != value else samples


def _prompt(fields: Fields, names: FieldNames, usual_names: list[str]) -> Any:
    if len(names.prompt) == 1:
        return fields.at(names.prompt[0])
    if names.prompt:
        parts = [fields.at(name) for name in names.prompt]
    elif "instruction" in fields and "prompt" not in fields:  # Alpaca, and Dolly's form of it.
        fields.only([name for name in usual_names if name != "input"], "--prompt-field")
        parts = [fields["instruction"], fields.first("input", "context")]
    else:
        return fields.only(["prompt"] if "prompt" in fields else usual_names, "--prompt-field")
    return "\n\n".join(filter(None, (as_text(part, "the prompt") for part in parts)))


def _parse_pair(prompt: Any, response: Any, fields: Fields, record: Record) -> list[Exchange]:
    """Parse a prompt and its response: ids, texts, messages or API bodies, maybe as JSON text."""
    inner, answer, request = embedded(prompt), embedded(unstreamed(response)), body_of(prompt)
    ids = (inner, answer) if record.is_row_of_text else (prompt, response)
    if is_ids(ids[0]) and (ids[1] is None or is_ids(ids[1])):
        return [Completion(as_ids(ids[0], "prompt"), as_ids(ids[1], "response"))]
    if inner == {} == answer:
        raise ValueError("its prompt and its response are empty objects, so it holds no text")
    is_call = is_response_body(response)
    messages = request.first("messages", "contents")
    is_body = isinstance(prompt, dict) or is_addressed_to_a_model(messages)
    is_body |= (is_call or "request" in fields) and request.has_any(api_calls.SENT)
    is_chat = is_addressed_to_a_model(inner) or (isinstance(prompt, list) and not is_call)
    is_chat |= (is_call or record.is_row_of_text) and is_conversation(inner)
    if not is_body:
        own = {k: v for k, v in fields.record.items() if usual.plain_name(k) not in api_calls.SENT}
        is_completion = not is_chat and "choices" in body_of(answer)
        key = "messages" if is_chat else "prompt" if is_completion else "input"
        request = Fields(own | {key: prompt})
    if is_call:
        return parse_call(request, response)
    is_failure = isinstance(answer, dict) or ("request" in fields and isinstance(answer, list))
    if is_body and is_failure and api_calls.has_failed(answer):
        return []
    # A tracer that encoded the prompt as JSON has encoded the response too.
    is_spelled = inner is not prompt and (is_body or is_chat)
    if "input" in fields and "output" in fields and _unquoted(answer, record) is not answer:
        is_spelled |= inner is not prompt or _unquoted(prompt, record) is not prompt
    if is_body or is_chat:
        sent = api_calls.sent_messages(request)
    else:
        text = _unquoted(prompt, record) if is_spelled else prompt
        sent = [*_history(fields), Message("user", as_text(text, "the prompt"))]
    turn = answer[0] if is_conversation(answer) else answer
    if is_message(turn) and (is_body or is_chat or Fields(turn)["role"] == "assistant"):
        response = answer
    elif is_spelled and str(answer).startswith('"'):
        response = _unquoted(answer, record)
    elif _spells_whole_chat(response, answer, sent):
        response = answer
    chats = (_split_chat(sent, turns) for turns in _samples(response))
    return [chat(prompt, generated, request) for prompt, generated in chats if generated]


def _spells_whole_chat(response: Any, decoded: Any, sent: list[Message]) -> bool:
    """Return whether a response's text is the chat itself, and not one that the model wrote."""
    if not (isinstance(response, str) and is_addressed_to_a_model(decoded) and sent):
        return False
    with contextlib.suppress(ValueError):
        turns = parse_messages(decoded)
        asked = sent[-1].content.strip()
        texts = [turn.content.strip() for turn in turns if turn.role == "user"]
        is_from_pandas = response.lstrip().startswith("[{'") and turns[-1].is_response
        return is_from_pandas or asked in texts or (len(texts) == 1 and asked in texts[0])
    return False


def _split_chat(sent: list[Message], turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return a prompt's messages and the generated ones. A response may hold the whole chat."""
    if turns[: len(sent)] == sent:
        return sent, turns[len(sent) :]
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not users or turns[0].role == "assistant":
        return sent, turns
    asked = sent[-1].content.strip()
    same = [index for index in users if turns[index].content.strip() == asked]
    within = [index for index in users if asked in turns[index].content]
    if not within and turns[0].role != "system":
        return sent, turns
    end = (same or within or users)[-1] + 1
    return turns[:end], turns[end:]


def _unquoted(value: Any, record: Record) -> Any:
    """Return the text that `value` spells in JSON. In a table, that takes an escape to show."""
    if isinstance(value, str) and value[:1] == '"' and ("\\" in value or not record.is_row_of_text):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _history(fields: Fields) -> list[Message]:
    """Return the earlier turns, which Alpaca's format keeps as pairs of texts."""
    turns = embedded(fields["history"])
    if is_conversation(turns):
        return parse_messages(turns)
    pairs = turns if isinstance(turns, list) and all(type(one) is list for one in turns) else []
    texts = (text for pair in pairs for text in zip(("user", "assistant"), pair, strict=False))
    return [Message(role, as_text(text, "the history")) for role, text in texts]


def _samples(response: Any) -> list[list[Message]]:
    """Return the turns of each answer to the same prompt."""
    if is_conversation(response):
        turns = parse_messages(response)
        if all("finish_reason" in Fields(one) for one in response):  # OpenTelemetry's choices.
            return [[turn] for turn in turns]
        return [turns]
    if is_message(response) or "content" in Fields(response):
        return [[parse_message(response, "assistant")]]
    if isinstance(response, list) and not (response and is_ids(response)):
        return [turns for one in response for turns in _samples(one)]
    if isinstance(response, dict):
        found = Fields(response).describe()
        raise ValueError(
            f"the response must be text, and is an object with {found}: lead into it, as in "
            "--response-field response.message, or use --select"
        )
    return [[Message("assistant", as_text(response, "the response"))]]
