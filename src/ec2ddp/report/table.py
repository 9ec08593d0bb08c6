"""Formats the comparison's cells, for both the terminal and the page."""

from ec2ddp.model.units import format_duration, format_size, format_usd
from ec2ddp.report.folders import Summary

HEADER = (
    "Run",
    "State",
    "Nodes",
    "Steps",
    "Loss",
    "Accuracy",
    "Samples/s",
    "Sent",
    "Time",
    "Cost",
    "Goodput",
    "Job",
)


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise steer the terminal or break the page."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def cells(run: Summary) -> list[str]:
    def shown(value: float | None, form: str) -> str | None:
        return None if value is None else format(value, form)

    row = [
        run.id,
        f"{run.state} ({run.exit_code})" if run.exit_code and run.state else run.state,
        shown(run.nodes, "d"),
        shown(run.steps, ",d"),
        shown(run.loss, "#.4g"),
        shown(run.accuracy, ".2%"),
        shown(run.samples_per_second, ",.0f" if (run.samples_per_second or 0) >= 100 else ".3g"),
        None if run.bytes_sent is None else format_size(run.bytes_sent),
        None if run.duration_seconds is None else format_duration(run.duration_seconds),
        format_usd(run.cost_usd, digits=4 if 0 < (run.cost_usd or 0) < 0.01 else 2),
        _goodput(run),
        " ".join(filter(None, [run.label and f"{run.label}:", run.name, run.settings])),
    ]
    return [printable(cell or "-") for cell in row]


def _goodput(run: Summary) -> str | None:
    if run.goodput is None or (run.attempts or 1) == 1:
        return None if run.goodput is None else f"{run.goodput:.0%}"
    lost_s, lost_usd = (sum(filter(None, amounts.values())) for amounts in (run.lost_s, run.lost_usd))
    cost = f", {format_usd(lost_usd)}" if lost_usd else ""
    return f"{run.goodput:.0%} in {run.attempts} attempts (lost {format_duration(lost_s)}{cost})"
