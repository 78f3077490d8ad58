"""Turn logs into requests, one at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ngramd.integration.replay.chat_template import ChatTemplate
from ngramd.integration.replay.chatml import frame_in_chatml
from ngramd.integration.replay.errors import BadRecordError, ReplayError
from ngramd.integration.replay.logs.batches import BatchJoin
from ngramd.integration.replay.logs.exchanges import Completion, Exchange
from ngramd.integration.replay.logs.fields import FieldNames
from ngramd.integration.replay.logs.files import read_records
from ngramd.integration.replay.logs.records import BadRecord, Record
from ngramd.integration.replay.logs.shapes import parse_record, unbundle
from ngramd.integration.replay.logs.streams import display_name
from ngramd.integration.replay.recorded import RecordedRequest
from ngramd.integration.replay.tokenizer import Tokenizer
from ngramd.shm.arguments import check_history_len

__all__ = ["Log", "RecordedRequest", "read_trace"]


def read_trace(path: Path, tokenizer: str | None = None) -> Iterator[RecordedRequest]:
    return iter(Log([path], Tokenizer(tokenizer)))


@dataclass
class Log:
    """The requests in some files, in order. Iterating raises `ReplayError` at a bad record."""

    paths: Sequence[Path]
    tokenizer: Tokenizer
    use_chat_template: bool = False
    fields: FieldNames = field(default_factory=FieldNames)
    encoding: str | None = None
    requests_max: int | None = None
    on_bad: Callable[[str], None] | None = None  # If given, it is told, and the reading goes on.
    bad_records: int = field(default=0, init=False)
    unanswered_records: int = field(default=0, init=False)  # Such as calls that failed.

    @property
    def name(self) -> str:
        return ", ".join(map(display_name, self.paths))

    def __iter__(self) -> Iterator[RecordedRequest]:
        self.bad_records = self.unanswered_records = 0
        is_empty = True
        with contextlib.closing(BatchJoin()) as batches:
            requests = itertools.chain.from_iterable(map(self._requests_in, self._records(batches)))
            for request in itertools.islice(requests, self.requests_max):
                is_empty = False
                yield request
        if is_empty:
            raise ReplayError(f"{self.name} has no response to replay{self._describe_unused()}")

    def _describe_unused(self) -> str:
        if not self.bad_records and not self.unanswered_records:
            return ""
        return f": {self.bad_records} record(s) are bad, and {self.unanswered_records} have none"

    def _records(self, batches: BatchJoin) -> Iterator[Record | BadRecord]:
        for path in self.paths:
            for bundle in read_records(path, self.fields, self.encoding):
                if isinstance(bundle, BadRecord):
                    yield bundle
                    continue
                for record in unbundle(bundle, self.fields):
                    try:
                        if self.fields.given or not batches.take(record):
                            yield record
                    except ValueError as error:
                        yield BadRecord(record.place, str(error))
        yield from batches.joined()

    def _requests_in(self, record: Record | BadRecord) -> Iterator[RecordedRequest]:
        if isinstance(record, BadRecord):
            self._reject(record)
            return
        is_answered = False
        try:
            for exchange in parse_record(record, self.fields):
                for request in self._tokenize(exchange):
                    length = sum(map(len, request.prompt_parts)) + len(request.response)
                    check_history_len(length, "the request")
                    if request.response:
                        is_answered = True
                        yield request
        except (TypeError, ValueError) as error:
            self._reject(BadRecord(record.place, str(error)))
        else:
            self.unanswered_records += not is_answered

    def _tokenize(self, exchange: Exchange) -> Iterator[RecordedRequest]:
        if isinstance(exchange, Completion):
            prompt, response = (
                self.tokenizer.encode(part) if isinstance(part, str) else part for part in exchange
            )
            yield RecordedRequest([np.array(prompt, np.int32)], response)
        elif self.use_chat_template:
            yield from self._template.frame(exchange)
        else:
            yield from frame_in_chatml(exchange, self.tokenizer)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def _reject(self, record: BadRecord) -> None:
        message = f"{record.place}: {record.cause}"
        if self.on_bad is None:
            raise BadRecordError(message)
        self.bad_records += 1
        self.on_bad(message)
