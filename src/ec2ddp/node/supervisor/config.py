"""What the supervisor has been told about its cluster, and what it tells of itself."""

from __future__ import annotations

from dataclasses import dataclass

from ec2ddp.core.files.documents import Format
from ec2ddp.core.paths import Root
from ec2ddp.core.run.roster import Roster


@dataclass(frozen=True)
class SupervisorConfig:
    roster: Roster
    # Whether the hosts bill, and so must be let fall idle when nothing can be done.
    is_metered: bool = False
    when_done: str | None = None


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
        # On an unattended cluster, the command that runs a supervisor which can replace nodes.
        self.program = f"{folder}/program.json"
        self.listener, self.listener_alive = f"{folder}/post.json", f"{folder}/post.lock"
        # While it is held the guard counts the cluster as busy.
        self.busy = root.storing_lock("queue")
