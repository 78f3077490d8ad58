"""Parse a logged call, streamed or not, to the APIs of OpenAI, Anthropic, Gemini or Bedrock."""

import itertools
import json
import re
from typing import Any, Final

from ngramd.cli.logs import messages
from ngramd.cli.logs.fields import FIELDS_HINT, Fields, names_in
from ngramd.cli.logs.records import Chat, Completion, Exchange, Message
from ngramd.cli.logs.values import as_ids, as_list, as_text, embedded, is_ids

SENT: Final = names_in("messages contents prompt input")
_SYSTEM: Final = names_in(
    "system system_prompt system_message system_instruction gen_ai.system_instructions"
)
_TOOLS: Final = names_in("tools functions gen_ai.tool.definitions")
_REDACTED: Final = re.compile(r"[\[<_]*redacted[-\w]*[]>]*", re.IGNORECASE)
_CHOICE: Final = names_in("message finish_reason index token_ids")
_EVENTS: Final = re.compile(
    r'\s*(event: ?\S+\s+)?data: ?\{.*"(choices|candidates|message_start|response\.created)"'
)
_EVENT: Final = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)
_GROWING: Final = re.compile(
    "text|content|reasoning(_content)?|thinking|arguments|partial_json|input"
)
_INDEXED: Final = ("choices", "candidates", "tool_calls", "content", "parts")


def body_of(value: Any) -> Fields:
    """Return the body of a request or response, which a batch file or a proxy may have wrapped."""
    fields = Fields(embedded(value))
    inner = embedded(fields.first("body", "params"))
    return Fields(inner) if isinstance(inner, dict) else fields


def is_response_body(value: Any) -> bool:
    body = body_of(unstreamed(value))
    choices = embedded(body.first("choices", "candidates"))
    if not isinstance(choices, list):
        return body["object"] == "response" or messages.is_conversation(_output_of(body))
    # "choices" alone proves nothing, since a model may have written a quiz in JSON.
    is_text, choice = isinstance(value, str), Fields(choices[0] if choices else None)
    if choice.has_any(_CHOICE) or messages.is_message(choice["content"]):
        return True
    return not is_text and (not choices or "text" in choice)


def _output_of(body: Fields) -> Any:
    """Return the items of a Responses body, or the one message of a Converse body."""
    message = Fields(body["output"])["message"]
    return [message] if messages.is_message(message) else body["output"]


def has_failed(response: Any) -> bool:
    response = embedded(response)
    if isinstance(response, list):  # OpenAI's parallel processor lists each attempt's error.
        return all(isinstance(error, str) or (error and has_failed(error)) for error in response)
    body, status = body_of(response), Fields(response)["status_code"]
    is_error = body["error"] or body["object"] == "error" or "prompt_feedback" in body
    return not response or bool(is_error) or status not in (None, 200)


def chat(sent: list[Message], generated: list[Message], request: Fields) -> Chat:
    """Build a chat, with the request's system prompt and tools.

    If `generated` is empty, every assistant message in `sent` counts as a response.
    """
    texts = [one.content for one in (sent + generated)[-2:]]
    if len(texts) == 2 and all(map(_REDACTED.fullmatch, texts)):
        raise ValueError(f"it has {texts[1]!r} for its prompt and response, so it holds no text")
    config = Fields(request["config"])  # Gemini's SDK keeps the system prompt and tools here.
    system = request.first(*_SYSTEM) or config["system_instruction"]
    if "input" in request and ("model" in request or not request.response_names()):
        system = system or request["instructions"]
    system = embedded(system) if "gen_ai.system_instructions" in request else system
    is_text = isinstance(system, str | list) or Fields(system).has_any(("parts", "text", "content"))
    if system and is_text and not (sent and sent[0].role == "system"):
        sent = [Message("system", messages.parse_content(system).content), *sent]
    tools = embedded(
        request.first(*_TOOLS) or config["tools"] or Fields(request["tool_config"])["tools"]
    )
    return Chat(
        sent + generated, tools if isinstance(tools, list) else [], len(sent) if generated else 0
    )


def sent_messages(request: Fields) -> list[Message]:
    sent = request.first(*SENT)
    if request["messages"] is not None or messages.is_conversation(embedded(sent)):
        return messages.parse_messages(sent)
    if sent is None:
        raise ValueError(
            f'the request has no "messages", "contents", "input" or "prompt". {FIELDS_HINT}'
        )
    return [Message("user", messages.parse_content(sent).content)]


