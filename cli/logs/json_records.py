"""Read JSON one record at a time: JSON Lines, an array, or objects that span lines."""

import json
from collections.abc import Iterator

from ngramd.cli.logs import records
from ngramd.cli.logs.errors import ReplayError, import_extra


def read_json(pieces: Iterator[str], start: str, name: str) -> records.Records:
    first_line = start.lstrip().replace("\r", "\n").partition("\n")[0].rstrip()
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        if first_line.startswith("[") or first_line.endswith(("{", "[", ",", ":")):
            return _read_values(pieces, name)
    return _read_lines(pieces, name)


def _read_lines(pieces: Iterator[str], name: str) -> records.Records:
    for number, line in enumerate(records.whole_lines(pieces), start=1):
        try:
            if len(line) > records.RECORD_CHARS_MAX:
                yield records.BadRecord(f"{name}:{number}", records.TOO_LONG)
            elif line.strip():
                yield records.Record(f"{name}:{number}", json.loads(line.strip()))
        except (ValueError, RecursionError) as error:
            yield records.BadRecord(
                f"{name}:{number}", f"not JSON ({str(error).replace('line 1 ', '')})"
            )


def _read_values(pieces: Iterator[str], name: str) -> records.Records:
    json_stream = import_extra("json_stream", "logs", f"{name} is not JSON Lines, so it")
    number, size = 1, 0

    def fed() -> Iterator[str]:
        nonlocal size
        while size <= records.RECORD_CHARS_MAX and (piece := next(pieces, "")):
            size += len(piece)
            yield piece

    def without_commas(file: object) -> Iterator[object]:  # A file that was edited has stray ones.
        tokens = json_stream.select_tokenizer.default_tokenizer(file)
        return (
            token for token in tokens if token != (json_stream.tokenizer.TokenType.OPERATOR, ",")
        )

    try:
        for value in json_stream.load_many(fed(), tokenizer=without_commas):
            for item in value if isinstance(value, json_stream.base.StreamingJSONList) else [value]:
                yield records.Record(
                    f"{name}: record {number}", json_stream.to_standard_types(item)
                )
                number, size = number + 1, 0
    except (ValueError, OSError, RecursionError) as error:
        place = f"{name}: record {number}"
        cause = records.TOO_LONG if size > records.RECORD_CHARS_MAX else f"not JSON ({error})"
        if next(pieces, "").strip() or "nterminated" not in cause:
            raise ReplayError(
                f"{place}: {cause}; the records after it cannot be told apart"
            ) from None
        yield records.BadRecord(place, "the file ends too soon")
