"""Frame a chat with the model's own template, and find in it what the model generated."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from ngramd.cli.logs.chatml import as_generated, as_resent
from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.exchanges import Chat, Message, ToolCall
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.values import embedded

_PROBE: Final = "ngramd-probe"
_CALLS: Final = tuple(ToolCall(f"probe{n}", '{"key": "value"}', f"probecal{n}") for n in "01")
_TOOL: Final = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}

Turn = dict[str, Any]


class _Habits(NamedTuple):
    """Templates differ in what they take."""

    has_calls: bool = True
    has_text_arguments: bool = False
    has_parallel_calls: bool = True
    has_thought_beside_text: bool = True  # In a turn that also calls a tool.


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.load()
        self._tokenizer, self._renderer = tokenizer, _load_renderer(tokenizer.name)
        self._habits = functools.cache(self._find_habits)

    def frame(self, chat: Chat) -> Iterator[RecordedRequest]:
        habits, turns = self._habits(bool(chat.tools)), list[Turn]()
        for index, message in enumerate(chat.messages):
            own = _as_turns(message, habits)
            if message.is_response and index >= chat.first_generated:
                prompt, response = self._render(turns, chat.tools, cue=True), message.content
                if message.reasoning or message.tool_calls:
                    parts = [self._as_written(turns, turn, chat.tools, prompt) for turn in own]
                    response = _complete("".join(parts) * all(parts), message, prompt)
                prompt_ids = np.array(self._tokenizer.encode(prompt), np.int32)
                yield RecordedRequest([prompt_ids], self._tokenizer.encode(response))
            turns += own

    def _as_written(self, turns: list[Turn], turn: Turn, tools: Sequence[Any], prompt: str) -> str:
        """What a turn adds to its prompt, without the end-of-turn marker, or else ""."""
        whole = self._render([*turns, turn], tools, cue=False)
        plain = self._render([*turns, {"role": "assistant", "content": _PROBE}], tools, cue=False)
        # Some cues end with what a finished turn lacks, such as an empty thought.
        start, _, ending = plain.rpartition(_PROBE)
        shared = os.path.commonprefix([prompt, start])
        starts = [one for one in (prompt, start, shared) if one and whole.startswith(one)]
        return whole[len(starts[0]) :].removesuffix(ending) if starts else ""

    def _find_habits(self, has_tools: bool) -> _Habits:
        def shown(habits: _Habits, calls: int, text: str = "") -> str:
            turns = _as_turns(Message("assistant", text, text, _CALLS[:calls]), habits)
            tools = [{"type": "function", "function": _TOOL}] * has_tools
            try:
                return self._render([{"role": "user", "content": "?"}, *turns], tools, cue=False)
            except ValueError:
                return ""

        as_object, as_text = shown(_Habits(), 1), shown(_Habits(has_text_arguments=True), 1)
        takes_object = _CALLS[0].name in as_object and "{'key'" not in as_object
        habits = _Habits(_CALLS[0].name in as_object + as_text, not takes_object)
        return habits._replace(
            has_parallel_calls=_CALLS[1].name in shown(habits, 2),
            has_thought_beside_text=bool(shown(habits, 1, _PROBE)),
        )

    def _render(self, turns: list[Turn], tools: Sequence[Any], cue: bool) -> str:
        try:
            # As a batch of one, since it refuses a lone conversation that is empty.
            (text,) = self._renderer.apply_chat_template(
                [turns], list(tools) or None, add_generation_prompt=cue, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            if type(error).__name__ == "TemplateSyntaxError":
                name = self._tokenizer.name
                raise ReplayError(f"the chat template of {name!r} is damaged: {error}") from None
            raise ValueError(f"the chat template refuses the messages: {error}") from error
        return str(text)


def _load_renderer(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    transformers = import_extra("transformers", "tokenizer", "--chat-template")
    is_file = Path(name).is_file()
    place, own = (str(Path(name).parent), {"tokenizer_file": name}) if is_file else (name, {})
    try:
        renderer = transformers.PreTrainedTokenizerFast.from_pretrained(place, **own)
        if not renderer.chat_template:  # A multimodal model may keep it with its processor.
            find = transformers.utils.cached_file
            path = find(place, "chat_template.json", _raise_exceptions_for_missing_entries=False)
            renderer.chat_template = path and json.loads(Path(path).read_bytes())["chat_template"]
    except Exception as error:  # The hub's errors have no common base.
        raise ReplayError(f"cannot load the chat template of {name!r}: {error}") from error
    if not renderer.chat_template:
        raise ReplayError(
            f"the tokenizer {name!r} has no chat template, in chat_template.jinja or "
            "tokenizer_config.json. Leave out --chat-template to frame messages in ChatML"
        )
    return renderer


def _complete(written: str, message: Message, prompt: str) -> str:
    """The model generated its reasoning and its calls, even if its template does not show them."""
    if written and message.reasoning.strip() in written:
        return written
    shown = message._replace(content=written, tool_calls=()) if written else message
    return as_generated(shown).removeprefix("<think>\n" * prompt.rstrip().endswith("<think>"))


def _as_turns(message: Message, habits: _Habits) -> list[Turn]:
    calls = message.tool_calls if habits.has_calls else ()
    if len(calls) > 1 and not habits.has_parallel_calls:
        first, rest = (
            message._replace(tool_calls=calls[:1]),
            Message(message.role, "", "", calls[1:]),
        )
        return _as_turns(first, habits) + _as_turns(rest, habits)
    turn: Turn = {"role": message.role, "content": message.content if calls else as_resent(message)}
    if message.reasoning and (habits.has_thought_beside_text or not (calls and message.content)):
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    for name, text, call_id in calls:
        function = {
            "name": name,
            "arguments": text if habits.has_text_arguments else embedded(text),
        }
        turn.setdefault("tool_calls", []).append(
            {"id": call_id, "type": "function", "function": function}
        )
    return [turn]
