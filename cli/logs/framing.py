"""Frame a chat as prompts and responses, in ChatML or with the model's own chat template."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.records import Chat, Message, ToolCall
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.values import as_json, embedded

_PROBE: Final = "ngramd-probe"
_CALLS: Final = tuple(ToolCall(f"probe{n}", '{"key": "value"}', f"probecal{n}") for n in "01")
_TOOL: Final = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}

Turn = dict[str, Any]


def frame_in_chatml(chat: Chat, tokenizer: Tokenizer) -> Iterator[RecordedRequest]:
    """Yield a request for each response, in ChatML with Qwen's tags for reasoning and tool calls.

    Each message is encoded on its own, so that a conversation is encoded only once.
    """

    def encode(text: str) -> NDArray[np.int32]:
        return np.array(tokenizer.encode(text), np.int32)

    earlier = []
    if chat.tools:
        tools = "\n".join(map(as_json, chat.tools))
        earlier.append(encode(f"<|im_start|>system\n<tools>\n{tools}\n</tools><|im_end|>\n"))
    for index, message in enumerate(chat.messages):
        if message.is_response and index >= chat.first_generated:
            prompt = [*earlier, encode("<|im_start|>assistant\n")]
            yield RecordedRequest(prompt, tokenizer.encode(as_generated(message)))
        if index + 1 < len(chat.messages):
            earlier.append(encode(f"<|im_start|>{message.role}\n{as_resent(message)}<|im_end|>\n"))


def as_generated(message: Message) -> str:
    thought = f"<think>\n{message.reasoning}\n</think>\n\n" if message.reasoning else ""
    return thought + as_resent(message)


def as_resent(message: Message) -> str:
    """Return a message as later prompts hold it: without reasoning, as in most templates."""
    return "\n".join(filter(None, [message.content, *map(_as_tagged, message.tool_calls)]))


def _as_tagged(call: ToolCall) -> str:
    spelled = f'{{"name": {as_json(call.name)}, "arguments": {call.arguments}}}'
    return f"<tool_call>\n{spelled}\n</tool_call>"


class _Support(NamedTuple):
    """What a chat template supports. It is found by rendering probe messages."""

    has_calls: bool = True
    has_text_arguments: bool = False
    has_parallel_calls: bool = True
    has_thought_beside_text: bool = True  # It applies to a turn that also calls a tool.


class ChatTemplate:
    """Frames chats with the model's own template, and finds in them what the model generated."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.load()
        self._tokenizer, self._renderer = tokenizer, _load_renderer(tokenizer.name)
        self._jinja2 = import_extra("jinja2", "tokenizer", "--chat-template")
        self._support = functools.cache(self._find_support)

    def frame(self, chat: Chat) -> Iterator[RecordedRequest]:
        support, turns = self._support(bool(chat.tools)), list[Turn]()
        for index, message in enumerate(chat.messages):
            own = _as_turns(message, support)
            if message.is_response and index >= chat.first_generated:
                prompt, response = self._render(turns, chat.tools, is_prompt=True), message.content
                if message.reasoning or message.tool_calls:
                    parts = [self._as_written(turns, turn, chat.tools, prompt) for turn in own]
                    response = _complete("".join(parts) * all(parts), message, prompt)
                prompt_ids = np.array(self._tokenizer.encode(prompt), np.int32)
                yield RecordedRequest([prompt_ids], self._tokenizer.encode(response))
            turns += own

    def _as_written(self, turns: list[Turn], turn: Turn, tools: Sequence[Any], prompt: str) -> str:
        """Return what a turn adds to its prompt, less the end-of-turn marker, or "" if unknown."""
        whole = self._render([*turns, turn], tools)
        plain = self._render([*turns, {"role": "assistant", "content": _PROBE}], tools)
        # A generation prompt may end with what a finished turn lacks, such as an empty thought.
        start, _, ending = plain.rpartition(_PROBE)
        shared = os.path.commonprefix([prompt, start])
        starts = [one for one in (prompt, start, shared) if one and whole.startswith(one)]
        return whole[len(starts[0]) :].removesuffix(ending) if starts else ""

    def _find_support(self, has_tools: bool) -> _Support:
        def shown(support: _Support, calls: int, text: str = "") -> str:
            turns = _as_turns(Message("assistant", text, text, _CALLS[:calls]), support)
            tools = [{"type": "function", "function": _TOOL}] * has_tools
            try:
                return self._render([{"role": "user", "content": "?"}, *turns], tools)
            except ValueError:
                return ""

        as_object, as_text = shown(_Support(), 1), shown(_Support(has_text_arguments=True), 1)
        takes_object = _CALLS[0].name in as_object and "{'key'" not in as_object
        support = _Support(_CALLS[0].name in as_object + as_text, not takes_object)
        return support._replace(
            has_parallel_calls=_CALLS[1].name in shown(support, 2),
            has_thought_beside_text=bool(shown(support, 1, _PROBE)),
        )

    def _render(self, turns: list[Turn], tools: Sequence[Any], is_prompt: bool = False) -> str:
        try:
            # This is a batch of one, since transformers refuses a lone conversation that is empty.
            (text,) = self._renderer.apply_chat_template(
                [turns], list(tools) or None, add_generation_prompt=is_prompt, tokenize=False
            )
        except self._jinja2.TemplateSyntaxError as error:
            name = self._tokenizer.name
            raise ReplayError(f"the chat template of {name!r} is damaged: {error}") from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses the messages: {error}") from error
        return str(text)


def _load_renderer(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    transformers = import_extra("transformers", "tokenizer", "--chat-template")
    is_file = Path(name).is_file()
    model, own = (str(Path(name).parent), {"tokenizer_file": name}) if is_file else (name, {})
    try:
        renderer = transformers.PreTrainedTokenizerFast.from_pretrained(model, **own)
        if not renderer.chat_template:  # A multimodal model may keep it with its processor.
            with contextlib.suppress(OSError):  # Most models have no such file.
                path = Path(transformers.utils.cached_file(model, "chat_template.json"))
                renderer.chat_template = json.loads(path.read_bytes())["chat_template"]
    except Exception as error:  # The hub's errors have no common base.
        raise ReplayError(f"cannot load the chat template of {name!r}: {error}") from error
    if not renderer.chat_template:
        raise ReplayError(
            f"the tokenizer {name!r} has no chat template, in chat_template.jinja or "
            "tokenizer_config.json. Leave out --chat-template to frame messages in ChatML"
        )
    return renderer


def _complete(written: str, message: Message, prompt: str) -> str:
    """Add the reasoning and tool calls that the model generated but its template leaves out."""
    if written and message.reasoning.strip() in written:
        return written
    shown = message._replace(content=written, tool_calls=()) if written else message
    return as_generated(shown).removeprefix("<think>\n" * prompt.rstrip().endswith("<think>"))


def _as_turns(message: Message, support: _Support) -> list[Turn]:
    calls = message.tool_calls if support.has_calls else ()
    if len(calls) > 1 and not support.has_parallel_calls:
        first = message._replace(tool_calls=calls[:1])
        rest = Message(message.role, "", tool_calls=calls[1:])
        return _as_turns(first, support) + _as_turns(rest, support)
    turn: Turn = {"role": message.role, "content": message.content if calls else as_resent(message)}
    if message.reasoning and (support.has_thought_beside_text or not (calls and message.content)):
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    for name, text, call_id in calls:
        arguments = text if support.has_text_arguments else embedded(text)
        function = {"name": name, "arguments": arguments}
        turn.setdefault("tool_calls", []).append(
            {"id": call_id, "type": "function", "function": function}
        )
    return [turn]
