"""Staying with a run until it ends: through its wait in the queue, its output, and the loss of spot nodes."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ec2ddp.clusters import recovery
from ec2ddp.clusters.providers.protocol import Provider, Replaced
from ec2ddp.clusters.recovery import NoticeWatch
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import RunInfo, summary
from ec2ddp.core.run.outcomes import Gap
from ec2ddp.core.run.queue import QueueView, SupervisorStatus
from ec2ddp.errors import Ec2ddpError, UnreachableError
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.runs import running_nodes, select_runs
from ec2ddp.node.agent.debugger_calls import list_stops
from ec2ddp.node.agent.runner_calls import give_up_on
from ec2ddp.node.attempts import AttemptChanges
from ec2ddp.node.probe.page import IN_DEBUGGER
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.node.supervisor.node_poll import node_status
from ec2ddp.remote.session import Session
from ec2ddp.runs import querying, queueing, starting
from ec2ddp.runs.debugging import Debugger
from ec2ddp.runs.following import LogReader, NodeGone

POLL_S, QUIET_WAIT_S = 0.3, 3
CAPACITY_WAIT_S = 1800


class AttachedRun:
    def __init__(
        self,
        session: Session,
        run_id: str,
        console: Console,
        offsets: Mapping[str, int] | None = None,
        names: Sequence[str] = (),
        rank: int | None = None,
        may_debug: bool = True,
    ) -> None:
        """With `names` or `rank`, only those lines are printed."""
        self._may_debug = may_debug
        self._debugger: Debugger | None = None
        self._session, self._run_id, self._console = session, run_id, console
        self._offsets, self._names, self._rank = dict(offsets or {}), names, rank
        self._queue, self._followed, self._told = QueueView([], [], None), 0, ""
        self._was_queued, self._since = False, time.monotonic()
        self._find_gone: Callable[[], list[str]] | None = None

    def see_through(self, provider: Callable[[], Provider]) -> RunInfo:
        """Follow the run, and on spot nodes with no supervisor to replace them, do that here."""
        session = self._session
        if not session.cluster.spot or session.cluster.unattended:
            return _conclusive(self.follow())
        self._find_gone = lambda: _missing(provider().find())
        parallel.background(self._find_gone)  # Loads EC2's model now, while nobody waits for it.
        early: tuple[str, Gap] | None = None
        while True:
            notices = NoticeWatch(session.cluster, self._run_id, functools.partial(self._recover, provider))
            if early:  # The attempt's record still names the node that has been replaced.
                notices.stop()
            try:
                try:
                    run = self.follow()
                finally:
                    notices.stop()
                if lifecycle.is_final(run) and not self._queue.tickets:
                    notices.unwanted.set()
                if replaced := notices.result():
                    early = replaced[0], self._take_over(*replaced[1:])
                    if self._queue.tickets:
                        early = None
                        continue
            except NodeGone as gone:  # The others halt and save while its replacement boots.
                self._console.say(f"{gone} is gone. Replacing it.")
                self._tell_survivors(str(gone))
                notices.result()
                gap = self._replace(provider(), [], time.time())
                early = None if self._queue.tickets else (str(gone), gap)
                continue
            if self._queue.tickets:
                status = self._queue.status or SupervisorStatus(None, True, [], [], [])
                if not (status.doomed or run.lost in status.silent or _missing(session.cluster)):
                    return _conclusive(run)
                self._console.say(f"{summary(run)}. Recovering.")
                self._replace(provider(), status.doomed or self._doomed(run), time.time())
                continue
            run = lifecycle.with_lost_node(run, early[0]) if early and early[0] in run.node_names else run
            action = lifecycle.what_next(run)
            if action == "give_up":
                return replace(run, reason=lifecycle.why_given_up(run))
            if action in ("finish", "await_deadline") or not (run.lost or session.cluster.running):
                return run
            self._console.say(f"{summary(run)}. Recovering.")
            if early and not _missing(session.cluster):
                gap = early[1]
            else:
                noticed = time.time()
                gap = self._replace(provider(), [] if early else self._doomed(run), noticed)
            parallel.wait_until(self._have_runners_ended, CAPACITY_WAIT_S, POLL_S)
            resumed = starting.resume(session, [run], AttemptChanges(gap=gap), self._console)
            self._offsets, early = self._offsets | resumed.get(run.id, {}), None

    def follow(self) -> RunInfo:
        """Print its output, until it has ended or cannot go on without a person."""
        try:
            while not (run := self._step()):
                time.sleep(POLL_S)
        finally:
            if self._debugger:
                self._debugger.close()
                self._debugger = None
        if self._was_queued:
            with contextlib.suppress(Ec2ddpError):
                self._session.call(self._session.cluster.door, queue_calls.hold, False)
        return run

    def _step(self) -> RunInfo | None:
        session, door = self._session, self._session.cluster.door
        self._queue = QueueView([], [], None)
        with contextlib.suppress(UnreachableError):  # The reader of the log knows how to reconnect.
            if door.state == "running":
                self._queue = session.open().call(session.cluster.door, queue_calls.look_up, self._run_id)
        if not self._queue.tickets:
            run = self._read(self._names)
            return run if run.over else None
        [ticket], status, self._was_queued = self._queue.tickets, self._queue.status, True
        if ticket.is_begun and ticket.about.attempts > self._followed:
            if ticket.instances != {name: session.cluster.host(name).id or name for name in ticket.instances}:
                session.refresh()
            self._followed = ticket.about.attempts
            # A replaced node's log may be shorter than what has been read of it.
            self._offsets = {
                name: min(at, ticket.offsets.get(name, at)) for name, at in self._offsets.items()
            }
            run = self._read(self._names or ticket.about.node_names)
            self._followed -= run.state == "running"
            return run if run.state in ("succeeded", "stopped") else None
        if status and (status.silent or status.doomed) and not session.cluster.unattended:
            session.refresh()
        why, needs_person = lifecycle.waits_for(
            ticket, status, session.cluster.state == "running", session.cluster.unattended
        )
        if needs_person and not ticket.is_begun:
            return select_runs(querying.survey_runs(session)[0], self._run_id)[0]
        line = (
            summary(ticket.about)
            if ticket.gap
            else f"Run {ticket.id} waits for {', '.join(ticket.after[:3]) or 'its turn'}"
        )
        is_worth_saying = why or ticket.gap or time.monotonic() - self._since > QUIET_WAIT_S
        if (
            not ticket.is_begun
            and is_worth_saying
            and (line := f"{line}. {why}" if why else line) != self._told
        ):
            self._console.say(line)
            self._told = line
        return None

    def _read(self, names: Sequence[str]) -> RunInfo:
        """Print an attempt's output, and return how the run stands, even if its nodes cannot say."""
        session, run_id = self._session, self._run_id
        names = names or [node.name for node in session.cluster.nodes]
        reader = LogReader(
            session,
            run_id,
            self._console,
            names,
            self._rank,
            self._offsets,
            self._find_gone,
            self._watch_for_stops,
        )
        try:
            run = reader.follow()
        finally:
            self._offsets |= reader.offsets
        if run and (lifecycle.is_final(run) or not self._was_queued):
            return run
        if not (run or session.cluster.running or session.cluster.store):
            raise Ec2ddpError(
                f"Run {run_id} was interrupted: the cluster is {session.cluster.state}. "
                f"`ec2ddp resume {run_id}` brings it back and goes on."
            )
        if not run:
            session.close()
        run = select_runs(querying.survey_runs(session)[0], run_id)[0]
        if run.state == "interrupted" and session.cluster.running and (gone := _missing(session.cluster)):
            return lifecycle.with_lost_node(run, gone[0])
        return run

    def _watch_for_stops(self, lines: bytes) -> None:
        """Only once a rank says that it has stopped are the nodes asked, so other runs pay nothing."""
        if self._may_debug and not self._debugger and IN_DEBUGGER.encode() in lines:
            self._debugger = Debugger(self._session, self._run_id, self._console)

    def look_for_stops(self, run: RunInfo) -> None:
        """Ask the nodes once, for a reader who skips the part of the log in which a rank may have said so."""
        session = self._session
        nodes = running_nodes(session.cluster, run) if self._may_debug else []
        if any(
            session.each_that_answers(nodes, lambda node: session.call(node, list_stops, run.id))[0].values()
        ):
            self._debugger = Debugger(session, run.id, self._console)

    def _have_runners_ended(self) -> bool:
        """Whether the last attempt is over on all nodes. A large last copy to the store keeps it going."""
        session = self._session.open()
        found = session.each_that_answers(session.cluster.nodes, lambda node: session.call(node, node_status))
        return not any(self._run_id in one.going for one in found[0].values())

    def _tell_survivors(self, gone: str) -> None:
        cluster = self._session.cluster

        def tell() -> None:
            with Session(cluster) as own:
                others = [node for node in own.open().cluster.nodes if node.name != gone]
                own.each_that_answers(others, lambda node: own.call(node, give_up_on, self._run_id, gone))

        parallel.background(tell)

    def _doomed(self, run: RunInfo) -> list[str]:
        """The instances not to use again. A silent node is waited for, and kept if it answers in time."""
        session, began = self._session, time.monotonic()
        if unfit := lifecycle.unfit_node(run):
            return [str(session.cluster.host(unfit).id)]
        if not run.lost:
            return []
        self._console.say(f"Waiting to learn what has become of {run.lost}")
        while True:
            session.refresh()
            node = session.cluster.host(run.lost)
            if lifecycle.is_node_gone(time.monotonic() - began, node.state != "missing"):
                return [node.id] if node.id else []
            if session.open().each_that_answers([node], lambda one: session.call(one, node_status))[0]:
                return []
            time.sleep(1)

    def _replace(self, provider: Provider, doomed: list[str], noticed: float) -> Gap:
        return self._take_over(noticed, self._recover(lambda: provider, doomed))

    def _recover(
        self, provider: Callable[[], Provider], doomed: list[str], unwanted: threading.Event | None = None
    ) -> Replaced:
        return recovery.recover(provider().replacer(), doomed, CAPACITY_WAIT_S, self._console.say, unwanted)

    def _take_over(self, noticed: float, replaced: Replaced) -> Gap:
        session = self._session
        session.close()
        session.cluster = replaced.cluster
        if self._queue.tickets:
            queueing.wake(session.open(), self._console)
        return Gap(noticed, replaced.ready)


def _missing(cluster: Cluster | None) -> list[str]:
    return [node.name for node in cluster.nodes if node.state == "missing"] if cluster else []


def _conclusive(run: RunInfo) -> RunInfo:
    if run.active:
        why = run.reason or "a node is missing, which `ec2ddp up` replaces"
        raise Ec2ddpError(f"Run {run.id} stays in the queue: {why}.")
    return run
