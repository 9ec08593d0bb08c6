"""The runner: a detached process that plans and carries out one node's part of a run."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import socket
import sys
import threading
import time
import typing

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import carry_ballast
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc.server import StandardStreams, explain, serve, serve_methods
from ec2ddp.core.rpc.wire import Hello, Reply, Wire, listen
from ec2ddp.core.run.outcomes import Outcome, failed, not_stored
from ec2ddp.core.run.plan import PLAN, Peer, Plan
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.machine import processes
from ec2ddp.node.machine.interpreter import Interpreter
from ec2ddp.node.planning.planner import build_plan
from ec2ddp.node.runner.coordinator import Coordinator
from ec2ddp.node.runner.follower import Follower
from ec2ddp.node.runner.messages import Opening, Ports, Start
from ec2ddp.node.runner.steps import LOSS_GRACE_S, Steps
from ec2ddp.node.runs import records, workspace
from ec2ddp.node.runs.links import hang_up_if_gone
from ec2ddp.node.saves import outputs

# How long a node may be out of reach. With --restarts, the user has asked for a run that holds on.
PATIENCE_S, RESTARTS_PATIENCE_S = 8.4, 60


class Runner:
    def __init__(self, paths: RunPaths, plan: Plan, steps: Steps) -> None:
        self._paths, self._plan, self._steps = paths, plan, steps
        self._coordinator = Coordinator(paths, plan, steps.logbook.note, steps.saver) if steps.saver else None
        self._watched: dict[str, Wire] = {}
        self._patience_s = RESTARTS_PATIENCE_S if plan.job.restarts else PATIENCE_S

    def greet(self, wire: Wire, hello: Hello) -> None:
        """Serve another node of this run."""
        steps = self._steps
        if hello.purpose == "join" and self._coordinator:
            self._watch(wire, next(peer for peer in self._plan.peers if peer.name == hello.node))
            self._coordinator.attend(hello.node, wire)
        elif hello.purpose == "mpi":
            steps.workload.start_mpi_daemon(wire.receive(str))
            wire.send(Reply())
        elif hello.purpose == "stacks":
            wire.send(Reply(steps.stacks()))
        elif hello.purpose == "variables":
            wire.send(Reply(steps.shell_variables()))
        elif hello.purpose == "switch" and self._coordinator:
            wire.send(Reply(self._coordinator.switch(wire.receive(float))))
        elif hello.purpose == "signal":
            steps.signals.pass_on(wire.receive(int))
            wire.send(Reply())
        elif hello.purpose == "lost" and hello.node in self._watched:
            typing.cast(socket.socket, self._watched[hello.node].stream).shutdown(socket.SHUT_RDWR)
        elif hello.purpose == "keeper":
            typing.cast(socket.socket, wire.stream).settimeout(None)  # The head may be busy with the store.
            serve_methods(wire, steps.keeper)
        elif hello.purpose == "news":
            typing.cast(socket.socket, wire.stream).settimeout(None)
            while True:
                steps.keeper.probes.stir(wire.receive(bool))
        elif hello.purpose == "environment" and steps.packs:
            steps.packs.offer(wire.receive(str))
            wire.send(Reply())
        elif hello.purpose == "blobs":
            steps.keeper.node_store.serve_blobs(wire)
        else:
            serve(wire, self._paths.root)

    def _watch(self, wire: Wire, peer: Peer) -> None:
        self._watched[peer.name] = wire
        hang_up_if_gone(wire, peer.address, peer.port, self._patience_s, bool(self._plan.about.batch))

    def run(self) -> bool:
        """Carry out this node's part, and return whether it is stored."""
        plan, steps = self._plan, self._steps
        if self._coordinator:
            self._coordinator.start()
        if steps.uploader:
            steps.uploader.start()
        try:
            head = steps.links.connect(0, "join")
            self._watch(head, plan.peers[0])
            outcome = Follower(head, plan.peers[0].name, steps).follow()
        except NodeError as error:
            is_refused = isinstance(error.__cause__, ConnectionRefusedError)
            outcome = failed(None, str(error))._replace(cause=None if is_refused else "network")
        steps.halt(LOSS_GRACE_S)
        if outcome.vanished and (silent := self._watched.get(str(outcome.lost))):
            records.update_state(self._paths, halted_at=time.time() - (time.monotonic() - silent.heard))
        if steps.workload.container:
            steps.workload.container.close()
        if steps.saver:
            steps.saver.close()
        steps.keeper.finish(outcome.state == "succeeded" or outcome.cause == "store")
        if os.path.islink(self._paths.root.scratch) and not plan.ephemeral:  # Otherwise the store gets them.
            try:
                outputs.rescue(self._paths)
            except (NodeError, OSError) as error:
                steps.logbook.note(
                    f"warning: fetch what it wrote into its data before a stop. {explain(error)}"
                )
        if steps.data and not steps.keeper.has_left_data_alone:
            with contextlib.suppress(OSError, Ec2ddpError):
                steps.data.check_pool()
        return self._record_end(outcome)

    def _record_end(self, outcome: Outcome) -> bool:
        """Record the outcome, and return whether the run is stored. A success needs that."""
        uploader, ended = self._steps.uploader, time.time()
        if not uploader:
            records.update_state(
                self._paths, **outcome._asdict(), ended=ended, stored=outcome.cause != "store"
            )
            return True
        if outcome.state == "succeeded":
            if uploader.store_end(**outcome._asdict(), ended=ended):
                return True
            outcome = not_stored(str(uploader.problem))
        if (parts := records.read_state(self._paths).get("parts")) == []:  # Another node has this one's.
            records.update_state(self._paths, **outcome._asdict(), ended=ended)
            uploader.store_record()
            return True
        problem = (
            uploader.problem or f"{self._plan.node}: the last copy of its outputs has not been finished."
        )
        records.update_state(self._paths, **outcome._asdict(), ended=ended, store_problem=problem)
        return parts is None and uploader.store_end()  # After a hand-over, the next attempt need not wait.


