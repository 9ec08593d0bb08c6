"""Formats the comparison's cells, for both the terminal and the page."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ec2ddp.model.units import format_duration, format_size, format_usd
from ec2ddp.report.folders import Summary
from ec2ddp.report.ranking import Column


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise steer the terminal or break the page."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


class Cells(NamedTuple):
    """One column of the table. None is a value that a run lacks."""

    title: str
    kind: Literal["name", "metric", "setting", "fact"]
    texts: list[str | None]


def _number(value: float | None) -> str | None:
    if value is None:
        return None
    is_plain = abs(value) < 1e12 and (abs(value) >= 1000 or value == int(value))
    return f"{value:,.0f}" if is_plain else f"{value:#.4g}"


def _state(run: Summary) -> str | None:
    return f"{run.state} ({run.exit_code})" if run.exit_code and run.state else run.state


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def _cost(usd: float | None) -> str | None:
    return format_usd(usd, digits=4 if usd < 0.01 else 2) if usd else None


def table_of(runs: Sequence[Summary], columns: Sequence[Column]) -> list[Cells]:
    """The columns that hold anything: what a run is, how well it did, how it differs, and what it took."""
    titles = {key: f"logged_{key}" for key in runs[0].differs}  # As a scheduled `lr` beside the sweep's.
    every = [
        Cells("Run", "name", [run.id for run in runs]),
        Cells("Label", "name", [run.label for run in runs]),
        Cells("State", "name", list(map(_state, runs))),
        *(Cells(key, "setting", [run.differs[key] for run in runs]) for key in runs[0].differs),
        *(
            Cells(titles.get(one.tag, one.tag), "metric", [_number(one.value(run)) for run in runs])
            for one in columns
        ),
        Cells("Steps", "fact", [_number(run.steps) for run in runs]),
        Cells("Sent", "fact", [format_size(run.bytes_sent) if run.bytes_sent else None for run in runs]),
        Cells("Time", "fact", [_time(run.duration_seconds) for run in runs]),
        Cells("Cost", "fact", [_cost(run.cost_usd) for run in runs]),
        Cells("Goodput", "fact", list(map(_goodput, runs))),
    ]
    return [
        Cells(printable(title), kind, [text and printable(text) for text in texts])
        for title, kind, texts in every
        if any(texts)
    ]


def _goodput(run: Summary) -> str | None:
    if run.goodput is None or (run.attempts or 1) == 1:
        return None if run.goodput is None else f"{run.goodput:.0%}"
    lost_s, lost_usd = (sum(filter(None, amounts.values())) for amounts in (run.lost_s, run.lost_usd))
    cost = f", {format_usd(lost_usd)}" if lost_usd else ""
    return f"{run.goodput:.0%} in {run.attempts} attempts (lost {format_duration(lost_s)}{cost})"
