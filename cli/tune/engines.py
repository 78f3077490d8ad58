"""Simulate how each engine runs the governor, and which draft positions it then verifies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.drafters import SGLANG, Target
from ngramd.integration.vllm.generations import Generation
from ngramd.shm import Drafts
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.client.governor.verifier import RAGGED, Verifier, choose_widths
from ngramd.shm.limits import PADDING


class VerifiedDrafts(NamedTuple):
    """A step's drafts, each cut or padded to the positions that the engine pays for."""

    drafts: Drafts
    lengths: list[int]

    @property
    def parents(self) -> NDArray[np.int32]:
        return self.drafts.parents

    def tolist(self) -> list[list[int]]:
        rows = zip(self.drafts.tolist(), self.lengths, strict=True)
        return [draft[:length] + [PADDING] * (length - len(draft)) for draft, length in rows]


class GovernedEngine:
    """This proposer tells the governor how long the engine would have taken for each step.

    The costs leave out the wait for drafts, so the governor never asks for a rest.
    """

    def __init__(self, client: EngineClient, target: Target, k: int, costs: Costs) -> None:
        self._client, self._costs, self._verifier = client, costs, _describe_verifier(target, k)
        client.govern(self._verifier)
        self.open, self.finish = client.open, client.finish
        self._last_step = 0, 0  # The batch size, and the verified positions.
        self._planned_lens: dict[int, int] = {}
        self._default_len = 0

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Any:
        client = self._client
        if not k:  # These are the last tokens of requests that have ended, and not a step.
            return client.propose(requests, new_tokens, k)
        client.describe_step(*self._last_step)
        client.assume_times(self._costs.steps_of(*self._last_step))
        drafts = client.propose(requests, new_tokens, k)
        if self._verifier.runs_ahead:  # The last step's plan has already been scheduled.
            lengths = [self._planned_lens.get(one, self._default_len) for one in requests]
            self._read_plan(requests)
        elif self._verifier.is_ragged:
            lengths = drafts.lengths.tolist()
        else:
            lengths = [client.plan.width] * len(requests)
        self._last_step = len(requests), sum(lengths)
        return VerifiedDrafts(drafts, lengths)

    def _read_plan(self, requests: Sequence[int]) -> None:
        plan = self._client.plan
        if plan.width == RAGGED:
            self._planned_lens = dict(zip(requests, self._client.planned_lengths(), strict=True))
            self._default_len = plan.first_len
        else:
            self._planned_lens, self._default_len = {}, plan.width


def _describe_verifier(target: Target, k: int) -> Verifier:
    """Describe an engine as its adapter does by default, but with no CUDA graphs."""
    if target == SGLANG:
        return Verifier(dict.fromkeys(choose_widths(k), 0), is_ragged=False, mixes_prefills=False)
    is_v2 = target is Generation.V2
    return Verifier(has_scheduler=is_v2, runs_ahead=is_v2)
