"""Decide whether a file's responses were saved with their prompts, and take those off.

A program that saves the prompt does so every time, and a model repeats it only now and then. So the
decision is made for a whole file, never for one record.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final

from ngramd.cli.logs.echoes import Echo, find_echo, without_echo
from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.records import BadRecord, Completion, Exchange, ParsedRecord

_LOOKAHEAD_RECORDS: Final = 32
_CHOOSE: Final = (
    "Give --strip-prompt if the log was saved that way, or --no-strip-prompt if the model wrote it"
)

_Echoes = list[tuple[Exchange, Echo | None]]


@dataclass
class _Counters:
    """The responses that show how a file was saved, and how many start with their prompt."""

    responses: int = 0
    echoes: int = 0

    def add(self, found: _Echoes) -> None:
        for exchange, echo in found:
            if echo is None or echo.preamble:
                self.responses += _is_answered(exchange)
            elif echo.is_long and not echo.is_copy:
                self.responses += 1
                self.echoes += 1

    @property
    def are_mostly_echoes(self) -> bool:
        return 2 * self.echoes > self.responses


@dataclass
class PromptStripper:
    is_wanted: bool | None = None  # With None, each file's own responses decide.
    stripped: int = field(default=0, init=False)
    kept: int = field(default=0, init=False)  # These start with their prompt, and were left whole.

    def strip(
        self, records: Iterable[ParsedRecord | BadRecord], name: str
    ) -> Iterator[ParsedRecord | BadRecord]:
        """Yield one file's records. Raise `ReplayError` if it is unclear how they were saved."""
        if self.is_wanted is False:
            yield from records
            return
        counters = _Counters()
        strips: bool | None = self.is_wanted
        unread = ((record, _echoes_in(record)) for record in records)
        ahead = collections.deque[tuple[ParsedRecord | BadRecord, _Echoes]]()
        while item := ahead.popleft() if ahead else next(unread, None):
            record, found = item
            if strips is None and any(echo for _, echo in found):
                ahead.extend(itertools.islice(unread, _LOOKAHEAD_RECORDS))
                sample = [one for _, echoes in (item, *ahead) for one in echoes]
                strips = _decide(sample, counters, record.location)
            counters.add(found)
            if isinstance(record, ParsedRecord):
                exchanges = [self._apply(*one, bool(strips)) for one in found]
                record = record._replace(exchanges=exchanges)
            yield record
        is_common = counters.echoes > 1 and 3 * counters.echoes > counters.responses
        if self.is_wanted is None and (not counters.are_mostly_echoes if strips else is_common):
            raise ReplayError(
                f"{name}: {counters.echoes} of {counters.responses} responses start with their "
                f"prompt. {_CHOOSE}"
            )

    def _apply(self, exchange: Exchange, echo: Echo | None, strips: bool) -> Exchange:
        if echo is None or (echo.preamble and not self.is_wanted):
            return exchange
        if not strips:
            self.kept += echo.is_long
            return exchange
        self.stripped += 1
        return without_echo(exchange, echo)


def _echoes_in(record: ParsedRecord | BadRecord) -> _Echoes:
    exchanges = record.exchanges if isinstance(record, ParsedRecord) else []
    return [(exchange, find_echo(exchange)) for exchange in exchanges]


def _is_answered(exchange: Exchange) -> bool:
    if isinstance(exchange, Completion):
        return bool(exchange.response)
    return any(message.is_response for message in exchange.messages[exchange.first_generated :])


def _decide(sample: _Echoes, earlier: _Counters, location: str) -> bool:
    counters = _Counters(earlier.responses, earlier.echoes)
    counters.add(sample)
    prompts: dict[str, list[str]] = {}
    for _, echo in sample:
        if echo and echo.preamble:
            prompts.setdefault(echo.preamble, []).append(str(echo.prompt))
    for preamble, texts in prompts.items():  # A template puts the same text before each prompt.
        if len(set(texts)) > 1 and 2 * len(texts) > counters.responses:
            raise ReplayError(
                f"{location}: most responses start with {preamble[:60]!r} and then their prompt. "
                f"{_CHOOSE}"
            )
    return counters.are_mostly_echoes
