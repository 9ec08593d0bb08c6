"""Renders one HTML file with no scripts and no links: the charts are SVG, and the switches are CSS."""

import collections
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from string import Template

from ec2ddp.bundled import infra
from ec2ddp.core.formatting import format_duration
from ec2ddp.metrics.text_files import SPEED
from ec2ddp.model.units import count, format_usd
from ec2ddp.report.differences import VARIABLE
from ec2ddp.report.folders import RunReport
from ec2ddp.report.ranking import Column
from ec2ddp.report.table import Cells, printable, table_of

WIDTH, HEIGHT = 560, 300
LEFT, RIGHT, TOP, BOTTOM = 58, 22, 12, 44
COLOURS = 8  # --colour0 and so on in the template. Further runs are grey, until they are pointed at.
MOST_DOTS = 20
# More than a chart can show, and few enough for a page of 50 runs to go by mail.
MOST_POINTS = 150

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
    dots = pixels if len(pixels) <= (MOST_DOTS if number < COLOURS else 1) else []
    differs = (f"{key}={value}" for key, value in run.summary.differs.items() if value is not None)
    return (
        f'<g class="curve run{number}"><title>{_text(" ".join([run.summary.id, *differs]))}</title>'
        f'<polyline points="{" ".join(f"{across:g},{up:g}" for across, up in pixels)}"/>'
        + "".join(f'<circle cx="{across}" cy="{up}" r="2.2"/>' for across, up in dots)
        + "</g>"
    )


def _chart(tag: str, unit: str, runs: Sequence[RunReport], lines: Sequence[Line], shown_by: str) -> str:
    points = [point for line in lines for point in line]
    across, up = zip(*points, strict=True)
    x = Axis(round_ticks(min(0, *across), max(across)), LEFT, WIDTH - RIGHT)
    y = _value_axis(up, from_zero=tag == SPEED)
    parts = [f'<svg class="{shown_by}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{_text(tag)}">']
    for tick in y.ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {y.pixel(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text class="y" x="{LEFT - 8}" y="{y.pixel(tick) + 4}">{_tick(tick)}</text>')
    parts += [
        f'<text x="{x.pixel(tick)}" y="{HEIGHT - BOTTOM + 18}">{_tick(tick)}</text>' for tick in x.ticks
    ]
    caption = {"step": "step", "time": "seconds of training"}[unit]
    parts.append(f'<text x="{(LEFT + WIDTH - RIGHT) / 2}" y="{HEIGHT - 6}">{caption}</text>')
    # The first runs are drawn last, and so lie on top.
    parts += [
        _line(number, runs[number], lines[number], x, y)
        for number in reversed(range(len(runs)))
        if lines[number]
    ]
    return "\n".join([*parts, "</svg>"])


def _points(run: RunReport, column: Column, unit: str) -> Line:
    tag = column.tag_in(run.summary)
    curve = run.metrics.pace if tag == SPEED else run.metrics.curves.get(tag or "")
    line = [
        (across, 1 / max(point.value, 1e-100) if tag == SPEED else point.value)
        for point in (curve.points if curve else ())
        if (across := point.step if unit == "step" else point.seconds) is not None
    ]
    size = math.ceil(len(line) / MOST_POINTS) or 1
    pieces = (line[start : start + size] for start in range(0, len(line), size))
    return [(piece[-1][0], statistics.fmean(value for _, value in piece)) for piece in pieces]


def _figure(runs: Sequence[RunReport], column: Column) -> str:
    """A metric's charts. One that no run has logged twice has none, and one without times stays by step."""
    by_unit = {unit: [_points(run, column, unit) for run in runs] for unit in ("step", "time")}
    units = [unit for unit, lines in by_unit.items() if any(line[1:] for line in lines)]
    charts = [
        _chart(column.tag, unit, runs, by_unit[unit], f"by-{unit}" if units[1:] else "") for unit in units
    ]
    return f"<figure><figcaption>{_text(column.tag)}</figcaption>{''.join(charts)}</figure>" if charts else ""


def _row(number: int, table: Sequence[Cells], is_ranked: bool) -> str:
    key = f'<svg class="curve run{number}" viewBox="0 0 22 8"><polyline points="0,4 22,4"/></svg>'
    box = f'<input type="checkbox" id="show{number}" checked>'
    place = f"<b>{number + 1}</b>" if is_ranked else ""
    name = f"<span>{escape(table[0].texts[number] or '')}</span>"
    cells = [f'<td class="name"><label>{box}{place}{key}{name}</label></td>']
    cells += [f'<td class="{one.kind}">{escape(one.texts[number] or "")}</td>' for one in table[1:]]
    return f'<tr id="row{number}">{"".join(cells)}</tr>'


def _rules(number: int) -> str:
    colour = f".run{number} {{ color: var(--colour{number}); --width: 1.8 }}\n" if number < COLOURS else ""
    chosen = f"body:has(#row{number}:hover :checked)"
    return (
        f"{colour}body:has(#show{number}:not(:checked)) figure .run{number} {{ display: none }}\n"
        f"{chosen} g.curve:not(.run{number}) {{ opacity: .15 }}\n"
        f"{chosen} .run{number} {{ --width: 2.6; --plain: var(--ink) }}"
    )


def _overview(runs: Sequence[RunReport], ranked_by: Column | None) -> str:
    summaries = [run.summary for run in runs]
    states = collections.Counter(one.state for one in summaries if one.state)
    seconds, usd = (
        sum(max(0, getattr(one, key) or 0) for one in summaries) for key in ("duration_seconds", "cost_usd")
    )
    parts = [f"Ranked {ranked_by.order}"] if ranked_by else []
    parts += [", ".join(f"{number} {state}" for state, number in states.most_common())] if states else []
    parts += [f"{format_duration(seconds)} in all"] if seconds else []
    return _text(" \u00b7 ".join([*parts, *([format_usd(usd)] if usd else [])]))


def _shared(runs: Sequence[RunReport]) -> str:
    """The settings that the table leaves out because all runs have them, but for the variables."""
    same = {
        key: value
        for key, value in runs[0].settings.items()
        if all(run.settings.get(key) == value for run in runs)
    }
    return " ".join(
        f"<code>{_text(f'{key}={value}')}</code>" for key, value in same.items() if key[:1] != VARIABLE
    )


def render(runs: Sequence[RunReport], columns: Sequence[Column], is_ranked: bool) -> str:
    table = table_of([run.summary for run in runs], columns)
    figures = "\n".join(_figure(runs, column) for column in columns)
    notes = [f"{run.summary.id}: {note}" for run in runs for note in run.summary.notes]
    return Template(infra("report.html").read_text(encoding="utf-8")).substitute(
        title=count(len(runs), "training run"),
        overview=_overview(runs, columns[0] if is_ranked else None),
        shared=_shared(runs),
        rules="\n".join(map(_rules, range(len(runs)))),
        header="".join(f'<th class="{one.kind}">{escape(one.title)}</th>' for one in table),
        rows="\n".join(_row(number, table, is_ranked) for number in range(len(runs))),
        notes="".join(f"<li>{_text(note)}</li>" for note in notes),
        figures=figures,
    )
