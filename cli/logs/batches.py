"""Join a batch's requests to its results by `custom_id`. They wait on disk, not in memory."""

import contextlib
import os
import pickle
import reprlib
import sqlite3
from collections.abc import Iterator
from typing import Any

from ngramd.cli.logs import fields as usual
from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.fields import Fields
from ngramd.cli.logs.records import BadRecord, Record


class BatchJoin:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # A temporary file, unlinked as it is made.
        for table in ("requests", "results"):
            self._database.execute(f"CREATE TABLE {table} (id BLOB UNIQUE, place BLOB, body BLOB)")

    def close(self) -> None:
        self._database.close()

    def take(self, record: Record) -> bool:
        """Keep the record if it is one half of a batch's call."""
        fields = Fields(record.value)
        request, result = fields.first("body", "params"), fields.first("response", "result")
        if fields["custom_id"] is None or fields.has_any(usual.PROMPT + usual.MESSAGES):
            return False
        if bool(request) == bool(result or fields["error"]):
            return False
        if "result" in fields:  # Anthropic's.
            result = Fields(result)["message"]
        table, body = ("requests", request) if request else ("results", result)
        custom_id = str(fields["custom_id"])
        id_bytes = custom_id.encode(errors="surrogatepass")
        with _reporting_disk_errors():
            query = f"SELECT place FROM {table} WHERE id = ?"
            if earlier := self._database.execute(query, (id_bytes,)).fetchone():
                raise ValueError(
                    f"custom_id {reprlib.repr(custom_id)} is also at {os.fsdecode(earlier[0])}"
                )
            row = (
                id_bytes,
                os.fsencode(record.place),
                pickle.dumps(None if fields["error"] else body),
            )
            self._database.execute(f"INSERT INTO {table} VALUES (?, ?, ?)", row)
        return True

    def joined(self) -> Iterator[Record | BadRecord]:
        """Yield the calls in the order of their requests, since results come in any order."""
        with _reporting_disk_errors():
            self._check_both_halves()
            for custom_id, place, request, result_place, result in self._database.execute(
                "SELECT id, requests.place, requests.body, results.place, results.body "
                "FROM requests LEFT JOIN results USING (id) ORDER BY requests.rowid"
            ):
                if result is None:
                    yield _unmatched(place, custom_id, "result")
                else:
                    call = {"request": pickle.loads(request), "response": pickle.loads(result)}
                    yield Record(os.fsdecode(place + b" with " + result_place), call)
            for custom_id, place in self._database.execute(
                "SELECT id, place FROM results WHERE id NOT IN (SELECT id FROM requests)"
            ):
                yield _unmatched(place, custom_id, "request")

    def _check_both_halves(self) -> None:
        request, result = (
            self._database.execute(f"SELECT place FROM {table} LIMIT 1").fetchone()
            for table in ("requests", "results")
        )
        if bool(request) != bool(result):
            found, missing = ("input", "output") if request else ("output", "input")
            raise ReplayError(
                f"{os.fsdecode((request or result)[0])}: this is a batch's {found}; give its "
                f"{missing} file too"
            )


def _unmatched(place: bytes, custom_id: Any, missing: str) -> BadRecord:
    quoted = reprlib.repr(custom_id.decode(errors="surrogatepass"))
    return BadRecord(os.fsdecode(place), f"no {missing} has the custom_id {quoted}")


@contextlib.contextmanager
def _reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise ReplayError(
            f"cannot keep the batch in a temporary file (see TMPDIR): {error}"
        ) from None
