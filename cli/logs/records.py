"""The records that every file format is read into, and the exchanges that they are parsed into."""

from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

RECORD_CHARS_MAX: Final = 64 << 20
UNDECODABLE: Final = "\ufdd0"  # This noncharacter stands for bytes that could not be decoded.


class Record(NamedTuple):
    location: str  # Errors quote it, as in "file:line".
    value: Any
    is_row_of_text: bool = False  # It comes from CSV, where a list can only be written as text.
    source: Any = None  # What --select made `value` from.


class BadRecord(NamedTuple):
    location: str
    cause: str


Records = Iterator[Record | BadRecord]


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, as the model spelled it.
    id: str = ""


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    unknown_parts: tuple[str, ...] = ()  # The types of the content parts that were left out.

    @property
    def is_response(self) -> bool:
        return self.role == "assistant" and bool(self.content or self.reasoning or self.tool_calls)

    def joined(self, *others: "Message", separator: str = "\n") -> "Message":
        """Join messages into one. The default separator is the one that vLLM puts between parts."""
        _, texts, thoughts, calls, call_ids, unknown = zip(self, *others, strict=True)
        content, reasoning = (separator.join(filter(None, parts)) for parts in (texts, thoughts))
        return Message(
            self.role, content, reasoning, sum(calls, ()), max(call_ids), sum(unknown, ())
        )


class Chat(NamedTuple):
    messages: list[Message]
    tools: Sequence[Any] = ()
    # Assistant messages before this one were sent, not generated, as in a logged API call.
    first_generated: int = 0


class Completion(NamedTuple):
    """Text or token ids that the model saw as they are, with no chat framing."""

    prompt: str | list[int]
    response: str | list[int]


Exchange: TypeAlias = Chat | Completion


class ParsedRecord(NamedTuple):
    record: Record
    exchanges: list[Exchange]

    @property
    def location(self) -> str:
        return self.record.location
