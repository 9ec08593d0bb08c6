"""The detached process that carries out one node's plan, and so lets a run outlive the laptop.

It starts in two steps over its standard streams: it prepares the run's folder and reports its ports,
then waits for the plan. If the laptop goes away between the two, nothing has been started.
"""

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
from typing import Any, Callable

from . import checkpoints, coordinator, files, locks, processes, records, serving, workspace
from .logbook import Logbook
from .paths import Root, RunPaths
from .plan import Plan, plan_from_record
from .wire import NodeError, Wire, dial, listen
from .workload import Workload

CONNECT_WAIT_S = 6
# The kernel acknowledges even when a node is too busy to answer, so only a vanished one exceeds this.
UNACKNOWLEDGED_MS = 5000


class Runner:
    def __init__(self, paths: RunPaths, plan: Plan, env: dict[str, str], secrets: dict[str, str]) -> None:
        self._paths, self._plan = paths, plan
        self._base_env = {**env, **plan.env, **secrets, "EC2DDP_RUN_ID": paths.id}
        self._logbook = Logbook(paths.log, plan.node, secrets.values())
        self._workload = Workload(paths, plan, self._logbook)
        self._keeper = None
        if plan.checkpoint:
            self._keeper = checkpoints.Keeper(paths, plan.checkpoint, self._logbook, len(plan.peers) == 1)
        self._coordinator = coordinator.Coordinator(paths, plan) if plan.node_rank == 0 else None
        self._orders: queue.Queue[dict[str, Any]] = queue.Queue()
        self._launched = False
        self._mirror = None
        if plan.mirror_to:
            from .mirror import Mirror

            self._mirror = Mirror(paths, plan, self._keeper, self._logbook)

    def greet(self, wire: Wire, hello: dict[str, Any]) -> None:
        """Serve another node of this run."""
        if hello["purpose"] == "join" and self._coordinator:
            _expect_acknowledgements(wire.stream)
            self._coordinator.attend(hello["node"], wire)
        elif hello["purpose"] == "mpi":
            self._workload.start_mpi_daemon(wire.receive_message()["command"])
            wire.send({})
        else:
            serving.serve(wire, self._paths.root, serving.FILE_OPERATIONS)

    def run(self) -> None:
        if self._coordinator:
            self._coordinator.start()
        if self._mirror:
            self._mirror.start()
        try:
            outcome = self._follow_head()
        except NodeError as error:
            outcome = coordinator.failed(None, str(error))
        self._workload.halt(coordinator.FAILURE_GRACE_S)
        if self._keeper:
            self._keeper.finish(outcome["state"] == "succeeded", keep_copy=bool(self._mirror))
        records.update_state(self._paths, **outcome, ended=time.time())
        if self._mirror:
            self._mirror.copy()

    def _follow_head(self) -> coordinator.Outcome:
        head = self._connect(0, "join")
        _expect_acknowledgements(head.stream)
        for loop in (self._listen, self._beat):
            threading.Thread(target=loop, args=(head,), daemon=True).start()
        while True:
            order = self._orders.get()
            step = order.pop("step")
            if step == "finish":
                outcome: coordinator.Outcome = order["outcome"]
                return outcome
            # Any other step is carried out by the method of its name.
            if step == "note":
                if self._coordinator:
                    self._logbook.note(order["text"])
            elif step in ("halt", "roll_back"):
                self._answer(head, step, getattr(self, f"_{step}"), order)
            else:
                # In a thread, so that a `halt` can cut it short.
                work = getattr(self, f"_{step}")
                threading.Thread(target=self._answer, args=(head, step, work, order), daemon=True).start()

    def _listen(self, head: Wire) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._orders.put(head.receive_message())
        name = self._plan.peers[0].name
        self._orders.put({"step": "finish", "outcome": coordinator.interrupted(f"{name} was lost", name)})

    def _beat(self, head: Wire) -> None:
        told = False
        with contextlib.suppress(OSError):
            while True:
                quiet_s = time.monotonic() - self._logbook.last_output if self._launched else 0
                head.send({"event": "beat", "quiet_s": quiet_s})
                if not told and (why := files.read_json(self._paths.stop)):
                    head.send({"event": "stop", "why": why})
                    told = True
                time.sleep(coordinator.BEAT_S)

    def _answer(self, head: Wire, step: str, work: Callable[..., Any], arguments: dict[str, Any]) -> None:
        order = arguments.pop("order")
        try:
            answer = {"result": work(**arguments)}
        except Exception as error:
            answer = {
                "error": self._logbook.redact(os.fsencode(serving.explain(error))).decode(errors="replace")
            }
        with contextlib.suppress(OSError):
            head.send({"event": step, "order": order, **answer})

    def _connect(self, node_rank: int, purpose: str) -> Wire:
        peer = self._plan.peers[node_rank]
        hello = {"token": self._plan.token, "purpose": purpose, "node": self._plan.node}
        try:
            return dial(peer.address, peer.port, hello, CONNECT_WAIT_S)
        except OSError:
            raise NodeError(coordinator.blocked(self._plan.node, peer.address, peer.name)) from None

    def _check(self) -> None:
        """Every node has reached the head. Reaching the next one shows that each takes connections too."""
        self._connect((self._plan.node_rank + 1) % len(self._plan.peers), "files").close()

    def _prepare(self) -> None:
        started = records.read_state(self._paths).get("started") or time.time()
        records.update_state(self._paths, state="running", started=started)
        env = self._base_env
        if self._plan.data or self._plan.setup:
            from . import setup

            env = setup.prepare(self._paths, self._plan, env, self._workload, self._logbook)
        workspace.link_inputs(self._paths, self._paths.root.data)
        if not records.read_state(self._paths).get("linked"):
            records.update_state(self._paths, linked=time.time())
        self._workload.env = env

    def _survey(self) -> checkpoints.Survey:
        self._workload.reset()
        return self._keeper.survey() if self._keeper else {}

    def _sync(self, pulls: dict[str, dict[str, files.Listing]]) -> None:
        assert self._keeper
        for rank, peer in enumerate(self._plan.peers):
            if wanted := pulls.get(self._plan.node, {}).get(peer.name):
                self._logbook.note(f"copying {self._plan.checkpoint} from {peer.name}")
                with contextlib.closing(self._connect(rank, "files")) as wire:
                    self._keeper.pull(wire, wanted)

    def _launch(self, has_checkpoint: bool) -> bool:
        if self._keeper:
            self._keeper.watch(True)
        self._logbook.last_output = time.monotonic()
        self._launched = True
        return self._workload.launch(has_checkpoint)

    def _halt(self, grace_s: float) -> dict[str, Any]:
        self._launched = False
        reports, torn_age_ns = self._workload.halt(grace_s), None
        if self._keeper:
            self._keeper.watch(False)
            torn_age_ns = self._keeper.torn_age_ns()
        saved = self._plan.checkpoint and os.path.exists(self._paths.checkpoint(self._plan.checkpoint))
        return {"reports": reports, "torn_age_ns": torn_age_ns, "saved": bool(saved)}

    def _roll_back(self, torn_age_ns: int) -> None:
        assert self._keeper
        self._keeper.roll_back(torn_age_ns)


