"""Finds run folders, and sums each up."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ec2ddp.console import Console
from ec2ddp.errors import DamagedError, Ec2ddpError, NewerFormatError, UsageError
from ec2ddp.metrics.curves import Metrics
from ec2ddp.metrics.find import all_metrics, files_in
from ec2ddp.metrics.readings import finite, prominence
from ec2ddp.metrics.text_files import SPEED
from ec2ddp.model.runs import matching
from ec2ddp.model.units import format_size
from ec2ddp.node.agent.metric_files import MetricFile
from ec2ddp.report.differences import settings_of
from ec2ddp.runs.results import FETCHED, METRICS, METRICS_OF, RECORD

LARGEST_RECORD_BYTES = 4 << 20
SLOW_TO_READ_BYTES = 20_000_000


@dataclass(frozen=True)
class Summary:
    """One run, as `--json` prints it. None is unknown."""

    id: str
    name: str | None
    state: str | None
    exit_code: int | None
    nodes: int | None
    args: list[str]
    sweep: str | None
    params: dict[str, str]
    steps: int | None
    loss: float | None
    accuracy: float | None
    best_accuracy: float | None
    samples_per_second: float | None
    bytes_sent: int | None
    disagreement: float | None
    duration_seconds: float | None
    hourly_usd: float | None
    cost_usd: float | None
    folder: str
    notes: list[str]
    attempts: int | None = None
    goodput: float | None = None
    lost_s: dict[str, float | None] = field(default_factory=dict)
    lost_usd: dict[str, float | None] = field(default_factory=dict)
    label: str | None = None
    # The last value of each scalar by its tag, and the settings in which it differs from some other run.
    metrics: dict[str, float | None] = field(default_factory=dict)
    differs: dict[str, str | None] = field(default_factory=dict)

    @property
    def settings(self) -> str:
        """The sweep's values, or else the arguments, which tell this run from its neighbours."""
        return " ".join(f"{key}={value}" for key, value in self.params.items()) or shlex.join(self.args)


@dataclass(frozen=True)
class RunReport:
    summary: Summary
    metrics: Metrics
    settings: dict[str, str]


def _record(folder: Path) -> tuple[dict[str, Any], str | None]:
    """Reads run.json, or says why it is of no use. A run made by hand has none."""
    try:
        with (folder / RECORD).open("rb") as file:
            return FETCHED.parse(json.loads(file.read(LARGEST_RECORD_BYTES)), RECORD), None
    except FileNotFoundError:
        return {}, None
    except NewerFormatError as error:
        return {}, str(error)
    except (OSError, ValueError, RecursionError, DamagedError):
        return {}, "run.json is unreadable; fetch the run again"


def ended_at(folder: Path) -> float | None:
    return finite(_record(folder)[0].get("ended"))


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (RECORD, "metrics.jsonl", "node0"))


def _at(path: Path) -> list[Path]:
    """Finds the runs at a path: a run, a folder of runs, or else any folder with metrics files."""
    if _is_run(path):
        return [path]
    return _runs_in(path) or ([path] if any(files_in(path)) else [])


def _runs_in(root: Path) -> list[Path]:
    """Lists the run folders in `root`, oldest first."""
    folders = sorted(path for path in root.iterdir() if _is_run(path)) if root.is_dir() else []
    return sorted(folders, key=lambda folder: finite(_record(folder)[0].get("started")) or 0)


def find(names: Sequence[str], root: Path, cluster: str | None = None) -> list[Path]:
    """Finds the folders meant by run ids, sweep ids and paths; with no names, all under `root`."""
    known = [folder for folder in _runs_in(root) if cluster in (None, _record(folder)[0].get("cluster"))]
    if not names and not known:
        raise Ec2ddpError(f"There are no runs in {root}. Give --from, --name or --store to look elsewhere.")
    found = [] if names else known
    ids = {folder: (folder.name, *map(_record(folder)[0].get, ("sweep", "label"))) for folder in known}
    for name in names:
        matches = matching(name, ids, short=False) or _at(Path(name)) or matching(name, ids)
        if not matches:
            raise UsageError(
                f"{name!r} is not a run or sweep in {root}, nor a folder with run.json or metrics. "
                "--name or --store says where it is, and `ec2ddp fetch` brings it here."
            )
        found += matches
    return list({folder.resolve(): folder for folder in found}.values())


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _whole(value: object) -> int | None:
    result = finite(value)
    return None if result is None else round(result)


def _amounts(value: object) -> dict[str, float | None]:
    return {kind: finite(amount) for kind, amount in value.items()} if isinstance(value, dict) else {}


def read_run(folder: Path, console: Console) -> RunReport:
    def announce(files: Sequence[MetricFile]) -> None:
        if (size := sum(file.size for file in files)) > SLOW_TO_READ_BYTES:
            console.say(f"Reading {format_size(size)} of metrics")

    record, record_note = _record(folder)
    metrics = all_metrics(list(files_in(folder / METRICS if record.get(METRICS_OF) else folder)), announce)
    started, ended = finite(record.get("started")), finite(record.get("ended"))
    paused_s = finite(record.get("paused_s")) or 0
    args, params, pace = record.get("args"), record.get("params"), metrics.pace.mean()
    last = {tag: curve.last for tag, curve in metrics.curves.items()} | ({SPEED: 1 / pace} if pace else {})
    summary = Summary(
        id=str(record.get("id") or folder.resolve().name),
        name=_text(record.get("name")),
        state=_text(record.get("state")),
        exit_code=_whole(record.get("exit_code")),
        nodes=_whole(record.get("nodes")),
        args=[str(arg) for arg in args] if isinstance(args, list) else [],
        sweep=_text(record.get("sweep")),
        params={key: str(value) for key, value in params.items()} if isinstance(params, dict) else {},
        steps=_whole(metrics.latest.get("step")),
        loss=metrics.loss.last,
        accuracy=None if metrics.accuracy.last is None else metrics.as_fraction(metrics.accuracy.last),
        best_accuracy=metrics.best_accuracy,
        samples_per_second=1 / pace if pace else None,
        bytes_sent=_whole(metrics.latest.get("bytes_sent")),
        disagreement=last.get("disagreement"),
        duration_seconds=None if started is None or ended is None else max(0, ended - started - paused_s),
        hourly_usd=finite(record.get("hourly_usd")),
        cost_usd=finite(record.get("cost_usd")),
        folder=str(folder),
        notes=[note for note in (record_note, *metrics.notes) if note],
        attempts=_whole(record.get("attempts")),
        goodput=finite(record.get("goodput")),
        lost_s=_amounts(record.get("lost_s")),
        lost_usd=_amounts(record.get("lost_usd")),
        label=_text(record.get("label")),
        metrics={tag: last[tag] for tag in sorted(last, key=prominence)},
    )
    return RunReport(summary, metrics, settings_of(summary.params, summary.args, record))
