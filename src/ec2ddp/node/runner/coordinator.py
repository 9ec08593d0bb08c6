"""The head's part of a run: it takes every node through the same steps, and decides the outcome."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import socket
import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Callable, List, Mapping, TypeVar

from ec2ddp.core import parallel
from ec2ddp.core.codec import declared, decode
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Request
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import StopReason
from ec2ddp.core.run.outcomes import (
    Exit,
    Outcome,
    broken,
    failed,
    no_connection,
    not_stored,
    stopped,
    vanished,
)
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.output.first_error import first_real_error
from ec2ddp.node.output.stacks import hung
from ec2ddp.node.runner.follower import BEAT_S
from ec2ddp.node.runner.messages import StepOrder, StepReport
from ec2ddp.node.runner.steps import FAILURE_GRACE_S, LOSS_GRACE_S, LastSave, Steps
from ec2ddp.node.runner.stopping import LONGEST_S, SPARE_S, STOP_GRACE_S, WindDown
from ec2ddp.node.runs import records
from ec2ddp.node.runs.links import CONNECT_WAIT_S
from ec2ddp.node.saves.saver import Saver

# A runner that has not joined by then is checked on, and one that lives is waited for much longer.
JOIN_WAIT_S, LATE_JOIN_WAIT_S = 2, 600
# Lets the rank that failed first finish its traceback before anything is signalled.
SETTLE_S = 0.5
HALT_WAIT_S = 20

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec

    P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class _Ended(Exception):
    """Something ended the current attempt. Without an outcome, the ranks' reports must tell what."""

    outcome: Outcome | None
    grace_s: float = FAILURE_GRACE_S
    stalled_s: float = 0
    why: StopReason | None = None
    # For how long a rank that is writing may outlast its grace, and whether its last step is saved already.
    limit_s: float = 0
    is_saved: bool = False


