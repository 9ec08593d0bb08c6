"""Choosing runs by an id, wherever they are listed."""

from collections.abc import Container, Mapping, Sequence
from typing import TypeVar

from ec2ddp.core.run.info import RunInfo as RunInfo
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.model.cluster import Cluster, Host

Item = TypeVar("Item")


def matching(wanted: str, ids: Mapping[Item, tuple[str | None, ...]], short: bool = True) -> list[Item]:
    """Each has its id, its sweep's, and perhaps a label, which names the last run or sweep that has it.

    Failing those, the start or the end of an id will do.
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


def select_runs(known: Sequence[RunInfo], wanted: str | None) -> list[RunInfo]:
    """One run, or all of a sweep. By default the latest."""
    if not known:
        raise Ec2ddpError("This cluster has no runs yet. `ec2ddp train` starts one.")
    wanted = wanted or known[-1].sweep or known[-1].id
    found = [known[i] for i in matching(wanted, dict(enumerate(run.names for run in known)))]
    if len(found) == 1 or (found and wanted in found[0].names):
        return found
    latest = ", ".join(run.id for run in (found or known)[-3:])
    raise UsageError(f"{wanted!r} names {'several runs' if found else 'no run'}. The latest are {latest}.")


def unfinished_runs(
    known: Sequence[RunInfo], wanted: str | None, has_new_args: bool, queued: Container[str] = ()
) -> list[RunInfo]:
    """Those that `resume` takes up, with those that are `queued` and may be waiting for it."""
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
    """By rank. A run whose record is damaged may be on any."""
    return run.node_names or [node.name for node in cluster.nodes]


def running_nodes(cluster: Cluster, run: RunInfo) -> list[Host]:
    names = node_names(cluster, run)
    return [node for node in cluster.nodes if node.name in names and node.state == "running"]
