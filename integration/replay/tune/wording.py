"""Advice as sentences and tables, which the terminal and the report both show."""

import shlex
from json import dumps
from typing import Final

from ngramd.integration.replay.tune.advice import (
    WAIT_GAIN_MIN,
    WORTHWHILE_SPEEDUP,
    Advice,
    Estimate,
)
from ngramd.integration.replay.tune.survey import Survey, compare_with_tree
from ngramd.integration.vllm.generations import Generation

HEADINGS: Final = (
    "drafter",
    "k",
    "min confidence",
    "tokens per step",
    "verified per step",
    "est. speed-up",
)
TREE_CAPTION: Final = "Tokens per step with a tree, which SGLang can verify and vLLM cannot"
TREE_HEADINGS: Final = ("places", "chain", "tree", "gain")


def cost_model(verify_cost: float) -> str:
    return (
        "Speed-ups are estimates of decoding speed, not measurements. A step without drafts costs "
        f"1, and each token that it verifies adds {verify_cost:g} (--verify-cost). The fuller your "
        "GPU's batches, the higher that cost is."
    )


def caption(advice: Advice) -> str:
    verified = "only what is drafted" if advice.target is Generation.V1 else "all k places"
    return (
        f"Each drafter at its best on {advice.engine} {advice.versions}, which verifies {verified}"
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


def tree_rows(surveys: list[Survey]) -> list[list[str]]:
    return [
        [str(k), f"{chain:.3f}", f"{tree:.3f}", f"{tree / (chain or 1) - 1:+.1%}"]
        for k, chain, tree in compare_with_tree(surveys)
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
            f"On {advice.engine} {advice.versions}, speculation won't pay on this traffic: the "
            f"best estimate is {best.speedup:.2f}x, and less than {WORTHWHILE_SPEEDUP}x is lost to "
            f"its fixed costs. Run {advice.engine} with no speculation."
        )
    drafter = best.point.drafter
    engine = f"{advice.engine} {advice.versions}"
    sentences = [f"On {engine}, {drafter.label} gives an estimated {best.speedup:.2f}x."]
    if drafter.has_corpus:
        sentences.append(
            f"Its {'corpus' if drafter.is_vllms else 'namespace'} lets all of the engine's users "
            "draft from each other's responses; if they must not, tune with --no-corpus."
        )
    if advice.target is Generation.V2:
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
    environment = estimate.point.drafter.environment(estimate.target)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
    arguments = [
        shlex.join([f"--{name.replace('_', '-')}", value if type(value) is str else dumps(value)])
        for name, value in estimate.engine_arguments().items()
    ]
    return "\n".join([*exports, " ".join(arguments)])
