"""Finding runs on a cluster, under a scheduler or in a store, and the verbs that all three offer."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Protocol

from ec2ddp import state
from ec2ddp.api.clusters import connect
from ec2ddp.api.live import LiveCluster
from ec2ddp.api.schedulers import Submission
from ec2ddp.clusters import lookup
from ec2ddp.clusters.run import rebuild_cluster
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, NoClusterError, UsageError
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.runs import RunFile, is_singled_out, select_runs
from ec2ddp.node.agent.samples import Sample as Sample
from ec2ddp.node.output.stacks import StackGroup
from ec2ddp.runs.watch import Snapshot as Snapshot
from ec2ddp.schedulers.records import recorded
from ec2ddp.schedulers.runs import remove as remove_submitted, statuses
from ec2ddp.settings.cluster import DEFAULT_TARGET, Target


class Runs(Protocol):
    """The runs of one place. A `run_id` names a run, a sweep or a label, and None means the latest."""

    def logs(
        self, run_id: str | None, follow: bool, node: str | None, rank: int | None, tail: int | None
    ) -> list[RunInfo]: ...
    def stop(self, run_id: str | None) -> list[RunInfo]: ...
    def resume(self, run_id: str | None, args: Sequence[str] | None) -> list[str]: ...
    def stacks(self, run_id: str | None) -> list[StackGroup]: ...
    def fetch(self, run_id: str | None, to: Path, every: bool, only: Sequence[str]) -> list[Path]: ...
    def files(self, run_id: str | None, patterns: Sequence[str]) -> list[RunFile]: ...
    def remove(self, run_ids: Sequence[str], older_than: str | None, dry_run: bool) -> list[RunInfo]: ...
    def watch(self) -> Iterator[Snapshot]: ...


class SchedulerRuns:
    """The runs that were submitted under one name, as `Runs`. A cluster or a store is a `LiveCluster`."""

    def __init__(self, known: Sequence[RunInfo], console: Console) -> None:
        self._known, self._console = known, console

    def select(self, run_id: str | None, every: bool = False) -> Submission:
        return Submission(self._known if every else select_runs(self._known, run_id), self._console)

    def logs(
        self, run_id: str | None, follow: bool, node: str | None, rank: int | None, tail: int | None
    ) -> list[RunInfo]:
        chosen, number = self.select(run_id), (node or "").removeprefix("node")
        if node and not number.isdecimal():
            raise UsageError(f"{node!r} is not a node such as node1.")
        codes = chosen.logs(follow, int(number) if node else None, rank, tail)
        return [replace(run, exit_code=codes[run.id]) for run in chosen.runs]

    def stop(self, run_id: str | None) -> list[RunInfo]:
        return list(self.select(run_id).stop().values())

    def resume(self, run_id: str | None, args: Sequence[str] | None) -> list[str]:
        return [run.id for run in self.select(run_id).resume(args).runs]

    def stacks(self, run_id: str | None) -> list[StackGroup]:
        return self.select(run_id).stacks()

    def fetch(self, run_id: str | None, to: Path, every: bool, only: Sequence[str]) -> list[Path]:
        return self.select(run_id, every).fetch(to, only)

    def files(self, run_id: str | None, patterns: Sequence[str]) -> list[RunFile]:
        return self.select(run_id).files(patterns)

    def remove(self, run_ids: Sequence[str], older_than: str | None, dry_run: bool) -> list[RunInfo]:
        return remove_submitted(self._known, run_ids, older_than, self._console, dry_run)

    def watch(self) -> Iterator[Snapshot]:
        return self.select(None).watch()


def find_runs(
    run_id: str | None, target: Target, console: Console, to: Literal["control", "read", "resume"]
) -> contextlib.AbstractContextManager[Runs]:
    """Open the place that holds a run: the scheduler, else the cluster, else the store.

    A store has no processes to control. To resume from one, a cluster like the run's is made.
    """
    if scheduler := on_scheduler(run_id, target, console):
        return contextlib.nullcontext(scheduler)
    if to == "resume":
        return cluster_for(run_id, target, console)
    return open_runs(target, console) if to == "read" else connect(target, console)


def on_scheduler(run_id: str | None, target: Target, console: Console) -> SchedulerRuns | None:
    """Return the submitted runs, unless a cluster has the name too and `run_id` does not single one out."""
    has_cluster = state.cluster_folder(target.name).exists()
    known = recorded(target.name, console.warn if has_cluster else None)
    is_meant = known and (not has_cluster or (run_id and is_singled_out(known, run_id)))
    return SchedulerRuns(known, console) if is_meant else None


def _cluster_or_store(
    target: Target, console: Console, refresh: bool
) -> tuple[LiveCluster, NoClusterError | None]:
    """Open the cluster. If there is none, open its store, and return the error that said so too."""
    try:
        live = connect(target, console)
        if refresh:
            live.refresh()
        elif live.info.store:  # A remembered cluster may have removed itself.
            live.session.open()
        return live, None
    except NoClusterError as absence:
        if not (store := lookup.only_the_store(target)):
            raise
        return LiveCluster(store, target, console), absence


def open_runs(target: Target = DEFAULT_TARGET, console: Console = UNATTENDED) -> LiveCluster:
    """Open the cluster, or where there is none just its store in S3, for `runs`, `logs` and `fetch`."""
    store, cached = lookup.only_the_store(target), lookup.remembered(target)
    # A store that is named needs no cluster, and not even the right to ask about one.
    if store and target.store and not (cached and cached.store == target.store):
        return LiveCluster(store, target, console)
    return _cluster_or_store(target, console, refresh=False)[0]


def cluster_for(
    run_id: str | None, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> LiveCluster:
    """Open the cluster on which to resume a run. If the run has outlasted its own, make one like it."""
    live, absence = _cluster_or_store(target, console, refresh=True)
    if absence:
        return LiveCluster(rebuild_cluster(live.session, run_id, target, console), target, console)
    return live


def status(target: Target, console: Console) -> tuple[Cluster | None, list[RunInfo]]:
    """Return the cluster of a name, if there is one, and the runs of all places under that name."""
    submitted, cluster, own, absence = recorded(target.name, console.warn), None, [], None
    if not submitted or state.cluster_folder(target.name).exists():
        try:
            live, absence = _cluster_or_store(target, console, refresh=True)
        except NoClusterError as error:
            live, absence = None, error
        if absence and not submitted:
            console.say(str(absence))
        cluster = live.info if live and not absence else None
        if live and (live.info.running or live.info.store or live.info.state == "stopped"):
            try:
                with live:
                    own = live.runs()
            except Ec2ddpError as error:
                console.warn(f"the runs{'' if cluster else ' of the last cluster'} cannot be listed. {error}")
    return cluster, [*own, *statuses(submitted, console)]