def reserve_port() -> socket.socket:
    """Bind a port without listening, so that nobody else is given it, yet PyTorch can bind it."""
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def _exit_for_next_attempt(paths: RunPaths) -> None:
    """End a runner that is only storing once another has the run, which then stores it."""
    while not locks.is_held(paths.lock):
        time.sleep(0.2)
    os._exit(0)


def main() -> None:
    paths = Root(sys.argv[1]).run(sys.argv[2])
    agent = Wire(StandardStreams())
    is_new = not os.path.exists(paths.plan)
    ready: queue.Queue[Runner] = queue.Queue()

    def greet(wire: Wire, hello: Hello) -> None:
        runner = ready.get()  # A quicker node may call before this one has its plan.
        ready.put(runner)
        runner.greet(wire, hello)

    try:
        opening, found = agent.receive(Opening), agent.receive(Interpreter)
        processes.set_limits(found.limits or {})
        if not (lock := locks.acquire(paths.lock, 1)):
            raise NodeError(f"run {paths.id} is still going.")
        if opening.is_batch:
            locks.sign(lock)
        carry_ballast(f"{paths.root.ballast}.runner")  # Its own, for an agent may have used the other.
        if not is_new:
            wait_until(lambda: not locks.is_held(paths.root.storing_lock(paths.id)), 5)
            processes.kill_run(paths.folder)  # What a runner that was killed outright has left behind.
        elif opening.project:
            workspace.create(paths, opening.project)
        master = reserve_port()
        agent.send(Reply(Ports(listen(opening.address, opening.token, greet), master.getsockname()[1])))
        start = agent.receive(Start)
        if sys.platform != "linux":
            master.close()  # Elsewhere a second bind would fail.
        discard(paths.stop)
        plan = build_plan(start.attempt, start.node_rank, start.node)
        PLAN.write(paths.plan, plan)
        records.begin(paths, plan.about)
        runner = Runner(paths, plan, steps := Steps(paths, plan, start.node, found.env, start.secrets))
    except Exception as error:
        if is_new:
            shutil.rmtree(paths.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            agent.send(Reply(error=explain(error)))
        return
    with contextlib.suppress(OSError):
        agent.send(Reply())
    processes.adopt_orphans()
    steps.signals.listen()
    ready.put(runner)
    with lock:
        is_stored, uploader, storing = runner.run(), steps.uploader, paths.root.storing_lock(paths.id)
        # Taken before the run's own lock is let go, so that the guard never sees the node as idle.
        busy = None if is_stored else locks.acquire(storing, 0)
        discard(paths.stop, paths.lock)
    if uploader and not is_stored:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_exit_for_next_attempt, args=(paths,), daemon=True).start()
        uploader.keep_trying()
    if busy:
        discard(storing)
