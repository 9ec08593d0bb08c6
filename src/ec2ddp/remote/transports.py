"""The ways to reach a host, behind one protocol."""

import os
import random
import sys
import threading
import time
from typing import Protocol

from ec2ddp.core import parallel
from ec2ddp.core.rpc import openssh
from ec2ddp.core.rpc.bootstrap import Agent, ProcessStream, agent_command
from ec2ddp.errors import UnreachableError
from ec2ddp.model.cluster import BASTION, Cluster, Host
from ec2ddp.node.planning import shell
from ec2ddp.remote import keys

# Below sshd's default MaxStartups of 10, for a jump host that all logins pass through.
LOGINS_AT_ONCE = 6
# A busy sshd drops some logins at once, and ssh exits as for any other failure. So a quick one is repeated.
TRIES, QUICK_S = 3, 5


class Transport(Protocol):
    # Whether the hosts are folders on this machine.
    one_machine: bool
    # Whether all traffic shares one connection to the door, so that files had better cross it once.
    through_door: bool
    # How the door reaches the nodes: a `Member`'s way.
    from_door: str

    @property
    def is_open(self) -> bool: ...

    def open(self, cluster: Cluster, wait_s: float) -> None: ...

    def start_agent(self, host: Host) -> Agent: ...

    def login_command(self, host: Host, ssh_options: list[str], remote: list[str]) -> list[str]:
        """What `ec2ddp ssh` runs."""

    def close(self, agents: list[Agent]) -> None: ...


def transport_for(cluster: Cluster) -> Transport:
    if cluster.provider == "ec2":
        from ec2ddp.remote.over_fabric import OverFabric

        return OverFabric(cluster)
    return OverOpenssh() if cluster.provider == "hosts" else AsSubprocess()


class AsSubprocess:
    one_machine, through_door, is_open, from_door = True, False, True, "process"

    def open(self, cluster: Cluster, wait_s: float) -> None:
        """Do nothing, for each agent has a connection of its own."""

    def start_agent(self, host: Host) -> Agent:
        return Agent(host.name, ProcessStream(agent_command(sys.executable, host.root)))

    def login_command(self, host: Host, ssh_options: list[str], remote: list[str]) -> list[str]:
        own_shell = [os.environ.get("SHELL", "sh"), *(["-c", *remote] if remote else [])]
        return ["sh", "-c", 'cd "$0" && exec "$@"', host.root, *own_shell]

    def close(self, agents: list[Agent]) -> None:
        parallel.each(Agent.close, agents)


class OverOpenssh(AsSubprocess):
    one_machine, from_door = False, "post"

    def __init__(self) -> None:
        self._logins = threading.Semaphore(LOGINS_AT_ONCE)

    def start_agent(self, host: Host) -> Agent:
        argv = openssh.command(str(host.id), agent_command("python3", host.root))
        for _ in range(TRIES):
            with self._logins:
                began = time.monotonic()
                try:
                    return Agent(host.name, ProcessStream(argv))
                except UnreachableError as error:
                    problem = error.problem
            if time.monotonic() - began > QUICK_S:
                break
            time.sleep(random.uniform(0.2, 1.5))
        by_hand = shell.join(self.login_command(host, [], []))
        raise UnreachableError(
            host.name, f"{problem}\nMake `{by_hand}` work without a prompt, then try again."
        )

    def login_command(self, host: Host, ssh_options: list[str], remote: list[str]) -> list[str]:
        return openssh.as_typed(str(host.id), ssh_options, remote)


class FromBastion(AsSubprocess):
    one_machine, from_door = False, "ssh"

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def start_agent(self, host: Host) -> Agent:
        if host.name == BASTION:
            return super().start_agent(host)
        # A new node is not in the SSH config yet, and its key is trusted the first time, as on the laptop.
        options = {
            "User": self._cluster.user,
            "IdentityFile": openssh.path_value(keys.inner_key(self._cluster.name)),
            "UserKnownHostsFile": openssh.path_value(keys.known_hosts(self._cluster.name)),
            "HostKeyAlias": host.id,
            "StrictHostKeyChecking": "accept-new",
            "UpdateHostKeys": "no",
            "ConnectTimeout": 3,
        }
        argv = openssh.command(host.address, agent_command("python3", host.root), options, os.devnull)
        return Agent(host.name, ProcessStream(argv))
