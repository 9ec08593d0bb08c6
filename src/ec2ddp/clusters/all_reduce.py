"""`doctor`'s all-reduce: whether it works, how fast it is, and whether it goes over EFA."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ec2ddp import bundled
from ec2ddp.console import Console
from ec2ddp.model.checks import Check, advise, judged
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.units import count
from ec2ddp.node.agent import inspection, removal
from ec2ddp.node.machine import efa
from ec2ddp.remote.session import Session
from ec2ddp.runs import starting
from ec2ddp.runs.following import LogReader
from ec2ddp.settings.job import Job

SILENCE = "5m"
# Smaller messages do not fill an EFA link.
EFA_MEGABYTES = 2048
LOW_SHARE_OF_LINE_RATE = 0.5
_RESULT_MARK = b"ec2ddp-all-reduce "
# Bytes moved, by node and adapter.
Counters = Mapping[str, Mapping[str, int | None]]


@dataclass(frozen=True)
class AllReduceResult:
    backend: str
    ranks: int
    gbit_per_s: float
    network: str | None = None


def check(
    session: Session, python: str | None, activate: str | None, workload: tuple[float, float] | None
) -> Iterator[Check]:
    """Run an all-reduce and judge it. `workload` is a model's megabytes and a step's milliseconds."""
    cluster = session.cluster

    def counters() -> Counters:
        nodes = cluster.nodes if cluster.efas else ()
        found = session.each(nodes, lambda node: session.call(node, inspection.efa_counters))
        return {node.name: sent for node, sent in found.items()}

    before, result = counters(), _run(session, python, activate)
    if isinstance(result, str):
        yield Check(
            "all-reduce", "failed", result, "Run your job with --nccl-debug to see what NCCL chooses."
        )
        return
    speed = f", {result.gbit_per_s:.2f} Gbit/s bus bandwidth" if result.ranks > 1 else ""
    yield Check("all-reduce", "ok", f"{count(result.ranks, 'rank')} on {result.backend}{speed}")
    if workload and cluster.nodes[1:]:
        yield advise(*workload, result.gbit_per_s, result.ranks)
    elif workload:
        yield Check("link", "skipped", "one node has no link to wait for. Keep DDP")
    if cluster.efas:
        yield from judge_efa(cluster, result, before, counters())


def judge_efa(
    cluster: Cluster, result: AllReduceResult, before: Counters, after: Counters
) -> Iterator[Check]:
    few = [
        f"{node} has {len(own)} of {cluster.efas}" for node, own in after.items() if len(own) < cluster.efas
    ]
    fix = "The image needs the EFA driver, which the Deep Learning AMIs have. Try `fi_info -p efa` there."
    yield judged("efa devices", few, "failed", f"{cluster.efas} on each", fix)
    if not cluster.nodes[1:] or result.backend != "nccl":
        yield Check("efa", "skipped", "only NCCL between two nodes or more uses it")
        return
    if result.network != "efa":
        yield Check(
            "efa", "failed", f"NCCL chose {result.network or 'a network that it did not name'}", efa.FALLBACK
        )
        return
    idle = [
        f"{device} of {node} moved nothing"
        for node, own in after.items()
        for device, sent in own.items()
        if sent is not None and sent == before[node].get(device)
    ]
    counted = sum(sent is not None for own in after.values() for sent in own.values())
    fine = f"NCCL chose EFA, and the counters of {count(counted, 'adapter')} grew"
    yield judged(
        "efa", idle, "warning", fine, "Each GPU uses the adapters nearest to it. Use all of the GPUs."
    )
    if line_rate := cluster.gbit_per_s:
        share = result.gbit_per_s / line_rate
        detail = f"{result.gbit_per_s:.0f} Gbit/s is {share:.0%} of the line rate of {line_rate:g}"
        fix = "Drop NCCL_ and FI_ variables of your own. If it stays low, replace the nodes."
        problems = [detail] if share < LOW_SHARE_OF_LINE_RATE else []
        yield judged("efa bandwidth", problems, "warning", detail, fix)


def _run(session: Session, python: str | None, activate: str | None) -> AllReduceResult | str:
    """Run the all-reduce, and return its result or why there is none."""
    printed: list[bytes] = []

    class Collector(Console):
        def output(self, lines: bytes) -> None:
            printed.extend(lines.splitlines())

    folder, console = str(bundled.infra("doctor")), Collector(quiet=True)
    job = Job("all_reduce.py", project=folder, launcher="direct", hang_timeout=SILENCE)
    args = [str(EFA_MEGABYTES)] if session.cluster.efas else []
    job = replace(job, python=python, activate=activate, args=args)
    [run_id] = starting.start(session, job, console, is_kept=False)
    nodes = session.cluster.nodes
    run = LogReader(session, run_id, console, [node.name for node in nodes]).follow()
    session.each_that_answers(
        nodes, lambda node: session.call(node, removal.remove_runs, [run] if run else [])
    )
    results = [json.loads(line.partition(_RESULT_MARK)[2]) for line in printed if _RESULT_MARK in line]
    if not run or run.state != "succeeded" or not results:
        return f"{run.reason}\n{run.tail or ''}".strip() if run else "the nodes were lost"
    return AllReduceResult(**results[0], network=run.network)
