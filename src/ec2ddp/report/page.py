"""Renders one HTML file with no scripts and no links: the charts are SVG, and the switches are CSS."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from string import Template

from ec2ddp.bundled import infra
from ec2ddp.model.units import count
from ec2ddp.report.folders import RunReport
from ec2ddp.report.table import HEADER, cells, printable

WIDTH, HEIGHT = 560, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 22, 12, 44
COLOURS = 8  # --colour0 and so on in the template; further runs repeat them with dashes
DASHES = ("none", "7 4", "2 4", "10 4 2 4")
MOST_DOTS = 40
Line = list[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[float]
    start_px: float
    end_px: float
    logarithmic: bool = False

    def pixel(self, value: float) -> float:
        scale: Callable[[float], float] = math.log10 if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(self.start_px + (scale(value) - low) / (high - low) * (self.end_px - self.start_px), 1)


def round_ticks(low: float, high: float) -> list[float]:
    """Chooses a few round numbers that enclose the range."""
    if high - low <= max(abs(high) * 1e-4, 1e-100):
        margin = max(abs(high) / 10, 1e-3)
        low, high = low - margin if low else 0, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 6)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _value_axis(values: Sequence[float], from_zero: bool) -> Axis:
    low, high = min(values), max(values)
    if not from_zero and low > 1e-100 and high / low > 100:  # a linear axis would flatten all but the start
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        gap = math.ceil((last - first) / 6)
        return Axis([10.0**power for power in range(first, last + gap, gap)], HEIGHT - BOTTOM, TOP, True)
    return Axis(round_ticks(0 if from_zero else low, high), HEIGHT - BOTTOM, TOP)


def _tick(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _text(text: str) -> str:
    return escape(printable(text))


def _line(number: int, run: RunReport, line: Line, x: Axis, y: Axis) -> str:
    pixels = [(x.pixel(across), y.pixel(up)) for across, up in line]
    dots = pixels if len(pixels) <= MOST_DOTS else pixels[-1:]
    return (
        f'<g class="curve run{number}"><title>{_text(f"{run.summary.id} {run.summary.settings}")}</title>'
        f'<polyline points="{" ".join(f"{across},{up}" for across, up in pixels)}"/>'
        + "".join(f'<circle cx="{across}" cy="{up}" r="2.2"/>' for across, up in dots)
        + "</g>"
    )


def _chart(title: str, unit: str, runs: Sequence[RunReport], lines: Sequence[Line]) -> str:
    points = [point for line in lines for point in line]
    if not points:
        return f'<p class="by-{unit} empty">No run reports this by {unit}.</p>'
    across, up = zip(*points, strict=True)
    x = Axis(round_ticks(min(0, *across), max(across)), LEFT, WIDTH - RIGHT)
    y = _value_axis(up, from_zero=title.startswith("Throughput"))
    parts = [f'<svg class="by-{unit}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">']
    for tick in y.ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {y.pixel(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text class="y" x="{LEFT - 8}" y="{y.pixel(tick) + 4}">{_tick(tick)}</text>')
    parts += [
        f'<text x="{x.pixel(tick)}" y="{HEIGHT - BOTTOM + 18}">{_tick(tick)}</text>' for tick in x.ticks
    ]
    caption = {"step": "step", "time": "seconds of training"}[unit]
    parts.append(f'<text x="{(LEFT + WIDTH - RIGHT) / 2}" y="{HEIGHT - 6}">{caption}</text>')
    parts += [_line(number, runs[number], line, x, y) for number, line in enumerate(lines) if line]
    return "\n".join([*parts, "</svg>"])


def _lines(run: RunReport, unit: str) -> dict[str, Line]:
    metrics = run.metrics
    percent = 100 * metrics.as_fraction(1)
    return {
        title: [
            (across, convert(point.value))
            for point in curve.points
            if (across := point.step if unit == "step" else point.seconds) is not None
        ]
        for title, curve, convert in (
            ("Loss", metrics.loss, float),
            ("Accuracy, %", metrics.accuracy, lambda value: value * percent),
            ("Throughput, samples/s", metrics.pace, lambda value: 1 / max(value, 1e-100)),
        )
    }


def _figures(runs: Sequence[RunReport]) -> list[str]:
    by_unit = {unit: [_lines(run, unit) for run in runs] for unit in ("step", "time")}
    return [
        f"<figure><figcaption>{title}</figcaption>"
        + "".join(_chart(title, unit, runs, [run[title] for run in lines]) for unit, lines in by_unit.items())
        + "</figure>"
        for title in by_unit["step"][0]
    ]


def _costs(runs: Sequence[RunReport]) -> str:
    dearest = max(run.summary.cost_usd or 0 for run in runs)
    bars = [
        f'<div class="cost run{number}"><span>{_text(run.summary.id)}</span>'
        f'<span><i style="width:{max(0, run.summary.cost_usd or 0) / (dearest or 1):.1%}"></i></span>'
        f"<span>{escape(cells(run.summary)[HEADER.index('Cost')])}</span></div>"
        for number, run in enumerate(runs)
    ]
    return f"<figure><figcaption>Cost</figcaption>{''.join(bars)}</figure>"


def _row(number: int, run: RunReport) -> str:
    name, *rest = map(escape, cells(run.summary))
    key = f'<svg class="curve run{number}" viewBox="0 0 28 8"><polyline points="0,4 28,4"/></svg>'
    label = f'<label><input type="checkbox" id="show{number}" checked>{key}<span>{name}</span></label>'
    return f'<tr id="row{number}"><td>{label}</td>{"".join(f"<td>{cell}</td>" for cell in rest)}</tr>'


def _rules(number: int) -> str:
    dashes = DASHES[number // COLOURS % len(DASHES)]
    return (
        f".run{number} {{ color: var(--colour{number % COLOURS}); --dashes: {dashes} }}\n"
        f"body:has(#show{number}:not(:checked)) figure .run{number} {{ display: none }}\n"
        f"body:has(#row{number}:hover :checked) g.curve:not(.run{number}) {{ opacity: .2 }}"
    )


def render(runs: Sequence[RunReport]) -> str:
    notes = [f"{run.summary.id}: {note}" for run in runs for note in run.summary.notes]
    return Template(infra("report.html").read_text(encoding="utf-8")).substitute(
        title=count(len(runs), "training run"),
        rules="\n".join(map(_rules, range(len(runs)))),
        header="".join(f"<th>{title}</th>" for title in HEADER),
        rows="\n".join(_row(number, run) for number, run in enumerate(runs)),
        notes="".join(f"<li>{_text(note)}</li>" for note in notes),
        figures="\n".join([*_figures(runs), _costs(runs)]),
    )
