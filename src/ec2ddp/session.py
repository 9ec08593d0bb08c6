"""A command's connections to a cluster's hosts, opened when first needed."""

import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from ec2ddp import agents, parallel, shell, sshfiles
from ec2ddp.agents import Agent, ProcessStream
from ec2ddp.cluster import Cluster, Host, require_running
from ec2ddp.errors import Ec2ddpError, HostKeyError, NoClusterError, UnreachableError

if TYPE_CHECKING:
    from ec2ddp.ssh import Tunnel

# A remembered address gets a short try, after which AWS is asked what has changed.
CACHED_WAIT_S = 3
CONNECT_WAIT_S = 6
# Below sshd's default MaxStartups of 10, for a jump host that all logins pass through.
OPENSSH_LOGINS_AT_ONCE = 6
OPENSSH_OPTIONS = ("-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=15")
_SHED_LOGIN = re.compile("kex_exchange_identification|Connection (closed|reset) by|banner exchange")

Result = TypeVar("Result")


class Session:
    def __init__(self, cluster: Cluster, refresh: Callable[[], Cluster | None] | None = None) -> None:
        """`refresh` asks the provider again, for when `cluster` came from the cache and is stale."""
        self.cluster = cluster
        self._refresh = refresh
        self._agents: dict[str, Agent] = {}
        self._tunnel: Tunnel | None = None
        self._logins = threading.Semaphore(OPENSSH_LOGINS_AT_ONCE)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def preferred_python(self) -> str | None:
        return sys.executable if self.cluster.provider == "local" else None

    @property
    def has_door(self) -> bool:
        return bool(self._tunnel and self._tunnel.is_alive)

    def open(self) -> "Session":
        """Log in to the door, if there is one. This may bring `cluster` up to date."""
        if self.cluster.provider != "ec2" or self._tunnel:
            return self
        from ec2ddp.ssh import Tunnel

        if self._refresh:
            try:
                if self.cluster.state == "running":
                    self._tunnel = Tunnel(self.cluster, CACHED_WAIT_S)
                    return self
            except (UnreachableError, HostKeyError):
                pass
            self.refresh()
        require_running(self.cluster.door)
        self._tunnel = Tunnel(self.cluster, CONNECT_WAIT_S)
        return self

    def refresh(self) -> None:
        if self._refresh:
            found = self._refresh()
            if not found:
                raise NoClusterError(f"Cluster {self.cluster.name!r} is gone. `ec2ddp up` makes a new one.")
            self.cluster = found

    def agent(self, host: Host) -> Agent:
        if host.name not in self._agents:
            require_running(host)
            self._agents[host.name] = self._start_agent(host)
        return self._agents[host.name]

    def call(self, host: Host, operation: str, **arguments: Any) -> Any:
        return self.agent(host).call(operation, **arguments)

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
        """The session can be opened again."""
        tunnel, self._tunnel = self._tunnel, None
        open_agents, self._agents = self._agents, {}
        if tunnel:
            tunnel.close()
        else:
            parallel.each(Agent.close, list(open_agents.values()))

    def _start_agent(self, host: Host) -> Agent:
        if self.cluster.provider == "local":
            return Agent(host.name, ProcessStream(agents.command(sys.executable, host.root)))
        command = shell.join(agents.command("python3", host.root))
        if self.cluster.provider == "hosts":
            return self._start_over_openssh(host, command)
        if not (tunnel := self._tunnel):
            raise UnreachableError(host.name, "the connection to the cluster is closed.")
        return Agent(host.name, tunnel.start(host, command))

    def _start_over_openssh(self, host: Host, command: str) -> Agent:
        """The user's own client, so that ~/.ssh/config and the agent work as they do by hand."""
        argv = ["ssh", "-T", *OPENSSH_OPTIONS, "-o", "BatchMode=yes", "-o", "ClearAllForwardings=yes"]
        argv += ["-o", "RemoteCommand=none", *sshfiles.openssh_destination(str(host.id)), command]
        tries_left = 5
        while True:
            try:
                with self._logins:
                    return Agent(host.name, ProcessStream(argv))
            except UnreachableError as error:
                tries_left -= 1
                if not tries_left or not _SHED_LOGIN.search(error.problem):
                    by_hand = shell.join(["ssh", *sshfiles.openssh_destination(str(host.id))])
                    problem = f"{error.problem}\nMake `{by_hand}` work without a prompt, then try again."
                    raise UnreachableError(host.name, problem) from None
            time.sleep(random.uniform(0.2, 1.5))
