"""Chooses a report's metrics, and orders its runs by the first."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from ec2ddp.errors import SettingError
from ec2ddp.metrics.readings import is_more_better, prominence, spelling
from ec2ddp.report.folders import Summary

MOST_NAMED = 20


class Column(NamedTuple):
    tag: str
    is_more_better: bool

    def tag_in(self, run: Summary) -> str | None:
        """The run's own tag for it. Another script may write `val/loss` for `val_loss`."""
        alike = (tag for tag in run.metrics if spelling(tag) == spelling(self.tag))
        return self.tag if self.tag in run.metrics else next(alike, None)

    def value(self, run: Summary) -> float | None:
        return run.metrics.get(self.tag_in(run) or "")

    @property
    def order(self) -> str:
        return f"by {self.tag}, {'highest' if self.is_more_better else 'lowest'} first"


def columns_of(runs: Sequence[Summary], wanted: Sequence[str]) -> list[Column]:
    """The metrics that are `wanted`, as NAME, NAME:min or NAME:max. By default all that have a value."""
    tags = sorted({tag for run in runs for tag in run.metrics}, key=prominence)
    columns = []
    for text in wanted:
        name, direction = re.split(r"(?i):(?=min$|max$)|$", text)[:2]
        if not (
            tag := next((one for one in (*{name} & {*tags}, *tags) if spelling(one) == spelling(name)), None)
        ):
            close = difflib.get_close_matches(name, tags, MOST_NAMED, 0)
            known = f"They have {', '.join(close)}." if close else "They have no metrics at all."
            raise SettingError("metric", f"no run has logged {name}. {known}")
        columns.append(Column(tag, direction.lower() == "max" if direction else is_more_better(tag)))
    for tag in () if wanted else tags:
        has_it = [run for run in runs if run.metrics.get(tag) is not None]
        if has_it and not any(all(one.tag_in(run) == tag for run in has_it) for one in columns):
            columns.append(Column(tag, is_more_better(tag)))
    return columns


def place(run: Summary, column: Column) -> tuple[bool, float]:
    """Sorts the best run first, and last those that lack the value or ended on one that is not finite."""
    value = column.value(run)
    return value is None, (value or 0) * (-1 if column.is_more_better else 1)
