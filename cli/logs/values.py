"""Convert a record's values to text, lists and token ids."""

import ast
import contextlib
import json
import re
import reprlib
import warnings
from typing import Any, Final

from ngramd.shm.arguments import as_token_list, check_history_len
from ngramd.shm.limits import TOKEN_MAX, TOKEN_MIN

_LITERAL_CHARS_MAX: Final = 4 << 20  # Python's parser takes far more memory than JSON's.
_NESTED: Final = re.compile(r'\s*"?[\[{]')
_BARE_IDS: Final = re.compile(r"\[?[-0-9\s]*\]?")  # numpy prints ids with no commas.
_SGLANG_KEPT: Final = 1024  # At level 2, SGLang keeps this many characters or ids at each end.
_LITELLM_CUT: Final = re.compile(r"\.\.\. \(litellm_truncated (skipped )?\d+ chars")
SGLANG_LEVEL_HINT: Final = "Have SGLang log at level 3, with --log-requests-level 3"


def embedded(value: Any) -> Any:
    """Return the list or object that a text spells in JSON or Python syntax, or else `value`."""
    if isinstance(value, str) and _NESTED.match(value):
        with contextlib.suppress(ValueError, RecursionError):
            return embedded(json.loads(value))
        # pandas writes a list or an object into a cell with `repr`, and numpy omits commas.
        faults = MemoryError, RecursionError, SyntaxError, TypeError, ValueError
        with contextlib.suppress(*faults), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if len(value) <= _LITERAL_CHARS_MAX:
                return ast.literal_eval(re.sub(r"\}\r?\n \{'", "}, {'", value.strip()))
    return value


def as_text(value: Any, what: str) -> str:
    """Return a value as text. Numbers count, since a spreadsheet makes one of the answer "42"."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise ValueError(f"{what} must be text, not {reprlib.repr(value)}")
    return "" if value is None or value != value else str(value)  # An empty cell may be NaN.


def check_uncut(*values: str | list[Any]) -> None:
    """Raise `ValueError` if a logger cut the middle out of a text, or out of a list of ids."""
    for value in values:
        mark: Any = "..." if isinstance(value, str) else ["..."]
        is_cut_len = len(value) == 2 * _SGLANG_KEPT + len(mark)
        if is_cut_len and value[_SGLANG_KEPT:-_SGLANG_KEPT] == mark:
            raise ValueError(f"the logger cut the middle out of a long text. {SGLANG_LEVEL_HINT}")
        if isinstance(value, str) and _LITELLM_CUT.search(value):
            raise ValueError(
                "the logger cut the middle out of a long text. Raise LiteLLM's "
                "MAX_STRING_LENGTH_PROMPT_IN_DB"
            )


def as_list(value: Any, what: str) -> list[Any]:
    items = [] if value is None or value == "" else embedded(value)
    if not isinstance(items, list):
        raise ValueError(f"{what} must be a list, not {reprlib.repr(value)}")
    return items


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) in (int, float) for item in value[:1])


def as_ids(value: Any, what: str) -> list[int]:
    if isinstance(value, str) and _BARE_IDS.fullmatch(value):
        value = f"[{','.join(value.strip('[]').split())}]"
    ids = as_list(value, f"the {what}'s token ids")
    if len(ids) == 1 and isinstance(ids[0], list):  # This is a tensor's batch of one.
        ids = ids[0]
    check_uncut(ids)
    check_history_len(len(ids), f"the {what}")
    if set(map(type, ids)) != {int} or min(ids) < TOKEN_MIN or max(ids) > TOKEN_MAX:
        ids = as_token_list(ids, what)  # This is slower, but it names the id that is wrong.
    if what == "response" and min(ids, default=0) < 0:
        raise ValueError(f"the response holds a negative id, {min(ids)}")
    return ids
