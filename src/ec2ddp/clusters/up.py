"""Making a cluster, or bringing one back to what is asked."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from ec2ddp.clusters import history, lookup, stopped
from ec2ddp.clusters.down import warn_of_losses
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.protocol import Change, OnDoor, Provider
from ec2ddp.console import Console, for_clean_up
from ec2ddp.errors import Ec2ddpError, NoClusterError, UsageError
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.units import format_duration
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.remote.session import Session
from ec2ddp.runs import queueing
from ec2ddp.settings.cluster import ClusterSpec, Target

TURN_WAIT_S = 1800


def propose(target: Target, spec: ClusterSpec, console: Console) -> tuple[Provider, Change]:
    spec = replace(spec, store=spec.store or target.store)
    provider = lookup.for_up(target, spec, console)
    change = provider.propose(spec)
    for line in change.summary:
        console.say(line)
    return provider, change


@contextlib.contextmanager
def changing(target: Target, console: Console) -> Iterator[None]:
    """Keep other commands and the supervisor from changing the cluster's hosts or limits."""
    with cluster_file.changing(target.name), contextlib.ExitStack() as stack:
        if (known := lookup.remembered(target)) and known.unattended:
            session = stack.enter_context(Session(known, lookup.for_existing(target, console).admit))
            is_ours = True
            # A bastion that is out of reach must not keep `up` from mending it.
            with contextlib.suppress(Ec2ddpError):
                if not (is_ours := session.open().call(session.cluster.door, queue_calls.take_turn, 0)):
                    console.say("Waiting for the supervisor, which is replacing a node")
                    is_ours = session.call(session.cluster.door, queue_calls.take_turn, TURN_WAIT_S)
            if not is_ours:
                raise Ec2ddpError(
                    "The supervisor is still replacing a node. `ec2ddp status` says how that stands."
                )
        yield


def up(
    target: Target,
    spec: ClusterSpec,
    console: Console,
    expect: Literal["new", "existing"] | None = None,
    on_door: OnDoor = lambda _: None,
    wakes_queue: bool = True,
) -> Cluster:
    """Make the cluster match `spec`, until every host answers. A failure undoes what it made."""
    started, since = time.monotonic(), time.time()
    with changing(target, console):
        provider, change = propose(target, spec, console)
        if expect == "existing" and not change.had_record:
            raise NoClusterError(f"Cluster {target.name!r} is gone. `ec2ddp up` makes a new one.")
        if expect == "new" and change.had_hosts:
            raise UsageError(
                f"Cluster {target.name!r} exists already, and `run` would remove it afterwards. "
                "Use `ec2ddp train`, or give `run` another --name."
            )
        if change.removed and (before := provider.admit()):
            with Session(before) as session:
                warn_of_losses(session, [host.name for host in change.removed], console)
        if change.question:
            console.confirm(change.question)
        cluster = change.apply(on_door)
        stopped.forget(cluster)
        history.note_boot(cluster, since)
        if change.had_record and wakes_queue:
            with Session(cluster, None, lookup.profile_of(target)) as session:
                if queueing.wake(session.open(), console):
                    console.say("The queue goes on. `ec2ddp status` lists it")
    took = format_duration(time.monotonic() - started)
    for_clean_up(console).say(
        f"Cluster {cluster.name!r} {'waits for its nodes' if cluster.wait_until else f'is up after {took}'}"
    )
    return cluster
