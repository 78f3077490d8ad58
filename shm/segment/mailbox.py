"""Send commands to a daemon through its segment, and read its answers.

Unlike a socket, the segment already reaches across containers and has the right permissions. One
caller at a time holds the mailbox's lock. It sends its command in parts, and then asks for each
part of the answer. Each message has the next serial number, and its reply has the same one. A
refusal has the negative of the command's first serial.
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

COMMAND_BYTES_MAX: Final = 64 << 20  # This excludes the command's data, which are streamed.
ANSWER_TIMEOUT_S: Final = 300.0  # A large snapshot may be under way.
_CALLER_TIMEOUT_S: Final = 30.0
_POLL_S: Final = 0.0005
_STOP_SERIAL: Final = 1  # A failed stop is reported as a refusal of this serial.
_PART_BYTES: Final = MESSAGE_BYTES - 1

# A message's first byte gives its kind.
START: Final = b"S"  # A command's first part. A command is a line of JSON, and then any data.
PART: Final = b"P"  # Any other part. An empty one from the daemon asks for more of the command.
NEXT: Final = b"N"  # The command is whole, and the caller wants the answer's next part.
END: Final = b"E"
FAILURE: Final = b"F"


class CallerLeftError(Exception):
    """Raised in the daemon when the caller no longer waits for the answer."""


def ask(
    name: str,
    command: dict[str, Any],
    data: Iterable[bytes] = (),
    timeout_s: float = ANSWER_TIMEOUT_S,
) -> Iterator[bytes]:
    """Send the daemon `name` a command, and yield its answer in parts or raise `DaemonError`."""
    line = json.dumps(command).encode() + b"\n"
    if len(line) > COMMAND_BYTES_MAX:
        raise DaemonError(f"the command has {len(line)} bytes; the limit is {COMMAND_BYTES_MAX}")
    with contextlib.closing(Segment.attach(name)) as segment:
        segment.check_trust()
        mailbox = segment.control.mailbox
        await_daemon(segment, lambda: segment.locks.try_lock(MAILBOX_LOCK_BYTE), timeout_s)
        serial = first_serial = secrets.randbits(62)

        def read_answer() -> bytes | None:
            return _read(mailbox.answer, -first_serial) or _read(mailbox.answer, serial)

        kinds = itertools.chain([START], itertools.repeat(PART))
        parts = _split(itertools.chain([line], data))
        messages = (kind + part for kind, part in zip(kinds, parts, strict=False))
        for message in itertools.chain(messages, itertools.repeat(NEXT)):
            _post(mailbox.question, serial, message)
            answer = await_daemon(segment, read_answer, timeout_s)
            if answer.startswith(FAILURE):
                raise DaemonError(answer[1:].decode(errors="replace"))
            if answer.startswith(END):
                return
            if message == NEXT:
                yield answer[1:]
            serial += 1


def find_command(segment: Segment, served_serial: int) -> int | None:
    """Return the serial of a new command whose caller still waits, or None. The daemon calls."""
    serial = segment.control.mailbox.question.serial
    if serial == served_serial or not segment.locks.is_held_elsewhere(MAILBOX_LOCK_BYTE):
        return None
    message = _read(segment.control.mailbox.question, serial)
    return serial if message and message.startswith(START) else None


def peek_action(segment: Segment, serial: int) -> object:
    """Return a waiting command's action, if its first message shows it. The daemon calls."""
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
        """Return the next `size` bytes of the command's data, or fewer at the end of the data."""
        while len(self._unread) < size and self._receive():
            pass
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def answer(self, chunks: Iterable[bytes]) -> None:
        while self._receive():
            self._unread.clear()
        for part in _split(chunks):
            self._reply(part)
        _post(self._mailbox.answer, self._serial, END)

    def _receive(self) -> bool:
        """Append the command's next part to `_unread`. Return False if no part is left."""
        if self._message != NEXT:
            self._message = self._reply(b"") if self._message else self._await_message()
            self._unread += self._message[1:]
        return self._message != NEXT

    def _reply(self, part: bytes) -> bytes:
        """Post a reply, and return the caller's next message."""
        _post(self._mailbox.answer, self._serial, PART + part)
        self._serial += 1
        return self._await_message()

    def _await_message(self) -> bytes:
        question, deadline = self._mailbox.question, time.monotonic() + _CALLER_TIMEOUT_S
        while not (message := _read(question, self._serial)):
            has_new_caller = question.serial not in (self._serial - 1, self._serial)
            if has_new_caller or time.monotonic() > deadline:
                _post(self._mailbox.answer, 0, END)  # Leave no part of an export in the segment.
                raise CallerLeftError
            time.sleep(_POLL_S)
        return message


def refuse(segment: Segment, serial: int, reason: str) -> None:
    """Fail the command that began with `serial`, even in mid-answer. The daemon calls."""
    text = reason.encode(errors="backslashreplace")[:_PART_BYTES]
    _post(segment.control.mailbox.answer, -serial, FAILURE + text)


def post_stop_error(segment: Segment, reason: str) -> None:
    """Leave the reason why the daemon's stop failed, for `ngramd stop` to report."""
    refuse(segment, _STOP_SERIAL, reason)


def read_stop_error(segment: Segment) -> str | None:
    message = _read(segment.control.mailbox.answer, -_STOP_SERIAL)
    return message[1:].decode(errors="replace") if message else None


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        for start in range(0, len(chunk), _PART_BYTES):
            yield chunk[start : start + _PART_BYTES]


def _post(message: Message, serial: int, text: bytes) -> None:
    _text_of(message)[:] = text.ljust(MESSAGE_BYTES, b"\0")  # The padding wipes earlier tokens.
    message.size_bytes = len(text)
    message.checksum = zlib.crc32(text, serial & 0xFFFFFFFF)
    message.serial = serial


def _read(message: Message, serial: int) -> bytes | None:
    """Return the message once it is whole. Python has no fences, so the checksum shows that."""
    if message.serial != serial or not 0 <= (size_bytes := message.size_bytes) <= MESSAGE_BYTES:
        return None
    text = bytes(_text_of(message)[:size_bytes])
    return text if zlib.crc32(text, serial & 0xFFFFFFFF) == message.checksum else None


def _text_of(message: Message) -> memoryview:
    return memoryview(message.text).cast("B")  # type: ignore[arg-type]


def await_daemon(segment: Segment, attempt: Callable[[], Any], timeout_s: float) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := attempt()):
        if not segment.is_supervised():
            raise DaemonError(f"daemon {segment.name!r} ended before it answered")
        if time.monotonic() > deadline:
            raise DaemonError(f"daemon {segment.name!r} gave no answer in {timeout_s:g} s")
        time.sleep(_POLL_S)
    return result
