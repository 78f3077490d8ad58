"""The report's three charts, each as a title, an SVG and a caption."""

import io
from collections.abc import Iterable
from typing import Any, Final, TypeAlias

from ngramd.cli.logs.errors import import_extra
from ngramd.cli.replay.figures import Outcome
from ngramd.cli.tune.drafters import VLLM_DEFAULT_LOOKUP
from ngramd.cli.tune.survey import Point, Survey

_STYLE: Final = {
    "svg.fonttype": "none",  # Labels stay text, which the page's style can colour.
    "svg.hashsalt": "ngramd",
    "font.size": 9,
    "axes.edgecolor": "#888",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 3,
}
_COLOURS: Final = {True: "#009e73", False: "#0072b2"}  # For ngramd with a corpus, and without.

Chart: TypeAlias = tuple[str, str, str]


def draw_charts(outcome: Outcome, surveys: list[Survey]) -> list[Chart]:
    figures = outcome.figures()
    ours = [one for one in surveys if not (one.drafter.is_vllms or one.drafter.options.tree)]
    with import_extra("matplotlib", "report", "--report").rc_context(_STYLE):
        return [_acceptance(figures), _gains(figures, surveys, ours), _warming(outcome, ours)]


def _acceptance(figures: dict[str, Any]) -> Chart:
    axes = _new_axes("position in the draft", "% of drafts")
    shares = [100 * share for share in figures["acceptance_by_position"]]
    axes.bar(range(1, len(shares) + 1), shares, color=_COLOURS[True])
    axes.locator_params("x", integer=True)
    drafts = figures["drafts"]
    caption = f"The share of this run's {drafts:,} drafts that were right up to each token."
    return "Acceptance by position", _as_svg(axes), caption


def _gains(figures: dict[str, Any], surveys: list[Survey], ours: list[Survey]) -> Chart:
    points = [point for survey in surveys for point in survey.points()]
    ngram = [point for point in points if point.drafter.is_vllms_ngram]
    default_ngram = [point for point in ngram if point.drafter.lookup == VLLM_DEFAULT_LOOKUP]
    axes = _new_axes("tokens drafted per step", "tokens per step")
    for label, colour, own in (
        ("vLLM ngram, default lookup", "#888", default_ngram),
        ("vLLM ngram, best lookup", "#d98200", ngram),
        ("vLLM suffix", "#cc79a7", [point for point in points if point.drafter.is_vllms_suffix]),
        *((one.drafter.label, _COLOURS[one.drafter.has_corpus], [*one.points()]) for one in ours),
    ):
        if own:
            axes.plot(*zip(*_frontier(own), strict=True), "o-", color=colour, label=label)
    this_run = figures["drafted_per_step"], figures["tokens_per_step"]
    axes.plot(*this_run, "r*", ms=10, label="this run")
    caption = "Each drafter's best, over k and confidence. Higher and further left is better."
    return "Tokens per step against tokens drafted", _as_svg(axes), caption


def _warming(outcome: Outcome, ours: list[Survey]) -> Chart:
    k, wanted = outcome.settings.k, outcome.settings.options.min_confidence
    nearest = min(ours[0].min_confidences, key=lambda surveyed: abs(surveyed - wanted))
    axes = _new_axes("requests so far", "tokens per step")
    for one in ours:
        line = zip(*one.over_time(k, nearest) or [(0, 1)], strict=True)
        axes.plot(*line, "o-", color=_COLOURS[one.drafter.has_corpus], label=one.drafter.label)
    meaning = "The corpus starts empty, and its gain is the gap between the lines."
    meaning = meaning if len(ours) > 1 else "No corpus was tried, because of --no-corpus."
    caption = f"Each stretch of the log, with k = {k} and min confidence {nearest:g}. {meaning}"
    return "The corpus as it warms", _as_svg(axes), caption


def _new_axes(x_title: str, y_title: str) -> Any:
    figures = import_extra("matplotlib.figure", "report", "--report")
    figure = figures.Figure((4, 3.4), layout="constrained")
    return figure.add_subplot(xlabel=x_title, ylabel=y_title)


def _as_svg(axes: Any) -> str:
    if axes.lines:
        axes.figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=7.5)
    file, no_metadata = io.StringIO(), dict.fromkeys(["Date", "Type", "Format", "Creator"])
    axes.figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
    return file.getvalue()[file.getvalue().index("<svg") :]


def _frontier(points: Iterable[Point]) -> list[tuple[float, float]]:
    """Return the points that no other beats while drafting as few tokens."""
    dots: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point.drafted_per_step, -point.tokens_per_step)):
        if not dots or point.tokens_per_step > dots[-1][1] * 1.005:
            dots.append((point.drafted_per_step, point.tokens_per_step))
    return dots