def parse_call(request: Fields, response: Any) -> list[Exchange]:
    """Return one exchange for each choice in the response."""
    answer = body_of(unstreamed(response))
    if answer.first("choices", "candidates") is None:
        generated = messages.parse_messages(_output_of(answer))
        return [chat(sent_messages(request), generated, request)] if generated else []
    choices = as_list(answer.first("choices", "candidates"), "the choices")
    if not all(isinstance(choice, dict) for choice in choices):
        raise ValueError("each choice must be an object")
    return [
        _parse_choice(request, answer, Fields(one), n, len(choices))
        for n, one in enumerate(choices)
    ]


def _parse_choice(
    request: Fields, answer: Fields, choice: Fields, index: int, count: int
) -> Exchange:
    prompt_ids = choice["prompt_token_ids"] or answer["prompt_token_ids"]
    if prompt_ids and choice["token_ids"]:  # vLLM's `return_token_ids` gives the exact tokens.
        return Completion(as_ids(prompt_ids, "prompt"), as_ids(choice["token_ids"], "response"))
    prompt = request["prompt"]
    if prompt is None or "message" in choice or request["messages"] is not None:
        reply = choice["content"] or {} if "candidates" in answer else choice["message"]
        if not isinstance(reply, dict):
            raise ValueError('a choice of a chat must have a "message"')
        return chat(sent_messages(request), [messages.parse_message(reply, "assistant")], request)
    if "text" not in choice:
        raise ValueError('a choice of a completion must have a "text"')
    index = choice["index"] if type(choice["index"]) is int else index
    if isinstance(prompt, list) and not is_ids(prompt):  # Prompts share the choices equally.
        if count % len(prompt) or not 0 <= index < count:
            raise ValueError(f"{count} choice(s) cannot be matched to {len(prompt)} prompts")
        prompt = prompt[index * len(prompt) // count]
    text = as_text(choice["text"], "the completion")
    if is_ids(prompt):
        return Completion(as_ids(prompt, "prompt"), text)
    prompt = as_text(prompt, "the prompt")
    return Completion(prompt, text.removeprefix(prompt) if request["echo"] else text)


def unstreamed(value: Any) -> Any:
    """Return the response body for a list of chunks or a text of SSE events, or else `value`."""
    is_events = isinstance(value, str) and _EVENTS.match(value)
    chunks = list(map(json.loads, _EVENT.findall(value))) if is_events else embedded(value)
    first = Fields(chunks[0] if isinstance(chunks, list) and chunks else None)
    if first["type"] == "response.created":  # The Responses API's last event has the whole body.
        return Fields(chunks[-1])["response"]
    if first["type"] == "message_start":  # This is Anthropic's format.
        return _join_blocks([one for one in map(Fields, chunks) if "index" in one])
    if first["message_start"]:  # Bedrock's Converse puts each event under its type.
        events = (
            one.first("content_block_start", "content_block_delta") for one in map(Fields, chunks)
        )
        return _join_blocks(list(map(Fields, filter(None, events))))
    return _join(chunks) if first.has_any(("choices", "candidates")) else value


def _join_blocks(events: list[Fields]) -> dict[str, Any]:
    blocks = [
        {
            "index": one.first("index", "content_block_index"),
            **(one.first("content_block", "start", "delta") or {}),
        }
        for one in events
    ]
    return {"type": "message", "role": "assistant", "content": _join_field("content", [blocks])}


def _join(chunks: list[Any]) -> dict[str, Any]:
    if not all(isinstance(chunk, dict) for chunk in chunks):
        raise ValueError("each chunk of a streamed response must be an object")
    by_key: dict[str, list[Any]] = {}
    for key, value in (item for chunk in chunks for item in chunk.items() if item[1] is not None):
        by_key.setdefault("message" if key == "delta" else key, []).append(value)
    return {key: _join_field(key, values) for key, values in by_key.items()}


def _join_field(key: str, values: list[Any]) -> Any:
    """Join one field's values from all chunks: texts are concatenated, and lists go by index."""
    kinds = set(map(type, values))
    if kinds == {dict}:
        return _join(values)
    if kinds == {str} and _GROWING.fullmatch(key):
        return "".join(values)
    if kinds == {list} and key == "token_ids":
        return list(itertools.chain(*values))
    if kinds != {list} or key not in _INDEXED:
        return values[0]
    by_index: dict[str, list[Any]] = {}
    for number, item in enumerate(itertools.chain(*values)):
        fields = Fields(item)
        index = fields.first("index", "thought") if key != "parts" or "text" in fields else number
        by_index.setdefault(str(index), []).append(item)
    return list(map(_join, by_index.values()))
