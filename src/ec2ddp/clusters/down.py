"""Removing a cluster, after naming or fetching the work that would be lost with it."""

import os
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from ec2ddp import state
from ec2ddp.clusters import lookup, stopped
from ec2ddp.clusters.history import Billing
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.protocol import Provider
from ec2ddp.console import UNATTENDED, Console, for_clean_up
from ec2ddp.core import parallel
from ec2ddp.core.formatting import format_duration
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, NoClusterError
from ec2ddp.model.cluster import Cluster, require_running
from ec2ddp.model.runs import is_of
from ec2ddp.model.units import count, format_spent, format_time
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.remote.session import Session
from ec2ddp.runs import fetching, querying
from ec2ddp.runs.copies import Copy
from ec2ddp.runs.receipts import read_receipt
from ec2ddp.settings.cluster import DEFAULT_TARGET, Target, name_flag


@dataclass(frozen=True)
class Removal:
    name: str
    removed: list[str]
    spent_usd: float | None
    spent_is_bound: bool = False
    logs: Path | None = None
    # Set where --keep has left the cluster up.
    is_kept: bool = False

    def __str__(self) -> str:
        cost = "" if self.spent_usd == 0 else f" It cost {format_spent(self.spent_usd, self.spent_is_bound)}."
        return f"Cluster {self.name!r} {'is kept' if self.is_kept else 'is gone'}.{cost}"


def down(
    target: Target = DEFAULT_TARGET,
    console: Console = UNATTENDED,
    dry_run: bool = False,
    to: str | os.PathLike[str] = state.RESULTS_FOLDER,
) -> Removal:
    """Remove the cluster, outputs included. Safe to repeat, and needs neither SSH nor local state.

    What the store could not take is first fetched `to` this machine. If that fails, nothing is removed.
    """
    provider = lookup.for_existing(target, console)
    with cluster_file.changing(target.name):
        listing = parallel.background(provider.leftovers)
        cluster, doomed = provider.find(), listing.result()
        if not cluster and not doomed:
            if not dry_run:
                provider.remove()  # Looks once more, and drops what local state is left.
            console.say(f"There is no cluster {target.name!r}{provider.whereabouts()}")
            return Removal(target.name, [], 0.0)
        for name in doomed if dry_run or not console.yes else ():
            console.say(f"  remove  {name}")
        logs = (
            _last_look(provider, cluster, console, dry_run, lookup.profile_of(target), Path(to))
            if cluster
            else None
        )
        if not cluster and not dry_run:
            console.confirm(f"Remove what is left of {target.name!r}?")
        spent = (cluster.spent_usd, cluster.spent_is_bound) if cluster else (None, False)
        spent = spent if provider.removes_disks else (0.0, False)
        billing = None
        if cluster and cluster.created and provider.removes_disks and not dry_run:
            billing = Billing(cluster, lookup.profile_of(target), for_clean_up(console), provider.owns_state)
            billing.record(with_bucket=False)
        if not dry_run:
            provider.remove()
        if billing and cluster and cluster.store:  # Afterwards, for the bucket may be slow to answer.
            billing.record(with_bucket=True)
    return Removal(target.name, doomed, *spent, logs)


def _last_look(
    provider: Provider, cluster: Cluster, console: Console, dry_run: bool, profile: str | None, to: Path
) -> Path | None:
    """Show what would be lost, ask, and save the logs. Returns where they are."""
    if not provider.removes_disks:
        console.say(
            f"Forgetting {count(len(cluster.hosts), 'host')}. Runs and files on them stay as they are."
        )
        return None
    with Session(cluster, None if dry_run else provider.admit, profile) as session:
        known = {}
        if provider.owns_state:
            known = warn_of_losses(session, None, console)
        elif cluster.state != "empty":
            console.warn("without the cluster's key, its disks cannot be checked for outputs.")
        if dry_run:
            return None
        console.confirm(f"Remove cluster {cluster.name!r} and its disks?")
        if provider.owns_state:
            _rescue(session, provider, to, console)
        # Without a supervisor, nothing more is started or launched.
        if provider.owns_state and session.transport.is_open:
            session.each_that_answers(
                [session.cluster.door], lambda door: session.call(door, queue_calls.dismiss)
            )
        if not known:
            return None
        if session.transport.one_machine:  # Its processes would outlive their folders.
            querying.stop(session, list(known), console)
        folder = state.saved_logs(cluster.name)
        try:
            fetching.save_logs(known, folder, console)
        except (Ec2ddpError, OSError) as error:
            console.warn(f"the logs were not saved: {error}")
            return None
        console.say(f"Saved the logs of {count(len(known), 'run')} in {folder}")
        return folder


def _rescue(session: Session, provider: Provider, to: Path, console: Console) -> None:
    """Fetch the runs that the store lacks, or raise. A cluster that cannot be asked is not held up."""
    try:
        runs = _ended_runs(session, provider, console)
    except (Ec2ddpError, OSError):
        return
    for run in runs:
        nodes = [
            node for node in session.cluster.nodes if node.name in run.node_names and node.state != "missing"
        ]
        asleep = [node.name for node in nodes if node.state != "running"]
        is_at_risk = nodes and run.attempts and not run.stored and (run.store_problem or asleep)
        if not is_at_risk or read_receipt(run.id).whole == run.attempts:
            continue
        problem = f"Run {run.id} is not all in the store. {run.store_problem or run.reason}"
        advice = (
            f"The cluster is kept, and bills. `ec2ddp rm {run.id}` gives that run up, and then `down` works."
        )
        if asleep:
            raise Ec2ddpError(
                f"{problem}\nThe rest is on {asleep[0]}: run `ec2ddp up`, and `down` again. {advice}"
            )
        console.warn(f"{problem} It is fetched first.")
        try:
            fetching.fetch(session, run, to, console)
        except (Ec2ddpError, OSError) as error:
            raise Ec2ddpError(f"{explain(error)}\n{advice}") from None


