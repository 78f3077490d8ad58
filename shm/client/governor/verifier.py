"""Describe how an engine verifies drafts. This imports no numba, so that any process may."""

from collections.abc import Mapping
from typing import Final, NamedTuple

from ngramd.shm.limits import TOKEN_MAX

RAGGED: Final = -1  # As a step's width, this means that each request has a length of its own.


class Verifier(NamedTuple):
    """The defaults describe an engine that verifies each draft as it gets it, with no graphs."""

    # The keys are the widths, or draft positions per request, that a whole batch may be given.
    # Each value is the largest batch that has a full CUDA graph at that width, or 0.
    widths: Mapping[int, int] = {}
    is_ragged: bool = True  # The requests of one step may have different lengths.
    # The engine gets whole drafts, and its scheduler cuts them by the governor's plan.
    has_scheduler: bool = False
    runs_ahead: bool = False  # That scheduler fixes the lengths a step before the drafts are made.
    mixes_prefills: bool = True  # Otherwise a prefill is a forward pass of its own.
    loses_overlap: bool = False  # Its host works beside the device only in steps that ask nothing.
    tokens_max: int = TOKEN_MAX  # The scheduler's token budget for a step.


def choose_widths(k: int, head_len: int = 0) -> list[int]:
    """Return the widths to prepare for drafts of up to `k`: 0, 1, 3, 7 and so on, and `k` itself.

    Each width costs a set of CUDA graphs, and the gain changes little between two neighbours. With
    a draft head, they start at its length.
    """
    doubling = ((1 << power) - 1 for power in range(k.bit_length() + 1))
    between = (width for width in doubling if width > head_len and 3 * (width + 1) <= 2 * (k + 1))
    return sorted({head_len, *between, k})
