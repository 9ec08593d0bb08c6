"""Reads the metrics files that are text: metrics.jsonl, Lightning's CSV and the Trainer's state."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from ec2ddp.metrics.readings import Reading, finite, meaning, number

LONGEST_LINE = 1 << 20
MOST_LINES_ABOVE_HEADER = 20
# Keys of metrics.jsonl of which only the last value counts.
LATEST_KEYS = ("step", "seconds", "bytes_sent")
SPEED = "samples_per_second"
HISTORY_KEY = '"log_history"'
_STEP_NAMES = ("step", "global_step", "steps")
_BETWEEN_ENTRIES = re.compile(r"[\s:,\[]*")


def _lines(text: IO[str]) -> Iterator[str]:
    """Yields the lines that are not blank, and of a very long one only its start."""
    while line := (rest := text.readline(LONGEST_LINE)):
        while rest and not rest.endswith("\n"):
            rest = text.readline(LONGEST_LINE)
        if line.strip():
            yield line


def _flat(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        yield from _flat(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]


def read_jsonl(text: IO[str]) -> Iterator[Reading | None]:
    step = None
    for count, line in enumerate(_lines(text), 1):
        try:
            row = {key.lower(): value for key, value in _flat(json.loads(line))}
        except (ValueError, RecursionError, AttributeError):
            yield None
            continue
        step = step if (given := finite(row.get("step"))) is None else given
        for key in (
            *(key for key in LATEST_KEYS if key in row),
            *(key for key in row if key not in LATEST_KEYS),
        ):
            if (value := (finite if key in LATEST_KEYS else number)(row[key])) is not None:
                yield Reading(key, count if step is None else step, value)


def _cells(line: str, separator: str) -> list[str]:
    """Splits one line alone, so that a stray quote spoils no other."""
    with contextlib.suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    return []


def _header(lines: Iterator[str]) -> tuple[list[str], str]:
    for line in itertools.islice(lines, MOST_LINES_ABOVE_HEADER):
        names, separator = max(((_cells(line, one), one) for one in ",;\t|"), key=lambda pair: len(pair[0]))
        is_known = any(meaning(name) or name.lower() in (*_STEP_NAMES, "epoch") for name in names)
        if is_known and ((len(names) > 1 and all(names[1:2])) or " " not in names[0]):
            return names, separator
    return [], ","


def _value(cell: str) -> float | None:
    """Reads a cell's number. No loss has only a thousands separator, so a lone comma is the decimal mark."""
    value = number(cell.removesuffix("%").replace(",", "" if "." in cell else ".").replace("\u2212", "-"))
    return value / 100 if value and cell.endswith("%") else value


def _step(cell: str) -> float | None:
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}([.,'\s]\d{3})+", cell)
    return finite(re.sub(r"\D", "", cell) if is_grouped else cell.replace(",", "."))


def read_csv(text: IO[str]) -> Iterator[Reading | None]:
    """Reads metrics.csv, also as an editor or a spreadsheet has saved it."""
    names, separator = _header(lines := _lines(text))
    step_at = next((at for at, name in enumerate(names) if name.lower() in _STEP_NAMES), None)
    wanted = {at: name for at, name in enumerate(names) if name and at != step_at}
    last_at, previous, shortest = len(names) - 1, 0.0, 0
    for count, line in enumerate(lines if wanted else (), 1):
        if not any(cells := _cells(line, separator)) or cells == names:
            continue
        missing = len(names) - len(cells)
        cells += [""] * missing
        step, last = count if step_at is None else _step(cells[step_at]), cells[last_at]
        # A last line with no end is an editor's doing, or was cut. It counts if nothing in it looks cut.
        is_short = last_at in wanted and 0 < len(last) < shortest
        looks_cut = missing > 0 or is_short or (step or 0) < previous
        if step is None or any(cells[len(names) :]) or (looks_cut and not line.endswith("\n")):
            yield None
            continue
        previous, shortest = step, min(filter(None, (shortest, len(last))), default=0)
        for at, name in wanted.items():
            if cells[at] and (value := _value(cells[at])) is not None:
                yield Reading(name, step, value)
            elif cells[at] and meaning(name):  # Other columns may well hold text.
                yield None


def _history(file: IO[str]) -> Iterator[Any]:
    """Yields the entries of `log_history` one by one, so that a half-written file has its use."""
    text, at, decoder = "", 0, json.JSONDecoder()
    while HISTORY_KEY not in text and (piece := file.read(1 << 16)):
        text = text[-len(HISTORY_KEY) :] + piece
    text = text.partition(HISTORY_KEY)[2]
    while not text.startswith("]", at := (gap.end() if (gap := _BETWEEN_ENTRIES.match(text, at)) else at)):
        try:
            entry, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            if len(text) - at > LONGEST_LINE or not (piece := file.read(1 << 16)):
                yield None
                return
            text, at = text[at:] + piece, 0
        else:
            yield entry


def read_trainer_state(text: IO[str]) -> Iterator[Reading | None]:
    has_loss = False
    for entry in _history(text):
        if not isinstance(entry, dict) or (step := finite(entry.get("step"))) is None:
            yield None
            continue
        has_loss |= "loss" in entry
        for tag in entry.keys() - {"step"}:
            # `train_loss` is the mean of the whole run, and will do only where there is nothing else.
            if (value := number(entry[tag])) is not None and not (has_loss and tag == "train_loss"):
                yield Reading(tag, step, value)
