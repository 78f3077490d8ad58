"""Turn logs into requests, one at a time."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ngramd.cli.logs.batches import BatchJoin
from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.fields import FieldNames, Fields
from ngramd.cli.logs.files import display_name, read_records
from ngramd.cli.logs.framing import ChatTemplate, as_generated, frame_in_chatml
from ngramd.cli.logs.gathering import gather
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.records import (
    BadRecord,
    Chat,
    Completion,
    Exchange,
    ParsedRecord,
    Record,
    Records,
)
from ngramd.cli.logs.shapes import parse_record
from ngramd.cli.logs.stripping import PromptStripper
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.users import Users
from ngramd.cli.logs.values import as_text
from ngramd.shm.arguments import check_history_len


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
    on_bad: Callable[[str], None] | None = None  # If set, bad records go to it and are skipped.
    namespace_field: str | None = None
    strip_prompt: bool | None = None  # With None, it is done in files where most responses need it.
    stripper: PromptStripper = field(default_factory=PromptStripper, init=False)
    unknown_parts: collections.Counter[str] = field(default_factory=collections.Counter, init=False)
    first_exchange: tuple[str, str] | None = field(default=None, init=False)
    has_chats: bool = field(default=False, init=False)  # Whether the chat template was used.
    bad_records: int = field(default=0, init=False)
    unanswered_records: int = field(default=0, init=False)  # Failed calls count here.

    @property
    def name(self) -> str:
        return ", ".join(map(display_name, self.paths))

    @functools.cached_property
    def users(self) -> Users:
        return Users(self.fields)

    def __iter__(self) -> Iterator[RecordedRequest]:
        self.bad_records = self.unanswered_records = 0
        self.stripper, self.unknown_parts = PromptStripper(self.strip_prompt), collections.Counter()
        is_empty = True
        with contextlib.closing(BatchJoin()) as batches:
            requests = itertools.chain.from_iterable(map(self._requests_in, self._records(batches)))
            for request in itertools.islice(requests, self.requests_max):
                is_empty = False
                yield request
        if is_empty:
            message = f"{self.name} has no response to replay"
            if (bad := self.bad_records) or self.unanswered_records:
                message += f": {bad} record(s) are bad, and {self.unanswered_records} have none"
            raise ReplayError(message)

    def _records(self, batches: BatchJoin) -> Iterator[ParsedRecord | BadRecord]:
        for path in self.paths:
            records = map(self._parse, self._records_in(path, batches))
            yield from self.stripper.strip(records, display_name(path))
        yield from self.stripper.strip(map(self._parse, batches.joined()), self.name)

    def _records_in(self, path: Path, batches: BatchJoin) -> Records:
        is_named = bool(self.fields.given)  # Fields that the user named are not a batch's.
        for record in gather(read_records(path, self.fields, self.encoding), self.fields):
            try:
                if isinstance(record, BadRecord) or is_named or not batches.take(record):
                    yield record
            except (ValueError, RecursionError) as error:
                yield BadRecord(record.location, str(error))

    def _parse(self, record: Record | BadRecord) -> ParsedRecord | BadRecord:
        if isinstance(record, BadRecord):
            return record
        try:
            return ParsedRecord(record, parse_record(record, self.fields))
        except (TypeError, ValueError, RecursionError) as error:
            return _as_bad(record, error)

    def _requests_in(self, parsed: ParsedRecord | BadRecord) -> Iterator[RecordedRequest]:
        if isinstance(parsed, BadRecord):
            self._reject(parsed)
            return
        record, is_answered = parsed.record, False
        try:
            user = self.users.find(record) if self.namespace_field is None else None
            for exchange in parsed.exchanges:
                for message in exchange.messages if isinstance(exchange, Chat) else ():
                    self.unknown_parts.update(message.unknown_parts)
                for request in self._tokenize(exchange):
                    length = sum(map(len, request.prompt_parts)) + len(request.response)
                    check_history_len(length, "the request")
                    if request.response:
                        is_answered = True
                        self.first_exchange = self.first_exchange or _as_texts(exchange)
                        yield request._replace(tenant=self._tenant_of(record), user=user)
        except (TypeError, ValueError, RecursionError) as error:
            self._reject(_as_bad(record, error))
        else:
            self.unanswered_records += not is_answered

    def _tenant_of(self, record: Record) -> str | None:
        if self.namespace_field is None:
            return ""
        try:
            tenant = Fields(record.value).at(self.namespace_field)
        except ValueError:  # A record may lack the field, as "user" is optional in OpenAI's API.
            return None
        text = as_text(tenant, "the --namespace-field")
        return self.users.name_of(self.namespace_field, text) if text else None

    def _tokenize(self, exchange: Exchange) -> Iterator[RecordedRequest]:
        if isinstance(exchange, Completion):
            prompt, response = (
                self.tokenizer.encode(part) if isinstance(part, str) else part for part in exchange
            )
            yield RecordedRequest([np.array(prompt, np.int32)], response)
        elif self.use_chat_template:
            self.has_chats = True
            yield from self._template.frame(exchange)
        else:
            yield from frame_in_chatml(exchange, self.tokenizer)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def _reject(self, record: BadRecord) -> None:
        message = f"{record.location}: {record.cause}"
        if self.on_bad is None:
            raise ReplayError(f"{message}\n--skip-bad goes on past bad records.")
        self.bad_records += 1
        self.on_bad(message)


def _as_bad(record: Record, error: Exception) -> BadRecord:
    is_deep = isinstance(error, RecursionError)
    return BadRecord(record.location, "the record is nested too deeply" if is_deep else str(error))


def _as_texts(exchange: Exchange) -> tuple[str, str]:
    """Return the message before an exchange's first response, and that response."""
    if isinstance(exchange, Completion):
        return str(exchange.prompt), str(exchange.response)
    messages, _, first = exchange
    index = next(n for n in range(first, len(messages)) if messages[n].is_response)
    return as_generated(messages[index - 1]) if index else "", as_generated(messages[index])
