"""The shared disk, on which one agent at the login node stands in for the nodes of every run."""

import contextlib
import hashlib
import posixpath
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ec2ddp import state
from ec2ddp.core.rpc import openssh
from ec2ddp.core.rpc.bootstrap import Agent, ProcessStream, agent_command
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import HostError, UnreachableError
from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.node.batch.run_folder import COMMON, RunFolder
from ec2ddp.node.planning import shell
from ec2ddp.remote.session import Session
from ec2ddp.remote.transports import AsSubprocess
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.records import batch
from ec2ddp.schedulers.software import finding_python


@dataclass(frozen=True)
class _SharedDiskCluster(Cluster):
    @property
    def folder(self) -> Path:
        """The folder for caches. It is no cluster's, since `train` and `down` would take the name for one."""
        return state.home() / "batch" / ".caches" / self.provider


class Disk(AsSubprocess):
    one_machine = False

    def __init__(self, login: Login, workdir: str, activation: str | None) -> None:
        self.login, self._root, self._activation = login, f"{workdir}/{COMMON}", activation
        self._agent: Agent | None = None
        self._turn = threading.RLock()

    def session(self, name: str, roots: Sequence[str]) -> Session:
        hosts = tuple(Host(f"node{rank}", "127.0.0.1", root) for rank, root in enumerate(roots))
        key = hashlib.sha256(f"{self.login.host} {self._root}".encode()).hexdigest()[:12]
        return Session(_SharedDiskCluster(name, key, hosts), transport=self)

    def start_agent(self, host: Host) -> Agent:
        return _NodeAgent(self, host.root)

    @contextlib.contextmanager
    def talking(self, root: str | None = None) -> Iterator[Wire]:
        with self._turn:
            self._agent = self._agent or Agent(self.login.label, ProcessStream(self._command()))
            try:
                with self._agent.talking() as wire:
                    wire.root = root
                    yield wire
            except BaseException as error:
                if isinstance(error, UnreachableError) or not isinstance(error, HostError):
                    self.close([])  # It may be in the middle of a call.
                raise

    def _command(self) -> list[str]:
        python, *arguments = agent_command(sys.executable, self._root)
        if not self.login.host:
            return [python, *arguments]
        lines = [*finding_python(self._activation), f'exec "$python" {shell.join(arguments)}']
        return self.login.command(openssh.bash("\n".join(lines)))

    def close(self, agents: list[Agent]) -> None:
        if agent := self._agent:
            self._agent = None
            agent.close()


class _NodeAgent(Agent):
    def __init__(self, disk: Disk, root: str) -> None:
        self._disk, self._root = disk, root

    def talking(self) -> contextlib.AbstractContextManager[Wire]:
        return self._disk.talking(self._root)

    def close(self) -> None:
        """Do nothing, for the disk owns the agent."""


def session_of(run: RunInfo) -> Session:
    """Return a session whose hosts are the run's nodes, as their folders on the shared disk."""
    job = batch(run)
    disk = Disk(Login(job.login), posixpath.dirname(job.folder), job.activation)
    roots = [RunFolder(job.folder).node(rank).root.path for rank in range(run.nodes)]
    return disk.session(run.cluster, roots)
