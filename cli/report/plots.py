"""The report's three charts, each as a title, an SVG and a caption."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any, Final

from ngramd.cli.logs.errors import import_extra
from ngramd.cli.replay.figures import Outcome
from ngramd.cli.tune.drafters import VLLM_DEFAULT_LOOKUP
from ngramd.cli.tune.survey import Point, Survey

_STYLE: Final = {
    "svg.fonttype": "none",  # So that it stays text, which the page's style colours.
    "svg.hashsalt": "ngramd",
    "font.size": 9,
    "axes.edgecolor": "#888",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 3,
}
_COLOURS: Final = {True: "#009e73", False: "#0072b2"}  # Ours, by whether it has a corpus.


def draw_charts(outcome: Outcome, surveys: list[Survey]) -> Iterator[tuple[str, str, str]]:
    figures, settings = outcome.figures(), outcome.settings
    ours = [one for one in surveys if not (one.drafter.is_vllms or one.drafter.options.tree)]

    with _chart("position in the draft", "% of drafts") as (axes, svg):
        shares = [100 * share for share in figures["acceptance_by_position"]]
        axes.bar(range(1, len(shares) + 1), shares, color=_COLOURS[True])
        axes.locator_params("x", integer=True)
    caption = (
        f"The share of this run's {figures['drafts']:,} drafts that were right up to each token."
    )
    yield "Acceptance by position", svg[0], caption

    points = [point for survey in surveys for point in survey.points()]
    ngram = [point for point in points if point.drafter.is_vllms_ngram]
    with _chart("tokens drafted per step", "tokens per step") as (axes, svg):
        for label, colour, own in (
            (
                "vLLM ngram, default lookup",
                "#888",
                [p for p in ngram if p.drafter.lookup == VLLM_DEFAULT_LOOKUP],
            ),
            ("vLLM ngram, best lookup", "#d98200", ngram),
            (
                "vLLM suffix",
                "#cc79a7",
                [point for point in points if point.drafter.is_vllms_suffix],
            ),
            *(
                (one.drafter.label, _COLOURS[one.drafter.has_corpus], [*one.points()])
                for one in ours
            ),
        ):
            if own:
                axes.plot(*zip(*_frontier(own), strict=True), "o-", color=colour, label=label)
        axes.plot(
            figures["drafted_per_step"], figures["tokens_per_step"], "r*", ms=10, label="this run"
        )
    caption = "Each drafter's best, over k and confidence. Higher and further left is better."
    yield "Tokens per step against tokens drafted", svg[0], caption

    floor = min(ours[0].floors, key=lambda floor: abs(floor - settings.options.min_confidence))
    with _chart("requests so far", "tokens per step") as (axes, svg):
        for one in ours:
            line = zip(*one.over_time(settings.k, floor) or [(0, 1)], strict=True)
            axes.plot(*line, "o-", color=_COLOURS[one.drafter.has_corpus], label=one.drafter.label)
    meaning = "The corpus starts empty, and its gain is the gap between the lines."
    meaning = meaning if len(ours) > 1 else "No corpus was tried, because of --no-corpus."
    caption = f"Each stretch of the log, with k = {settings.k} and min confidence {floor:g}."
    yield "The corpus as it warms", svg[0], f"{caption} {meaning}"


@contextlib.contextmanager
def _chart(x_title: str, y_title: str) -> Iterator[tuple[Any, list[str]]]:
    """The list has the SVG afterwards."""
    figures = import_extra("matplotlib.figure", "report", "--report")
    with figures.mpl.rc_context(_STYLE):
        figure, svg, file = (
            figures.Figure((4, 3.4), layout="constrained"),
            list[str](),
            io.StringIO(),
        )
        yield (axes := figure.add_subplot(xlabel=x_title, ylabel=y_title)), svg
        if axes.lines:
            figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=7.5)
        figure.savefig(
            file,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(["Date", "Type", "Format", "Creator"]),
        )
    svg.append(file.getvalue()[file.getvalue().index("<svg") :])


def _frontier(points: Iterable[Point]) -> list[tuple[float, float]]:
    """The settings that no other beats while drafting as little."""
    dots: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point.drafted_per_step, -point.tokens_per_step)):
        if not dots or point.tokens_per_step > dots[-1][1] * 1.005:
            dots.append((point.drafted_per_step, point.tokens_per_step))
    return dots
