"""Results on stdout: tables and text for people, and the JSON that scripts rely on."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.model.cost import times
from ec2ddp.model.runs import RunInfo, market_summary
from ec2ddp.model.units import count, format_duration, format_size, format_spent, format_time, format_usd

LISTED_RUNS, LISTED_QUEUED = 20, 10
LIST_HEADER = ("name", "where", "owner", "state", "nodes", "per hour", "spent", "left")

_LOST_TO = {"detection": "detection", "capacity": "capacity", "setup": "set-up", "repeated": "repeated work"}

Document = Mapping[str, Any]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out plain columns that never wrap or cut a value, so that ids can be copied and piped."""
    cells = [[title.upper() for title in header]]
    cells += [["-" if value is None else str(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(format_table(header, rows))


def seconds_left(cluster: Cluster) -> int | None:
    return max(0, int(cluster.deadline - time.time())) if cluster.deadline else None


def status_document(cluster: Cluster | None, runs: Sequence[RunInfo] | None, name: str = "") -> Document:
    listed = {} if runs is None else {"runs": [run.document() for run in runs]}
    if not cluster:
        return {"name": name, "state": "absent", "hosts": [], **listed, "hourly_usd": 0.0, "spent_usd": 0.0}
    ssh_config = cluster.ssh_config and str(cluster.ssh_config)
    extras = {"state": cluster.state, "seconds_left": seconds_left(cluster), "ssh_config": ssh_config}
    rates = cluster.rates and cluster.rates._asdict()
    return {**asdict(cluster), **extras, "rates": rates, **listed}


def hosts_table(cluster: Cluster) -> str:
    if not cluster.is_metered:
        rows = [(host.name, host.address, host.id or host.root) for host in cluster.hosts]
        return format_table(("host", "address", "where"), rows)
    return format_table(
        ("host", "state", "type", "instance", "private", "public"),
        [
            (h.name, h.state, _kind(h, cluster), h.id, h.address or None, h.public_address)
            for h in cluster.hosts
        ],
    )


def _kind(host: Host, cluster: Cluster) -> str | None:
    return f"{host.instance_type} ({host.market})" if cluster.fallback and host.market else host.instance_type


def limits_text(cluster: Cluster) -> str:
    budget = f" of {format_usd(cluster.budget_usd)}" if cluster.budget_usd else ""
    spent = f"Spent {format_spent(cluster.spent_usd, cluster.spent_is_bound)}{budget}"
    if cluster.state == "empty" and cluster.when_done:
        return f"{spent}\nNothing bills. `down` removes its key pair and groups"
    if not cluster.running:
        daily = times(cluster.hourly_usd, 24)
        disks = "still bill" if daily is None else f"cost {format_usd(daily)} a day"
        return f"{spent}\nThe disks {disks}. `up` starts it, `down` removes it"
    rate = spent if cluster.hourly_usd is None else f"{spent} at {format_usd(cluster.hourly_usd)}/h"
    if cluster.wait_until:
        rate += f"\nThe bastion waits for nodes until {format_time(cluster.wait_until)}"
    if not cluster.deadline:
        return f"{rate}\nNo deadline"
    return (
        f"{rate}\n{format_duration(seconds_left(cluster) or 0)} left, until {format_time(cluster.deadline)}"
    )


def status_text(cluster: Cluster | None, runs: Sequence[RunInfo]) -> str:
    parts = []
    if cluster:
        title = f"Cluster {cluster.name!r} is {cluster.state} ({cluster.region or cluster.provider})"
        parts += [
            f"{title}\n{limits_text(cluster)}" if cluster.is_metered else title,
            hosts_table(cluster),
        ]
    queued = [run for run in runs if run.state == "queued"]
    begun = [run for run in runs if run.state != "queued"]
    listed = [
        *(run for run in begun[:-LISTED_RUNS] if run.active),
        *begun[-LISTED_RUNS:],
        *queued[:LISTED_QUEUED],
    ]
    if runs:
        is_shared = len({run.owner for run in listed} - {None}) > 1
        rows = [_run_row(run, is_shared) for run in listed]
        parts.append(format_table(("run", "state", "exit", "took", "step", "saves", "size", "note"), rows))
    parts += [line for run in listed for line in (*_finish(run), *_problems(run))]
    parts += dict.fromkeys(f"Waiting: {run.reason}" for run in queued[:LISTED_QUEUED] if run.reason)
    if more := len(runs) - len(listed):
        parts.append(
            f"`status --json` also lists {count(more, 'more run')}. In all, {len(queued):,} are queued."
        )
    return "\n".join(f"{part}\n" for part in parts)


def _finish(run: RunInfo) -> list[str]:
    if not (run.finish_by and run.active) or run.late:
        return []
    due = f"Run {run.id} is due by {format_time(run.finish_by)}"
    if run.expected_end:
        return [f"{due}, and needs {format_duration(run.expected_end - time.time())} more."]
    lack = "Its steps in all are not known: --steps gives them" if run.step and not run.total_steps else None
    return [f"{due}. {lack or 'Its pace has yet to be measured'}."]


def _run_row(run: RunInfo, with_owner: bool) -> tuple[object, ...]:
    params = [f"{key}={value}" for key, value in run.params.items()]
    owner = [f"({run.owner})"] if with_owner and run.owner else []
    note = " ".join([*owner, run.label or "", *params, (run.reason or "")[:70] if run.over else ""])
    took = format_duration(run.duration_s) if run.started else None
    saves = f"{run.saves}, {_age(run)} ago" if run.saves else None
    size = None if run.stored_bytes is None else format_size(run.stored_bytes)
    return run.id, run.state, run.exit_code, took, step_text(run), saves, size, note.strip()


def step_text(run: RunInfo) -> str | None:
    """Say how far a run is, and while it goes how fast: `120/500, 0.41 s each, 2m36s left`."""
    if run.step is None:
        return None
    parts = [f"{run.step:,}" + (f"/{run.total_steps:,}" if run.total_steps else "")]
    parts += [f"{run.step_seconds:.3g} s each"] if run.step_seconds and run.state == "running" else []
    parts += [] if run.seconds_left is None else [f"{format_duration(run.seconds_left)} left"]
    return ", ".join(parts)


def _age(run: RunInfo) -> str:
    return format_duration(time.time() - (run.saved_at or 0))


def _progress_notes(run: RunInfo) -> list[str]:
    saved = [f"{count(run.saves, 'save')} committed, the newest {_age(run)} ago."] if run.saves else []
    return [*saved, *_goodput(run), *market_summary(run), *_problems(run)]


def _goodput(run: RunInfo) -> list[str]:
    if run.attempts < 2 or run.goodput is None:
        return []
    usd = {
        kind: f" ({format_usd(amount)})" for kind, amount in (run.lost_usd or {}).items() if run.hourly_usd
    }
    lost = [f"{format_duration(s)}{usd.get(kind, '')} to {_LOST_TO[kind]}" for kind, s in run.lost_s.items()]
    steps = f" {count(run.lost_steps, 'step')} had to be taken again." if run.lost_steps else ""
    share = f"{count(run.attempts, 'attempt')}, with a goodput of {run.goodput:.0%}"
    return [f"{share}. It lost {', '.join(lost)}.{steps}"]


def _problems(run: RunInfo) -> list[str]:
    lines = [f"Run {run.id} is at risk: {run.risk}."] if run.risk and run.active else []
    lines += [f"Run {run.id} cannot end in time: {run.late}."] if run.late else []
    return lines + (
        [f"Run {run.id} is not all in the store. {run.store_problem}"] if run.store_problem else []
    )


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


def outcome(run: RunInfo, can_resume: bool = True) -> str:
    """Say how a run ended, with the first real error if it failed."""
    if run.active:
        why = f": {run.reason}" if run.reason else ""
        return " ".join([f"Run {run.id} is {run.state}{why}.", *_progress_notes(run)])
    took = format_duration(run.duration_s)
    if run.state == "succeeded":
        return " ".join([f"Run {run.id} succeeded in {took}.", *_progress_notes(run)])
    verb = "failed" if run.state == "failed" else f"was {run.state}"
    lines = [f"Run {run.id} {verb} after {took}" + ("." if run.state == "stopped" else f": {run.reason}")]
    lines += [f"  | {line}" for line in (run.tail or "").splitlines()]
    if run.cause == "script" and run.nodes and run.hourly_usd:
        lines.append("No node reports a fault of its hardware, so it was the script that failed.")
    lines += _progress_notes(run)
    is_held = run.batch and run.batch.in_allocation  # Then it has no script that could be queued.
    if run.cause == "store" and can_resume:
        lines.append(
            f"`ec2ddp fetch {run.id}` gets it from the nodes, and `ec2ddp rm` makes room in the store."
        )
    if (run.state != "failed" or run.cause == "hardware") and can_resume and not is_held:
        does = (
            "goes on from its newest save"
            if run.lineage or run.saves
            else "starts it over, since it has saved no checkpoint"
        )
        lines.append(f"`ec2ddp resume {run.id}` {does}.")
    return "\n".join(lines)
