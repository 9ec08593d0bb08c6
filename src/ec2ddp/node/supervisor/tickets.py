"""The queue on the door's disk. A run is one small file there, from its submission to its end."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from typing import IO, Iterator, Literal

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import Format
from ec2ddp.core.paths import Root
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import RunInfo, State
from ec2ddp.core.run.queue import Ticket
from ec2ddp.errors import DamagedError, NodeError

LOCK_WAIT_S = 120
# A run that is `taken` has its nodes. `ended` is for those whose end no node knows.
Stage = Literal["waiting", "taken", "ended"]
LIVE: tuple[Stage, ...] = ("waiting", "taken")


TICKET = Format(Ticket, "`ec2ddp stop RUN` takes it out of the queue.")


class Tickets:
    def __init__(self, root: Root) -> None:
        self._folder = root.queue

    def locked(self) -> IO[str]:
        """Take the lock that every change needs."""
        if not (lock := locks.acquire(f"{self._folder}/change.lock", LOCK_WAIT_S)):
            raise NodeError("the queue has been locked for two minutes. Try again.")
        return lock

    def names(self, stage: Stage) -> dict[str, str]:
        """By run, in the queue's order, the file's name."""
        with contextlib.suppress(FileNotFoundError):
            names = sorted(name for name in os.listdir(f"{self._folder}/{stage}") if name.endswith(".json"))
            return {name.partition("-")[2][: -len(".json")]: name for name in names}
        return {}

    def each(self, stage: Stage) -> Iterator[Ticket]:
        """Read a stage's tickets one at a time, so that a long queue takes no more memory."""
        for run_id, name in self.names(stage).items():
            if ticket := self._read(stage, run_id, name):
                yield ticket

    def find(self, run_id: str, *stages: Stage) -> Ticket | None:
        for stage in stages:
            if (name := self.names(stage).get(run_id)) and (ticket := self._read(stage, run_id, name)):
                return ticket
        return None

    def _read(self, stage: Stage, run_id: str, name: str) -> Ticket | None:
        try:
            return TICKET.read(f"{self._folder}/{stage}/{name}")
        except DamagedError as damage:  # It keeps its place. The store has the plan, from which it can start.
            run = RunInfo(run_id, run_id, "", "queued", 0, 0, 0, reason=str(damage), attempts=0)
            return Ticket(run, number=int(name.partition("-")[0]))

    def __bool__(self) -> bool:
        return bool(self.names("taken") or self.names("waiting"))

    def last_number(self) -> int:
        names = [*self.names("taken").values(), *self.names("waiting").values()]
        return max((int(name.partition("-")[0]) for name in names), default=0)

    def put(self, stage: Stage, ticket: Ticket) -> None:
        TICKET.write(self._path(stage, ticket), ticket)

    def move(
        self, ticket: Ticket, source: Stage, target: Stage | None, changed: Ticket | None = None
    ) -> bool:
        """Move a ticket, or with no `target` delete it. False if it has been taken out meanwhile."""
        with self.locked():
            if not os.path.exists(path := self._path(source, ticket)):
                return False
            if not target:
                discard(path)
                return True
            self.put(source, changed or ticket)
            os.makedirs(f"{self._folder}/{target}", exist_ok=True)
            os.rename(path, self._path(target, ticket))
            return True

    def end(self, ticket: Ticket, source: Stage, state: State, reason: str) -> RunInfo | None:
        run = replace(lifecycle.ended(ticket.about, state, reason), ended=time.time())
        return run if self.move(ticket, source, "ended", replace(ticket, about=run)) else None

    def _path(self, stage: Stage, ticket: Ticket) -> str:
        return f"{self._folder}/{stage}/{ticket.number:09}-{ticket.id}.json"
