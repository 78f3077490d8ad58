"""Commands for a daemon, and their answers, through its segment.

Unlike a socket, the segment already reaches across containers and has the right permissions. One
caller at a time holds the mailbox's lock. It sends its command in parts, and then asks for each
part of the answer. Every letter has the next serial, and is answered under it. A refusal has the
negative of the first serial.
"""

import contextlib
import itertools
import json
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from ngramd.shm.errors import DaemonError
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import MAILBOX_LOCK_BYTE, MESSAGE_BYTES, Message

COMMAND_BYTES_MAX: Final = 64 << 20  # Without its data, which are read as they come.
ANSWER_TIMEOUT_S: Final = 300.0  # A large snapshot may be under way.
_CALLER_TIMEOUT_S: Final = 30.0
_POLL_S: Final = 0.0005
_LAST_SERIAL: Final = 1
_PART_BYTES: Final = MESSAGE_BYTES - 1

# A letter's first byte.
START: Final = b"S"  # A command's first part. A command is a line of JSON, and then any data.
PART: Final = b"P"  # Any other part. An empty one from the daemon asks for more of the command.
NEXT: Final = b"N"  # The command is whole, and the caller wants the answer's next part.
END: Final = b"E"
FAILURE: Final = b"F"


class CallerLeftError(Exception):
    """For the daemon: no one waits for the answer any more."""


def ask(
    name: str,
    command: dict[str, Any],
    data: Iterable[bytes] = (),
    timeout_s: float = ANSWER_TIMEOUT_S,
) -> Iterator[bytes]:
    """Yield the parts of the answer of the daemon `name`, or raise `DaemonError`."""
    line = json.dumps(command).encode() + b"\n"
    if len(line) > COMMAND_BYTES_MAX:
        raise DaemonError(f"the command has {len(line)} bytes; the limit is {COMMAND_BYTES_MAX}")
    with contextlib.closing(Segment.attach(name)) as segment:
        segment.check_trust()
        mailbox = segment.control.mailbox
        _await(segment, lambda: segment.locks.try_lock(MAILBOX_LOCK_BYTE), timeout_s)
        serial = first_serial = secrets.randbits(62)

        def read_answer() -> bytes | None:
            return _read(mailbox.answer, -first_serial) or _read(mailbox.answer, serial)

        kinds = itertools.chain([START], itertools.repeat(PART))
        cut = itertools.chain.from_iterable(map(_cut, itertools.chain([line], data)))
        parts = (kind + part for kind, part in zip(kinds, cut, strict=False))
        for message in itertools.chain(parts, itertools.repeat(NEXT)):
            _post(mailbox.question, serial, message)
            answer = _await(segment, read_answer, timeout_s)
            if answer.startswith(FAILURE):
                raise DaemonError(answer[1:].decode(errors="replace"))
            if answer.startswith(END):
                return
            if message == NEXT:
                yield answer[1:]
            serial += 1


def find_command(segment: Segment, served_serial: int) -> int | None:
    """For the daemon: the serial of a command that is new and whose caller waits."""
    serial = segment.control.mailbox.question.serial
    if serial == served_serial or not segment.locks.is_held_elsewhere(MAILBOX_LOCK_BYTE):
        return None
    message = _read(segment.control.mailbox.question, serial)
    return serial if message and message.startswith(START) else None


def peek_action(segment: Segment, serial: int) -> object:
    """For the daemon: return the action of a command that waits, if its first letter shows it."""
    message = _read(segment.control.mailbox.question, serial) or b""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        return json.loads(message[1:].partition(b"\n")[0]).get("action")
    return None


class Conversation:
    """The daemon's side of one command. Its methods raise `CallerLeftError`."""

    def __init__(self, segment: Segment, serial: int) -> None:
        self._mailbox = segment.control.mailbox
        self._serial = serial
        self._unread = bytearray()
        self._message = b""

    def read_command(self) -> dict[str, Any]:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            if searched > COMMAND_BYTES_MAX:
                raise DaemonError(f"the command is longer than {COMMAND_BYTES_MAX} bytes")
            if not self._receive():
                break
        command = json.loads(self.read(end + 1))
        return command if isinstance(command, dict) else {}

    def read(self, size: int) -> bytes:
        """Of the command's data. Fewer bytes come only at their end."""
        while len(self._unread) < size and self._receive():
            pass
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def answer(self, chunks: Iterable[bytes]) -> None:
        while self._receive():
            self._unread.clear()
        for chunk in chunks:
            for part in _cut(chunk):
                self._reply(part)
        _post(self._mailbox.answer, self._serial, END)

    def _receive(self) -> bool:
        """The next part of the command, if there is one."""
        if self._message != NEXT:
            self._message = self._reply(b"") if self._message else self._await_message()
            self._unread += self._message[1:]
        return self._message != NEXT

    def _reply(self, part: bytes) -> bytes:
        """Return the caller's next letter."""
        _post(self._mailbox.answer, self._serial, PART + part)
        self._serial += 1
        return self._await_message()

    def _await_message(self) -> bytes:
        question, deadline = self._mailbox.question, time.monotonic() + _CALLER_TIMEOUT_S
        while not (message := _read(question, self._serial)):
            is_anothers = question.serial not in (self._serial - 1, self._serial)
            if is_anothers or time.monotonic() > deadline:
                _post(self._mailbox.answer, 0, END)  # Or a part of an export would stay there.
                raise CallerLeftError
            time.sleep(_POLL_S)
        return message


def refuse(segment: Segment, serial: int, reason: str) -> None:
    """For the daemon, in place of an answer or of its rest. `serial` is the command's."""
    text = reason.encode(errors="backslashreplace")[:_PART_BYTES]
    _post(segment.control.mailbox.answer, -serial, FAILURE + text)


def post_last_words(segment: Segment, reason: str) -> None:
    """For a daemon whose stop has gone wrong, so that `ngramd stop` can say so."""
    refuse(segment, _LAST_SERIAL, reason)


def read_last_words(segment: Segment) -> str | None:
    message = _read(segment.control.mailbox.answer, -_LAST_SERIAL)
    return message[1:].decode(errors="replace") if message else None


def _cut(text: bytes) -> Iterator[bytes]:
    return (text[start : start + _PART_BYTES] for start in range(0, len(text), _PART_BYTES))


def _post(message: Message, serial: int, text: bytes) -> None:
    _text_of(message)[:] = text.ljust(MESSAGE_BYTES, b"\0")  # No tokens stay behind.
    message.size_bytes = len(text)
    message.checksum = zlib.crc32(text, serial & 0xFFFFFFFF)
    message.serial = serial


def _read(message: Message, serial: int) -> bytes | None:
    """Python has no fences, so the checksum is what shows that all of a letter has arrived."""
    if message.serial != serial or not 0 <= (size_bytes := message.size_bytes) <= MESSAGE_BYTES:
        return None
    text = bytes(_text_of(message)[:size_bytes])
    return text if zlib.crc32(text, serial & 0xFFFFFFFF) == message.checksum else None


def _text_of(message: Message) -> memoryview:
    return memoryview(message.text).cast("B")  # type: ignore[arg-type]


def _await(segment: Segment, attempt: Callable[[], Any], timeout_s: float) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := attempt()):
        if not segment.is_supervised():
            raise DaemonError(f"daemon {segment.name!r} ended before it answered")
        if time.monotonic() > deadline:
            raise DaemonError(f"daemon {segment.name!r} gave no answer in {timeout_s:g} s")
        time.sleep(_POLL_S)
    return result
