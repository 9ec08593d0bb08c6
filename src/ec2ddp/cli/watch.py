"""`status --watch`: each node's GPUs, network and last output, the loss, and the money."""

import shutil
import sys
import time
from collections.abc import Iterator, Sequence

from ec2ddp.api.runs import Sample, Snapshot, find_runs
from ec2ddp.cli.views import format_table, limits_text, step_text
from ec2ddp.console import Console
from ec2ddp.model.cluster import Host
from ec2ddp.model.units import format_duration, format_size
from ec2ddp.settings.cluster import Target

CURVE_WIDTH = 48
IDLE_BELOW_PERCENT = 10
HEADER = ("node", "gpu", "gpu memory", "in/s", "out/s", "last output")
_BARS = "▁▂▃▄▅▆▇█"
_STATE_COLOURS = {
    "running|succeeded": "green",
    "queued|starting|stopped": "yellow",
    "failed|interrupted|degraded|missing|silent": "red",
}


def show(target: Target, console: Console) -> None:
    with find_runs(None, target, console, "control") as found:
        _draw(found.watch())


def _draw(snapshots: Iterator[Snapshot]) -> None:
    if not sys.stdout.isatty():
        for snapshot in snapshots:
            print(f"{time.strftime('%H:%M:%S')} {render(snapshot)}\n", flush=True)
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as screen:
        for snapshot in snapshots:
            frame = render(snapshot, shutil.get_terminal_size().lines - 1)
            text = Text(frame, no_wrap=True, overflow="ellipsis")
            for words, colour in _STATE_COLOURS.items():
                text.highlight_regex(rf"(?<= )({words})\b", colour)
            screen.update(text, refresh=True)


def render(snapshot: Snapshot, height: int | None = None) -> str:
    cluster, run, now = snapshot.cluster, snapshot.run, snapshot.now
    lines = [f"Cluster {cluster.name!r} is {cluster.state}"]
    lines += [limits_text(cluster)] if cluster.is_metered else []
    lines += [f"Run {run.id}: {run.state}, {format_duration(run.duration_s)}"] if run else []
    lines += [f"Step {steps}"] if run and (steps := step_text(run)) else []
    if losses := next((sample.losses for sample in now.values() if sample.losses), None):
        lines.append(f"Loss {losses[0]:.4g} {curve(losses)} {losses[-1]:.4g}")
    head, nodes, more = "\n".join([*lines, ""]), list(cluster.nodes), []
    room = len(nodes) if height is None else height - head.count("\n") - 2
    if len(nodes) > room:
        nodes = sorted(nodes, key=lambda node: _health(now.get(node.name)))[: max(1, room - 1)]
        more = [f"and {len(cluster.nodes) - len(nodes)} more. Unreachable and idle nodes come first"]
    rows = [_row(node, now.get(node.name), snapshot.before.get(node.name)) for node in nodes]
    return "\n".join([head, format_table(HEADER, rows), *more])


def _health(sample: Sample | None) -> tuple[bool, bool]:
    """Rank a node by whether it answers and is busy. This is coarse, so that rows keep their places."""
    return bool(sample), bool(sample and _busy_percent(sample) >= IDLE_BELOW_PERCENT)


def _busy_percent(sample: Sample) -> float:
    return sum(gpu.busy_percent / len(sample.gpus) for gpu in sample.gpus)


def _row(node: Host, now: Sample | None, before: Sample | None) -> Sequence[object]:
    if not now:
        return node.name, "silent" if node.state == "running" else node.state, None, None, None, None
    use = memory = None
    if gpus := len(now.gpus):
        use = f"{gpus} x {_busy_percent(now):.0f}%"
        used, total = sum(g.used_mib for g in now.gpus) / 1024, sum(g.total_mib for g in now.gpus) / 1024
        memory = f"{used:.1f}/{total:.0f} GiB"
    rates: list[str | None] = [None, None]
    if before and now.network_bytes and before.network_bytes and now.clock_s > before.clock_s:
        moved = (new - old for new, old in zip(now.network_bytes, before.network_bytes, strict=True))
        rates = [format_size(size / (now.clock_s - before.clock_s)) for size in moved]
    quiet = None if now.quiet_s is None else f"{format_duration(now.quiet_s)} ago"
    return node.name, use, memory, *rates, quiet


def curve(values: Sequence[float]) -> str:
    width = min(CURVE_WIDTH, len(values))
    buckets = [values[i * len(values) // width : (i + 1) * len(values) // width] for i in range(width)]
    means = [sum(value / len(bucket) for value in bucket) for bucket in buckets]
    low, span = min(means), (max(means) - min(means)) or 1
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
