"""Frame a chat with the model's own template, as transformers renders it."""

import datetime
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Final, NoReturn

import numpy as np

from ngramd.integration.replay.chatml import as_generated, as_resent
from ngramd.integration.replay.errors import ReplayError, missing_extra
from ngramd.integration.replay.logs.exchanges import Chat, Message
from ngramd.integration.replay.logs.json_text import embedded_or_text
from ngramd.integration.replay.recorded import RecordedRequest
from ngramd.integration.replay.tokenizer import Tokenizer

# transformers' tag for training masks. It renders its body.
_GENERATION_TAG: Final = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_PROBE: Final = "ngramd-probe"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.load()
        self._tokenizer = tokenizer
        config = _read_config(tokenizer, "tokenizer_config.json")
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        self._sources = _find_sources(tokenizer, config)
        self._templates = {
            name: _compile(source, tokenizer.name) for name, source in self._sources.items()
        }

    def frame(self, chat: Chat) -> Iterator[RecordedRequest]:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        knows_calls = "tool_calls" in self._sources[name]
        turns = [_as_turn(message, knows_calls) for message in chat.messages]
        for index, message in enumerate(chat.messages):
            if message.is_response and index >= chat.first_generated:
                prompt = self._render(name, turns[:index], chat.tools, cue=True)
                response = message.content
                if message.reasoning or message.tool_calls:
                    written = self._as_written(name, turns[: index + 1], chat.tools, prompt)
                    response = _complete(written, message, prompt)
                prompt_ids = np.array(self._tokenizer.encode(prompt), np.int32)
                yield RecordedRequest([prompt_ids], self._tokenizer.encode(response))

    def _as_written(
        self, name: str, turns: list[dict[str, Any]], tools: Sequence[Any], prompt: str
    ) -> str:
        """What the last turn adds to its prompt, without the end-of-turn marker, or else ""."""
        whole = self._render(name, turns, tools, cue=False)
        probe = [*turns[:-1], {"role": "assistant", "content": _PROBE}]
        ending = self._render(name, probe, tools, cue=False).rpartition(_PROBE)[2]
        return whole[len(prompt) :].removesuffix(ending) if whole.startswith(prompt) else ""

    def _render(
        self, name: str, turns: list[dict[str, Any]], tools: Sequence[Any], cue: bool
    ) -> str:
        try:
            text: str = self._templates[name].render(
                self._special_tokens, messages=turns, tools=tools or None, add_generation_prompt=cue
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses the messages: {error}") from error
        return text


def _complete(written: str, message: Message, prompt: str) -> str:
    """The model generated its reasoning and its calls, even if its template does not show them."""
    if written and message.reasoning.strip() in written:
        return written
    generated = as_generated(
        message._replace(content=written, tool_calls=()) if written else message
    )
    is_thinking = prompt.rstrip().endswith("<think>")
    return generated.removeprefix("<think>\n") if is_thinking else generated


def _as_turn(message: Message, knows_calls: bool) -> dict[str, Any]:
    content = message.content if knows_calls else as_resent(message)
    turn: dict[str, Any] = {"role": message.role, "content": content}
    if message.reasoning:  # Templates differ in the name.
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls and knows_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": embedded_or_text(call.arguments)},
            }
            for call in message.tool_calls
        ]
    return turn


def _read_config(tokenizer: Tokenizer, file_name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(tokenizer.read_beside(file_name) or "{}"))
    except (TypeError, ValueError) as error:
        raise ReplayError(f"{file_name} of {tokenizer.name!r} is damaged: {error}") from None


def _find_sources(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    found = (
        tokenizer.read_beside("chat_template.jinja")
        or config.get("chat_template")
        or _read_config(tokenizer, "chat_template.json").get("chat_template")
    )
    entries = found if isinstance(found, list) else [{"name": "default", "template": found}]
    sources = {}
    for entry in entries:
        match entry:
            case {"name": "default" | "tool_use" as name, "template": str(source)}:
                sources[name] = source
    if "default" not in sources:
        raise ReplayError(
            f"the tokenizer {tokenizer.name!r} has no chat template, in chat_template.jinja or "
            "tokenizer_config.json. Leave out --chat-template to frame messages in ChatML"
        )
    return sources


def _compile(source: str, model: str) -> Any:
    try:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment
    except ImportError:
        raise missing_extra("jinja2", "tokenizer", "--chat-template") from None
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes for HTML, and sorts keys.
    environment.globals.update(
        raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime
    )
    try:
        return environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
    except TemplateError as error:
        raise ReplayError(f"the chat template of {model!r} is damaged: {error}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
