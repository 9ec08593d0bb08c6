"""A cluster's queue as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.outcomes import Gap


@dataclass(frozen=True)
class Ticket:
    about: RunInfo
    # The names of its secrets, and the key under which the supervisor holds their values.
    secrets: list[str] = field(default_factory=list)
    group: str = ""
    # How many GPUs it takes of how many that a node has. None is all.
    share: list[int] | None = None
    # Whether it must have the nodes that `about` names.
    is_pinned: bool = False
    # In a ticket of the releases, the run whose save it starts from, and whose end it waits for.
    origin: str | None = None
    # The runs that have yet to succeed before it may start.
    after: list[str] = field(default_factory=list)
    args: list[str] | None = None
    # Its place in the queue.
    number: int = 0
    slots: list[int] = field(default_factory=list)
    # Whether the attempt that `about` describes has begun, and where each node's log stood then.
    is_begun: bool = False
    offsets: dict[str, int] = field(default_factory=dict)
    # The instance behind each of its nodes in that attempt, and the cluster's deadline then.
    instances: dict[str, str] = field(default_factory=dict)
    deadline: int | None = None
    # After a failure: its times, the instances that must not be used again, and a deadline that must move.
    gap: Gap | None = None
    doomed: list[str] = field(default_factory=list)
    stopped_by: int | None = None
    failed_starts: int = 0

    @property
    def id(self) -> str:
        return self.about.id

    @property
    def due_attempt(self) -> int:
        """The number of the attempt that has begun, or that is to begin next."""
        return self.about.attempts if self.is_begun else self.about.attempts + 1


class SupervisorStatus(NamedTuple):
    # What the queue waits for, and whether that takes a person.
    note: str | None
    is_stuck: bool
    # The instances that must not be used again, and the nodes that do not answer.
    doomed: list[str]
    silent: list[str]
    # The groups of runs whose secrets it holds.
    groups: list[str]


class QueueView(NamedTuple):
    tickets: list[Ticket]
    ended: list[RunInfo]
    # None if there is no supervisor.
    status: SupervisorStatus | None
