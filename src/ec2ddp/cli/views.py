"""Clusters and runs as text for people, and as the JSON that scripts rely on."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ec2ddp import sshfiles
from ec2ddp.cli.output import format_table
from ec2ddp.cluster import Cluster
from ec2ddp.cost import times
from ec2ddp.runs import RunInfo
from ec2ddp.units import count, format_duration, format_spent, format_time, format_usd

if TYPE_CHECKING:
    from ec2ddp.batch.runs import Status, Submitted

LISTED_RUNS = 20
LIST_HEADER = ("name", "where", "owner", "state", "nodes", "per hour", "spent", "left")

Document = Mapping[str, Any]


def seconds_left(cluster: Cluster) -> int | None:
    return max(0, int(cluster.deadline - time.time())) if cluster.deadline else None


def run_document(run: RunInfo) -> Document:
    return {**asdict(run), "cost_usd": run.cost_usd}


def submitted_document(run: "Submitted", status: "Status") -> Document:
    return {
        "id": run.id,
        "scheduler": run.scheduler,
        "job_id": run.job_id,
        "params": run.params,
        **asdict(status),
    }


def status_document(cluster: Cluster | None, runs: Sequence[Document] | None, name: str = "") -> Document:
    listed = {} if runs is None else {"runs": runs}
    if not cluster:
        return {"name": name, "state": "absent", "hosts": [], **listed, "hourly_usd": 0.0, "spent_usd": 0.0}
    ssh_config = str(sshfiles.config(cluster.name)) if cluster.provider == "ec2" else None
    extras = {"state": cluster.state, "seconds_left": seconds_left(cluster), "ssh_config": ssh_config}
    return {**asdict(cluster), **extras, **listed}


def hosts_table(cluster: Cluster) -> str:
    if cluster.provider != "ec2":
        rows = [(host.name, host.address, host.id or host.root) for host in cluster.hosts]
        return format_table(("host", "address", "where"), rows)
    return format_table(
        ("host", "state", "type", "instance", "private", "public"),
        [
            (h.name, h.state, h.instance_type, h.id, h.address or None, h.public_address)
            for h in cluster.hosts
        ],
    )


def limits_text(cluster: Cluster) -> str:
    budget = f" of {format_usd(cluster.budget_usd)}" if cluster.budget_usd else ""
    spent = f"Spent {format_spent(cluster.spent_usd, cluster.spent_is_bound)}{budget}"
    if not cluster.running:
        daily = times(cluster.hourly_usd, 24)
        return f"{spent}\nThe disks cost {format_usd(daily)} a day. `up` starts it, `down` removes it"
    rate = f"{spent} at {format_usd(cluster.hourly_usd)}/h"
    if not cluster.deadline:
        return f"{rate}\nNo deadline"
    return (
        f"{rate}\n{format_duration(seconds_left(cluster) or 0)} left, until {format_time(cluster.deadline)}"
    )


def status_text(cluster: Cluster | None, runs: Sequence[Document]) -> str:
    parts = []
    if cluster:
        title = f"Cluster {cluster.name!r} is {cluster.state} ({cluster.region or cluster.provider})"
        parts += [
            f"{title}\n{limits_text(cluster)}" if cluster.provider == "ec2" else title,
            hosts_table(cluster),
        ]
    if runs:
        parts.append(
            format_table(("run", "state", "exit", "took", "note"), map(_run_row, runs[-LISTED_RUNS:]))
        )
    if len(runs) > LISTED_RUNS:
        parts.append(f"{count(len(runs) - LISTED_RUNS, 'earlier run')} are in `status --json`.")
    return "\n".join(f"{part}\n" for part in parts)


def _run_row(run: Document) -> tuple[object, ...]:
    took = format_duration((run["ended"] or time.time()) - run["started"]) if run["started"] else None
    params = " ".join(f"{key}={value}" for key, value in run["params"].items())
    note = " ".join(filter(None, [params, (run.get("reason") or "")[:70]]))
    return run["id"], run["state"], run["exit_code"], took, note


def list_row(cluster: Cluster) -> tuple[object, ...]:
    left = seconds_left(cluster)
    return (
        cluster.name,
        cluster.region or cluster.provider,
        cluster.owner,
        cluster.state,
        sum(node.state != "missing" for node in cluster.nodes),
        format_usd(cluster.hourly_usd),
        ("<= " if cluster.spent_is_bound else "") + format_usd(cluster.spent_usd),
        format_duration(left) if left is not None and cluster.running else None,
    )


def outcome(run: RunInfo) -> str:
    """How a run ended, with the first real error if it failed."""
    if run.active:
        return f"Run {run.id} is {run.state}."
    took = format_duration(run.duration_s)
    if run.state == "succeeded":
        return f"Run {run.id} succeeded in {took}."
    verb = "failed" if run.state == "failed" else f"was {run.state}"
    lines = [f"Run {run.id} {verb} after {took}" + ("." if run.state == "stopped" else f": {run.reason}")]
    lines += [f"  | {line}" for line in (run.tail or "").splitlines()]
    if run.state != "failed":
        does = (
            "goes on from its checkpoint" if run.lineage else "starts it over, since it has no --checkpoint"
        )
        lines.append(f"`ec2ddp resume {run.id}` {does}.")
    return "\n".join(lines)
