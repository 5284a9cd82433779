"""Draws one plot as SVG: lines over a numeric sweep, otherwise bars. Whiskers span the runs."""

import math
from collections.abc import Iterator
from html import escape

from .results import Json

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 280, 64, 12, 12, 44
# Okabe and Ito's colours, which people with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#b8a900")


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def short(value: float) -> str:
    for unit, suffix in ((1e6, " M"), (1e3, " k")):
        if value >= unit:
            return f"{value / unit:.3g}{suffix}" if value < 999.5 * unit else short(1000 * unit)
    return f"{value:.3g}" if value < 999.5 else "1 k"


def x_values(plot: Json) -> list[int | str]:
    return list(dict.fromkeys(p["x"] for series in plot["series"] for p in series["points"]))


def grid_step(highest: float) -> float:
    power = 10.0 ** math.floor(math.log10(highest / 4))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= highest)


class Frame:
    def __init__(self, plot: Json) -> None:
        self.xs = x_values(plot)
        runs = [y for series in plot["series"] for p in series["points"] for y in p["runs"]]
        highest = max(runs) or 1
        self.step = grid_step(highest)
        self.steps = math.ceil(highest / self.step)
        self.slot = (WIDTH - LEFT - RIGHT) / len(self.xs)

    def x(self, value: int | str) -> float:
        return LEFT + self.slot * (self.xs.index(value) + 0.5)

    def y(self, value: float) -> float:
        return HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * value / (self.step * self.steps)


def text(x: float, y: float, words: object, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{escape(str(words))}</text>'


def axes(plot: Json, frame: Frame) -> Iterator[str]:
    for value in (frame.step * n for n in range(frame.steps + 1)):
        yield f'<path class="grid" d="M{LEFT} {frame.y(value):.1f}H{WIDTH - RIGHT}"/>'
        yield text(LEFT - 6, frame.y(value) + 4, short(value), "end")
    for x in frame.xs:
        yield text(frame.x(x), HEIGHT - BOTTOM + 16, x)
    yield text((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 8, plot["x_label"])
    middle = (TOP + HEIGHT - BOTTOM) / 2
    yield text(-middle, 12, plot["y_label"], more=' transform="rotate(-90)"')


def marks(plot: Json, frame: Frame) -> Iterator[str]:
    has_lines = len(frame.xs) > 1 and all(isinstance(x, int) for x in frame.xs)
    count = len(plot["series"])
    bar = min(frame.slot * 0.8 / count, 56)
    for index, series in enumerate(plot["series"]):
        shift, corners = 0 if has_lines else (index - (count - 1) / 2) * bar, []
        yield f'<g fill="{colour(index)}" stroke="{colour(index)}">'
        for point in series["points"]:
            x, y = frame.x(point["x"]) + shift, frame.y(point["median"])
            corners.append(f"{x:.1f},{y:.1f}")
            if has_lines:
                yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"/>'
            else:
                yield f'<path d="M{x:.1f} {frame.y(0):.1f}V{y:.1f}" stroke-width="{bar - 2:.1f}"/>'
            low, high = frame.y(min(point["runs"])), frame.y(max(point["runs"]))
            yield f'<path class="whisker" d="M{x:.1f} {low:.1f}V{high:.1f}"/>'
        if has_lines:
            yield f'<polyline fill="none" stroke-width="2" points="{" ".join(corners)}"/>'
        yield "</g>"


def svg(plot: Json) -> str:
    frame = Frame(plot)
    label = escape(f"{plot['title']}: {plot['y_label']}")
    opening = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">'
    return "".join([opening, *axes(plot, frame), *marks(plot, frame), "</svg>"])
