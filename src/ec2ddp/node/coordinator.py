"""The head's part of a run: it takes every node through the same steps, and decides the outcome."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import Any, Dict

from . import checkpoints, files, locks, verdict
from .paths import RunPaths
from .plan import Plan
from .wire import Wire

BEAT_S = 1
JOIN_WAIT_S = 7
# Each node's plan has to cross the laptop's uplink first.
JOIN_WAIT_PER_NODE_S = 0.05
# Lets the rank that failed first finish its traceback before anything is signalled.
SETTLE_S = 0.5
FAILURE_GRACE_S = 2.5
# How long a job has to save its work after SIGTERM, by the reason for stopping it.
STOP_GRACE_S = {"user": 10, "deadline": 30, "spot": 60, "shutdown": 10}
HALT_WAIT_S = 20

Outcome = Dict[str, Any]


def interrupted(reason: str, lost: str | None = None) -> Outcome:
    return {"state": "interrupted", "exit_code": 1, "reason": reason, "lost": lost}


def failed(node: str | None, reason: str) -> Outcome:
    first, _, rest = reason.partition("\n")
    summary = f"{node}: {first}" if node else first
    return {"state": "failed", "exit_code": 1, "reason": summary, "node": node, "tail": rest}


def blocked(node: str, address: str, peer: str) -> str:
    return (
        f"{node} cannot open a TCP connection to {peer} ({address}). PyTorch uses random ports, so the "
        "firewall or security group must allow all traffic between the nodes. `ec2ddp doctor` shows more."
    )


class _Ended(Exception):
    """Something ended the current attempt. Without an outcome, the ranks' reports must tell what."""

    def __init__(self, outcome: Outcome | None, grace_s: float = FAILURE_GRACE_S) -> None:
        self.outcome = outcome
        self.grace_s = grace_s


