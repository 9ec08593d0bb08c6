"""What commands tell a supervisor and ask of it. Secrets are kept here, in memory alone."""

from __future__ import annotations

import json
import mmap
import threading

from ec2ddp.core.run.queue import SupervisorStatus
from ec2ddp.errors import NodeError

SECRETS_BYTES = 16 << 20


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
