"""Measures what the market policy needs to know, and carries out its moves."""

from __future__ import annotations

import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Callable

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.formatting import format_duration
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.markets import ON_DEMAND, SPOT
from ec2ddp.core.run.roster import Member
from ec2ddp.node.supervisor.market_policy import Move, Situation, choose_move, wait_s
from ec2ddp.node.supervisor.node_poll import NodePoll
from ec2ddp.node.supervisor.replacement import CloudAccess, Replacement, Switch, Switched
from ec2ddp.node.supervisor.schedule import Schedule

# Until they are measured: a node's boot, and the spot price as a share of the on-demand price.
BOOT_S, SPOT_SHARE = 300, 0.5
# What a change takes besides the measured parts: noticing, the launch call, and the runners' end.
OVERHEAD_S = 10
TRY_EVERY_S, RETRY_S = 60, 5
# Notices for several nodes come some seconds apart. A run with time to spare waits to learn of them all.
NOTICES_APART_S = 15
# After a run has not come to a save, the next try waits for this many changes' time.
CHANGES_AFTER_DECLINE = 6
# A job that cannot be asked is moved at a checkpoint of its own, if one is due within half of this.
SAVE_PATIENCE_S = 120
# What is allowed for storing a run that has not saved yet.
UNTIMED_SAVE_S = 300

# For the moves that give up healthy nodes: their market, and that of their successors.
_SWITCHES = {"pause": (ON_DEMAND, None), "return_to_spot": (ON_DEMAND, SPOT), "leave_spot": (SPOT, ON_DEMAND)}
_MARKETS = {"wait": (SPOT,), "leave_spot": (ON_DEMAND, SPOT)}


