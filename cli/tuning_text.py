"""What `ngramd tune` prints."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Final

from ngramd.integration.replay.spool import Spool
from ngramd.integration.replay.traces import Log
from ngramd.integration.replay.tune import wording
from ngramd.integration.replay.tune.advice import Advice, Estimate
from ngramd.integration.replay.tune.survey import compare_with_tree

_WIDTH: Final = 96
_GRID_KS: Final = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)


def format_advice(advice: list[Advice], requests: Spool) -> str:
    return "\n\n".join(_paragraphs(advice, requests))


def _paragraphs(advice: list[Advice], requests: Spool) -> Iterator[str]:
    yield f"{requests.requests:,} requests, with {requests.response_tokens:,} response tokens."
    yield _fill(wording.cost_model(advice[0].verify_cost))
    for each in advice:
        table = _table(wording.HEADINGS, wording.rows(each))
        yield f"{wording.caption(each)}:\n{table}\n{_fill(wording.other_costs(each))}"
        yield _grid(each)
    trees = _table(wording.TREE_HEADINGS, wording.tree_rows(advice[0].surveys))
    yield f"{wording.TREE_CAPTION}:\n{trees}"
    for each in advice:
        yield _fill(wording.verdict(each))
        if each.best().pays:
            yield wording.flags(each.best())


def _fill(sentences: str) -> str:
    return textwrap.fill(sentences, _WIDTH, break_on_hyphens=False)


def _table(headings: Sequence[str], rows: list[list[str]]) -> str:
    """Each line is a label and some numbers."""
    lines = [headings, *rows]
    label_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join(["", label.ljust(label_width), *map(str.rjust, numbers, widths)])
        for label, *numbers in lines
    )


def _grid(advice: Advice) -> str:
    """How much the best drafter's speed-up depends on its settings."""
    best = advice.best()
    survey = next(survey for survey in advice.surveys if survey.drafter == best.point.drafter)
    estimates = advice.estimates(survey)
    k_max = max(estimate.point.k for estimate in estimates)
    ks = sorted({*(k for k in _GRID_KS if k < k_max), best.point.k, k_max})
    rows: dict[float | None, list[str]] = {}
    for estimate in estimates:
        if estimate.point.k in ks:
            rows.setdefault(estimate.min_confidence, []).append(f"{estimate.speedup:.2f}")
    labelled = [
        ["speed-up" if floor is None else f"min confidence {floor:g}", *cells]
        for floor, cells in rows.items()
    ]
    table = _table(["k", *map(str, ks)], labelled)
    return f"The estimated speed-up of {best.point.drafter.label}, by its settings:\n{table}"


def advice_as_json(advice: list[Advice], log: Log, requests: Spool) -> dict[str, Any]:
    skipped = {"skipped_records": log.bad_records} if log.on_bad else {}
    return {
        "requests": requests.requests,
        **skipped,
        "verify_cost": advice[0].verify_cost,
        "advice": [
            {
                each.engine.lower(): each.versions,
                "pays": each.best().pays,
                "best": _estimate_as_json(each.best()),
                "drafters": list(map(_estimate_as_json, each.best_of_each())),
            }
            for each in advice
        ],
        "trees": [
            {"k": k, "chain_tokens_per_step": chain, "tree_tokens_per_step": tree}
            for k, chain, tree in compare_with_tree(advice[0].surveys)
        ],
    }


def _estimate_as_json(estimate: Estimate) -> dict[str, Any]:
    point = estimate.point
    return {
        "drafter": point.drafter.label,
        "k": point.k,
        "min_confidence": estimate.min_confidence,
        "tokens_per_step": point.tokens_per_step,
        "verified_per_step": estimate.verified_per_step,
        "estimated_speedup": estimate.speedup,
        "engine_arguments": estimate.engine_arguments(),
        "environment": point.drafter.environment(estimate.target),
    }
