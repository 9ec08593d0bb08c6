"""Taking run ids apart, and choosing runs by an id wherever they are listed."""

import re
from collections.abc import Container, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from ec2ddp.core.run.info import RunInfo as RunInfo, market_summary as market_summary
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.model.cluster import Cluster, Host

Item = TypeVar("Item")
# NAME-MMDD-HHMMSS-RANDOM, to which each run of a sweep adds its number.
_RUN_ID = re.compile(r"(?P<base>(?P<name_and_day>.*-\d{4}-)\d{6}-[0-9a-f]{4})(-\d+)?")


class RunFile(NamedTuple):
    """One of a run's outputs, with its path among those of its node."""

    run: str
    node: str
    path: str
    size: int


def is_chosen(node: str, path: str, patterns: Sequence[str]) -> bool:
    """Whether any pattern fits a file's path, its name or a folder above it, with or without its node."""
    parts = PurePosixPath(node, path).parts
    spans = ["/".join(parts[start:end]) for start in (0, 1) for end in range(start + 1, len(parts) + 1)]
    cleaned = (str(PurePosixPath(pattern)).removeprefix("**/") for pattern in patterns)
    return not patterns or any(
        fnmatchcase(one, pattern) for pattern in cleaned for one in (*spans, parts[-1])
    )


def base_id(run_id: str) -> str | None:
    """Return a run's id without its number in a sweep, which is the sweep's id. None if it is no run's id."""
    return parts["base"] if (parts := _RUN_ID.fullmatch(run_id)) else None


def is_singled_out(known: Sequence[RunInfo], wanted: str) -> bool:
    """Say whether `wanted` names one of the runs by more than the script's name and the day."""
    return any(
        wanted in run.names
        or not ((parts := _RUN_ID.fullmatch(run.id)) and parts["name_and_day"].startswith(wanted))
        for run in runs_named(known, wanted)
    )


def matching(wanted: str, ids: Mapping[Item, tuple[str | None, ...]], short: bool = True) -> list[Item]:
    """Return the items that `wanted` names. Each has its id, its sweep's id, and perhaps a label.

    A label names the last run or sweep that has it. With `short`, the start or the end of an id will do.
    """
    labelled = [names[1] or names[0] for names in ids.values() if wanted in names[2:]]
    exact = [item for item, names in ids.items() if wanted in names[:2]]
    exact = exact or [item for item, names in ids.items() if labelled and labelled[-1] in names[:2]]
    close = [
        item
        for item, (own, *_) in ids.items()
        if str(own).startswith(wanted) or str(own).endswith(f"-{wanted}")
    ]
    return exact or (close if short else [])


def runs_named(known: Sequence[RunInfo], wanted: str) -> list[RunInfo]:
    return [known[index] for index in matching(wanted, dict(enumerate(run.names for run in known)))]


def own_first(known: Sequence[RunInfo], wanted: str | None, owner: str | None) -> Sequence[RunInfo]:
    """The runs to choose from: this person's own, unless `wanted` names only somebody else's."""
    own = [run for run in known if is_own(run, owner)]
    if known and not (own or wanted):
        last = known[-1]
        raise Ec2ddpError(
            f"You have no runs here. Name one of somebody else's, such as {last.owner}'s {last.id}."
        )
    return own if not wanted or runs_named(own, wanted) else known


def is_own(run: RunInfo, owner: str | None) -> bool:
    return not (owner and run.owner) or run.owner == owner


def is_of(run: RunInfo, cluster: Cluster) -> bool:
    """Whether this cluster has had the run last. The releases recorded only its name."""
    is_same = run.cluster_id == cluster.identity if run.cluster_id else run.cluster == cluster.name
    return is_same and bool(cluster.hosts)


def select_runs(known: Sequence[RunInfo], wanted: str | None) -> list[RunInfo]:
    """Return one run, or all of a sweep. By default the latest."""
    if not known:
        raise Ec2ddpError("This cluster has no runs yet. `ec2ddp train` starts one.")
    wanted = wanted or known[-1].sweep or known[-1].id
    found = runs_named(known, wanted)
    if len(found) == 1 or (found and wanted in found[0].names):
        return found
    latest = ", ".join(run.id for run in (found or known)[-3:])
    raise UsageError(f"{wanted!r} names {'several runs' if found else 'no run'}. The latest are {latest}.")


def unfinished_runs(
    known: Sequence[RunInfo], wanted: str | None, has_new_args: bool, queued: Container[str] = ()
) -> list[RunInfo]:
    """Return the runs that `resume` takes up, with those that are `queued` and may be waiting for it."""
    selected = select_runs(known, wanted)
    resumable = [run for run in known if (run.over and run.state != "succeeded") or run.id in queued]
    ids = {run.id for run in resumable}
    if not (unfinished := [run for run in selected if run.id in ids]):
        problem = f"There is nothing to resume: run {selected[-1].id} is {selected[-1].state}."
        hint = f" `ec2ddp resume {resumable[-1].id}` takes up an earlier one." if resumable else ""
        hint += f" `ec2ddp train --from {selected[-1].id}` goes on in a new run." if has_new_args else ""
        raise Ec2ddpError(problem + hint)
    if has_new_args and len(unfinished) > 1:
        raise UsageError(
            f"The runs of a sweep differ in their arguments. Name one, such as {unfinished[0].id}."
        )
    return unfinished


def node_names(cluster: Cluster, run: RunInfo) -> list[str]:
    """List a run's nodes by rank. A run whose record is damaged may be on any."""
    return run.node_names or [node.name for node in cluster.nodes]


def running_nodes(cluster: Cluster, run: RunInfo) -> list[Host]:
    names = node_names(cluster, run)
    return [node for node in cluster.nodes if node.name in names and node.state == "running"]
