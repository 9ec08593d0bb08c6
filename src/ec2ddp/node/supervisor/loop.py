"""The supervisor's rounds. All that it must remember is in the queue, so it may be killed at any point."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import time
from typing import IO, Callable

from ec2ddp.core import parallel
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import Document, read_cache, write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.forecast import Bounds
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.queue import SupervisorStatus, Ticket
from ec2ddp.errors import HostError, NodeError
from ec2ddp.node.agent.limits import end_limits, power_off
from ec2ddp.node.agent.run_calls import list_runs
from ec2ddp.node.notify import Notifier
from ec2ddp.node.supervisor import spare_queue
from ec2ddp.node.supervisor.config import SUPERVISOR_CONFIG, Inbox, QueuePaths, SupervisorConfig
from ec2ddp.node.supervisor.dispatch import Dispatcher
from ec2ddp.node.supervisor.listener import close_listener
from ec2ddp.node.supervisor.market_moves import MarketMoves
from ec2ddp.node.supervisor.node_poll import NodePoll
from ec2ddp.node.supervisor.replacement import CAPACITY_WAIT_S, CloudAccess, Replacement
from ec2ddp.node.supervisor.schedule import Schedule
from ec2ddp.node.supervisor.tickets import LIVE, Tickets

_ENDINGS = {
    "stop": "stops. Its disks bill until `ec2ddp down`.",
    "down": "is removed. Its key pair and groups cost nothing, and go with the next `ec2ddp down`.",
}
ROUND_S, STUCK_ROUND_S = 0.4, 5
# With nothing achieved for this long, the cluster is let fall idle.
REST_AFTER_S = 240
WARN_BEFORE_S = 900
# Lets the next command of a script add its run before the cluster is wound up.
LINGER_S = 5
# A run that fails this soon after it was queued leaves its owner the rest of the time to queue another.
SECOND_TRY_S = 300


class Supervisor:
    def __init__(self, root: Root, inbox: Inbox, provider: CloudAccess | None) -> None:
        self._root, self._paths, self._inbox, self._provider = root, QueuePaths(root), inbox, provider
        self._tickets, self._config = Tickets(root), self._read_config()
        self._notifier = Notifier(self._config.roster.cluster, inbox.secrets)
        self._poll = NodePoll(self._config.roster)
        self._replacement = Replacement(provider, self._poll, self._notifier.say)
        self._dispatcher = Dispatcher(
            self._tickets, self._poll, self._replacement, self._notifier, inbox.secrets
        )
        self._schedule = Schedule(self._tickets, self._notifier)
        self._moves = MarketMoves(
            self._paths.switch, provider, self._poll, self._replacement, self._schedule, self._notifier.say
        )
        self._busy: IO[str] | None = None
        self._spare: tuple[str | None, list[str]] | None = None
        self._worked_at = self._wanted_at = time.monotonic()
        self._began = time.time()

    def run(self, leave: Callable[[], None]) -> None:
        """Work until the queue is done. `leave` lets another supervisor take this one's place."""
        while os.path.exists(self._paths.start):
            if self._inbox.poked.is_set():
                self._inbox.poked.clear()
                self._worked_at, self._replacement.has_failed = time.monotonic(), False
            is_stuck = self._round()
            with self._tickets.locked():
                if is_done := self._is_done():
                    self._finish(leave)
            if is_done:
                break
            self._rest() if is_stuck else self._inbox.poked.wait(ROUND_S)
        self._notifier.finish()
        self._poll.close()

    def _read_config(self) -> SupervisorConfig:
        if not (config := SUPERVISOR_CONFIG.read(self._paths.config)):
            raise NodeError("the supervisor has no config.")
        return config

    def _round(self) -> bool:
        """Look at the nodes and act once. Returns whether nothing can be done without a person."""
        self._busy = self._busy or locks.acquire(self._paths.busy, 1)
        replacement, moves = self._replacement, self._moves
        was_at_work, self._config = replacement.is_at_work, self._read_config()
        self._poll.follow(self._config.roster)
        limits = read_cache(self._root.limits, Document) if self._config.is_metered else None
        self._dispatcher.deadline = (limits or {}).get("deadline")
        self._poll.look()
        taken = list(self._tickets.each("taken"))
        replacement.observe([*moves.leaving, *(one for ticket in taken for one in ticket.doomed)])
        self._dispatcher.leaving = moves.leaving
        for ticket in taken:
            with contextlib.suppress(HostError):  # The next round will know more.
                self._dispatcher.update(ticket)
        taken = list(self._tickets.each("taken"))
        ended = time.time() >= (self._dispatcher.deadline or math.inf) or any(
            ticket.stopped_by and ticket.stopped_by == self._dispatcher.deadline for ticket in taken
        )
        is_wanted = not ended and self._dispatcher.start_what_fits(taken)
        unfit = set(replacement.unfit())
        is_hit = any(
            unfit & set(ticket.about.node_names) and self._dispatcher.has_secrets(ticket) for ticket in taken
        )
        self._see_to_nodes(taken, not ended, is_wanted or is_hit, was_at_work)
        self._warn_of_deadline(taken)
        self._keep_spare()
        return self._publish(is_wanted, ended)

    def _see_to_nodes(self, taken: list[Ticket], has_time: bool, are_needed: bool, was_at_work: bool) -> None:
        """Replace nodes that are missing, and change the market of others, as the queue's forecast asks."""
        config, moves, deadline = self._config, self._moves, self._dispatcher.deadline
        bounds = Bounds(len(config.roster.nodes), deadline, config.worst_hourly_usd)
        self._schedule.update(taken, self._dispatcher.going, bounds)
        if config.wait_until and time.time() > config.wait_until:
            has_time = False
            if not was_at_work:  # Or else the config may be older than the nodes.
                self._dispatcher.end_all("no nodes could be had in the time that it was to wait")
        moves.update(deadline, has_time)
        # The first wait ends just above, and the second when the move changes.
        patience_s = math.inf if config.wait_until or moves.move == "wait" else CAPACITY_WAIT_S
        are_needed = are_needed and has_time and not (moves.is_switching or moves.is_undecided)
        self._replacement.update(are_needed, moves.markets, patience_s)

    def _publish(self, is_wanted: bool, ended: bool) -> bool:
        replacement, now = self._replacement, time.monotonic()
        if (
            is_active := replacement.is_at_work
            or self._moves.is_at_work
            or any(node_status.is_busy for node_status in self._poll.answers.values())
        ):
            self._worked_at = now
        silent = [node.name for node in self._poll.roster.nodes if self._replacement.is_absent(node.name)]
        trouble = [
            *(f"{n} must be replaced" for n in replacement.unfit() if not self._moves.is_switching),
            *(f"{n} does not answer" for n in silent),
        ]
        note = (
            replacement.note or (trouble and f"{trouble[0]}. `ec2ddp resume` brings the nodes back") or None
        )
        taken = list(self._tickets.each("taken"))
        has_runs = any(ticket.is_begun or self._dispatcher.has_secrets(ticket) for ticket in taken)
        can_go_on = is_wanted or has_runs or self._dispatcher.is_following or not self._tickets
        is_stuck = not is_active and (
            ended or replacement.has_failed or not can_go_on or now - self._worked_at > REST_AFTER_S
        )
        if is_stuck and note and not self._inbox.latest.is_stuck:
            self._notifier.announce(f"The queue waits: {note}", next(iter(taken), None))
        note = f"{note}. {self._moves.note}" if note and self._moves.note else note
        note = "the cluster has reached its deadline" if ended else note
        if not self._inbox.poked.is_set():
            self._inbox.latest = SupervisorStatus(note, is_stuck, sorted(replacement.doomed), silent, [])
        return is_stuck

    def _rest(self) -> None:
        """Wait for a command, with no connection or lock that would hold the idle limit off."""
        if not self._config.is_metered:
            self._inbox.poked.wait(STUCK_ROUND_S)
            return
        self._poll.close()
        if self._busy:
            self._busy.close()
        self._busy = None
        while not self._inbox.poked.wait(STUCK_ROUND_S) and os.path.exists(self._paths.start):
            pass

    def _warn_of_deadline(self, taken: list[Ticket]) -> None:
        told = [ticket for ticket in taken if self._notifier.webhook_of(ticket)]
        if not (told and (deadline := self._dispatcher.deadline)):
            return
        left_s = deadline - time.time()
        if left_s <= WARN_BEFORE_S and read_cache(self._paths.warned, int) != deadline:
            write_json(self._paths.warned, deadline)
            runs = len(taken) + len(self._tickets.names("waiting"))
            ends = f"The cluster's time or budget ends in {max(0, left_s) / 60:.0f} minutes"
            self._notifier.announce(
                f"{ends}, with {runs} unfinished. `ec2ddp extend` gives it more.", told[0]
            )

    def _keep_spare(self) -> None:
        """Have a node keep a copy of the queue, which would otherwise end with the bastion."""
        roster, client = self._poll.roster, self._poll.client
        node = next((node for node in roster.nodes if node.name in self._poll.answers), None)
        if not (node and roster.store and node.way == "ssh"):
            return
        ids = sorted({*self._tickets.names("waiting"), *self._tickets.names("taken")})
        if self._spare != (node.id, ids):
            with contextlib.suppress(HostError):
                lacking = set(client.call(node.name, spare_queue.keep_only, ids))
                if tickets := [
                    one for stage in LIVE if lacking for one in self._tickets.each(stage) if one.id in lacking
                ]:
                    client.call(node.name, spare_queue.add, roster.store, tickets)
                self._spare = (node.id, ids)

    def _is_done(self) -> bool:
        holds = glob.glob(f"{glob.escape(self._paths.holds)}/*")
        discard(*(path for path in holds if not locks.is_held(path)))
        if (
            self._tickets
            or self._replacement.is_at_work
            or self._moves.is_at_work
            or any(map(os.path.exists, holds))
        ):
            self._wanted_at = time.monotonic()
            return False
        if not self._config.when_done:
            return True
        answers, gone = self._poll.answers, self._replacement.gone
        silent = [
            n for n in self._poll.roster.nodes if n.name not in answers and n.address and n.id not in gone
        ]
        # Only a provider can say that a silent node is gone, but then only a provider would end its disk.
        is_stored = not (
            any(node_status.is_busy for node_status in answers.values()) or (self._provider and silent)
        )
        if not is_stored or time.monotonic() - self._wanted_at <= LINGER_S:
            return False
        last = max(self._runs(), key=lambda run: run.created, default=None)
        has_failed = last and last.state == "failed" and last.cause != "store" and not last.keep
        if last and has_failed and time.time() < last.created + SECOND_TRY_S:
            self._wanted_at = time.monotonic()
            return False
        return True

    def _runs(self) -> list[RunInfo]:
        client = self._poll.client
        listed = parallel.attempt_each(lambda name: client.call(name, list_runs), self._poll.answers)
        return lifecycle.reconcile_all(run for part in listed if isinstance(part, list) for run in part)

    def _finish(self, leave: Callable[[], None]) -> None:
        """Wind up. The caller locks the queue, so that no run is added to a cluster that goes."""
        client, how = self._poll.client, self._config.when_done
        self._keep_spare()
        runs = self._runs() if how else []
        if kept := [
            run for run in runs if run.keep and run.state == "failed" and (run.ended or 0) > self._began
        ]:
            how = None
            self._notifier.announce(
                f"Run {kept[0].id} has failed, so the cluster stays up within its limits", None
            )
        if how:
            if unstored := next((run for run in runs if run.store_problem), None):
                how = "stop"  # The disks of on-demand nodes outlast that.
                self._notifier.announce(
                    f"Run {unstored.id} is not all in the store. {unstored.store_problem}", None
                )
            self._notifier.announce(f"The queue is done, so the cluster {_ENDINGS[how]}", None)
            self._notifier.finish()
        posts = [name for name in self._poll.answers if client.roster.member(name).post]
        parallel.attempt_each(lambda name: client.call(name, close_listener), posts)
        discard(self._paths.start, self._paths.address)
        if how and not self._replacement.wind_up(how):
            parallel.attempt_each(lambda name: client.call(name, power_off), self._poll.answers)
            end_limits(self._root)
        leave()
