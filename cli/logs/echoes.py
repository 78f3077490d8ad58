"""Find the prompt that a response starts with, as in what transformers' `generate` returns."""

import itertools
import re
from typing import Final, NamedTuple

from ngramd.cli.logs.records import Completion, Exchange

# A response may start with a shorter prompt by chance.
_LONG_PROMPT_CHARS: Final = 12
_LONG_PROMPT_TOKENS: Final = 4
_SPECIAL_TOKEN: Final = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<(?:pad|bos|eos|unk|(?:start|end)_of_turn)>"
    r"|\[(?:PAD|CLS|SEP|/?INST)\]"
)
_GENERATION_PROMPT: Final = re.compile(
    rf"(?:\s|{_SPECIAL_TOKEN.pattern}){{0,8}}?"
    r"(?:(?:assistant|model)(?:<\|end_header_id\|>)?\n\n?|assistant:|\[/INST\]"
    r"|<[|\uff5c]assistant[|\uff5c]>\n?)",
    re.IGNORECASE,
)
_LABEL: Final = re.compile(r"\s{1,8}(#+ )?\w+( \w+)?:\n?")  # An example is "### Response:".


class Echo(NamedTuple):
    """A prompt that was found in its response."""

    prompt: str | list[int]
    rest: str | list[int]  # What follows it, without padding.
    # Text before it, which either a template or the model wrote. A chat template's does not count.
    preamble: str = ""

    @property
    def is_long(self) -> bool:
        is_text = isinstance(self.prompt, str)
        return len(self.prompt) >= (_LONG_PROMPT_CHARS if is_text else _LONG_PROMPT_TOKENS)

    @property
    def is_copy(self) -> bool:
        """Return whether the response only copies the prompt or loops over it, as a model may."""
        return not self.rest or self.rest[: len(self.prompt)] == self.prompt


def find_echo(exchange: Exchange) -> Echo | None:
    if isinstance(exchange, Completion):
        prompt, response = exchange
        if isinstance(prompt, list) and isinstance(response, list):
            return _find_in_ids(prompt, response)
        is_text = isinstance(prompt, str) and isinstance(response, str)
        return _find_in_text(str(prompt), str(response)) if is_text else None
    messages, _, first = exchange
    generated = [index for index in range(first, len(messages)) if messages[index].is_response]
    if len(messages) < 2 or generated != [len(messages) - 1]:
        return None
    if messages[-2].role == "tool" or any(one.tool_calls for one in messages[-3:]):
        return None  # An answer may well start with a tool's result.
    return _find_in_text(messages[-2].content, messages[-1].content)


def without_echo(exchange: Exchange, echo: Echo) -> Exchange:
    if isinstance(exchange, Completion):
        return exchange._replace(response=echo.rest)
    *earlier, last = exchange.messages
    return exchange._replace(messages=[*earlier, last._replace(content=str(echo.rest))])


def _find_in_ids(prompt: list[int], response: list[int]) -> Echo | None:
    """Find the prompt at the start, or after left padding and a BOS token that it lacks."""
    runs = (len(list(run)) for _, run in itertools.groupby(response))
    padding, bos = next(runs, 0), next(runs, 0)
    for start in (0, padding - 1, padding, padding + 1) if bos == 1 else (0, padding - 1, padding):
        if prompt and response[start : start + len(prompt)] == prompt:
            rest = response[start + len(prompt) :]
            while len(rest) > 1 and rest[-1] == rest[-2]:  # A batch is padded to its longest row.
                rest.pop()
            return Echo(prompt, rest)
    return None


def _find_in_text(prompt: str, response: str) -> Echo | None:
    """Find the prompt, whatever decoding did to its spaces and special tokens."""
    if prompt and response.startswith(prompt):
        return Echo(prompt, _unpadded(response[len(prompt) :]))
    plain_prompt, plain = _blanked(prompt), _blanked(response)
    if not (found := _locate(plain_prompt, plain)):
        return None
    start, end, is_whole = found
    preamble, rest = plain[:start].strip(), response[end:]
    if is_whole and not preamble:
        ending = prompt[len(plain_prompt.rstrip()) :]
        ending = ending if rest.startswith(ending) else _SPECIAL_TOKEN.sub("", ending)
        rest = rest.removeprefix(ending)
        cue = _GENERATION_PROMPT.match(rest)
        return Echo(prompt, _unpadded(rest[cue.end() if cue else 0 :]))
    if cue := _GENERATION_PROMPT.match(rest):
        return Echo(prompt, _unpadded(rest[cue.end() :]))
    if not preamble or "```" in preamble[-20:]:  # A model that completes code often restates it.
        return None
    label = _LABEL.match(rest)
    echo = Echo(prompt, _unpadded(rest[label.end() if label else 0 :]), preamble)
    return echo if echo.is_long else None


def _locate(prompt: str, text: str) -> tuple[int, int, bool] | None:
    """Return where a prompt starts and ends in a text, ignoring spaces, and if it is in one piece.

    A template may put headings between its paragraphs, as Alpaca's does.
    """
    wanted, packed = "".join(prompt.split()), "".join(text.split())
    if not wanted or len(wanted) > len(packed):
        return None
    is_whole = wanted in packed
    pieces = [wanted] if is_whole else ["".join(one.split()) for one in prompt.split("\n\n")]
    end = 0
    for piece in pieces:
        if (index := packed.find(piece, end)) < 0:
            return None
        end = index + len(piece)
    start = packed.find(next(filter(None, pieces)))
    return _position(text, start), _position(text, end - 1) + 1, is_whole


def _position(text: str, count: int) -> int:
    """Return the index of the character that follows `count` others, not counting spaces."""
    return next(itertools.islice(re.finditer(r"\S", text), count, None)).start()


def _blanked(text: str) -> str:
    """Replace special tokens with spaces, so that all other characters keep their positions."""
    return _SPECIAL_TOKEN.sub(lambda token: " " * len(token[0]), text)


def _unpadded(text: str) -> str:
    padding = _SPECIAL_TOKEN.search(text, len(_blanked(text).rstrip()))
    return text[: padding.start()] if padding else text
