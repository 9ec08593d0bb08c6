"""Finds free GPUs for the runs whose turn has come, starts them, and acts on how they end."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ec2ddp.core import parallel
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import RunInfo, summary
from ec2ddp.core.run.job import CREDENTIALS, REGISTRY_LOGIN, ResolvedJob
from ec2ddp.core.run.outcomes import Gap
from ec2ddp.core.run.queue import QueueView, Ticket
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.agent import run_calls
from ec2ddp.node.agent.runner_calls import give_up_on
from ec2ddp.node.attempts import AttemptChanges, next_attempt
from ec2ddp.node.notify import Notifier
from ec2ddp.node.supervisor.node_poll import NodePoll
from ec2ddp.node.supervisor.replacement import Replacement
from ec2ddp.node.supervisor.tickets import LIVE, Stage, Tickets

MAX_FAILED_STARTS = 5
ASK_EVERY_S = 2
# A run that ended longer ago than this was waiting for a person, and that time is not counted as lost.
PAUSE_AFTER_S = 240


class Dispatcher:
    def __init__(
        self,
        tickets: Tickets,
        poll: NodePoll,
        replacement: Replacement,
        notifier: Notifier,
        secrets: Mapping[str, dict[str, str]],
    ) -> None:
        self._tickets, self._poll, self._replacement = tickets, poll, replacement
        self._notifier, self._secrets = notifier, secrets
        self.deadline: int | None = None
        # Whether a run waits for the end of one before it.
        self.is_following = False
        # Each run that is going as a node last described it, and when that was.
        self.going: dict[str, RunInfo] = {}
        self._asked_at: dict[str, float] = {}
        self._risks: dict[str, str | None] = {}
        # Nodes that get an earlier deadline than the cluster's, to end their overlap with others.
        self.leaving: Sequence[str] = ()

    def update(self, ticket: Ticket) -> None:
        """Find out what has become of a run that has its nodes."""
        client, known = self._poll.client, {node.name for node in self._poll.roster.nodes}
        names = [name for name in ticket.about.node_names if name in known]
        there = [name for name in names if name in self._poll.answers]
        if going := [name for name in there if ticket.id in self._poll.answers[name].going]:
            for lost in (name for name in names if self._replacement.id_of(name) in self._replacement.gone):
                client.each(going, lambda name: client.call(name, give_up_on, ticket.id, lost))  # noqa: B023
            # The supervisor that started it was killed before it could make a note of that.
            if (
                not ticket.is_begun
                and going == names
                and (run := client.call(going[0], run_calls.describe_run, ticket.id))
            ):
                self._tickets.move(ticket, "taken", "taken", self._as_begun(ticket, run, {}))
            return self._follow(ticket, going[0])
        absent = [name for name in names if self._replacement.is_absent(name)]
        if len(there) + len(absent) < len(names):
            return None
        reports = client.each(
            there, lambda name: client.call(name, run_calls.describe_run, ticket.id)
        ).values()
        # A replacement may answer under a lost node's name before the others have given up on that node.
        begun_on = ticket.instances if ticket.is_begun else {}
        absent += [name for name in there if begun_on.get(name) not in (None, self._replacement.id_of(name))]
        # With all of its nodes gone, what they last said is all that is known of its steps.
        last = self.going.get(ticket.id) if ticket.is_begun else None
        heard = replace(ticket, about=last) if last and last.attempts == ticket.about.attempts else ticket
        if not (run := lifecycle.of_ticket(heard, [report for report in reports if report], absent)):
            return None
        self.going.pop(ticket.id, None)
        if run.cause == "deadline" and set(self.leaving) & set(ticket.instances.values()):
            run = replace(run, cause="market")
        action = lifecycle.what_next(run)
        if action == "finish":
            self._notifier.announce(summary(run), ticket)
            if run.state == "succeeded":  # Now, for the nodes that know it may be gone by their turn.
                for later in (one for one in self._tickets.each("waiting") if run.id in one.after):
                    left = [other for other in later.after if other != run.id]
                    self._tickets.move(later, "waiting", "waiting", replace(later, after=left))
            self._tickets.move(ticket, "taken", None)
        elif action == "give_up":
            self._fail(replace(ticket, about=run), lifecycle.why_given_up(run))
        elif action != "wait":
            self._requeue(ticket, run, is_deadline=action == "await_deadline")
        return None

    def _follow(self, ticket: Ticket, head: str) -> None:
        """Note how a run that is going stands, and pass on what is at risk."""
        if time.monotonic() > self._asked_at.get(ticket.id, 0) + ASK_EVERY_S:
            self._asked_at[ticket.id] = time.monotonic()
            if (run := self._poll.client.call(head, run_calls.describe_run, ticket.id)) and run.active:
                self.going[ticket.id] = run
                if run.risk and run.risk != self._risks.get(run.id):
                    self._notifier.announce(f"Run {run.id} is at risk: {run.risk}.", ticket)
                self._risks[run.id] = run.risk

    def _requeue(self, ticket: Ticket, run: RunInfo, is_deadline: bool) -> None:
        """Make the next attempt due. It starts once its nodes are fit."""
        replacement, unfit = self._replacement, lifecycle.unfit_node(run)
        noticed = replacement.noticed if replacement.unfit() else time.time()
        if run.vanished and run.lost not in self._poll.answers:
            broke = self._poll.heard.get(str(run.lost))
        else:
            broke = None
        is_pause = is_deadline or time.time() - (run.ended or noticed) > PAUSE_AFTER_S
        broken = replace(
            ticket,
            about=run,
            is_begun=False,
            gap=None if is_pause else Gap(noticed, noticed, broke),
            doomed=[ticket.instances[unfit]] if unfit in ticket.instances else [],
            stopped_by=ticket.deadline if is_deadline else None,
        )
        replacement.doomed.update(broken.doomed)
        if self._tickets.move(ticket, "taken", "taken", broken):
            self._notifier.announce(summary(run), ticket)

    def start_what_fits(self, taken: list[Ticket]) -> bool:
        """Start runs in order until one must wait for nodes. Returns whether one does."""
        others, unfit = {ticket.id: ticket for ticket in taken}, self._replacement.unfit()
        usable = {name: one.going for name, one in self._poll.answers.items() if name not in unfit}
        going = {node.name: usable.get(node.name) for node in self._poll.roster.nodes}
        self.is_following = False
        for stage, ticket in self._due(taken):
            if not self.has_secrets(ticket):
                continue
            if not self._may_follow(ticket, stage):
                self.is_following = True
                continue
            if ticket.about.nodes > len(going) or (
                ticket.is_pinned and set(ticket.about.node_names) - set(going)
            ):
                self._fail(ticket, "the cluster has too few nodes for it now", stage)
                continue
            holding = [other for other in others.values() if other.is_begun]
            if not (spot := place(ticket, going, holding)):
                return True
            about = replace(ticket.about, hosts=spot[0] if spot[0] != list(going)[: len(spot[0])] else [])
            placed = replace(ticket, about=about, slots=spot[1], is_pinned=True)
            if self._tickets.move(ticket, stage, "taken", placed):
                if not (begun := self._begin(placed)):
                    return True
                others[ticket.id] = begun
        return False

    def _due(self, taken: list[Ticket]) -> Iterator[tuple[Stage, Ticket]]:
        yield from (("taken", ticket) for ticket in taken if not ticket.is_begun)
        yield from (("waiting", ticket) for ticket in self._tickets.each("waiting"))

    def _may_follow(self, ticket: Ticket, stage: Stage) -> bool:
        """Whether the runs before it have succeeded. If one never will, this one is ended."""
        if ticket.origin and self._tickets.find(ticket.origin, *LIVE):
            return False
        answers = self._poll.answers
        for run_id in ticket.after:
            if self._tickets.find(run_id, *LIVE) or any(run_id in one.going for one in answers.values()):
                return False
            if not (earlier := self._ended(run_id)):
                is_in_doubt = len(answers) < len(self._poll.roster.nodes)  # A silent node may know it.
            elif (turn := lifecycle.turn_after(earlier)) == "go":
                continue
            else:
                is_storing = earlier.cause == "store" and any(one.is_busy for one in answers.values())
                is_in_doubt = turn == "wait" or is_storing
            if not is_in_doubt:
                self._fail(
                    ticket, lifecycle.why_not_started(run_id, earlier.state if earlier else None), stage
                )
            return False
        return True

    def _ended(self, run_id: str) -> RunInfo | None:
        """A run that is neither in the queue nor going, as the nodes and the queue remember it."""
        client, ticket = self._poll.client, self._tickets.find(run_id, "ended")
        found = parallel.attempt_each(
            lambda name: client.call(name, run_calls.describe_run, run_id), self._poll.answers
        )
        known = lifecycle.reconcile_all(one for one in found if isinstance(one, RunInfo))
        queue = QueueView([], [ticket.about] if ticket else [], None)
        return next(iter(lifecycle.with_queue(known, queue, True, True)), None)

    def _begin(self, ticket: Ticket) -> Ticket | None:
        client, secrets = self._poll.client, self._secrets.get(ticket.group, {})
        if gap := ticket.gap:
            gap = gap._replace(
                ready=self._replacement.ready if self._replacement.ready > gap.noticed else time.time()
            )

        def values(job: ResolvedJob) -> dict[str, str]:
            if not self._tickets.find(ticket.id, "taken") or set(job.secret) - set(secrets):
                raise NodeError("it has been taken out of the queue, or its secrets are lost.")
            return {
                name: value
                for name, value in secrets.items()
                if name in (*job.secret, REGISTRY_LOGIN, CREDENTIALS)
            }

        try:
            run, offsets = next_attempt(
                client, ticket.about, AttemptChanges(ticket.args, ticket.slots, gap), values, self._notifier
            )
        except Ec2ddpError as error:
            self._notifier.warn(f"run {ticket.id} did not start: {error}")
            if ticket.failed_starts + 1 >= MAX_FAILED_STARTS:
                self._fail(ticket, str(error))
            else:
                self._tickets.move(
                    ticket, "taken", "taken", replace(ticket, failed_starts=ticket.failed_starts + 1)
                )
            return None
        begun = self._as_begun(ticket, run, offsets)
        if not self._tickets.move(ticket, "taken", "taken", begun):
            client.each(run.node_names, lambda name: client.call(name, run_calls.stop_runs, [run.id]))
        elif gap:
            save = f"save {run.saves}" if run.saves else "the start"
            if run.market_use:
                save += f" with {' and '.join(f'{n} {market}' for market, n in run.market_use.nodes.items())}"
                save += " nodes" if run.nodes > 1 else " node"
            self._notifier.announce(f"Run {run.id} has recovered, and goes on from {save}.", ticket)
        else:
            self._notifier.say(f"Run {run.id} started on {', '.join(run.node_names[:8])}")
        return begun

    def _as_begun(self, ticket: Ticket, run: RunInfo, offsets: dict[str, int]) -> Ticket:
        instances = {name: self._replacement.id_of(name) for name in run.node_names}
        return replace(
            ticket,
            about=run,
            is_begun=True,
            offsets=offsets,
            instances=instances,
            deadline=self.deadline,
            args=None,
            after=[],
            doomed=[],
            failed_starts=0,
        )

    def _fail(self, ticket: Ticket, reason: str, stage: Stage = "taken") -> None:
        if run := self._tickets.end(ticket, stage, "failed", reason):
            self._notifier.announce(summary(run), ticket)

    def end_all(self, reason: str) -> None:
        """Take every run out of the queue, as one that `resume` can start."""
        ended = [
            (one, self._tickets.end(one, stage, "interrupted", reason))
            for stage in LIVE
            for one in self._tickets.each(stage)
        ]
        for ticket, run in ended[:1]:
            self._notifier.announce(summary(run or ticket.about), ticket)

    def has_secrets(self, ticket: Ticket) -> bool:
        return not ticket.secrets or ticket.group in self._secrets


def place(
    ticket: Ticket, going: Mapping[str, Sequence[str] | None], others: Sequence[Ticket]
) -> tuple[list[str], list[int]] | None:
    """Choose a run's nodes and its slots on each, or None if it must wait.

    `going` has the runs on each node, in the nodes' order, and None for a node that cannot be used.
    """
    wanted, size = ticket.share or (1, 1)
    packed = {other.id: other for other in others if other.slots}

    def free_on(node: str) -> list[int]:
        runs = {*(going.get(node) or ()), *(other.id for other in others if node in other.about.node_names)}
        if going.get(node) is None or (runs and not (ticket.share and runs <= packed.keys())):
            return []
        return sorted(set(range(size)) - {slot for run in runs for slot in packed[run].slots})

    candidates = ticket.about.node_names if ticket.is_pinned else list(going)
    fitting = {node: free for node in candidates if len(free := free_on(node)) >= wanted}
    if len(fitting) < max(1, ticket.about.nodes):
        return None
    # The fullest first, which keeps whole nodes free for larger runs.
    nodes = sorted(fitting, key=lambda node: len(fitting[node]))[: ticket.about.nodes or None]
    return nodes, fitting[nodes[0]][:wanted] if wanted < size else []
