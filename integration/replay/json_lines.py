"""Read a JSON Lines file, in any of the Unicode encodings that editors save."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from ngramd.integration.replay.errors import ReplayError

LINE_CHARS_MAX: Final = 64 << 20


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each value with its place, as "file:line". Blank lines are skipped."""
    for number, line in enumerate(_read_lines(path), start=1):
        place = f"{path}:{number}"
        if len(line) > LINE_CHARS_MAX:
            raise ReplayError(f"{place}: the line is longer than {LINE_CHARS_MAX} characters")
        text = line.removeprefix("\ufeff")  # Joined files bring their own byte-order marks.
        if text.strip():
            yield place, _parse(text, place)


def _read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            # Undecodable bytes are kept, so that the error can name their line.
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as text:
                yield from iter(lambda: text.readline(LINE_CHARS_MAX + 1), "")
    except (OSError, UnicodeError) as error:
        raise ReplayError(f"cannot read {path}: {error}") from error


def _parse(line: str, place: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeEncodeError as error:
        cause = f"column {error.start + 1} is not UTF-8 text"
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}, column {error.pos + 1}); a trace has one record a line"
    except ValueError:
        cause = "a number has too many digits"
    except RecursionError:
        cause = "the record is nested too deeply"
    raise ReplayError(f"{place}: {cause}")
