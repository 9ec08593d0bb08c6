"""Waiting until running instances answer over SSH, and letting them reach each other."""

import threading
import time
from collections.abc import Callable, Sequence

from ec2ddp.clusters.providers.ec2 import instances
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.clusters.providers.ec2.guards import tell_limits
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.errors import Ec2ddpError, HostError, KeyRefusedError, ProxyError, SilentError, UnreachableError
from ec2ddp.model.cluster import BASTION, Cluster, Host
from ec2ddp.model.guests import Guest
from ec2ddp.model.units import format_duration
from ec2ddp.node.agent.imports import warm_up
from ec2ddp.node.agent.ssh_access import install_access, set_guests
from ec2ddp.remote import keys
from ec2ddp.remote.session import Session

SSH_WAIT_S = 1500
# By then a booting host refuses connections at least. A VPN that does not lead to it stays silent.
PRIVATE_SILENCE_S = 240
# OpenSSH 9.8 counts this much against an address for each refused key, and shuts it out from 15 s on.
PENALTY_S = 5
ASK_AWS_EVERY_S = 5
REPORT_EVERY_S = 30


def wait_for_ssh(session: Session, aws: Aws, console: Console) -> None:
    """Wait until every host takes the key. Early in its boot, one refuses connections and then the key."""
    cluster, started = session.cluster, time.monotonic()
    waiting, abandoned = {host.name for host in cluster.present}, threading.Event()

    def until_it_answers(connect: Callable[[], object], worth_repeating: Callable[[], bool]) -> None:
        refusals = 0
        while True:
            try:
                connect()
                return
            except UnreachableError as error:
                waited = time.monotonic() - started
                if abandoned.is_set() or waited > SSH_WAIT_S:
                    problem = f"no answer after {format_duration(waited)}: {error.problem}"
                    raise HostError(error.host, problem) from None
                is_astray = isinstance(error, SilentError if cluster.private else ProxyError)
                if is_astray and waited > PRIVATE_SILENCE_S:
                    raise HostError(error.host, error.problem) from None
                if not worth_repeating():
                    raise
                is_refusal = isinstance(error, KeyRefusedError)
            time.sleep(min(PENALTY_S, 2**refusals) if is_refusal else 0.2 if waited < 20 else 1)
            refusals += is_refusal

    def greet(host: Host) -> None:
        until_it_answers(lambda: session.agent(host), lambda: session.transport.is_open)
        tell_limits(session, [host])  # At once: a restarted host waits only so long for a new deadline.
        if host.name != BASTION:
            session.call(host, warm_up)
        waiting.discard(host.name)
        console.say(f"{host.name}: ready at {cluster.door_address if host == cluster.door else host.address}")

    def greet_all() -> None:
        session.close()  # The connection to the door may have dropped meanwhile.
        session.open().each(cluster.present, greet)

    done, reported = parallel.background(until_it_answers, greet_all, lambda: True), started
    try:
        while not parallel.is_done_within(done, ASK_AWS_EVERY_S):
            _require_running(aws, cluster)
            if time.monotonic() - reported > REPORT_EVERY_S:
                reported = time.monotonic()
                console.say(f"Waiting for SSH on {', '.join(sorted(waiting)[:8])}")
        done.result()
    finally:
        abandoned.set()


@explained()
def _require_running(aws: Aws, cluster: Cluster) -> None:
    """Raise if a host has stopped or ended, so that nobody waits for it."""
    found = instances.refreshed(aws, [str(host.id) for host in cluster.present])
    instances.require_alive(found)
    if stopped := [i.host.name for i in found if i.host.state in ("stopping", "stopped")]:
        raise Ec2ddpError(f"{stopped[0]} stopped before it answered. Is --ttl or --idle shorter than a boot?")


def connect_hosts(session: Session, guests: Sequence[Guest], public_key: str | None = None) -> None:
    cluster = session.cluster
    public = public_key or keys.inner_public_key(cluster.name)
    private = keys.inner_key(cluster.name).read_text()
    access = (private, public, keys.inner_config(cluster), keys.known_hosts(cluster.name).read_text())
    lines = [guest.line for guest in guests]

    def connect(host: Host) -> None:
        session.call(host, install_access, *access, cluster.unattended and host.name == BASTION, lines)

    session.each(cluster.present, connect)


def tell_guests(session: Session, guests: Sequence[Guest]) -> None:
    """Give the running hosts the guests' keys. Stopped ones get them from the `up` that starts them."""
    lines = [guest.line for guest in guests]
    if session.cluster.running:
        session.open().each(session.cluster.running, lambda host: session.call(host, set_guests, lines))