def _expect_acknowledgements(connection: Any) -> None:
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_MS)


def reserve_port() -> socket.socket:
    """Bound but not listening: the kernel gives the port to nobody else, yet PyTorch can still bind it."""
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def main() -> None:
    paths = Root(sys.argv[1]).run(sys.argv[2])
    agent = Wire(serving.StandardStreams())
    is_new = not os.path.exists(paths.plan)
    ready: queue.Queue[Runner] = queue.Queue()

    def greet(wire: Wire, hello: dict[str, Any]) -> None:
        runner = ready.get()  # A quicker node may call before this one has its plan.
        ready.put(runner)
        runner.greet(wire, hello)

    try:
        request = agent.receive_message()
        lock = locks.acquire(paths.lock, 1)
        if not lock:
            raise NodeError(f"run {paths.id} is still going.")
        files.carry_ballast(paths.root.ballast)
        if not is_new:
            processes.kill_run(paths.folder)  # What a runner that was killed outright has left behind.
        elif request["project"]:
            workspace.create(paths, request["project"], request["inherit"], request["checkpoint"])
        port = listen(request["address"], request["token"], greet)
        master = reserve_port()
        agent.send({"result": {"port": port, "master_port": master.getsockname()[1]}})
        order = agent.receive_message()
        if sys.platform != "linux":
            master.close()  # Elsewhere a second bind would fail.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(paths.stop)
        files.write_json(paths.plan, order["plan"])
        records.begin(paths, queued=bool(order["plan"]["after"]))
        runner = Runner(paths, plan_from_record(order["plan"]), request["env"], order["secrets"])
    except Exception as error:
        if is_new:
            shutil.rmtree(paths.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            agent.send({"error": serving.explain(error)})
        return
    with contextlib.suppress(OSError):
        agent.send({})
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: files.write_json(paths.stop, "shutdown"))
    ready.put(runner)
    runner.run()
    for path in (paths.stop, paths.lock):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
