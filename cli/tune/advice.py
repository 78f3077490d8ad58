"""Choose the drafter and the settings that are best under an engine's costs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Final

from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.drafters import SGLANG, Configuration, Drafter, Target
from ngramd.cli.tune.survey import Point, Survey
from ngramd.integration.sglang.flags import SERIES
from ngramd.integration.vllm.generations import Generation

# Speculating has fixed costs that the model leaves out, so a smaller gain is not worth having.
WORTHWHILE_SPEEDUP: Final = 1.05
_OTHER_VERIFY_COSTS: Final = (0.01, 0.05, 0.2, 0.5)
_K_SLACK: Final = 0.995  # A smaller k is preferred if it keeps this much of the speed-up.
_GOVERNED_K_MIN: Final = 8  # A large k costs a governor nothing, and pays when the load falls.
_CORPUS_GAIN_MIN: Final = 1.01  # Sharing users' text is advised only if it gains this much.
# On V2 ngramd makes the GPU wait for the host once a step, and vLLM's own drafters do not. This is
# an assumption of what that costs.
WAIT_GAIN_MIN: Final = 1.03

VERSIONS: Final = {Generation.V1: "0.22 to 0.33", Generation.V2: "0.34 and later", SGLANG: SERIES}


@dataclass(frozen=True)
class Estimate:
    point: Point
    target: Target
    costs: Costs

    @property
    def verified_per_step(self) -> float:
        """SGLang and vLLM's V2 runner verify all k draft positions, even empty ones."""
        return self.point.drafted_per_step if self.target is Generation.V1 else self.point.k

    @property
    def speedup(self) -> float:
        return self.costs.speedup(self.point.tokens_per_step, self.verified_per_step)

    @property
    def tokens_per_second(self) -> float:
        return self.speedup * self.costs.tokens_per_second()

    @property
    def pays(self) -> bool:
        return self.speedup >= WORTHWHILE_SPEEDUP

    @property
    def makes_gpu_wait(self) -> bool:
        """Only the V2 runner waits for ngramd, since V1 has the tokens on the host already."""
        return self.target is Generation.V2 and not self.point.drafter.is_vllms

    @property
    def merit(self) -> float:
        """The merit is the speed-up, less what the drafter must gain to be worth its drawbacks."""
        sharing = _CORPUS_GAIN_MIN if self.point.drafter.has_corpus else 1
        return self.speedup / sharing / (WAIT_GAIN_MIN if self.makes_gpu_wait else 1)

    @property
    def is_governed(self) -> bool:
        """The governor runs only on V1, since other engines save nothing by a shorter draft."""
        return self.target is Generation.V1 and not self.point.drafter.is_vllms

    def configuration(self, namespace: str | None) -> Configuration:
        return self.point.drafter.configuration(self.target, self.point.k, namespace)


@dataclass(frozen=True)
class Advice:
    """The best settings for one engine: a generation of vLLM, or SGLang."""

    surveys: list[Survey]
    target: Target
    costs: Costs
    # The results of replays with the governor. Without one, the best fixed threshold stands in.
    governed: dict[Drafter, Point] = field(default_factory=dict)

    @property
    def engine(self) -> str:
        return SGLANG if self.target == SGLANG else "vLLM"

    @property
    def versions(self) -> str:
        return VERSIONS[self.target]

    def estimates(self, survey: Survey) -> list[Estimate]:
        """Estimate each setting. Only V1 has a minimum confidence: other adapters draft all k."""
        return [
            Estimate(point, self.target, self.costs)
            for point in survey.points()
            if self.target is Generation.V1 or point.min_confidence == 0
        ]

    def best_of_each(self) -> list[Estimate]:
        usable = [survey for survey in self.surveys if survey.drafter.runs_on(self.target)]
        return list(map(self._best_in, usable))

    def best(self) -> Estimate:
        return max(self.best_of_each(), key=lambda estimate: (estimate.pays, estimate.merit))

    def best_among(self, is_wanted: Callable[[Drafter], bool]) -> Estimate:
        wanted = (each for each in self.best_of_each() if is_wanted(each.point.drafter))
        return max(wanted, key=lambda estimate: estimate.merit)

    def best_at_other_costs(self) -> list[Estimate]:
        others = (cost for cost in _OTHER_VERIFY_COSTS if cost != self.costs.verify_cost)
        costs = (replace(self.costs, verify_cost=cost) for cost in others)
        return [Advice(self.surveys, self.target, each).best() for each in costs]

    def break_even_cost(self, estimate: Estimate) -> float:
        """Return the verify cost at which the gain ends. A governor would adapt to that cost."""
        (survey,) = (one for one in self.surveys if one.drafter == estimate.point.drafter)
        choices = [one for one in self.estimates(survey) if one.point.k == estimate.point.k]
        return max(
            (one.point.tokens_per_step - 1) / one.verified_per_step if one.verified_per_step else 0
            for one in (choices if estimate.is_governed else [estimate])
        )

    def _best_in(self, survey: Survey) -> Estimate:
        if survey.drafter in self.governed:
            return Estimate(self.governed[survey.drafter], self.target, self.costs)
        estimates = self.estimates(survey)
        k_min = min(_GOVERNED_K_MIN, estimates[-1].point.k) * estimates[0].is_governed
        return _shortest_near_best(one for one in estimates if one.point.k >= k_min)


def _shortest_near_best(estimates: Iterable[Estimate]) -> Estimate:
    ranked = sorted(estimates, key=lambda estimate: -estimate.speedup)
    near = [estimate for estimate in ranked if estimate.speedup >= ranked[0].speedup * _K_SLACK]
    return min(near, key=lambda estimate: estimate.point.k)
