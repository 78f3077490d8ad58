"""Parse a logged call of OpenAI's chat or completions API, which vLLM also serves."""

import re
from typing import Any, Final

from ngramd.integration.replay.logs.exchanges import Chat, Completion, Exchange
from ngramd.integration.replay.logs.fields import Fields
from ngramd.integration.replay.logs.json_text import embedded_or_text, parse_json
from ngramd.integration.replay.logs.messages import (
    as_list,
    as_text,
    parse_message,
    parse_messages,
)
from ngramd.integration.replay.logs.stream_chunks import join_chunks
from ngramd.integration.replay.logs.token_ids import is_ids, parse_id_pair, parse_ids

_CHOICE_FIELDS: Final = ("message", "finishreason", "index", "tokenids")
_EVENT: Final = re.compile(r"^data: ?(\{.*)$", re.MULTILINE)


def as_request_body(value: Any) -> Fields | None:
    body = _body(value)
    return body if body and body.first(("messages", "prompt")) is not None else None


def as_response_body(value: Any) -> Fields | None:
    """The response may be whole, a list of chunks, or the text of server-sent events."""
    is_text = isinstance(value, str)
    if is_text and "choices" not in value:
        return None
    if is_text and value.lstrip().startswith("data:"):
        value = list(map(parse_json, _EVENT.findall(value)))
    value = embedded_or_text(value)
    if isinstance(value, list) and value and isinstance(value[0], dict) and "choices" in value[0]:
        value = join_chunks(value)
    body = _body(value)
    choices = body and embedded_or_text(body["choices"])
    if not isinstance(choices, list):
        return None
    if not choices:
        return None if is_text else body
    # A quiz has choices too, and a model may have written one.
    marks = _CHOICE_FIELDS if is_text else (*_CHOICE_FIELDS, "text")
    return body if isinstance(choices[0], dict) and Fields(choices[0]).has_any(marks) else None


def parse_call(request: Any, response: Any) -> list[Exchange]:
    """One exchange for each choice, and none if the call failed."""
    asked, answer = as_request_body(request), as_response_body(response)
    if answer is None:
        if _has_failed(response):
            return []
        raise ValueError('the response has no "choices": only chat and completions are read')
    if asked is None:
        raise ValueError('the request has neither "messages" nor a "prompt"')
    choices = as_list(answer["choices"], "the choices")
    if not all(isinstance(choice, dict) for choice in choices):
        raise ValueError("each choice must be an object")
    return [
        _parse_choice(asked, answer, Fields(choice), number, len(choices))
        for number, choice in enumerate(choices)
    ]


def _body(value: Any) -> Fields | None:
    value = embedded_or_text(value)
    if not isinstance(value, dict):
        return None
    inner = embedded_or_text(Fields(value)["body"])
    return Fields(inner if isinstance(inner, dict) else value)


def _has_failed(response: Any) -> bool:
    response = embedded_or_text(response)
    if isinstance(response, list):  # OpenAI's parallel processor lists the error of each try.
        return all(isinstance(error, str) or (error and _has_failed(error)) for error in response)
    if not isinstance(response, dict):
        return not response
    body = _body(response)
    is_error = body is not None and (bool(body["error"]) or body["object"] == "error")
    return is_error or Fields(response)["status_code"] not in (None, 200)


def _parse_choice(
    asked: Fields, answer: Fields, choice: Fields, number: int, choices: int
) -> Exchange:
    prompt_ids = choice["prompt_token_ids"] or answer["prompt_token_ids"]
    if prompt_ids and choice["token_ids"]:  # vLLM's `return_token_ids`: the very tokens.
        return parse_id_pair(prompt_ids, choice["token_ids"])
    if asked["messages"] is not None:
        sent = parse_messages(asked["messages"])
        if not isinstance(reply := choice["message"], dict):
            raise ValueError('a choice of a chat must have a "message"')
        tools = as_list(asked.first(("tools", "functions")), "the tools")
        return Chat([*sent, parse_message(reply, "assistant")], tools, len(sent))
    if "text" not in choice:
        raise ValueError('a choice of a completion must have a "text"')
    index = choice["index"] if type(choice["index"]) is int else number
    prompt = _prompt_of(asked["prompt"], index, choices)
    text = as_text(choice["text"], "the completion")
    if is_ids(prompt):
        return Completion(parse_ids(prompt, "prompt"), text)
    prompt = as_text(prompt, "the prompt")
    return Completion(prompt, text.removeprefix(prompt) if asked["echo"] else text)


def _prompt_of(prompts: Any, index: int, choices: int) -> Any:
    """One call may complete several prompts, each with as many choices."""
    if not isinstance(prompts, list) or is_ids(prompts):
        return prompts
    if choices % len(prompts) or not 0 <= index < choices:
        raise ValueError(f"{choices} choice(s) cannot be matched to {len(prompts)} prompts")
    return prompts[index * len(prompts) // choices]