class Coordinator:
    def __init__(
        self, paths: RunPaths, plan: Plan, note: Callable[[str], None], saver: Saver | None = None
    ) -> None:
        self._paths, self._plan, self._note, self._saver = paths, plan, note, saver
        # While the job runs, a stop goes by way of this.
        self._wind_down: WindDown | None = None
        self._leaving: list[int] = []
        self._reports: queue.Queue[tuple[str, StepReport]] = queue.Queue()
        self._wires: dict[str, Wire] = {}
        self._quiet_s: dict[str, float] = {}
        self._first_to_fail: str | None = None
        self._order, self._has_gpus, self._is_ending = 0, False, False

    def attend(self, node: str, wire: Wire) -> None:
        """Listen to one node until its connection ends."""
        self._wires[node] = wire
        self._reports.put((node, StepReport("join")))
        with contextlib.suppress(OSError):
            while True:
                report = wire.receive(StepReport)
                if report.event == "beat":
                    self._quiet_s[node] = report.quiet_s
                else:
                    self._reports.put((node, report))
        del self._wires[node]
        self._reports.put((node, StepReport("lost")))

    def switch(self, patience_s: float) -> bool:
        """End the attempt with no step lost, if that can be done within this time or it is ending anyway."""
        give_up_at = time.monotonic() + patience_s

        def is_ending() -> bool:
            stop = self._wind_down
            return self._is_ending or bool(stop and stop.switch(max(1, give_up_at - time.monotonic())))

        return parallel.wait_until(is_ending, patience_s, BEAT_S)

    def start(self) -> None:
        for loop in (self._conduct, self._beat):
            threading.Thread(target=loop, daemon=True).start()

    def _beat(self) -> None:
        """Show each follower that its coordinator is alive."""
        while True:
            for wire in list(self._wires.values()):
                with contextlib.suppress(OSError):
                    wire.tick()
            time.sleep(BEAT_S)

    def _conduct(self) -> None:
        try:
            outcome = self._run()
            if outcome.state == "succeeded":
                outcome = self._stored(outcome)
            elif len(self._wires) == len(self._plan.peers):
                self._tell(Steps.conclude)
                self._await_head(outcome)
        except Exception as error:  # Whatever went wrong, no node may be left waiting.
            outcome = failed(self._plan.node, f"the runner failed: {error!r}")
        self._broadcast(None, outcome)

    def _stored(self, success: Outcome) -> Outcome:
        """A job's success is the run's only once every node has stored its part."""
        waiting, problems = {peer.name for peer in self._plan.peers}, []
        self._tell(Steps.store)
        while waiting:
            if gone := waiting - self._wires.keys():
                return vanished(min(gone))
            try:
                node, report = self._next_report(BEAT_S)
            except _Ended as ended:  # A node that is asked to stop still says how far it got.
                if not ended.why:
                    return ended.outcome or success
                continue
            if report and report.event == "done":
                waiting.discard(node)
                problems += [str(report.result)] if report.result else []
        return not_stored(problems[0]) if problems else success

    def _run(self) -> Outcome:
        plan = self._plan
        try:
            self._await_runners()
            checked = self._ask(Steps.check)
            self._has_gpus = any(faults is not None for faults in checked.values())
            if fault := _first_fault(checked):
                raise _Ended(fault)
            if image := plan.about.image or plan.job.docker_image:
                pulled = self._ask(Steps.pull, image)
                if len({one.id for one in pulled.values()}) > 1:  # The tag has moved meanwhile.
                    self._ask(Steps.pull, pulled[plan.node].pinned)
            if plan.job.downloads:
                self._spread_data()
            self._ask(Steps.prepare)
        except _Ended as ended:
            return self._halt(ended)[0]
        stalled_s: float | None = None
        for restart in itertools.count():
            ended_as = self._attempt(stalled_s)
            outcome, may_restart = self._halt(ended_as)
            if not may_restart:
                break
            outcome = self._with_cause(outcome)
            run = replace(records.describe(self._paths) or plan.about, **outcome._asdict())
            action = lifecycle.what_next(run, plan.job.restarts - restart)
            if action == "give_up" and run.state == "failed":
                return outcome._replace(reason=lifecycle.why_given_up(run))
            if action != "restart" or run.state != "failed":  # An interruption ends the runners too.
                break
            self._note(f"{outcome.reason}; restart {restart + 1} of {plan.job.restarts}")
            stalled_s = ended_as.stalled_s
        return outcome

    def _await_runners(self) -> None:
        late, began = {peer.name: peer for peer in self._plan.peers}, time.monotonic()
        while late:
            node, report = self._next_report(BEAT_S)
            if report and report.event == "join":
                late.pop(node, None)
            elif (waited_s := time.monotonic() - began) > JOIN_WAIT_S:
                peer = next(iter(late.values()))
                if waited_s > LATE_JOIN_WAIT_S:
                    raise _Ended(failed(peer.name, f"its runner has not joined in {LATE_JOIN_WAIT_S} s."))
                try:
                    socket.create_connection((peer.address, peer.port), CONNECT_WAIT_S).close()
                except OSError as error:
                    reason = no_connection(self._plan.node, peer.name, peer.address, error)
                    raise _Ended(failed(None, reason)) from None

    def _spread_data(self) -> None:
        """Give every node the head's data. A bucket can serve all at once."""
        plan, size = self._plan, len(self._plan.peers)
        keys = self._ask(Steps.find_data)[plan.node]
        for doubling in range((size - 1).bit_length() + 1):
            self._ask(Steps.get_data, keys, size if plan.store and plan.store.url else 1 << doubling)

    def _attempt(self, stalled_s: float | None) -> _Ended:
        silence_s = self._plan.job.hang_timeout_s
        try:
            latest = self._ask(Steps.restore, stalled_s)[self._plan.node]
            self._quiet_s.clear()
            self._tell(Steps.launch, latest)
            if self._gather_launch(silence_s):
                return _Ended(Outcome("succeeded", 0), 0)
            stacks = [stack for part in self._ask(Steps.stacks).values() for stack in part]
            return _Ended(hung(stacks, silence_s or 0), stalled_s=silence_s or 0)
        except _Ended as ended:
            return ended

    def _gather_launch(self, silence_s: int | None) -> dict[str, object]:
        done = functools.partial(self._reports.put, (self._plan.node, StepReport("wound_down", self._order)))
        saver = self._saver
        stop = self._wind_down = WindDown(self._paths, self._plan, saver, self._note, done) if saver else None
        try:
            return self._gather(silence_s)
        except _Ended as ended:
            if not (stop and stop.why):
                raise
            self._leaving, outcome = stop.leaving, stopped(stop.node, stop.why)
            if ended.why != stop.why:  # Something else came first, such as the node's end.
                raise replace(ended, outcome=outcome) from None
            if stop.is_saved:
                raise _Ended(outcome, FAILURE_GRACE_S, why=stop.why, is_saved=True) from None
            limit_s = max(FAILURE_GRACE_S, stop.left_s() - SPARE_S)
            raise _Ended(
                outcome, min(STOP_GRACE_S[stop.why], limit_s), why=stop.why, limit_s=limit_s
            ) from None
        finally:
            self._wind_down = None
            if stop:
                stop.abandon()

    def _with_cause(self, outcome: Outcome) -> Outcome:
        """Add to a failure whether the hardware or the script is its cause."""
        try:
            fault = _first_fault(self._ask(Steps.diagnose)) if self._has_gpus else None
        except _Ended as later:
            return outcome if _is_failure(later.outcome) else later.outcome or outcome
        if not fault:
            return outcome._replace(cause="script")
        return fault._replace(reason=f"{fault.reason}. Then {outcome.reason}", tail=outcome.tail)

    def _halt(self, ended: _Ended) -> tuple[Outcome, bool]:
        """Stop every node. Returns the outcome, and whether another attempt makes sense."""
        if ended.outcome is None:
            time.sleep(SETTLE_S)
        self._tell(Steps.halt, ended.grace_s, ended.why, ended.limit_s, ended.is_saved)
        deadline = time.monotonic() + max(ended.grace_s, ended.limit_s) + HALT_WAIT_S
        waiting, outcome = set(self._wires), ended.outcome
        exits: list[Exit] = []
        while waiting and time.monotonic() < deadline:
            try:
                node, report = self._next_report(0.2)
            except _Ended as later:
                # A rank often notices a lost peer first, but the loss is the cause.
                if _is_failure(outcome) and not _is_failure(later.outcome):
                    outcome = later.outcome
                waiting &= set(self._wires)
                continue
            if report and report.event == "done":
                waiting.discard(node)
                exits += decode(List[Exit], report.result)
        exits.sort(key=lambda one: one.node != self._first_to_fail)
        self._first_to_fail = None
        outcome = outcome or (
            first_real_error(exits) if exits else failed(None, "no node could say why it failed")
        )
        self._is_ending = not _is_failure(outcome)
        if exits or len(self._wires) < len(self._plan.peers):
            outcome = self._take_last_save(outcome, ended.is_saved)
        return outcome, _is_failure(outcome) and not waiting

    def _take_last_save(self, outcome: Outcome, is_saved: bool) -> Outcome:
        job = self._plan.job
        ending = "succeeded" if outcome.state == "succeeded" else "saved" if is_saved else "failed"
        is_complete = len(self._wires) == len(self._plan.peers)
        self._tell(Steps.save, ending if is_complete else None, outcome.node, outcome.tail, self._leaving)
        outcome, result = self._await_head(outcome)
        if not (last := decode(LastSave, result)):
            return outcome
        if job.checkpoint_path and not (last.has_any or job.is_built_in or outcome.lost):
            lack = f"no node has {job.checkpoint_path} to save. Is --checkpoint right?"
            early = f"the job has ended before its first whole save of {job.checkpoint_path}"
            self._note(f"warning: {early if outcome.state in ('failed', 'interrupted') else lack}")
        return outcome._replace(reason=f"{outcome.reason}. {last.advice}") if last.advice else outcome

    def _await_head(self, outcome: Outcome) -> tuple[Outcome, object]:
        """Wait for the head's result, and return it with what the outcome has become meanwhile."""
        while True:
            try:
                node, report = self._next_report(BEAT_S)
            except _Ended as later:  # The save goes on, or fails by itself. But there is no restart after it.
                if _is_failure(outcome) and not _is_failure(later.outcome):
                    outcome = later.outcome or outcome
                if self._plan.node not in self._wires or _is_failure(later.outcome):
                    return outcome, None
                continue
            if report and report.event == "done" and node == self._plan.node:
                return outcome, report.result

    def _tell(
        self, step: Callable[Concatenate[Steps, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._broadcast(Request(step.__name__, list(args), kwargs))

    def _ask(
        self, step: Callable[Concatenate[Steps, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, R]:
        self._tell(step, *args, **kwargs)
        return {node: decode(declared(step)["return"], result) for node, result in self._gather().items()}

    def _gather(self, silence_s: int | None = None) -> dict[str, object]:
        """Each node's result, or none once the job has been quiet for `silence_s`.

        A step lasts as long as the job likes, but a node that is gone is soon `lost`.
        """
        results: dict[str, object] = {}
        peers = self._plan.peers
        while len(results) < len(peers):
            node, report = self._next_report(BEAT_S)
            if report and report.event == "done":
                results[node] = report.result
            if silence_s and len(self._quiet_s) == len(peers) and min(self._quiet_s.values()) > silence_s:
                return {}
        return results

    def _next_report(self, wait_s: float) -> tuple[str, StepReport | None]:
        try:
            node, report = self._reports.get(timeout=wait_s)
        except queue.Empty:
            return "", None
        if report.order not in (None, self._order):
            return node, None
        if report.event == "lost":
            raise _Ended(vanished(node), LOSS_GRACE_S)
        if report.event == "warned" and self._saver:
            self._note(f"AWS advises moving off {node}, so the job is asked for a checkpoint")
            parallel.background(self._saver.request)
        if report.event == "wound_down" and self._wind_down:
            raise _Ended(None, why=self._wind_down.why)
        # With these, the ranks have had their signal already.
        if report.event == "stop" and self._wind_down and report.why not in ("shutdown", "scheduler"):
            self._wind_down.add(node, report)
        elif report.event == "stop":
            limit_s = LONGEST_S if report.why == "scheduler" else 0
            raise _Ended(stopped(node, report.why), STOP_GRACE_S[report.why], why=report.why, limit_s=limit_s)
        if report.event == "error":
            raise _Ended(failed(node, report.error))
        if report.event == "ranks_failed":
            self._first_to_fail = self._first_to_fail or node
            raise _Ended(None)
        return node, report

    def _broadcast(self, step: Request | None, outcome: Outcome | None = None) -> None:
        self._order += 1
        # The head goes last, because its exit closes every connection.
        for _, wire in sorted(self._wires.items(), key=lambda item: item[0] == self._plan.node):
            with contextlib.suppress(OSError):  # A failed send also ends `attend`, which reports the loss.
                wire.send(StepOrder(self._order, step, outcome))


def _first_fault(by_node: Mapping[str, list[str] | None]) -> Outcome | None:
    return next((broken(node, faults) for node, faults in sorted(by_node.items()) if faults), None)


def _is_failure(outcome: Outcome | None) -> bool:
    return outcome is None or outcome.state == "failed"
