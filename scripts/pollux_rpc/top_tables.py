"""The tables of rpc.py top: their columns, their rows and their text."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .samples import Change, Sample, label_values
from .text import can_show, count, duration, plain, shorten, size, table, width

HISTORY = 60
MIN_NAME_WIDTH, MIN_SPARK_WIDTH = 12, 6


@dataclass(frozen=True)
class Column:
    title: str
    measure: Callable[[Change], float]
    show: Callable[[float], str] = count


def percent(share: float) -> str:
    return f"{min(share, 1):.0%}"


def bound(seconds: float) -> str:
    return ">10s" if seconds == math.inf else f"<{duration(seconds)}"


def io_columns(kind: str, *more: Column) -> list[Column]:
    latency = f"{kind}_latency_seconds"
    return [
        Column("iops", lambda c: c.rate(f"{kind}_requests_total")),
        Column("read/s", lambda c: c.rate(f"{kind}_bytes_total", "read"), size),
        Column("write/s", lambda c: c.rate(f"{kind}_bytes_total", "write"), size),
        Column("mean", lambda c: c.mean(latency), duration),
        Column("p99", lambda c: c.quantile_bound(latency, 0.99), bound),
        Column("err/s", lambda c: c.rate(f"{kind}_errors_total")),
        *more,
    ]


def client_columns(kind: str) -> list[Column]:
    return io_columns(
        kind,
        Column("slow/s", lambda c: c.rate(f"{kind}_slow_requests_total")),
        Column("queues", lambda c: c.level(f"{kind}_queues")),
    )


@dataclass(frozen=True)
class Kind:
    """An object is of this kind if it has `metric`. Its sparkline follows the first column."""

    title: str
    metric: str
    columns: list[Column]
    full_scale: float = 0


CORE_COLUMNS = [
    Column("busy", lambda c: c.rate("reactor_busy_seconds_total"), percent),
    Column("asleep", lambda c: c.rate("reactor_sleep_seconds_total"), percent),
    Column("wakes/s", lambda c: c.rate("reactor_wakeups_total")),
    Column("stalls/s", lambda c: c.rate("reactor_stalls_total")),
    Column("buffers", lambda c: c.level("buffer_used_bytes"), size),
    Column("waits/s", lambda c: c.rate("buffer_waits_total")),
]
DISK_COLUMNS = io_columns(
    "bdev",
    Column("qos/s", lambda c: c.rate("bdev_qos_delayed_total")),
    Column("depth", lambda c: c.level("bdev_in_flight")),
)
KINDS = {
    "cores": Kind("core", "reactor_busy_seconds_total", CORE_COLUMNS, full_scale=1),
    "disks": Kind("disk", "bdev_requests_total", DISK_COLUMNS),
    "hosts": Kind("host > subsystem", "host_requests_total", client_columns("host")),
    "vms": Kind("vm", "vm_requests_total", client_columns("vm")),
}


def sort_key(title: str) -> str:
    return title.removesuffix("/s")


SORT_KEYS = list(
    dict.fromkeys(["name", *(sort_key(c.title) for kind in KINDS.values() for c in kind.columns)])
)


@dataclass
class Row:
    name: str
    values: list[float]
    history: deque[float]


def sparkline(values: list[float], full_scale: float) -> str:
    marks = " ▁▂▃▄▅▆▇█" if can_show("▁█") else " ._-=+*#@"
    top = full_scale or max(values, default=0) or 1
    return "".join(marks[math.ceil(min(value / top, 1) * (len(marks) - 1))] for value in values)


class Table:
    """Sorted by `column`: 0 is the name, upwards; the rest go downwards."""

    def __init__(self, kind: Kind, sort: str | None, is_reversed: bool) -> None:
        self.kind, self.is_reversed = kind, is_reversed
        self.rows: dict[str, Row] = {}
        keys = ["name", *(sort_key(column.title) for column in kind.columns)]
        usual = 0 if kind is KINDS["cores"] else 1
        self.column = keys.index(sort) if sort in keys else usual

    def update(self, before: Sample, after: Sample) -> None:
        old_rows, self.rows = self.rows, {}
        for key, series in after.objects.items():
            if self.kind.metric not in series:
                continue
            change = Change(before.objects.get(key, {}), series, after.when - before.when)
            name = plain(" > ".join(label_values(key)))
            row = self.rows[key] = old_rows.get(key) or Row(name, [], deque(maxlen=HISTORY))
            row.values = [column.measure(change) for column in self.kind.columns]
            row.history.append(row.values[0])

    def move_sort(self, step: int) -> None:
        self.column = (self.column + step) % (len(self.kind.columns) + 1)

    def sorted_rows(self, text: str) -> list[Row]:
        def by_value(row: Row) -> float:
            value = row.values[self.column - 1]
            return math.inf if math.isnan(value) else -value

        is_numbered = self.kind is KINDS["cores"]
        rows = [row for row in self.rows.values() if is_numbered or text in row.name]
        rows.sort(key=lambda row: (len(row.name) * is_numbered, row.name))
        if self.column:
            rows.sort(key=by_value)
        return rows[::-1] if self.is_reversed else rows

    def cells(self, row: Row) -> list[str]:
        pairs = zip(self.kind.columns, row.values, strict=True)
        return [row.name, *("-" if math.isnan(v) else column.show(v) for column, v in pairs)]

    def heads(self) -> list[str]:
        return [self.kind.title.upper(), *(column.title.upper() for column in self.kind.columns)]

    def plain_lines(self, rows: list[Row]) -> list[str]:
        return table([self.heads(), *map(self.cells, rows)])

    def screen_lines(self, rows: list[Row], room: int) -> list[str]:
        """With sparklines, and names cut to fit. Figures keep their places as they change."""
        heads = self.heads()
        heads[self.column] += "^" if self.is_reversed == bool(self.column) else "v"
        body = [heads, *map(self.cells, rows)]
        figures = table([[cell.rjust(7) for cell in cells[1:]] for cells in body], left=())
        longest = max(width(cells[0]) for cells in body)
        spare = room - len(figures[0]) - 4
        name_room = min(longest, max(spare - MIN_SPARK_WIDTH, MIN_NAME_WIDTH))
        points = min(spare - name_room, HISTORY)
        sparks = [
            sparkline(list(row.history)[-points:], self.kind.full_scale) if points > 0 else ""
            for row in rows
        ]
        lines = zip(body, figures, ["", *sparks], strict=True)
        return table([[shorten(c[0], name_room), f, s] for c, f, s in lines], left=(0, 1, 2))
