"""Turn a trace's records into requests."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.integration.replay.errors import ReplayError
from ngramd.integration.replay.json_lines import read_json_lines
from ngramd.integration.replay.tokenizer import DEFAULT_TOKENIZER, load_encoder
from ngramd.shm.arguments import as_token_list, check_history_len


class RecordedRequest(NamedTuple):
    prompt_parts: list[NDArray[np.int32]]  # The requests of one conversation share these.
    response: list[int]

    @property
    def prompt(self) -> NDArray[np.int32]:
        return np.concatenate(self.prompt_parts)


def read_trace(path: Path, tokenizer: str = DEFAULT_TOKENIZER) -> list[RecordedRequest]:
    """The tokenizer is loaded only if a record holds text."""
    encoder = functools.cache(lambda: load_encoder(tokenizer))
    requests = []
    for place, record in read_json_lines(path):
        try:
            for request in _parse_record(record, lambda text: encoder()(text)):
                length = sum(map(len, request.prompt_parts)) + len(request.response)
                check_history_len(length, "the request")
                requests.append(request)
        except (TypeError, ValueError) as error:
            raise ReplayError(f"{place}: {error}") from error
    if not requests:
        raise ReplayError(f"{path} has no response to replay")
    return requests


def _parse_record(record: Any, encode: Callable[[str], list[int]]) -> Iterator[RecordedRequest]:
    match record:
        case {"prompt_token_ids": prompt, "response_token_ids": response}:
            return _parse_token_ids(prompt, response, "_token_ids")
        case {"prompt": list(prompt), "response": list(response)}:
            return _parse_token_ids(prompt, response, "")
        case {"messages": list(messages)}:
            return _parse_conversation([_parse_message(message) for message in messages], encode)
        case {"prompt": str(prompt), "response": str(response)}:
            return _parse_conversation([("user", prompt), ("assistant", response)], encode)
    raise ValueError(
        'a record must have "prompt" and "response" (both text, or both lists of token ids), '
        'a list of "messages", or "prompt_token_ids" and "response_token_ids"'
    )


def _parse_token_ids(prompt: Any, response: Any, key_suffix: str) -> Iterator[RecordedRequest]:
    prompt_ids = np.array(as_token_list(prompt, f"prompt{key_suffix}"), np.int32)
    response_ids = as_token_list(response, f"response{key_suffix}")
    if min(response_ids, default=0) < 0:
        raise ValueError(f"response{key_suffix} holds a negative id, {min(response_ids)}")
    if response_ids:
        yield RecordedRequest([prompt_ids], response_ids)


def _parse_message(message: Any) -> tuple[str, str]:
    match message:
        case {"role": str(role), "content": str() | None as content}:
            return role.strip().lower(), content or ""
    raise ValueError('each message must have a "role" and a "content" that are text')


def _parse_conversation(
    messages: list[tuple[str, str]], encode: Callable[[str], list[int]]
) -> Iterator[RecordedRequest]:
    """Every assistant message that isn't empty is a request. Messages are framed in ChatML."""
    earlier: list[NDArray[np.int32]] = []
    for role, content in messages:
        framed = f"<|im_start|>{role}\n{content}<|im_end|>\n"
        try:
            framed.encode()
        except UnicodeEncodeError:
            raise ValueError("a message holds half of a surrogate pair") from None
        if role == "assistant" and content and (response := encode(content)):
            cue = np.array(encode("<|im_start|>assistant\n"), np.int32)
            yield RecordedRequest([*earlier, cue], response)
        earlier.append(np.array(encode(framed), np.int32))
