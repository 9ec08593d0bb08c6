"""Keeping track of nodes that are gone or unfit, and having them replaced where that is allowed."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Callable, Literal, NamedTuple, Protocol, Sequence

from ec2ddp.core import parallel
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.lifecycle import is_node_gone
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.supervisor.node_poll import NodePoll

# After this much silence the provider is asked about a node.
SUSPECT_AFTER_S = ASK_EVERY_S = 1
# A run does not wait longer than this to hear a node's word, even if nobody can say that it is gone.
ABSENT_AFTER_S = 10
CAPACITY_WAIT_S = 24 * 3600


class Replenish(NamedTuple):
    """An order to make the nodes complete."""

    doomed: list[str]
    # To try in turn. With none, any that the cluster may use.
    markets: tuple[str, ...] = ()
    patience_s: float = CAPACITY_WAIT_S


@dataclass(frozen=True)
class Switch:
    """An order to give up healthy nodes, for as many of another `market`, or with None for no others."""

    # The ids of all nodes, and of those that are to go.
    current: list[str]
    leaving: list[str]
    market: str | None
    # How long a run gets to come to a save, and the least time for which the old nodes must last.
    patience_s: float
    overlap_s: float
    is_done: bool = False
    is_repeated: bool = False


# It is "refused" where no nodes could be launched, and "declined" where a run could not be saved in time.
Switched = Literal["done", "refused", "declined"]


class CloudAccess(Protocol):
    """What a supervisor with a role can do besides."""

    def alive(self) -> list[str]:
        """The ids of the cluster's instances."""

    def replace(self, order: Replenish, say: Callable[[str], None], unwanted: threading.Event) -> float:
        """Make the nodes complete, and write a new config. Returns when the new ones answered."""

    def switch(self, order: Switch, doomed: list[str], say: Callable[[str], None]) -> Switched: ...

    def wind_up(self, how: str) -> None: ...


class Replacement:
    def __init__(self, provider: CloudAccess | None, poll: NodePoll, say: Callable[[str], None]) -> None:
        self._provider, self._poll, self._say = provider, poll, say
        self._work: Future[float] | None = None
        self._markets: tuple[str, ...] = ()
        self._suspects: set[str] = set()
        self._question: Future[list[str]] | None = None
        self._unwanted, self._asked = threading.Event(), 0.0
        # Instances, by id, that are gone, and those that are not to be used again.
        self.gone: set[str] = set()
        self.doomed: set[str] = set()
        self.note: str | None = None
        self.has_failed = False
        self.noticed = self.ready = 0.0

    @property
    def is_at_work(self) -> bool:
        return bool(self._work)

    def unfit(self) -> list[str]:
        return [node.name for node in self._poll.roster.nodes if self.id_of(node.name) in self.doomed]

    def id_of(self, name: str) -> str:
        return self._poll.roster.member(name).id or name

    def is_absent(self, name: str) -> bool:
        silent_s = time.time() - self._poll.heard.get(name, 0)
        return name not in self._poll.answers and (silent_s > ABSENT_AFTER_S or self.id_of(name) in self.gone)

    def observe(self, doomed: Sequence[str]) -> None:
        was_whole, now, answers = not self.unfit(), time.time(), self._poll.answers
        silent_s = {
            self.id_of(name): now - at for name, at in self._poll.heard.items() if name not in answers
        }
        noticed = [self.id_of(name) for name, one in answers.items() if one.has_notice]
        suspects = {one for one, seconds in silent_s.items() if seconds > SUSPECT_AFTER_S} - self.gone
        if self._question and self._question.done():
            if not self._question.exception():
                self.gone |= self._suspects - set(self._question.result())
            self._question = None
        elif self._provider and suspects and not self._question and now - self._asked > ASK_EVERY_S:
            self._suspects, self._asked = suspects, now
            self._question = parallel.background(self._provider.alive)
            parallel.is_done_within(self._question, ASK_EVERY_S)
            return self.observe(doomed)
        given_up = [
            one for one in silent_s if self._provider and is_node_gone(silent_s[one], one not in self.gone)
        ]
        self.doomed = {*self.gone, *noticed, *given_up, *doomed, *(self.doomed if self._work else ())}
        if was_whole and self.unfit():
            self.noticed = now
        return None

    def give_up(self, healthy: Sequence[str]) -> None:
        self.noticed = self.noticed if self.unfit() else time.time()
        self.doomed.update(healthy)

    def update(
        self, is_needed: bool, markets: tuple[str, ...] = (), patience_s: float = CAPACITY_WAIT_S
    ) -> None:
        """Begin, end or cancel a replacement. One that tries other `markets` than these makes way."""
        if self._work and (not is_needed or markets != self._markets):
            self._unwanted.set()
        if self._work and self._work.done():
            work, self._work, self.note = self._work, None, None
            try:
                self.ready = work.result()
            except Exception as error:
                self.has_failed = not self._unwanted.is_set()
                if self.has_failed or not is_needed:
                    self._report(explain(error))
        elif self._provider and is_needed and self.unfit() and not (self._work or self.has_failed):
            self._unwanted, self._markets = threading.Event(), markets
            self._report(f"Replacing {', '.join(self.unfit())}")
            order = Replenish(sorted(self.doomed), markets, patience_s)
            self._work = parallel.background(self._provider.replace, order, self._report, self._unwanted)

    def wind_up(self, how: str) -> bool:
        """Stop or remove the cluster. False if the guards must do it."""
        try:
            if self._provider:
                self._provider.wind_up(how)
        except Ec2ddpError as error:
            self._say(f"warning: {error}")
            return False
        return bool(self._provider)

    def _report(self, message: str) -> None:
        self.note = message
        self._say(message)
