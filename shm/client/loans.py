"""Prompts that the caller has lent: they are read a piece after each step, newest part first."""

from typing import Any, Final

from ngramd.shm import arguments
from ngramd.shm.client import calls
from ngramd.shm.client.attachment import Attachment
from ngramd.shm.client.state import SLOT_MASK
from ngramd.shm.wire.layout import TOKEN_RING_WORDS_MAX

_PIECE_LEN: Final = TOKEN_RING_WORDS_MAX  # More could not be sent before the next step.


class Loans:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._caller = attachment.state.caller
        self._prompts: dict[int, Any] = {}

    def add(self, handle: int, prompt: Any) -> None:
        self._caller.has_loans = True
        self._prompts[handle] = prompt

    def end(self, handle: int) -> None:
        self._prompts.pop(handle, None)

    def end_all(self) -> None:
        self._prompts.clear()

    def read_on(self) -> None:
        budget = _PIECE_LEN
        while self._prompts and budget:
            handle = next(iter(self._prompts))
            ticket = self._caller.tickets[handle & SLOT_MASK]
            stop = ticket.missing_len if ticket.handle == handle else 0
            count = min(stop, budget)
            budget -= count
            try:
                if count:
                    self._hand_over(handle, stop - count, stop)
            except Exception as error:  # It is the prompt's fault, and not the step's.
                message = "drafting without the first %d tokens of a prompt: %s"
                self._attachment.logger.error(message, stop, error)
                count = stop
            if count == stop:
                self.end(handle)
        self._caller.has_loans = bool(self._prompts)

    def _hand_over(self, handle: int, start: int, stop: int) -> None:
        piece, attachment = self._prompts[handle][start:stop], self._attachment
        if len(piece) != stop - start:
            raise ValueError("it was shortened while it was borrowed")
        verdict = calls.UNCOMMON_FORM
        if isinstance(piece, list):
            verdict = attachment.call(attachment.entries.queue_piece, handle, piece)
        if verdict == calls.UNCOMMON_FORM:
            piece = arguments.as_prompt(piece)
            verdict = attachment.call(attachment.entries.queue_piece, handle, piece)
        if verdict != calls.QUEUED:
            raise MemoryError("there is no memory for them")
