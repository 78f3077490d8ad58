"""Check callers' arguments and bring them into the plain forms that compiled code reads."""

import numbers
import operator
import reprlib
from array import ArrayType
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngramd.shm.limits import DEADLINE_MS_MAX, HISTORY_LEN_MAX, TOKEN_MAX, TOKEN_MIN


def as_int(value: Any, what: str) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer, not {type(value).__name__} {reprlib.repr(value)}")


def as_int_in_range(value: Any, what: str, lowest: int, highest: int) -> int:
    number = as_int(value, what)
    if not lowest <= number <= highest:
        found = number if number.bit_length() <= 128 else f"a {number.bit_length()}-bit number"
        raise ValueError(f"{what} must be from {lowest} to {highest}, not {found}")
    return number


def as_list(values: Any, what: str) -> list[Any]:
    """Copy into a list. Refuse text, bytes, mappings and sets, as we would misread them."""
    if not isinstance(values, str | bytes | bytearray | Mapping | Set):
        try:
            return list(values)
        except TypeError:
            pass
    raise TypeError(f"{what} must be a sequence, not {type(values).__name__}")


def as_token_list(values: Any, what: str) -> list[int]:
    if hasattr(values, "__array__"):
        tokens: list[int] = as_token_array(values, what, dimensions=1).tolist()
        return tokens
    tokens = as_list(values, what)
    is_plain = set(map(type, tokens)) == {int}  # This is faster than checking each token.
    if is_plain and min(tokens) >= TOKEN_MIN and max(tokens) <= TOKEN_MAX:
        return tokens
    return [
        as_int_in_range(token, f"{what}[{index}]", TOKEN_MIN, TOKEN_MAX)
        for index, token in enumerate(tokens)
    ]


def as_token_array(values: Any, what: str, dimensions: int) -> NDArray[np.int32]:
    array = np.asarray(values)
    if array.ndim != dimensions:
        raise ValueError(f"{what} must have {dimensions} dimension(s), not shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{what} must hold integers, not {array.dtype}")
    if array.size and not np.can_cast(array.dtype, np.int32):
        for extreme in (array.min(), array.max()):
            as_int_in_range(extreme, f"a token in {what}", TOKEN_MIN, TOKEN_MAX)
    return np.require(array, np.int32, ["C_CONTIGUOUS", "ALIGNED"])


def as_prompt(given: Any) -> NDArray[np.int32]:
    is_array = hasattr(given, "__array__") or isinstance(given, ArrayType)
    tokens = given if is_array else as_token_list(given, "prompt_tokens")
    prompt = as_token_array(tokens, "prompt_tokens", dimensions=1)
    check_history_len(len(prompt), "prompt_tokens")
    return prompt


def can_slice(given: Any) -> bool:
    """Return whether a prompt can be read in chunks, without converting all of it first."""
    return isinstance(given, list | tuple | ArrayType) or getattr(given, "ndim", None) == 1


def as_new_tokens(given: Any, batch: int) -> list[list[int]] | NDArray[np.int32]:
    rows: list[list[int]] | NDArray[np.int32]
    if hasattr(given, "__array__"):
        rows = as_token_array(given, "new_tokens", dimensions=2)
    else:
        numbered = enumerate(as_list(given, "new_tokens"))
        rows = [as_token_list(row, f"new_tokens[{index}]") for index, row in numbered]
    if len(rows) != batch:
        raise ValueError(f"new_tokens has {len(rows)} rows for {batch} requests")
    return rows


def check_history_len(length: int, what: str) -> None:
    if length > HISTORY_LEN_MAX:
        raise ValueError(f"{what} has {length} tokens; a history holds at most {HISTORY_LEN_MAX}")


def check_deadline(deadline_ms: float | None) -> None:
    if deadline_ms is None:
        return
    if isinstance(deadline_ms, bool) or not isinstance(deadline_ms, numbers.Real):
        raise TypeError(f"deadline_ms must be a number or None, not {type(deadline_ms).__name__}")
    if not 0 < deadline_ms <= DEADLINE_MS_MAX:
        raise ValueError(
            f"deadline_ms must be above 0 and at most {DEADLINE_MS_MAX}, not {deadline_ms}"
        )
