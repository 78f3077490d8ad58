"""The report's three charts."""

from collections.abc import Iterable
from typing import Any

from ngramd.integration.replay.report.charts import Dot, Series, bar_chart, line_chart
from ngramd.integration.replay.report.markup import Markup, tag
from ngramd.integration.replay.tune.drafters import VLLM_DEFAULT_LOOKUP
from ngramd.integration.replay.tune.survey import Point, Survey


def acceptance_by_position(figures: dict[str, Any]) -> Markup:
    percentages = [100 * share for share in figures["acceptance_by_position"]]
    return _figure(
        "Acceptance by position",
        bar_chart(percentages, "position in the draft", "% of drafts"),
        f"The share of this run's {figures['drafts']:,} drafts that were right up to each token.",
    )


def gain_against_drafted(surveys: list[Survey], figures: dict[str, Any]) -> Markup:
    points = [point for survey in surveys for point in survey.points()]
    ngram = [point for point in points if point.drafter.is_vllms_ngram]
    their_suffix = [point for point in points if point.drafter.is_vllms_suffix]
    default = [point for point in ngram if point.drafter.lookup == VLLM_DEFAULT_LOOKUP]
    this_run = Dot(figures["drafted_per_step"], figures["tokens_per_step"], "this run")
    lines = [
        Series("vLLM ngram, default lookup", "default", _frontier(default)),
        Series("vLLM ngram, best lookup", "ngram", _frontier(ngram)),
        *([Series("vLLM suffix", "vllm-suffix", _frontier(their_suffix))] if their_suffix else []),
        *(_series(survey, _frontier(survey.points())) for survey in _of_suffix(surveys)),
        Series("this run", "run", [this_run]),
    ]
    return _figure(
        "Tokens per step against tokens drafted",
        line_chart(lines, "tokens drafted per step", "tokens per step", x_step_min=0.05),
        "Each drafter's best, over k and confidence. The model must verify every drafted token, "
        "so higher and further left is better.",
    )


def corpus_warming(surveys: list[Survey], k: int, min_confidence: float) -> Markup:
    suffix = _of_suffix(surveys)
    floor = min(suffix[0].floors, key=lambda floor: abs(floor - min_confidence))
    lines = [
        _series(
            survey,
            [
                Dot(requests, rate, f"up to request {requests:,}: {rate:.2f}")
                for requests, rate in survey.over_time(k, floor)
            ],
        )
        for survey in suffix
    ]
    has_corpus = any(survey.drafter.has_corpus for survey in suffix)
    meaning = "The corpus starts empty, and its gain is the gap between the lines."
    return _figure(
        "The corpus as it warms",
        line_chart(lines, "requests so far", "tokens per step", x_step_min=1),
        f"Each stretch of the log, with k = {k} and min confidence {floor:g}. "
        + (meaning if has_corpus else "No corpus was tried, because of --no-corpus."),
    )


def _of_suffix(surveys: list[Survey]) -> list[Survey]:
    return [
        survey for survey in surveys if not (survey.drafter.is_vllms or survey.drafter.options.tree)
    ]


def _series(survey: Survey, dots: list[Dot]) -> Series:
    return Series(survey.drafter.label, "corpus" if survey.drafter.has_corpus else "suffix", dots)


def _frontier(points: Iterable[Point]) -> list[Dot]:
    """The settings that no other beats while drafting as little."""
    dots: list[Dot] = []
    for point in sorted(points, key=lambda point: (point.drafted_per_step, -point.tokens_per_step)):
        if not dots or point.tokens_per_step > dots[-1].y * 1.005:
            floor = "" if point.drafter.is_vllms else f", min confidence {point.min_confidence:g}"
            tooltip = f"{point.drafter.label}, k = {point.k}{floor}: {point.tokens_per_step:.2f}"
            dots.append(Dot(point.drafted_per_step, point.tokens_per_step, tooltip))
    return dots


def _figure(title: str, chart: Markup, caption: str) -> Markup:
    return tag("figure", tag("h2", title), chart, tag("figcaption", caption))
