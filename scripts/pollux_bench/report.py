"""Turns the results into one HTML page that needs no other file and runs no script."""

from collections.abc import Iterator
from html import escape

from .plot import colour, short, svg, x_values
from .results import Json

STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em; }
.plots { display: grid; gap: 2em; grid-template-columns: repeat(auto-fill, minmax(440px, 1fr)); }
figure { margin: 0; overflow-x: auto; }
figcaption { font-weight: 600; }
svg text { font-size: 12px; fill: currentColor; }
.grid { stroke: #8884; }
.whisker { stroke: currentColor; }
table { border-collapse: collapse; font-size: 13px; }
td, th { padding: 2px 8px; border-bottom: 1px solid #8884; text-align: left; }
figure td, figure thead th { text-align: right; white-space: nowrap; }
small { opacity: .7; }
mark { padding: 0 .4em; border-radius: 3px; }
pre { white-space: pre-wrap; color: #d55e00; }
"""


def facts(title: str, values: Json) -> Iterator[str]:
    yield f"<h2>{title}</h2><table>"
    for name, value in values.items():
        shown = (", ".join(map(str, value)) or "none") if isinstance(value, list) else value
        shown = {True: "yes", False: "no"}[shown] if isinstance(shown, bool) else shown
        yield f"<tr><th>{escape(name)}<td>{escape(str(shown))}"
    yield "</table>"


def cell(point: Json | None) -> str:
    if not point:
        return "<td>"
    spread = "" if point["spread"] is None else f" <small>{point['spread']:.0%}</small>"
    return f"<td>{short(point['median'])}{spread}"


def figure(plot: Json) -> Iterator[str]:
    badge = " <mark>emulated</mark>" if plot["emulated"] else ""
    yield f"<figure><figcaption>{escape(plot['title'])}: {escape(plot['y_label'])}{badge}"
    yield f"</figcaption>{svg(plot)}<table><thead><tr><th>{escape(plot['x_label'])}"
    yield from (f"<th>{escape(str(x))}" for x in x_values(plot))
    yield "<tbody>"
    for index, series in enumerate(plot["series"]):
        points = {point["x"]: point for point in series["points"]}
        yield f'<tr><th><span style="color:{colour(index)}">■</span> {escape(series["label"])}'
        yield from (cell(points.get(x)) for x in x_values(plot))
    yield "</table></figure>"


def section(experiment: Json) -> Iterator[str]:
    yield f"<h2>{escape(experiment['name'])}</h2><p>{escape(experiment['summary'])}"
    for item in experiment["not_repeated"]:
        yield f"<p><mark>not repeated</mark> {escape(item['what'])}: {escape(item['why'])}"
    yield from (f"<pre>Failed: {escape(failure)}</pre>" for failure in experiment["failures"])
    yield '<div class="plots">'
    for plot in experiment["plots"]:
        yield from figure(plot)
    yield "</div>"


def page(results: Json) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Pollux benchmarks</title>',
        f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style>',
        "<h1>Pollux benchmarks</h1><p>Each figure is the median of its runs. The small percentage",
        "is their spread: the highest less the lowest, over the median. Figures marked",
        "<mark>emulated</mark> come from an emulated CPU, and predict no real machine's.",
        *facts("Machine", results["machine"]),
        *facts("Run", results["run"]),
    ]
    for experiment in results["experiments"]:
        parts += section(experiment)
    return "\n".join(parts) + "\n"