def _ended_runs(session: Session, provider: Provider, console: Console) -> list[RunInfo]:
    """The cluster's runs, once those are stopped whose last save the store is to keep, or has refused."""
    cluster = session.cluster
    if not (cluster.store or cluster.store_host) or all(node.state == "missing" for node in cluster.nodes):
        return []
    if stopped.can_wake(cluster):
        if (runs := stopped.remembered(cluster)) is None:
            with provider.woken(session):
                runs = stopped.survey(session)
        return runs
    runs = [run for run in querying.survey_runs(session)[0] if is_of(run, cluster)]
    if any(run.active and (cluster.store or run.store_problem) for run in runs):
        querying.stop(session, [run.id for run in runs if run.active], console)
        runs = [run for run in querying.survey_runs(session)[0] if is_of(run, cluster)]
    return runs


def warn_of_losses(session: Session, nodes: Container[str] | None, console: Console) -> dict[str, list[Copy]]:
    """Name what removing these nodes, or all hosts, would destroy. Nothing here may keep them from going."""
    if all(host.state == "missing" for host in session.cluster.hosts):
        return {}
    try:
        known, unasked = querying.survey_runs(session, with_bucket=False)
        if not unasked:
            stopped.remember(session.cluster, known)  # For the bill.
        asleep = [node.name for node in session.cluster.nodes if node.state in ("stopping", "stopped")]
        for problem in [] if known else [*unasked, *(f"{name} is stopped." for name in asleep)]:
            console.warn(f"outputs could not be checked: {problem}")
        for run in (active := [run for run in known if run.active])[:5]:
            console.warn(f"run {run.id} is still {run.state}.")
        if active[5:]:
            console.warn(f"{count(len(active) - 5, 'more run')} are unfinished.")
        copies = fetching.look_over(session, known, console)
        if lines := [
            line
            for run in known
            if not (session.cluster.store and run.stored)
            for line in fetching.unfetched(run, copies.get(run.id, []), nodes)
        ]:
            console.warn("\n  ".join(["these outputs have not been fetched, and will be destroyed:", *lines]))
    except Exception as error:
        console.warn(f"the disks could not be checked for outputs that were never fetched. {error}")
        return {}
    return copies


def finish(
    session: Session, provider: Provider, target: Target, to: Path, console: Console, fetch: bool = True
) -> Removal:
    """Stop and `fetch` every run, then remove the cluster. If that fails, its disks are kept."""
    console = for_clean_up(console)
    try:
        session.close()  # An interrupted call may have left a connection in the middle of a reply.
        session.refresh()
        if going := [run.id for run in querying.survey_runs(session, with_bucket=False)[0] if run.active]:
            querying.stop(session, going, console)
        known, unasked = querying.survey_runs(session, with_bucket=False)
        wanted = [run for run in known if fetch or (run.attempts and not run.stored)]
        fetching.fetch_each(wanted, lambda run: fetching.fetch(session, run, to, console))
        for node in session.cluster.nodes:  # One that has stopped may hold more than the store does.
            if node.state != "missing":
                require_running(node)
        if unasked:
            raise unasked[0]
    except NoClusterError:
        pass
    except BaseException as error:
        if session.cluster.state != "empty":
            try:
                name_hint = "" if target.name == Target.name else f" (with --name {target.name})"
                kept = f"{provider.pause()}{name_hint}."
            except Ec2ddpError as refusal:
                kept = (
                    f"the cluster is kept. It could not be stopped, and bills until its limits end: {refusal}"
                )
            raise Ec2ddpError(
                f"{str(error) or 'Interrupted.'}\nThe results were not fetched, so {kept}"
            ) from error
    finally:
        session.close()
    removal = down(target, console, to=to)
    console.say(str(removal))
    return removal


def keep_up(session: Session, target: Target, to: Path, console: Console, fetch: bool) -> Removal:
    """In place of `finish`: fetch what there is, and say how to work on the cluster and when it ends."""
    failed = []
    try:
        session.close()
        session.refresh()
        known = querying.survey_runs(session, with_bucket=False)[0]
        failed = [run.id for run in known if run.state == "failed"]
        fetching.fetch_each(known if fetch else [], lambda run: fetching.fetch(session, run, to, console))
    except (Ec2ddpError, OSError) as error:
        console.warn(f"the results were not fetched. {explain(error)}")
    finally:
        session.close()
    cluster, name = session.cluster, name_flag(target)
    ends = [f"at {format_time(cluster.deadline)}"] if cluster.deadline else []
    ends += [f"after {format_duration(cluster.idle_s)} of idleness"] if cluster.idle_s else []
    limits = f", and stops {' or '.join(ends)}" if ends else ""
    look = f"`ec2ddp ssh --run {failed[0]}{name}` opens a shell in the run, and " if failed else ""
    console.say(f"The cluster stays up{limits}. {look}`ec2ddp down{name}` removes it.")
    return Removal(target.name, [], cluster.spent_usd, cluster.spent_is_bound, is_kept=True)
