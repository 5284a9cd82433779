"""Collects the measurements, in the form in which they are saved."""

import statistics
import sys
import time
from typing import Any, NamedTuple

FORMAT_VERSION = 1
Json = dict[str, Any]


class Plot(NamedTuple):
    title: str
    x_label: str
    y_label: str


class Results:
    """One experiment's plots: each has series, each series has points, each point has runs."""

    def __init__(self, name: str, summary: str) -> None:
        self.name, self.summary = name, summary
        self.runs: dict[tuple[Plot, bool], dict[str, dict[int | str, list[float]]]] = {}
        self.not_repeated: list[Json] = []
        self.failures: list[str] = []
        self.began = time.monotonic()

    def progress(self, text: str) -> None:
        print(f"[{self.name} {time.monotonic() - self.began:4.0f} s] {text}", file=sys.stderr)

    def add(self, plot: Plot, series: str, x: int | str, y: float, emulated: bool = False) -> None:
        points = self.runs.setdefault((plot, emulated), {}).setdefault(series, {})
        points.setdefault(x, []).append(y)
        self.progress(f"{plot.title}: {series}, {plot.x_label} {x}: {y:,.1f} {plot.y_label}")

    def leave_out(self, what: str, why: object) -> None:
        self.not_repeated.append({"what": what, "why": str(why)})
        self.progress(f"not repeated: {what}: {why}")

    def add_emulated(self, experiment: Json) -> None:
        """Takes in what another bench.py measured in a guest."""
        for raw in experiment["plots"]:
            plot = Plot(raw["title"], raw["x_label"], raw["y_label"])
            for series in raw["series"]:
                for point in series["points"]:
                    for y in point["runs"]:
                        self.add(plot, series["label"], point["x"], y, emulated=True)
        self.not_repeated += experiment["not_repeated"]

    def as_json(self) -> Json:
        plots = [
            plot._asdict()
            | {"emulated": emulated}
            | {"series": [describe_series(*item) for item in all_series.items()]}
            for (plot, emulated), all_series in self.runs.items()
        ]
        return {
            "name": self.name,
            "summary": self.summary,
            "plots": plots,
            "not_repeated": self.not_repeated,
            "failures": self.failures,
        }


def describe_series(label: str, points: dict[int | str, list[float]]) -> Json:
    return {"label": label, "points": [describe_point(*item) for item in points.items()]}


def describe_point(x: int | str, runs: list[float]) -> Json:
    median = statistics.median(runs)
    spread = (max(runs) - min(runs)) / median if median and len(runs) > 1 else None
    return {"x": x, "median": median, "spread": spread, "runs": runs}
