"""Parse JSON within the limits, with errors that a user can act on."""

import ast
import json
import warnings
from typing import Any, Final

from ngramd.integration.replay.logs.records import DEPTH_MAX

TOO_DEEP: Final = f"the record is nested too deeply: the limit is {DEPTH_MAX} levels"
_LITERAL_CHARS_MAX: Final = 4 << 20  # Python's parser takes far more memory than JSON's.
_DECODER: Final = json.JSONDecoder()


def decode_value(text: str, start: int) -> tuple[Any, int]:
    """Return the value at `start`, and its end. Bad syntax is left as `JSONDecodeError`."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise ValueError("a number has too many digits") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > DEPTH_MAX:
        _check_depth(value)
    return value, end


def parse_json(text: str) -> Any:
    try:
        value, end = decode_value(text, len(text) - len(text.lstrip()))
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.pos + 1})") from None
    if text[end:].strip():
        raise ValueError(f"not JSON (more follows the record, column {end + 1})")
    return value


def parse_embedded(text: str) -> Any:
    """A list or an object inside a text field: JSON, or Python's spelling, as pandas writes it."""
    try:
        return parse_json(text)
    except ValueError as not_json:
        if len(text) > _LITERAL_CHARS_MAX:
            raise
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                value = ast.literal_eval(text.strip())
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            raise not_json from None
    _check_depth(value)
    return value


def embedded_or_text(value: Any) -> Any:
    """The list or object that `value` spells, if it is such a text, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parse_embedded(value)
        except ValueError:
            pass
    return value


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEPTH_MAX + 1):
        nests = [item for item in level if isinstance(item, dict | list)]
        if not nests:
            return
        level = [item for nest in nests for item in (nest.values() if type(nest) is dict else nest)]
    raise ValueError(TOO_DEEP)
