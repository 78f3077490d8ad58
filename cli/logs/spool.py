"""Keep a log's tokens in a temporary file, to iterate over them often in little memory."""

import contextlib
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Final

import numpy as np
from numpy.typing import NDArray

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.recorded import RecordedRequest

# Each request starts with the lengths of the prefix that it shares with the previous prompt, of the
# rest of its prompt and of its response, and then its sender's index. Without shared prefixes, a
# conversation would take space in the square of its length.
_LENGTHS: Final = struct.Struct("4i")
_TOKEN_BYTES: Final = 4


@dataclass(frozen=True)
class Spool:
    """A log's tokenized requests on disk. It can be sent to a child process, and read there."""

    path: str
    requests: int
    response_tokens: int
    prompt_tokens: int
    new_prompt_tokens: int  # A prefix cache that holds one request would miss these.
    # These two have an item for each sender.
    tenants: list[str | None]
    users: list[str | None]

    @property
    def has_tenants(self) -> bool:
        return set(self.tenants) != {""}

    @property
    def user_count(self) -> int:
        """Return how many users the records name, if no field was given for the tenant."""
        return sum(user is not None for user in self.users)

    def with_users_apart(self) -> "Spool":
        """Return the same requests, with each user as a tenant."""
        return replace(self, tenants=self.users)

    def __iter__(self) -> Iterator[RecordedRequest]:
        prompt = np.empty(0, np.int32)
        with open(self.path, "rb") as file:
            for _ in range(self.requests):
                shared, rest, response_len, sender = _LENGTHS.unpack(file.read(_LENGTHS.size))
                tokens = np.frombuffer(file.read((rest + response_len) * _TOKEN_BYTES), np.int32)
                prompt = np.concatenate([prompt[:shared], tokens[:rest]])
                yield RecordedRequest([prompt], tokens[rest:].tolist(), self.tenants[sender])


@contextlib.contextmanager
def spooled(requests: Iterable[RecordedRequest]) -> Iterator[Spool]:
    """Write the requests to an unnamed file, so that no crash can leave users' tokens behind."""
    with contextlib.ExitStack() as resources:
        try:
            file = resources.enter_context(tempfile.TemporaryFile(buffering=0))
            with open(file.fileno(), "wb", closefd=False) as writer:
                spool = _write(requests, writer)
        except OSError as error:
            raise ReplayError(
                f"cannot keep the log's tokens in a temporary file (see TMPDIR): {error}"
            ) from error
        yield spool


def _write(requests: Iterable[RecordedRequest], file: IO[bytes]) -> Spool:
    count = response_tokens = prompt_tokens = new_tokens = 0
    senders: dict[tuple[str | None, str | None], int] = {}
    previous = np.empty(0, np.int32)
    for request in requests:
        prompt = request.prompt
        shared = _shared_len(previous, prompt)
        sender = senders.setdefault((request.tenant, request.user), len(senders))
        file.write(_LENGTHS.pack(shared, len(prompt) - shared, len(request.response), sender))
        file.write(prompt[shared:].tobytes() + np.array(request.response, np.int32).tobytes())
        previous = prompt
        count += 1
        response_tokens += len(request.response)
        prompt_tokens, new_tokens = prompt_tokens + len(prompt), new_tokens + len(prompt) - shared
    tenants, users = [tenant for tenant, _ in senders], [user for _, user in senders]
    path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
    return Spool(path, count, response_tokens, prompt_tokens, new_tokens, tenants, users)


def _shared_len(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
