"""Carry the governor's plan from the V2 runner's rank 0, which has the client, to the scheduler.

The plan travels with the step's output, so it works wherever the two run. `ModelRunnerOutput` has
no spare field, so the plan is an attribute of its list of request ids.
"""

from collections.abc import Sequence
from typing import NamedTuple


class StepPlan(NamedTuple):
    """This is the client's `Plan`, with the lengths of the step's requests in their order."""

    width: int
    first_len: int
    first_mixed_len: int
    rest_steps: int = 0
    lengths: Sequence[int] = ()
    mixed_lengths: Sequence[int] = ()


class PlannedIds(list[str]):
    plan: StepPlan
