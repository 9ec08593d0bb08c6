"""A command's connections to a cluster's hosts, opened when first needed."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ec2ddp.core import parallel
from ec2ddp.core.rpc.bootstrap import Agent
from ec2ddp.core.rpc.client import NodeClient, begin_call
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.roster import Member, Roster, StoreAt
from ec2ddp.core.store.folder import RemoteFolder
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import Ec2ddpError, HostKeyError, NoClusterError, UnreachableError
from ec2ddp.model.cluster import Cluster, Host, require_running
from ec2ddp.remote.transports import Transport, transport_for
from ec2ddp.state import login_name

if TYPE_CHECKING:
    from ec2ddp.core.store.bucket import Bucket

# A remembered address gets a short try, after which AWS is asked what has changed.
CACHED_WAIT_S = 3
CONNECT_WAIT_S = 6

P = ParamSpec("P")
Result = TypeVar("Result")


class Session:
    def __init__(
        self,
        cluster: Cluster,
        refresh: Callable[[], Cluster | None] | None = None,
        profile: str | None = None,
        transport: Transport | None = None,
    ) -> None:
        """`refresh` asks the provider again, for when `cluster` came from the cache and is stale."""
        self.cluster = cluster
        self._refresh, self.profile = refresh, profile
        self._agents: dict[str, Agent] = {}
        # Names the person at this machine, who owns the runs that they start.
        self.owner: Callable[[], str | None] = login_name
        self.transport = transport or transport_for(cluster)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def preferred_python(self) -> str | None:
        return sys.executable if self.transport.one_machine else None

    def open(self) -> "Session":
        """Log in to the door, if there is one. This may bring `cluster` up to date."""
        if self.transport.is_open:
            return self
        self.close()
        # A supervisor may have replaced the nodes that are remembered.
        if self._refresh and self.cluster.state == "running" and not self.cluster.unattended:
            with contextlib.suppress(UnreachableError, HostKeyError):
                self.transport.open(self.cluster, CACHED_WAIT_S)
                return self
        self.refresh()
        if self.cluster.store and not self.cluster.running:
            return self  # The bucket can be read without any host.
        require_running(self.cluster.door)
        self.transport.open(self.cluster, CONNECT_WAIT_S)
        return self

    @functools.cached_property
    def bucket(self) -> "Bucket":
        from ec2ddp.core.store.bucket import Bucket

        return Bucket(StoreAt(url=self.cluster.store, region=self.cluster.region), self.profile)

    @property
    def store(self) -> Store | None:
        """The cluster's own store, if it can be reached."""
        host = self.cluster.store_host
        if self.cluster.store:
            return self.bucket
        return self.disk_of(host) if host and host.state == "running" else None

    def disk_of(self, host: Host) -> Store:
        return RemoteFolder(lambda: self.agent(host).talking())

    def refresh(self) -> None:
        if self._refresh:
            found = self._refresh()
            if not found:
                raise NoClusterError(f"Cluster {self.cluster.name!r} is gone. `ec2ddp up` makes a new one.")
            for host in set(self.cluster.hosts) - set(found.hosts):
                self.drop(host)
            self.cluster = found

    def explain_silence(self, name: str) -> None:
        """Raise if the provider knows why this host does not answer."""
        with contextlib.suppress(Ec2ddpError):
            self.refresh()
        for host in self.cluster.hosts:
            if host.name == name or (host == self.cluster.door and self.transport.through_door):
                require_running(host)

    def agent(self, host: Host) -> Agent:
        if host.name not in self._agents:
            require_running(host)
            self._agents[host.name] = self.transport.start_agent(host)
        return self._agents[host.name]

    def call(
        self,
        host: Host,
        operation: Callable[Concatenate[Caller, P], Result],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Result:
        with self.agent(host).talking() as wire:
            return begin_call(wire, operation, *args, **kwargs).result()

    def node_client(self, store: StoreAt | None = None) -> NodeClient:
        cluster, transport = self.cluster, self.transport
        nodes = [
            Member(n.name, n.address, n.root, n.id, transport.from_door, None, n.market, n.launched)
            for n in cluster.nodes
        ]
        like = {
            "instance_type": cluster.nodes[0].instance_type,
            "spot": cluster.spot,
            "bastion": cluster.door != cluster.nodes[0],
            "budget": cluster.budget_usd,
            "private": cluster.private or None,
            "subnet": cluster.subnet,
            "efa": bool(cluster.efas) or None,
            "tags": cluster.tags or None,
            "fallback": cluster.fallback,
        }
        # The supervisor of an unattended cluster may end a node, so nothing is to be left on one alone.
        ephemeral = cluster.ephemeral or cluster.spot or cluster.unattended
        where = (transport.one_machine, self.preferred_python, cluster.gpus, cluster.identity)
        roster = Roster(cluster.name, nodes, store, ephemeral, like, *where, cluster.rates)
        return NodeClient(roster, lambda name: self.agent(self.cluster.host(name)).talking())

    def each(self, hosts: Iterable[Host], work: Callable[[Host], Result]) -> dict[Host, Result]:
        hosts = list(hosts)
        return dict(zip(hosts, parallel.each(work, hosts), strict=True))

    def each_that_answers(
        self, hosts: Iterable[Host], work: Callable[[Host], Result]
    ) -> tuple[dict[Host, Result], dict[Host, Ec2ddpError]]:
        hosts = list(hosts)
        results: dict[Host, Result] = {}
        errors: dict[Host, Ec2ddpError] = {}
        for host, outcome in zip(hosts, parallel.attempt_each(work, hosts), strict=True):
            if isinstance(outcome, Ec2ddpError):
                errors[host] = outcome
                self.drop(host)
            else:
                results[host] = outcome
        return results, errors

    def drop(self, host: Host) -> None:
        """Give up an agent that may be in the middle of a call."""
        if agent := self._agents.pop(host.name, None):
            agent.close()

    def close(self) -> None:
        """Drop all connections. The session can be opened again."""
        open_agents, self._agents = self._agents, {}
        self.transport.close(list(open_agents.values()))
