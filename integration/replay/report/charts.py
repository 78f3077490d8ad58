"""Bar and line charts, as inline SVG."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from ngramd.integration.replay.report.markup import Markup, join, tag

_WIDTH: Final = 360
_HEIGHT: Final = 230
_LEFT: Final = 48
_RIGHT: Final = _WIDTH - 16
_TOP: Final = 12
_BOTTOM: Final = _HEIGHT - 40
_TICKS_MAX: Final = 5
_BAR_LABELS_MAX: Final = 8


class Dot(NamedTuple):
    x: float
    y: float
    tooltip: str


class Series(NamedTuple):
    label: str
    style: str  # A class in the style sheet.
    dots: list[Dot]


class _Axis:
    """From `low` to the first round number that is at least `high`."""

    def __init__(self, low: float, high: float, pixels: tuple[int, int], step_min: float) -> None:
        rough = max((high - low) / _TICKS_MAX, step_min)
        magnitude = 10.0 ** math.floor(math.log10(rough))
        step = next(n * magnitude for n in (1, 2, 5, 10) if n * magnitude >= rough)
        count = max(1, math.ceil((high - low) / step - 1e-9))
        self.ticks = [round(low + step * index, 6) for index in range(count + 1)]
        self._pixels = pixels

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self._pixels[0] + share * (self._pixels[1] - self._pixels[0])


def bar_chart(percentages: Sequence[float], x_title: str, y_title: str) -> Markup:
    """The bars are numbered from 1."""
    y_axis = _Axis(0, max(percentages), (_BOTTOM, _TOP), step_min=1)
    slot = (_RIGHT - _LEFT) / len(percentages)
    label_interval = math.ceil(len(percentages) / _BAR_LABELS_MAX)
    marks = []
    for index, percentage in enumerate(percentages):
        left, top = _LEFT + slot * index, y_axis.at(percentage)
        tooltip = tag("title", f"{index + 1}: {percentage:.1f}%")
        box = {"x": left + slot * 0.12, "y": top, "width": slot * 0.76, "height": _BOTTOM - top}
        marks.append(tag("rect", tooltip, class_="bar", **box))
        if index % label_interval == 0:
            marks.append(_x_label(left + slot / 2, str(index + 1)))
    return _frame(marks, y_axis, x_title, y_title)


def line_chart(lines: Sequence[Series], x_title: str, y_title: str, x_step_min: float) -> Markup:
    """The y axis starts at 1, which is what decoding gives with no drafts."""
    dots = [dot for line in lines for dot in line.dots]
    x_axis = _Axis(0, max((dot.x for dot in dots), default=0), (_LEFT, _RIGHT), x_step_min)
    y_axis = _Axis(1, max((dot.y for dot in dots), default=1), (_BOTTOM, _TOP), step_min=0.02)
    marks = [_x_label(x_axis.at(tick), _number(tick)) for tick in x_axis.ticks]
    for line in lines:
        places = [(x_axis.at(dot.x), y_axis.at(dot.y)) for dot in line.dots]
        path = tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places))
        circles = (
            tag("circle", tag("title", dot.tooltip), cx=x, cy=y, r=2 if len(places) > 1 else 4)
            for dot, (x, y) in zip(line.dots, places, strict=True)
        )
        marks.append(tag("g", path, *circles, class_=f"series {line.style}"))
    legend = (tag("li", line.label, class_=line.style) for line in lines)
    return join(_frame(marks, y_axis, x_title, y_title), tag("ul", *legend, class_="legend"))


def _frame(marks: list[Markup], y_axis: _Axis, x_title: str, y_title: str) -> Markup:
    grid = []
    for tick in y_axis.ticks:
        y = y_axis.at(tick)
        grid.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
        grid.append(tag("text", _number(tick), x=_LEFT - 6, y=y + 4, text_anchor="end"))
    turned = f"translate(12 {(_TOP + _BOTTOM) // 2}) rotate(-90)"
    return tag(
        "svg",
        *grid,
        *marks,
        tag("text", x_title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 5, text_anchor="middle"),
        tag("text", y_title, transform=turned, text_anchor="middle"),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{y_title}, by {x_title}",
    )


def _x_label(x: float, label: str) -> Markup:
    return tag("text", label, x=x, y=_BOTTOM + 16, text_anchor="middle")


def _number(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 10_000 else f"{value:g}"
