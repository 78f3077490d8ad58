"""The cost model, and the settings that are best under it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

from ngramd.integration.replay.tune.drafters import SGLANG, Target
from ngramd.integration.replay.tune.survey import Point, Survey
from ngramd.integration.sglang.flags import SERIES
from ngramd.integration.vllm.generations import Generation

# Speculating has fixed costs that the model leaves out, so a smaller gain is not worth having.
WORTHWHILE_SPEEDUP: Final = 1.05
_OTHER_VERIFY_COSTS: Final = (0.01, 0.05, 0.2, 0.5)
_K_SLACK: Final = 0.995  # A smaller k is preferred if it keeps this much of the speed-up.
_CORPUS_GAIN_MIN: Final = 1.01  # Sharing users' text should be advised only for a reason.
# On V2 ngramd makes the GPU wait for the host once a step, and vLLM's own drafters do not. This is
# an assumption of what that costs.
WAIT_GAIN_MIN: Final = 1.03

VERSIONS: Final = {Generation.V1: "0.22 to 0.33", Generation.V2: "0.34 and later", SGLANG: SERIES}


@dataclass(frozen=True)
class Estimate:
    point: Point
    target: Target
    verify_cost: float

    @property
    def verified_per_step(self) -> float:
        """SGLang and the V2 runner verify all k places, filled or not."""
        return self.point.drafted_per_step if self.target is Generation.V1 else self.point.k

    @property
    def speedup(self) -> float:
        return self.point.tokens_per_step / (1 + self.verify_cost * self.verified_per_step)

    @property
    def pays(self) -> bool:
        return self.speedup >= WORTHWHILE_SPEEDUP

    @property
    def makes_gpu_wait(self) -> bool:
        """On V1 the tokens are on the host already."""
        return self.target is Generation.V2 and not self.point.drafter.is_vllms

    @property
    def merit(self) -> float:
        """The speed-up, less what the drafter must gain to be worth its drawbacks."""
        sharing = _CORPUS_GAIN_MIN if self.point.drafter.has_corpus else 1
        return self.speedup / sharing / (WAIT_GAIN_MIN if self.makes_gpu_wait else 1)

    @property
    def min_confidence(self) -> float | None:
        """None where the setting has no effect."""
        has_effect = self.target is Generation.V1 and not self.point.drafter.is_vllms
        return self.point.min_confidence if has_effect else None

    def engine_arguments(self) -> dict[str, Any]:
        point = self.point
        return point.drafter.engine_arguments(self.target, point.k, self.min_confidence)


@dataclass(frozen=True)
class Advice:
    """For one generation of vLLM, or for SGLang."""

    surveys: list[Survey]
    target: Target
    verify_cost: float

    @property
    def engine(self) -> str:
        return SGLANG if self.target == SGLANG else "vLLM"

    @property
    def versions(self) -> str:
        return VERSIONS[self.target]

    def estimates(self, survey: Survey) -> list[Estimate]:
        """Where a shorter draft saves nothing, the shim drafts all k."""
        return [
            Estimate(point, self.target, self.verify_cost)
            for point in survey.points()
            if self.target is Generation.V1 or point.min_confidence == 0
        ]

    def best_of_each(self) -> list[Estimate]:
        usable = [survey for survey in self.surveys if survey.drafter.runs_on(self.target)]
        return [_shortest_near_best(self.estimates(survey)) for survey in usable]

    def best(self) -> Estimate:
        return max(self.best_of_each(), key=lambda estimate: (estimate.pays, estimate.merit))

    def best_of(self, *, vllms: bool) -> Estimate:
        """The best of vLLM's own drafters, or of ours."""
        side = (each for each in self.best_of_each() if each.point.drafter.is_vllms == vllms)
        return max(side, key=lambda estimate: estimate.merit)

    def best_at_other_costs(self) -> list[Estimate]:
        costs = (cost for cost in _OTHER_VERIFY_COSTS if cost != self.verify_cost)
        return [Advice(self.surveys, self.target, cost).best() for cost in costs]


def _shortest_near_best(estimates: Iterable[Estimate]) -> Estimate:
    ranked = sorted(estimates, key=lambda estimate: -estimate.speedup)
    near = [estimate for estimate in ranked if estimate.speedup >= ranked[0].speedup * _K_SLACK]
    return min(near, key=lambda estimate: estimate.point.k)
