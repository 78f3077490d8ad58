"""Choose the drafter and the settings that are best under an engine's costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.drafters import SGLANG, Configuration, Drafter, Target
from ngramd.cli.tune.survey import Survey
from ngramd.integration.sglang.flags import SERIES
from ngramd.integration.vllm.generations import Generation

# Speculating has fixed costs that the model leaves out, so a smaller gain is not worth having.
_WORTHWHILE_SPEEDUP: Final = 1.05
_K_SLACK: Final = 0.995  # A smaller k is preferred if it keeps this much of the speed-up.
_CORPUS_GAIN_MIN: Final = 1.01  # Sharing users' text is advised only if it gains this much.
# On V2 ngramd makes the GPU wait for the host once a step, and vLLM's own drafters do not. This is
# an assumption of what that costs.
WAIT_GAIN_MIN: Final = 1.03

VERSIONS: Final = {Generation.V1: "0.22 to 0.33", Generation.V2: "0.34 and later", SGLANG: SERIES}


@dataclass(frozen=True)
class Estimate:
    drafter: Drafter
    target: Target
    costs: Costs
    k: int
    tokens_per_step: float
    verified_per_step: float
    break_even_cost: float  # The verify cost at which the gain ends.

    @property
    def speedup(self) -> float:
        return self.costs.speedup(self.tokens_per_step, self.verified_per_step)

    @property
    def tokens_per_second(self) -> float:
        return self.speedup * self.costs.tokens_per_second()

    @property
    def pays(self) -> bool:
        return self.speedup >= _WORTHWHILE_SPEEDUP

    @property
    def makes_gpu_wait(self) -> bool:
        """Only the V2 runner waits for ngramd, since V1 has the tokens on the host already."""
        return self.target is Generation.V2 and not self.drafter.is_vllms

    @property
    def merit(self) -> float:
        """The merit is the speed-up, less what the drafter must gain to be worth its drawbacks."""
        sharing = _CORPUS_GAIN_MIN if self.drafter.has_corpus else 1
        return self.speedup / sharing / (WAIT_GAIN_MIN if self.makes_gpu_wait else 1)

    def configuration(self, namespace: str | None) -> Configuration:
        return self.drafter.configuration(self.target, self.k, namespace)


@dataclass(frozen=True)
class Advice:
    """Each drafter at its best on one engine: a generation of vLLM, or SGLang."""

    target: Target
    costs: Costs
    estimates: list[Estimate]

    @property
    def engine(self) -> str:
        return SGLANG if self.target == SGLANG else "vLLM"

    @property
    def versions(self) -> str:
        return VERSIONS[self.target]

    def best(self) -> Estimate:
        return max(self.estimates, key=lambda estimate: (estimate.pays, estimate.merit))

    def best_among(self, is_wanted: Callable[[Drafter], bool]) -> Estimate:
        wanted = (estimate for estimate in self.estimates if is_wanted(estimate.drafter))
        return max(wanted, key=lambda estimate: estimate.merit)


def estimate_fixed_settings(survey: Survey, target: Target, costs: Costs) -> list[Estimate]:
    """Estimate each setting with no governor. Every engine but V1 then verifies all k positions."""
    estimates = []
    for drafter, k, min_confidence, tokens, drafted in survey.points():
        if target is Generation.V1 or min_confidence == 0:
            verified = drafted if target is Generation.V1 else k
            break_even = (tokens - 1) / verified if verified else 0
            estimates.append(Estimate(drafter, target, costs, k, tokens, verified, break_even))
    return estimates


def shortest_near_best(estimates: list[Estimate]) -> Estimate:
    speedup_min = _K_SLACK * max(estimate.speedup for estimate in estimates)
    near = (estimate for estimate in estimates if estimate.speedup >= speedup_min)
    return min(near, key=lambda estimate: estimate.k)
