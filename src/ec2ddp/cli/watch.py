"""`status --watch`: each node's GPUs, network and last output, the loss, and the money."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ec2ddp.api import LiveCluster
from ec2ddp.cli import views
from ec2ddp.cli.output import format_table
from ec2ddp.cluster import Cluster, Host
from ec2ddp.errors import Ec2ddpError, HostKeyError, NoClusterError
from ec2ddp.runs import RunInfo
from ec2ddp.units import format_duration, format_size

REDRAW_S = 2
ASK_AWS_EVERY_S = 60
CURVE_WIDTH = 48
_BARS = "▁▂▃▄▅▆▇█"
_STATE_COLOURS = {
    "running|succeeded": "green",
    "queued|starting|stopped": "yellow",
    "failed|interrupted|degraded|missing|silent": "red",
}

Sample = Mapping[str, Any]


def watch(live: LiveCluster) -> None:
    if not sys.stdout.isatty():
        for frame in _frames(live):
            print(f"{time.strftime('%H:%M:%S')} {frame}\n", flush=True)
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as screen:
        for frame in _frames(live):
            text = Text(frame, no_wrap=True, overflow="ellipsis")
            for words, colour in _STATE_COLOURS.items():
                text.highlight_regex(rf"(?<= )({words})\b", colour)
            screen.update(text, refresh=True)


def _frames(live: LiveCluster) -> Iterator[str]:
    session, asked = live.session, time.monotonic()
    before: dict[str, Sample] = {}
    while True:
        try:
            if time.monotonic() - asked > ASK_AWS_EVERY_S:
                live.refresh()
                asked = time.monotonic()
            known = live.runs()
            run = next((run for run in known if run.state == "running"), known[-1] if known else None)
            samples = _sample(live, run)
        except (NoClusterError, HostKeyError):
            raise
        except Ec2ddpError:
            run, samples = None, {}
            session.close()
        cluster = live.info
        if cluster.spent_usd is not None and cluster.hourly_usd:
            since_usd = cluster.hourly_usd * (time.monotonic() - asked) / 3600
            cluster = replace(cluster, spent_usd=cluster.spent_usd + since_usd)
        yield render(cluster, run, samples, before)
        before = samples
        time.sleep(REDRAW_S)


def _sample(live: LiveCluster, run: RunInfo | None) -> dict[str, Sample]:
    def ask(node: Host) -> Any:
        return live.session.call(node, "sample", address=node.address, run=run and run.id)

    return {
        node.name: sample for node, sample in live.session.each_that_answers(live.info.nodes, ask)[0].items()
    }


def render(
    cluster: Cluster, run: RunInfo | None, now: Mapping[str, Sample], before: Mapping[str, Sample]
) -> str:
    lines = [f"Cluster {cluster.name!r} is {cluster.state}"]
    lines += [views.limits_text(cluster)] if cluster.provider == "ec2" else []
    lines += [f"Run {run.id}: {run.state}, {format_duration(run.duration_s)}"] if run else []
    if losses := next((sample["losses"] for sample in now.values() if sample["losses"]), None):
        lines.append(f"Loss {losses[0]:.4g} {curve(losses)} {losses[-1]:.4g}")
    rows = [_row(node, now.get(node.name), before.get(node.name)) for node in cluster.nodes]
    return "\n".join(
        [*lines, "", format_table(("node", "gpu", "gpu memory", "in/s", "out/s", "last output"), rows)]
    )


def _row(node: Host, now: Sample | None, before: Sample | None) -> Sequence[object]:
    if not now:
        return node.name, "silent" if node.state == "running" else node.state, None, None, None, None

    def total(column: str) -> float:
        return sum(float(gpu[column]) for gpu in now["gpus"] if gpu[column].isdecimal())

    use = memory = None
    if gpus := len(now["gpus"]):
        use = f"{gpus} x {total('utilization.gpu') / gpus:.0f}%"
        memory = f"{total('memory.used') / 1024:.1f}/{total('memory.total') / 1024:.0f} GiB"
    rates: list[str | None] = [None, None]
    if before and now["network_bytes"] and before["network_bytes"] and now["clock_s"] > before["clock_s"]:
        moved = (new - old for new, old in zip(now["network_bytes"], before["network_bytes"], strict=True))
        rates = [format_size(size / (now["clock_s"] - before["clock_s"])) for size in moved]
    quiet = None if now["quiet_s"] is None else f"{format_duration(now['quiet_s'])} ago"
    return node.name, use, memory, *rates, quiet


def curve(values: Sequence[float]) -> str:
    width = min(CURVE_WIDTH, len(values))
    buckets = [values[i * len(values) // width : (i + 1) * len(values) // width] for i in range(width)]
    means = [sum(value / len(bucket) for value in bucket) for bucket in buckets]
    low, span = min(means), (max(means) - min(means)) or 1
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
