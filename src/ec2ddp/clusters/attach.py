"""Staying with a run until it ends: through its wait in the queue, its output, and the loss of spot nodes."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ec2ddp.clusters import recovery
from ec2ddp.clusters.providers.protocol import Provider
from ec2ddp.console import Console
from ec2ddp.core.run import goodput
from ec2ddp.core.run.goodput import Gap
from ec2ddp.core.run.info import RunInfo, summary
from ec2ddp.core.run.queue import QueueView
from ec2ddp.errors import Ec2ddpError, UnreachableError
from ec2ddp.model.runs import select_runs
from ec2ddp.node.attempts import AttemptChanges
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.node.supervisor.judging import is_final
from ec2ddp.remote.session import Session
from ec2ddp.runs import querying, queueing, starting
from ec2ddp.runs.following import LogReader

POLL_S, QUIET_WAIT_S = 0.3, 3
LOSS_WAIT_S = 180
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
    ) -> None:
        """With `names` or `rank`, only those lines are printed."""
        self._session, self._run_id, self._console = session, run_id, console
        self._offsets, self._names, self._rank = dict(offsets or {}), names, rank
        self._queue, self._followed, self._told = QueueView([], [], None), 0, ""
        self._was_queued, self._since = False, time.monotonic()

    def see_through(self, provider: Callable[[], Provider]) -> RunInfo:
        """As `follow`, and where no supervisor does it, lost spot nodes are replaced."""
        while True:
            run, cluster = self.follow(), self._session.cluster
            doomed = self._queue.status.doomed if self._queue.status else []
            is_broken = (
                run.lost
                or run.cause == "hardware"
                or (self._queue.tickets and (doomed or cluster.state != "running"))
            )
            if not (is_broken and cluster.spot) or cluster.unattended:
                return _conclusive(run)
            if not self._queue.tickets and run.barren >= goodput.MAX_BARREN_ATTEMPTS:
                return replace(run, reason=f"{run.reason}. {goodput.GIVEN_UP}")
            self._recover(run, doomed, provider())

    def follow(self) -> RunInfo:
        """Print its output, until it has ended or cannot go on without a person."""
        while not (run := self._step()):
            time.sleep(POLL_S)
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
        why, needs_person = querying.waits_for(ticket, status, session.cluster)
        if needs_person and not ticket.is_begun:
            return select_runs(querying.survey_runs(session)[0], self._run_id)[0]
        line = summary(ticket.about) if ticket.gap else f"Run {ticket.id} waits for its turn"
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
        """Say how it stands even if its nodes cannot."""
        session, run_id = self._session, self._run_id
        names = names or [node.name for node in session.cluster.nodes]
        reader = LogReader(session, run_id, self._console, names, self._rank, self._offsets)
        run = reader.follow()
        self._offsets |= reader.offsets
        if run and (is_final(run) or not self._was_queued):
            return run
        if not (run or session.cluster.running or session.cluster.store):
            raise Ec2ddpError(
                f"Run {run_id} was interrupted: the cluster is {session.cluster.state}. "
                f"`ec2ddp resume {run_id}` brings it back and goes on."
            )
        if not run:
            session.close()
        run = select_runs(querying.survey_runs(session)[0], run_id)[0]
        gone = [host.name for host in session.cluster.nodes if host.state == "missing"]
        if gone and run.state == "interrupted" and not run.lost and session.cluster.running:
            return replace(run, lost=gone[0], vanished=True)
        return run

    def _recover(self, run: RunInfo, doomed: list[str], provider: Provider) -> None:
        session, console, noticed = self._session, self._console, time.time()
        console.say(f"Run {run.id} was interrupted: {run.reason}. Replacing the node.")
        unfit = run.node if run.cause == "hardware" else run.lost
        if not self._queue.tickets and unfit and run.vanished:
            self._wait_for_loss(unfit)
        elif not self._queue.tickets and unfit:
            doomed = [str(session.cluster.host(unfit).id)]
        replaced = recovery.recover(provider.replacer(), doomed, CAPACITY_WAIT_S, console.say)
        session.close()
        session.cluster = replaced.cluster
        if self._queue.tickets:
            queueing.wake(session.open())
        else:
            changes = AttemptChanges(gap=Gap(noticed, replaced.ready))
            self._offsets |= starting.resume(session, [run], changes, console).get(run.id, {})

    def _wait_for_loss(self, node: str) -> None:
        """One that AWS does not take for gone was only cut off, and is kept."""
        session, give_up_at = self._session, time.monotonic() + LOSS_WAIT_S
        self._console.say(f"Waiting for AWS to say what has become of {node}")
        session.refresh()
        while session.cluster.host(node).state != "missing" and time.monotonic() < give_up_at:
            time.sleep(2)
            session.refresh()


def _conclusive(run: RunInfo) -> RunInfo:
    if run.active:
        why = run.reason or "a node is missing, which `ec2ddp up` replaces"
        raise Ec2ddpError(f"Run {run.id} stays in the queue: {why}.")
    return run
