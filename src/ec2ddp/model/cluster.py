"""A cluster and its hosts, as plain data."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ec2ddp import state
from ec2ddp.core.run.markets import Rates
from ec2ddp.errors import Ec2ddpError, UsageError

BASTION = "bastion"


def node_name(rank: int) -> str:
    return f"node{rank}"


@dataclass(frozen=True)
class Host:
    name: str
    # Where the other hosts reach it, and the folder that ec2ddp uses on it.
    address: str
    root: str
    state: str = "running"
    # An EC2 instance id, or the `user@host:port` of an adopted machine.
    id: str | None = None
    instance_type: str | None = None
    public_address: str | None = None
    # On EC2: "spot" or "on-demand", and when it was last started.
    market: str | None = None
    launched: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Cluster:
    name: str
    provider: str
    # The bastion, if any, then the nodes by rank. One that has been lost is here with state `missing`.
    hosts: tuple[Host, ...]
    region: str | None = None
    owner: str | None = None
    user: str | None = None
    spot: bool = False
    deadline: int | None = None
    idle_s: int | None = None
    budget_usd: float | None = None
    hourly_usd: float | None = 0.0
    spent_usd: float | None = 0.0
    # Set where AWS does not say when a machine stopped, so that the true amount may be lower.
    spent_is_bound: bool = False
    # The bucket that is its store, if the door's disk is not.
    store: str | None = None
    # Whether the nodes' disks end with them at a limit.
    ephemeral: bool = False
    # How many GPUs each node should have, where that is known.
    gpus: int | None = None
    # Whether the bastion may replace nodes, and what it does once the queue is empty: "stop" or "down".
    unattended: bool = False
    when_done: str | None = None
    # Whether no host has a public address.
    private: bool = False
    # How many Elastic Fabric Adapters each node has, and the line rate of all of them together.
    efas: int = 0
    gbit_per_s: float | None = None
    # The subnet and the tags that the user has given.
    subnet: str | None = None
    tags: dict[str, str] = field(default_factory=dict, hash=False)
    # "on-demand" where such nodes may stand in for spot, and then the prices of both.
    fallback: str | None = None
    rates: Rates | None = None
    # The most that it can cost an hour, with all of its nodes.
    worst_hourly_usd: float | None = None
    # While its bastion waits for the first nodes, when it will give up.
    wait_until: int | None = None
    # When its key pair was made, and its nodes' type even if all are gone.
    created: float | None = None
    node_type: str | None = None

    @property
    def nodes(self) -> tuple[Host, ...]:
        return tuple(host for host in self.hosts if host.name != BASTION)

    @property
    def door(self) -> Host:
        """On EC2, the one host that takes SSH from outside."""
        return self.hosts[0]

    @property
    def door_address(self) -> str | None:
        return self.door.address if self.private else self.door.public_address

    @property
    def store_host(self) -> Host | None:
        """The host whose disk holds copies of the other nodes' runs."""
        return (
            self.door if not self.store and self.hosts and (self.door.name == BASTION or self.spot) else None
        )

    @property
    def present(self) -> tuple[Host, ...]:
        return tuple(host for host in self.hosts if host.state != "missing")

    @property
    def running(self) -> tuple[Host, ...]:
        return tuple(host for host in self.hosts if host.state == "running")

    @property
    def state(self) -> str:
        states = {host.state for host in self.hosts}
        if states <= {"stopping", "stopped", "missing"}:
            return "empty" if states == {"missing"} else "stopped"
        if states <= {"pending", "running"}:
            return "starting" if "pending" in states else "running"
        return "degraded"

    @property
    def identity(self) -> str:
        """What tells it from any other that can use its store. AWS lets no two have these at once."""
        return "/".join(filter(None, [self.region or self.provider, self.owner, self.name]))

    @property
    def folder(self) -> Path:
        return state.cluster_folder(self.name)

    @property
    def is_metered(self) -> bool:
        """Whether its hosts are rented, and so have prices and limits."""
        return self.region is not None

    @property
    def is_supervised(self) -> bool:
        """Whether every run goes through its queue."""
        return self.unattended or bool(self.when_done)

    @property
    def ssh_config(self) -> Path | None:
        """The path of the cluster's own SSH config, if ec2ddp has made its hosts."""
        return state.ssh_config(self.name) if self.user else None

    def host(self, name: str) -> Host:
        wanted = node_name(int(name)) if name.isdecimal() else name.lower()
        for host in self.hosts:
            if host.name == wanted:
                return host
        known = ", ".join(host.name for host in self.hosts[:5]) + (", ..." if len(self.hosts) > 5 else "")
        raise UsageError(f"Cluster {self.name!r} has no host {name!r}. It has {known}.")


def require_running(host: Host) -> None:
    if host.state != "running":
        remedy = "replaces" if host.state == "missing" else "starts"
        raise Ec2ddpError(f"{host.name} is {host.state}. `ec2ddp up` {remedy} it.")


def metadata_url() -> str:
    """Where a host on EC2 asks about itself."""
    return os.environ.get("EC2DDP_METADATA_URL", "http://169.254.169.254")
