"""What a supervisor is told: its cluster on disk, and secrets in memory alone."""

from __future__ import annotations

import json
import mmap
import threading
from dataclasses import dataclass

from ec2ddp.core.files.documents import Format
from ec2ddp.core.paths import Root
from ec2ddp.core.run.queue import SupervisorStatus
from ec2ddp.core.run.roster import Roster
from ec2ddp.errors import NodeError

SECRETS_BYTES = 16 << 20


@dataclass(frozen=True)
class SupervisorConfig:
    roster: Roster
    # Whether the hosts bill, and so must be let fall idle when nothing can be done.
    is_metered: bool = False
    when_done: str | None = None
    # While the first nodes have yet to come, when to give up on them.
    wait_until: int | None = None
    worst_hourly_usd: float | None = None


SUPERVISOR_CONFIG = Format(SupervisorConfig, "`ec2ddp up` writes it anew.")


class QueuePaths:
    def __init__(self, root: Root) -> None:
        folder = root.queue
        self.config = f"{folder}/orders.json"
        self.log = f"{folder}/log"
        self.address = f"{folder}/address.json"
        # The guard knows these two: it runs the script whenever the lock is free.
        self.start, self.alive = f"{folder}/start", f"{folder}/alive.lock"
        # Held by each command that is adding to the queue or watching it, so that it is not wound up.
        self.holds = f"{folder}/holds"
        # Held by whoever changes the cluster's hosts or limits.
        self.changing = f"{folder}/changing.lock"
        # The deadline of which the webhook has been warned.
        self.warned = f"{folder}/warned.json"
        # The latest change of market that the supervisor has chosen.
        self.switch = f"{folder}/switch.json"
        # On an unattended cluster, the command that runs a supervisor which can replace nodes.
        self.program = f"{folder}/program.json"
        # The newest format of a run's state that it reads. The releases left no such file.
        self.program_reads = f"{folder}/program-reads.json"
        self.listener, self.listener_alive = f"{folder}/post.json", f"{folder}/post.lock"
        # While it is held the guard counts the cluster as busy.
        self.busy = root.storing_lock("queue")


def shared_memory() -> mmap.mmap:
    """Memory for the secrets, which passes from a killed supervisor to the next fork."""
    return mmap.mmap(-1, SECRETS_BYTES)


class Inbox:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory, self._lock = memory, threading.Lock()
        self._size = memory.rfind(b"\n", 0, memory.find(b"\0", 0)) + 1
        self.secrets: dict[str, dict[str, str]] = dict(map(json.loads, memory[: self._size].splitlines()))
        # Set by every command that may have changed what can be done.
        self.poked = threading.Event()
        self.latest = SupervisorStatus(None, False, [], [], [])

    def keep(self, group: str, values: dict[str, str]) -> None:
        line = json.dumps([group, values]).encode() + b"\n\0"
        with self._lock:
            if self._size + len(line) > SECRETS_BYTES:
                raise NodeError(
                    f"the queue holds {SECRETS_BYTES >> 20} MB of secrets. Let it run empty first."
                )
            self._memory[self._size : self._size + len(line)] = line
            self._size += len(line) - 1
            self.secrets[group] = values

    def poke(self) -> None:
        self.latest = SupervisorStatus(None, False, [], [], [])
        self.poked.set()

    def status(self) -> SupervisorStatus:
        return self.latest._replace(groups=list(self.secrets))