class MarketMoves:
    def __init__(
        self,
        path: str,
        provider: CloudAccess | None,
        poll: NodePoll,
        replacement: Replacement,
        schedule: Schedule,
        say: Callable[[str], None],
    ) -> None:
        """The latest switch is kept at `path`, so that one which a kill has cut short is completed."""
        self._path, self._provider, self._poll, self._say = path, provider, poll, say
        self._replacement, self._schedule = replacement, schedule
        self._switch = read_cache(path, Switch)
        self._is_repeated = bool(self._switch)
        self._work: Future[Switched] | None = None
        self._boot_s: float | None = None
        self._change_s = self._retry_at = 0.0
        # By the market of the new nodes, when a switch may next be tried.
        self._not_before: dict[str | None, float] = {}
        self._said = ""
        self.move: Move = "stay"
        self.note: str | None = None
        self.is_undecided = False

    @property
    def leaving(self) -> list[str]:
        """The ids of healthy nodes that are being given up, or were last."""
        return self._switch.leaving if self._switch else []

    @property
    def is_switching(self) -> bool:
        return bool(self._switch and not self._switch.is_done)

    @property
    def is_at_work(self) -> bool:
        return bool(self._work)

    @property
    def markets(self) -> tuple[str, ...]:
        """Those from which missing nodes are to come, if not any that the cluster may use."""
        return _MARKETS.get(self.move, ())

    def update(self, deadline: float | None, may_move: bool) -> None:
        if self._provider and (switch := self._switch) and self.is_switching:
            self._carry_on(self._provider, switch)
            # A pause leaves nodes missing. With no move chosen in this round, any market would fill in.
            if self.is_switching or switch.market:
                return
        self.move, self.note, self.is_undecided = "stay", None, False
        if not (
            self._provider and may_move and self._poll.roster.like.get("fallback") and self._schedule.dues
        ):
            return
        fit = [
            node for node in self._poll.roster.nodes if node.id and node.id not in self._replacement.doomed
        ]
        now = self._situation(fit, deadline)
        self.move = choose_move(now)
        if self.move == "fill" and wait_s(now) > NOTICES_APART_S and not self._replacement.is_at_work:
            self.is_undecided = time.time() < self._replacement.noticed + NOTICES_APART_S
        if self.move == "wait":
            self.note = (
                f"It waits for spot for up to {format_duration(wait_s(now))}, and then takes on-demand nodes"
            )
        is_settled = not any(node.id in self.leaving for node in self._poll.roster.nodes)
        if self.move in _SWITCHES and is_settled and not self._replacement.is_at_work:
            self._begin(fit, *_SWITCHES[self.move])
        return

    def _situation(self, fit: list[Member], deadline: float | None) -> Situation:
        roster, answers = self._poll.roster, self._poll.answers
        boots = [
            joined - node.launched
            for node in fit
            # An image that was made of a node brings that one's time along.
            if node.launched
            and node.name in answers
            and (joined := answers[node.name].joined or 0) > node.launched
        ]
        self._boot_s = max(boots, default=self._boot_s)
        restart_s = max(map(_restart_s, self._schedule.taken), default=0)
        self._change_s = (BOOT_S if self._boot_s is None else self._boot_s) + restart_s + OVERHEAD_S
        spot = sum(node.market == SPOT for node in fit)
        share = roster.rates.spot / roster.rates.on_demand if roster.rates else SPOT_SHARE
        known = Situation(
            len(roster.nodes), spot, len(fit) - spot, self._schedule.dues, self._change_s, share
        )
        return known._replace(ends_in_s=deadline - time.time()) if deadline else known

    def _begin(self, fit: list[Member], old: str, new: str | None) -> None:
        runs, leaving = self._schedule.taken, [str(node.id) for node in fit if node.market == old]
        is_ready = new == ON_DEMAND or (runs and all(map(_can_save_soon, runs)))
        if leaving and is_ready and time.monotonic() >= self._not_before.get(new, 0):
            patience_s = SAVE_PATIENCE_S + 2 * max((run.step_seconds or 0 for run in runs), default=0)
            saves_s = [UNTIMED_SAVE_S if run.save_seconds is None else run.save_seconds for run in runs]
            overlap_s = patience_s + 2 * max(saves_s, default=0) + 60
            current = [node.id for node in self._poll.roster.nodes if node.id]
            self._keep(Switch(current, leaving, new, patience_s, overlap_s))
            self._is_repeated = False
            self._replacement.give_up(leaving)

    def _carry_on(self, provider: CloudAccess, order: Switch) -> None:
        if not self._work:
            if time.monotonic() >= self._retry_at:
                doomed = sorted(self._replacement.doomed - set(order.leaving))
                order, self._is_repeated = replace(order, is_repeated=self._is_repeated), True
                self._work = parallel.background(provider.switch, order, doomed, self._say_once)
        elif self._work.done():
            work, self._work = self._work, None
            try:
                result = work.result()
            except Exception as error:
                self._say_once(f"warning: {explain(error)}")
                self._retry_at = time.monotonic() + RETRY_S
                return
            self._keep(replace(order, is_done=True) if result == "done" else None)
            self._replacement.doomed.difference_update([] if self._switch else order.leaving)
            is_declined = result == "declined"
            pause_s = (
                CHANGES_AFTER_DECLINE * self._change_s if is_declined else min(TRY_EVERY_S, self._change_s)
            )
            self._not_before[order.market] = time.monotonic() + pause_s
            if is_declined:
                self._say("A run has not come to a save in time, so the nodes stay as they are")

    def _keep(self, order: Switch | None) -> None:
        write_json(self._path, order) if order else discard(self._path)
        self._switch = order

    def _say_once(self, message: str) -> None:
        if message != self._said:
            self._say(message)
        self._said = message


def _restart_s(run: RunInfo) -> float:
    """What a run loses to a change of nodes besides their boot."""
    setup_s = run.lost_s.get("setup", 0) / max(1, run.attempts)
    unsaved_s = 0 if run.timing and run.timing.can_save else run.save_gap_s or 0
    return setup_s + (run.timing.start_s if run.timing else 0) + 2 * (run.save_seconds or 0) + unsaved_s


def _can_save_soon(run: RunInfo) -> bool:
    timing, now = run.timing, time.time()
    if not (run.state == "running" and timing and run.launched_at and timing.stepped_at > run.launched_at):
        return False
    if now - timing.stepped_at > OVERHEAD_S + 2 * (run.step_seconds or 0):  # It evaluates, or it stalls.
        return False
    since = max(run.saved_at or 0, run.launched_at + timing.start_s)
    return timing.can_save or bool(run.save_gap_s and abs(since + run.save_gap_s - now) < SAVE_PATIENCE_S / 2)