class Coordinator:
    def __init__(self, paths: RunPaths, plan: Plan) -> None:
        self._paths, self._plan = paths, plan
        self._events: queue.Queue[tuple[str, dict[str, Any]]] = queue.Queue()
        self._wires: dict[str, Wire] = {}
        self._quiet_s: dict[str, float] = {}
        self._first_to_fail: str | None = None
        # Answers repeat their order's number, so that a late one is not taken for the next step's.
        self._order = 0

    def attend(self, node: str, wire: Wire) -> None:
        """Listen to one node until its connection ends."""
        self._wires[node] = wire
        self._events.put((node, {"event": "join"}))
        with contextlib.suppress(OSError):
            while True:
                message = wire.receive_message()
                if message["event"] == "beat":
                    self._quiet_s[node] = message["quiet_s"]
                else:
                    self._events.put((node, message))
        del self._wires[node]
        self._events.put((node, {"event": "lost"}))

    def start(self) -> None:
        for loop in (self._conduct, self._beat):
            threading.Thread(target=loop, daemon=True).start()

    def _beat(self) -> None:
        """TCP notices a vanished node only while it has something to deliver there."""
        while True:
            for wire in list(self._wires.values()):
                with contextlib.suppress(OSError):
                    wire.tick()
            time.sleep(BEAT_S)

    def _conduct(self) -> None:
        try:
            outcome = self._run()
        except Exception as error:  # Whatever went wrong, no node may be left waiting.
            outcome = failed(self._plan.node, f"the runner failed: {error!r}")
        # The head goes last, because its exit closes every connection.
        for node in sorted(self._wires, key=lambda name: name == self._plan.node):
            self._send(node, {"step": "finish", "outcome": outcome})

    def _run(self) -> Outcome:
        try:
            self._gather("join", JOIN_WAIT_S + JOIN_WAIT_PER_NODE_S * len(self._plan.peers))
            self._step("check")
            while any(locks.is_held(self._paths.root.run(other).lock) for other in self._plan.after):
                self._next_event(0.2)
            if why := files.read_json(
                self._paths.stop
            ):  # Its turn has come because the whole queue is ending.
                raise _Ended(stop_outcome(self._plan.node, why))
            self._step("prepare")
        except _Ended as ended:
            return self._halt(ended)[0]
        for restart in range(self._plan.restarts + 1):
            outcome, may_restart = self._attempt()
            if not may_restart or restart == self._plan.restarts:
                break
            self._broadcast(
                "note", text=f"{outcome['reason']}; restart {restart + 1} of {self._plan.restarts}"
            )
        return outcome

    def _attempt(self) -> tuple[Outcome, bool]:
        try:
            surveys = self._step("survey")
            if self._plan.checkpoint:
                self._step("sync", pulls=checkpoints.reconcile(surveys, self._plan.per_node))
                if bare := checkpoints.without_own_files(surveys, self._plan.per_node):
                    self._broadcast("note", text=f"warning: {', '.join(bare)}: no --per-node file is there")
            self._quiet_s.clear()
            self._step("launch", has_checkpoint=any(surveys.values()))
        except _Ended as ended:
            return self._halt(ended)
        self._halt(_Ended({"state": "succeeded"}, 0))
        return {"state": "succeeded", "exit_code": 0}, False

    def _halt(self, ended: _Ended) -> tuple[Outcome, bool]:
        """Stop every node. Returns the outcome, and whether another attempt makes sense."""
        if ended.outcome is None:
            time.sleep(SETTLE_S)
        self._broadcast("halt", grace_s=ended.grace_s)
        deadline = time.monotonic() + ended.grace_s + HALT_WAIT_S
        waiting, outcome = set(self._wires), ended.outcome
        reports: list[dict[str, Any]] = []
        torn_at: list[int] = []
        saved = False
        while waiting and time.monotonic() < deadline:
            try:
                node, message = self._next_event(0.2)
            except _Ended as later:
                # A rank often notices a lost peer first, but the loss is the cause.
                if later.outcome and later.outcome["state"] != "failed" and _is_failure(outcome):
                    outcome = later.outcome
                waiting &= set(self._wires)
                continue
            if message.get("event") == "halt":
                waiting.discard(node)
                reports += [{**report, "node": node} for report in message["result"]["reports"]]
                saved |= message["result"]["saved"]
                if (age_ns := message["result"]["torn_age_ns"]) is not None:
                    torn_at.append(time.monotonic_ns() - age_ns)
        reports.sort(key=lambda report: report["node"] != self._first_to_fail)
        self._first_to_fail = None
        if not outcome:
            outcome = (
                verdict.first_real_error(reports)
                if reports
                else failed(None, "no node could say why it failed")
            )
        if self._plan.job["checkpoint"] and reports and not saved and not outcome.get("lost"):
            self._broadcast(
                "note", text=f"warning: no node has {self._plan.checkpoint}. Is --checkpoint right?"
            )
        if torn_at and outcome["state"] != "succeeded":
            # Every node goes back, or one's shard would be a step ahead of another's.
            self._broadcast("roll_back", torn_age_ns=time.monotonic_ns() - min(torn_at))
        return outcome, _is_failure(outcome) and not waiting

    def _step(self, step: str, **arguments: Any) -> dict[str, Any]:
        self._broadcast(step, **arguments)
        return self._gather(step)

    def _gather(self, event: str, wait_s: float = float("inf")) -> dict[str, Any]:
        """Each node's result. A step lasts as long as the job likes, but a silent node is soon `lost`."""
        results: dict[str, Any] = {}
        deadline = time.monotonic() + wait_s
        head = self._plan.peers[0]
        while len(results) < len(self._plan.peers):
            node, message = self._next_event(BEAT_S)
            if message.get("event") == event:
                results[node] = message.get("result")
            if time.monotonic() > deadline:
                absent = next(peer.name for peer in self._plan.peers if peer.name not in results)
                raise _Ended(failed(None, blocked(absent, head.address, head.name)))
            if event == "launch":
                self._check_silence()
        return results

    def _check_silence(self) -> None:
        limit = self._plan.hang_timeout_s
        if limit and len(self._quiet_s) == len(self._plan.peers) and min(self._quiet_s.values()) > limit:
            raise _Ended(failed(None, f"no rank printed anything for {limit} s (--hang-timeout)"))

    def _next_event(self, wait_s: float) -> tuple[str, dict[str, Any]]:
        try:
            node, message = self._events.get(timeout=wait_s)
        except queue.Empty:
            return "", {}
        if message["event"] == "lost":
            raise _Ended(interrupted(f"{node} was lost", node))
        if message["event"] == "stop":
            raise _Ended(stop_outcome(node, message["why"]), STOP_GRACE_S[message["why"]])
        if message.get("order", self._order) != self._order:
            return "", {}
        if "error" in message:
            raise _Ended(failed(node, message["error"]))
        if message["event"] == "launch" and not message["result"]:
            self._first_to_fail = self._first_to_fail or node
            raise _Ended(None)
        return node, message

    def _broadcast(self, step: str, **arguments: Any) -> None:
        self._order += 1
        for node in list(self._wires):
            self._send(node, {"step": step, "order": self._order, **arguments})

    def _send(self, node: str, message: dict[str, Any]) -> None:
        # A failed send also ends `attend`, which reports the loss.
        with contextlib.suppress(OSError, KeyError):
            self._wires[node].send(message)


def _is_failure(outcome: Outcome | None) -> bool:
    return outcome is None or outcome["state"] == "failed"


def stop_outcome(node: str, why: str) -> Outcome:
    if why == "user":
        return {"state": "stopped", "exit_code": 1, "reason": "it was stopped on request"}
    if why == "spot":
        return interrupted(f"AWS is reclaiming the spot node {node}", node)
    return interrupted("the cluster reached its deadline" if why == "deadline" else f"{node} was shut down")
