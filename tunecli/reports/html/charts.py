"""Plots as inline SVG, and bars."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from markupsafe import Markup

from tunecli.reports.html.markup import Content, tag

Point: TypeAlias = tuple[float, float]

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 10, 36
_MOST_TICKS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    """Greater than `low`."""
    label: Callable[[float], str]
    logarithmic: bool = False

    def fraction(self, value: float) -> float:
        """Where a value lies. One outside the range is held at its end."""
        value = min(max(value, self.low), self.high)
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        """A few round values."""
        if self.logarithmic and self.high > 5 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            values = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
            inside = [value for value in values if self.low <= value <= self.high]
            return inside[:: math.ceil(len(inside) / _MOST_TICKS)]
        rough = (self.high - self.low) / _MOST_TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(digit * power for digit in (1, 2, 5, 10, 20) if digit * power >= rough)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [index * step for index in steps]


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    x_title: str
    width: int
    height: int

    def place(self, x: float, y: float) -> Point:
        return (
            _LEFT + self.x.fraction(x) * (self.width - _LEFT - _RIGHT),
            self.height - _BOTTOM - self.y.fraction(y) * (self.height - _TOP - _BOTTOM),
        )

    def dots(self, points: Iterable[Point], class_: str = "dots") -> Markup:
        """One path of zero-length strokes, which is far smaller than an element a dot."""
        places = dict.fromkeys(self._pixel(point) for point in points)
        return tag("path", d="".join(f"M{place}h0" for place in places), class_=class_)

    def line(self, points: Iterable[Point], class_: str) -> Markup:
        places = dict.fromkeys(self._pixel(point) for point in points)
        return tag("polyline", points=" ".join(places), class_=class_)

    def steps(self, points: Sequence[Point]) -> Markup:
        """Each value holds until the next, and the last until the right edge."""
        ends = [*(x for x, _ in points[1:]), self.x.high]
        corners = (((x, y), (end, y)) for (x, y), end in zip(points, ends, strict=True))
        return self.line((point for pair in corners for point in pair), "best")

    def level(self, y: float) -> Markup:
        return self.line([(self.x.low, y), (self.x.high, y)], "reference")

    def svg(self, description: str, *marks: Content) -> Markup:
        box = f"0 0 {self.width} {self.height}"
        return tag("svg", self._frame(), marks, viewBox=box, role="img", aria_label=description)

    def _pixel(self, point: Point) -> str:
        return "{:.0f},{:.0f}".format(*self.place(*point))

    def _frame(self) -> Iterator[Markup]:
        floor = self.height - _BOTTOM
        for value in self.y.ticks():
            _, y = self.place(self.x.low, value)
            yield tag("line", x1=_LEFT, x2=self.width - _RIGHT, y1=y, y2=y, class_="grid")
            yield tag("text", self.y.label(value), x=_LEFT - 6, y=y + 4, text_anchor="end")
        yield tag("line", x1=_LEFT, x2=self.width - _RIGHT, y1=floor, y2=floor, class_="axis")
        for value in self.x.ticks():
            x, _ = self.place(value, self.y.low)
            yield tag("text", self.x.label(value), x=x, y=floor + 15, text_anchor="middle")
        middle = (_LEFT + self.width - _RIGHT) / 2
        yield tag("text", self.x_title, x=middle, y=self.height - 4, text_anchor="middle")


def bar(fraction: float | None, label: str, kind: str) -> Markup:
    """A figure, with a bar that fills the given part of its track."""
    width = 100 * min(max(fraction or 0.0, 0.0), 1.0)
    fill = tag("i", class_=kind, style=f"width:{width:.1f}%")
    return tag("div", tag("span", fill, class_="track"), tag("span", label), class_="bar")


def stacked_bar(parts: Sequence[tuple[str, float]]) -> Markup:
    """Labelled amounts as the parts of one bar, with a legend."""
    total = sum(amount for _, amount in parts)
    fills = (
        tag("i", class_=f"part{index}", style=f"width:{100 * amount / total:.2f}%", title=label)
        for index, (label, amount) in enumerate(parts)
    )
    keys = [(f"part{index}", label) for index, (label, _) in enumerate(parts)]
    return tag("div", tag("div", fills, class_="stack"), legend(keys))


def legend(keys: Iterable[tuple[str, str]]) -> Markup:
    """A swatch of each class, with its meaning."""
    items = (tag("span", tag("i", class_=kind), label) for kind, label in keys)
    return tag("p", items, class_="legend")
