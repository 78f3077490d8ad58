"""Advice as sentences and tables, which the terminal and the report both show."""

import json
import shlex
from typing import Final

from ngramd.integration.replay.tune.advice import (
    WAIT_GAIN_MIN,
    WORTHWHILE_SPEEDUP,
    Advice,
    Estimate,
)
from ngramd.integration.vllm.generations import Generation

HEADINGS: Final = (
    "drafter",
    "k",
    "min confidence",
    "tokens per step",
    "verified per step",
    "est. speed-up",
)
_VERIFIED: Final = {Generation.V1: "only what is drafted", Generation.V2: "all k places"}


def cost_model(verify_cost: float) -> str:
    return (
        "Speed-ups are estimates of decoding speed, not measurements. A step without drafts costs "
        f"1, and each token that it verifies adds {verify_cost:g} (--verify-cost). The fuller your "
        "GPU's batches, the higher that cost is."
    )


def caption(advice: Advice) -> str:
    return (
        f"Each drafter at its best on vLLM {advice.versions}, which verifies "
        f"{_VERIFIED[advice.generation]}"
    )


def rows(advice: Advice) -> list[list[str]]:
    return [
        [
            estimate.point.drafter.label,
            str(estimate.point.k),
            "-" if estimate.min_confidence is None else f"{estimate.min_confidence:g}",
            f"{estimate.point.tokens_per_step:.3f}",
            f"{estimate.verified_per_step:.2f}",
            f"{estimate.speedup:.2f}x",
        ]
        for estimate in advice.best_of_each()
    ]


def other_costs(advice: Advice) -> str:
    bests = ", ".join(
        f"{estimate.speedup:.2f}x at {estimate.verify_cost:g} (k = {estimate.point.k})"
        for estimate in advice.best_at_other_costs()
    )
    return f"The best at other costs: {bests}."


def verdict(advice: Advice) -> str:
    best = advice.best()
    if not best.pays:
        return (
            f"On vLLM {advice.versions}, speculation won't pay on this traffic: the best estimate "
            f"is {best.speedup:.2f}x, and less than {WORTHWHILE_SPEEDUP}x is lost to its fixed "
            "costs. Run vLLM with no speculation."
        )
    drafter = best.point.drafter
    sentences = [
        f"On vLLM {advice.versions}, {drafter.label} gives an estimated {best.speedup:.2f}x."
    ]
    if drafter.has_corpus:
        sentences.append(
            f"Its {'corpus' if drafter.is_vllms else 'namespace'} lets all of the engine's users "
            "draft from each other's responses; if they must not, tune with --no-corpus."
        )
    if advice.generation is Generation.V2:
        sentences.append(_against_the_other_side(advice))
    return " ".join(sentences)


def _against_the_other_side(advice: Advice) -> str:
    is_vllms = advice.best().point.drafter.is_vllms
    other = advice.best_of(vllms=not is_vllms)
    gives = f"{other.point.drafter.label} gives {other.speedup:.2f}x"
    if is_vllms:
        return (
            f"vLLM's own drafter is the better choice here: {gives}, and must gain "
            f"{WAIT_GAIN_MIN - 1:.0%} to be worth making the GPU wait in each step."
        )
    return f"{gives}, but does not make the GPU wait in each step, a cost that is left out here."


def flags(estimate: Estimate) -> str:
    return " ".join(
        shlex.join([f"--{name.replace('_', '-')}", json.dumps(value)])
        for name, value in estimate.engine_arguments().items()
    )
