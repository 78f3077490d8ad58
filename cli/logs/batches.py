"""Join a batch's requests to its results by `custom_id`. They wait on disk, not in memory."""

import contextlib
import pickle
import reprlib
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from ngramd.cli.logs import fields as usual
from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.fields import Fields
from ngramd.cli.logs.records import BadRecord, Record, Records


class _Half(NamedTuple):
    """A request or a result. It is stored pickled, since SQLite refuses lone surrogates."""

    custom_id: str
    location: str
    body: Any


class BatchJoin:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # SQLite unlinks this temporary file at once.
        for table in ("requests", "results"):
            self._database.execute(f"CREATE TABLE {table} (id TEXT UNIQUE, half BLOB)")

    def close(self) -> None:
        self._database.close()

    def take(self, record: Record) -> bool:
        """Store the record if it is a batch's request or result, and return whether it is."""
        fields = Fields(record.value)
        request, result = fields.first("body", "params"), fields.first("response", "result")
        if fields["custom_id"] is None or fields.has_any(usual.PROMPT + usual.MESSAGES):
            return False
        if bool(request) == bool(result or fields["error"]):
            return False
        if "result" in fields:  # This is Anthropic's format.
            result = Fields(result)["message"]
        table, body = ("requests", request) if request else ("results", result)
        half = _Half(str(fields["custom_id"]), record.location, None if fields["error"] else body)
        key, quoted = ascii(half.custom_id), reprlib.repr(half.custom_id)
        with _reporting_disk_errors():
            if earlier := self._find(f"{table} WHERE id = ?", key):
                raise ValueError(f"custom_id {quoted} is also at {earlier.location}")
            self._database.execute(f"INSERT INTO {table} VALUES (?, ?)", (key, pickle.dumps(half)))
        return True

    def joined(self) -> Records:
        """Yield the calls in the order of their requests, since results come in any order."""
        with _reporting_disk_errors():
            self._check_both_files()
            for request in self._select("requests ORDER BY rowid"):
                if result := self._find("results WHERE id = ?", ascii(request.custom_id)):
                    call = {"request": request.body, "response": result.body}
                    yield Record(f"{request.location} with {result.location}", call)
                else:
                    yield _unmatched(request, "result")
            for result in self._select("results WHERE id NOT IN (SELECT id FROM requests)"):
                yield _unmatched(result, "request")

    def _check_both_files(self) -> None:
        request, result = self._find("requests"), self._find("results")
        if request and not result:
            raise ReplayError(
                f"{request.location}: this is a batch's input; give its output file too"
            )
        if result and not request:
            raise ReplayError(
                f"{result.location}: this is a batch's output; give its input file too"
            )

    def _select(self, source: str, *values: str) -> Iterator[_Half]:
        rows = self._database.execute(f"SELECT half FROM {source}", values)
        return (pickle.loads(half) for (half,) in rows)

    def _find(self, source: str, *values: str) -> _Half | None:
        return next(self._select(f"{source} LIMIT 1", *values), None)


def _unmatched(half: _Half, missing: str) -> BadRecord:
    return BadRecord(
        half.location, f"no {missing} has the custom_id {reprlib.repr(half.custom_id)}"
    )


@contextlib.contextmanager
def _reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise ReplayError(
            f"cannot keep the batch in a temporary file (see TMPDIR): {error}"
        ) from None
