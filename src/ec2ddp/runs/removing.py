"""Removes ended runs from the nodes and the store, and with them what no other run has a use for."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ec2ddp.console import Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.store import pool
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.model.cluster import Host
from ec2ddp.model.runs import is_own, own_first, select_runs
from ec2ddp.model.units import count, parse_duration
from ec2ddp.node.agent import removal
from ec2ddp.remote.session import Session
from ec2ddp.runs import fetching, querying


def choose(
    known: Sequence[RunInfo],
    wanted: Sequence[str],
    older_than: str | None,
    owner: str | None,
    console: Console,
) -> list[RunInfo]:
    """Return the named runs, or this person's old ones. A run that an unfinished one needs stays."""
    if bool(wanted) == bool(older_than):
        raise UsageError("Either name the runs to remove, or give --older-than.")
    chosen = {run.id: run for name in wanted for run in select_runs(own_first(known, name, owner), name)}
    if older_than:
        before = time.time() - parse_duration(older_than, "older_than")
        chosen = {r.id: r for r in known if r.over and (r.ended or r.created) < before and is_own(r, owner)}
    if going := next((run for run in chosen.values() if run.active), None):
        raise Ec2ddpError(f"Run {going.id} is {going.state}. `ec2ddp stop {going.id}` ends it first.")
    while needed := {
        one: run
        for run in known
        if run.id not in chosen and run.state != "succeeded"
        for one in (*run.needs, *(() if run.attempts else run.after))
        if one in chosen
    }:
        for run_id, user in needed.items():
            why = f"run {user.id}, which is {user.state}, needs {run_id}."
            if not older_than:
                raise Ec2ddpError(f"Nothing was removed: {why} Remove both, or let that run finish.")
            console.say(f"Keeping one: {why}")
            del chosen[run_id]
    return list(chosen.values())


def confirm(chosen: Sequence[RunInfo], unfetched: list[str], console: Console, dry_run: bool) -> bool:
    """Name what would be lost, and return whether to go ahead."""
    for run in chosen:
        console.say(f"  remove  {run.id}")
    if unfetched:
        console.warn("\n  ".join(["these outputs have not been fetched, and will be destroyed:", *unfetched]))
    if chosen and not dry_run:
        console.confirm(f"Remove {count(len(chosen), 'run')}?")
    return bool(chosen) and not dry_run


def remove(
    session: Session, wanted: Sequence[str], older_than: str | None, console: Console, dry_run: bool
) -> list[RunInfo]:
    (known, unasked), cluster, owner = querying.survey_runs(session), session.cluster, session.owner()
    for error in unasked:
        raise Ec2ddpError(f"Nothing was removed, because a run there may need it. {error}")
    chosen = choose(known, wanted, older_than, owner, console)
    is_landlord = owner == cluster.owner and not cluster.store
    if theirs := next((run for run in chosen if not (is_landlord or is_own(run, owner))), None):
        raise Ec2ddpError(f"Nothing was removed: run {theirs.id} is {theirs.owner}'s.")
    copies = fetching.look_over(session, chosen, console)
    lines = [line for run in chosen for line in fetching.unfetched(run, copies.get(run.id, []), None)]
    if not confirm(chosen, lines, console, dry_run):
        return chosen
    ids = {run.id for run in chosen}
    others = [run for run in known if run.id not in ids]
    kept = {name for run in others for name in (run.id, run.group)}
    removed = {name for run in chosen for name in (run.id, run.group)} - kept
    keeps_unpinned = any(not run.cluster_id for run in others)

    def clear(host: Host) -> None:
        session.call(host, removal.sweep_pools, list(removed), list(kept), keeps_unpinned)
        session.call(host, removal.remove_runs, chosen)

    # The store goes last, and in it each record, so that a command which is killed can be repeated.
    session.each([host for host in cluster.running if host != cluster.door], clear)
    session.each([host for host in cluster.running if host == cluster.door], clear)
    if cluster.store:
        pool.sweep(bucket := session.bucket, removed, kept.__contains__, keeps_unpinned)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda run: removal.remove_stored(bucket, run), chosen))
    if stopped := [node.name for node in cluster.nodes if node.state.startswith("stop")]:
        console.warn(
            f"{stopped[0]} is stopped, and keeps its copies until `down`, or another `rm` after `up`."
        )
    return chosen
