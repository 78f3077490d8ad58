"""Commands for a daemon, and their answers, through its segment.

Unlike a socket, the segment already reaches across containers and has the right permissions. One
caller at a time holds the mailbox's lock. An answer comes in parts, each asked for in turn
under the next serial. A refusal has the negative of the command's serial.
"""

import contextlib
import ctypes
import json
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from ngramd.shm.errors import DaemonError
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import LETTER_BYTES, MAILBOX_LOCK_BYTE, Letter

ANSWER_TIMEOUT_S: Final = 300.0  # A large snapshot may be under way.
_CALLER_TIMEOUT_S: Final = 30.0
_POLL_S: Final = 0.0005
_LAST_SERIAL: Final = 1
_NEXT_PART: Final = b"+"
# The first byte of an answer's letter.
_PART: Final = b"P"
_END: Final = b"E"
_FAILURE: Final = b"F"


def ask(name: str, command: dict[str, Any]) -> Iterator[bytes]:
    """Yield the parts of the answer of the daemon `name`, or raise `DaemonError`."""
    with contextlib.closing(Segment.attach(name)) as segment:
        segment.check_trust()
        mailbox = segment.control.mailbox
        _await(segment, lambda: segment.locks.try_lock(MAILBOX_LOCK_BYTE))
        serial, question = secrets.randbits(62), json.dumps(command).encode()
        first_serial = serial

        def read_answer() -> bytes | None:
            refusal = _read(mailbox.answer, -first_serial)
            return refusal or _read(mailbox.answer, serial)

        while True:
            _post(mailbox.question, serial, question)
            answer = _await(segment, read_answer)
            if answer.startswith(_FAILURE):
                raise DaemonError(answer[1:].decode(errors="replace"))
            if answer.startswith(_END):
                return
            yield answer[1:]
            serial, question = serial + 1, _NEXT_PART


def find_command(segment: Segment, served_serial: int) -> tuple[int, bytes] | None:
    """For the daemon: the serial and JSON of a command that is new and whose caller waits."""
    serial = segment.control.mailbox.question.serial
    if serial == served_serial or not segment.locks.is_held_elsewhere(MAILBOX_LOCK_BYTE):
        return None
    question = _read(segment.control.mailbox.question, serial)
    return (serial, question) if question and question != _NEXT_PART else None


def answer(segment: Segment, serial: int, pieces: Iterable[bytes | memoryview]) -> None:
    """For the daemon. It gives up if the caller does."""
    mailbox = segment.control.mailbox
    for piece in pieces:
        for start in range(0, len(piece), LETTER_BYTES - 1):
            _post(mailbox.answer, serial, _PART + piece[start : start + LETTER_BYTES - 1])
            deadline = time.monotonic() + _CALLER_TIMEOUT_S
            while mailbox.question.serial == serial and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            if mailbox.question.serial != serial + 1:
                return
            serial += 1
    _post(mailbox.answer, serial, _END)


def refuse(segment: Segment, serial: int, reason: str) -> None:
    """For the daemon, in place of `answer` or of its rest. `serial` is the command's."""
    text = reason.encode(errors="backslashreplace")[: LETTER_BYTES - 1]
    _post(segment.control.mailbox.answer, -serial, _FAILURE + text)


def post_last_words(segment: Segment, reason: str) -> None:
    """For a daemon whose stop has gone wrong, so that `ngramd stop` can say so."""
    refuse(segment, _LAST_SERIAL, reason)


def read_last_words(segment: Segment) -> str | None:
    letter = _read(segment.control.mailbox.answer, -_LAST_SERIAL)
    return letter[1:].decode(errors="replace") if letter else None


def _post(letter: Letter, serial: int, text: bytes) -> None:
    ctypes.memmove(letter.text, text, len(text))  # type: ignore[arg-type]
    letter.size_bytes = len(text)
    letter.checksum = zlib.crc32(text, serial & 0xFFFFFFFF)
    letter.serial = serial


def _read(letter: Letter, serial: int) -> bytes | None:
    """Python has no fences, so the checksum is what shows that all of a letter has arrived."""
    if letter.serial != serial:
        return None
    text = ctypes.string_at(letter.text, max(0, min(letter.size_bytes, LETTER_BYTES)))  # type: ignore[arg-type]
    return text if zlib.crc32(text, serial & 0xFFFFFFFF) == letter.checksum else None


def _await(segment: Segment, attempt: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + ANSWER_TIMEOUT_S
    while not (result := attempt()):
        if not segment.is_supervised():
            raise DaemonError(f"daemon {segment.name!r} ended before it answered")
        if time.monotonic() > deadline:
            raise DaemonError(f"daemon {segment.name!r} gave no answer in {ANSWER_TIMEOUT_S:g} s")
        time.sleep(_POLL_S)
    return result
