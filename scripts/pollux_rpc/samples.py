"""Reads the daemon's metrics, and works out what happened between two readings."""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict

from .client import Client

# Labels that tell one object's series apart. The rest name the object, and come first.
LINE = re.compile(
    r'^pollux_(\w+)(?:\{((?:,?(?:core|bdev|host|subsystem|vm)="[^"\\]*(?:\\.[^"\\]*)*")*)(.*)\})?'
    r" (\S+)$",
    re.MULTILINE,
)
VALUE = re.compile(r'="((?:[^"\\]|\\.)*)"')

# For one object: by metric, then by the text of its other labels.
Series = dict[str, dict[str, float]]


def label_values(labels: str) -> list[str]:
    def unescaped(escape: re.Match[str]) -> str:
        return "\n" if escape[1] == "n" else escape[1]

    return [re.sub(r"\\(.)", unescaped, value) for value in VALUE.findall(labels)]


class Sample:
    """`objects` is keyed by the text of the labels that name one; "" is the process."""

    def __init__(self, text: str, when: float) -> None:
        self.when = when
        self.objects: dict[str, Series] = defaultdict(lambda: defaultdict(dict))
        for metric, owner, others, value in LINE.findall(text):
            self.objects[owner][metric][others] = float(value)

    @classmethod
    def take(cls, client: Client) -> Sample:
        began = time.monotonic()
        return cls(client.call("metrics_get"), began)


class Change:
    """Of one object. A counter that has fallen was begun afresh, by a new daemon or object."""

    def __init__(self, before: Series, after: Series, seconds: float) -> None:
        self.before, self.after, self.seconds = before, after, seconds

    def rises(self, metric: str) -> dict[str, float]:
        old, new = self.before.get(metric, {}), self.after.get(metric, {})
        if any(value < old.get(labels, 0) for labels, value in new.items()):
            return new
        return {labels: value - old.get(labels, 0) for labels, value in new.items()}

    def rate(self, metric: str, op: str = "") -> float:
        wanted = f'op="{op}"' if op else ""
        return sum(v for labels, v in self.rises(metric).items() if wanted in labels) / self.seconds

    def level(self, metric: str) -> float:
        return sum(self.after.get(metric, {}).values())

    def mean(self, histogram: str) -> float:
        requests = self.rate(f"{histogram}_count")
        return self.rate(f"{histogram}_sum") / requests if requests else math.nan

    def quantile_bound(self, histogram: str, share: float) -> float:
        """The upper bound of the bucket that holds the quantile."""
        counts: dict[float, float] = defaultdict(float)
        for labels, rise in self.rises(f"{histogram}_bucket").items():
            counts[float(labels.rpartition('le="')[2].rstrip('"'))] += rise
        if not counts[math.inf]:
            return math.nan
        return min(bound for bound, count in counts.items() if count >= share * counts[math.inf])
