"""What one node does at each step of a run. The coordinator says when."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import time
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ec2ddp.core import parallel
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.client import stand_in
from ec2ddp.core.run import goodput
from ec2ddp.core.run.info import RunInfo, StopReason
from ec2ddp.core.run.job import CREDENTIALS, REGISTRY_LOGIN
from ec2ddp.core.run.outcomes import Exit, Gap
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.environment.container import Container, PulledImage, pull_image
from ec2ddp.node.machine import efa, gpu_health, guard, scratch
from ec2ddp.node.output.logbook import Logbook
from ec2ddp.node.output.stacks import Stack
from ec2ddp.node.planning.planner import NodeFacts, resuming, why_on_cpu
from ec2ddp.node.runner.activity import Activity, watching_efa
from ec2ddp.node.runner.messages import StepReport
from ec2ddp.node.runner.signals import Signals
from ec2ddp.node.runner.stopping import LONGEST_S, STOP_GRACE_S, time_to_stop_s, until_power_off_s
from ec2ddp.node.runner.workload import Workload
from ec2ddp.node.runs import records, workspace
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves.keeper import Keeper
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.places import path_of
from ec2ddp.node.saves.saver import Saver

if TYPE_CHECKING:
    from ec2ddp.node.environment.packs import Packs
    from ec2ddp.node.runner.data import RunData
    from ec2ddp.node.runner.uploader import Uploader

FAILURE_GRACE_S = 2.5
# Ranks that have lost a peer cannot save anything whole.
LOSS_GRACE_S = 0.3


class RanksFailed(Exception):
    """A process of the job has failed. Why is settled once all nodes have halted."""


class LastSave(NamedTuple):
    has_any: bool
    # What to do about a file that the failed rank lacked, and another node has.
    advice: str | None


class Steps:
    def __init__(
        self, paths: RunPaths, plan: Plan, node: NodeFacts, env: dict[str, str], secrets: dict[str, str]
    ) -> None:
        self._paths, self._plan, self._node = paths, plan, node
        self._login = secrets.get(REGISTRY_LOGIN)
        self._image: PulledImage | None = None
        own = {name: value for name, value in secrets.items() if name in plan.job.secret}
        self._host_env = {**env, **json.loads(secrets.get(CREDENTIALS, "{}"))}
        self._job_env = {**plan.env, **own, "EC2DDP_RUN_ID": paths.id}
        self.logbook = Logbook(paths.log, plan.node, list(own.values()))
        self.workload = Workload(paths, plan, self.logbook)
        self.signals = Signals(paths, plan, self.workload)
        self.links = Links(paths, plan)
        self.uploader: Uploader | None = None
        self.data: RunData | None = None
        self.packs: Packs | None = None
        if plan.setup:
            from ec2ddp.node.environment import packs

            self.packs = packs.Packs(paths, plan, self.links, node.gpus, self.logbook.note)
        self.keeper = Keeper(paths, plan, self.links, self.workload, self.logbook.note)
        self.saver = self._make_saver() if plan.node_rank == 0 else None
        self._activity = Activity(
            paths, plan, self.workload, self.logbook, self.keeper.probes, bool(node.gpus)
        )
        self._old_faults: list[str] = []
        self._needs_efa = bool(plan.cluster.get("efa") and plan.peers[1:])
        if self._needs_efa:
            self._job_env.update(efa.logging_to(paths.hooks, {**env, **plan.env}))
        if plan.store and plan.store.host != plan.node:
            from ec2ddp.node.runner import uploader

            self.uploader = uploader.Uploader(paths, plan, self.logbook.note)

    def _make_saver(self) -> Saver:
        ranks = range(1, len(self._plan.peers))
        others = [stand_in(Keeper, functools.partial(self.links.connect, rank, "keeper")) for rank in ranks]
        return Saver(Ledger(self._paths, self._plan, [self.keeper, *others], self.links, self.logbook.note))

    def quiet_s(self) -> float:
        return self._activity.quiet_s()

    def stacks(self) -> list[Stack]:
        return self._activity.stacks()

    def shell_variables(self) -> dict[str, str]:
        """What a shell in the run gets that no file has."""
        pids = " ".join(
            str(pid) for _, pid in sorted(self.workload.rank_processes(), key=lambda one: one[0] or 0)
        )
        return {**self._job_env, "EC2DDP_PIDS": pids}

    def why_to_stop(self) -> StopReason | None:
        if why := records.why_to_stop(self._paths):
            return why
        if self.uploader and self.uploader.rival:
            return "user"
        # The guard allows a run some time past the deadline. One that needs more must begin sooner.
        needed_s = STOP_GRACE_S["deadline"] + 1.5 * sum(
            one.took_s for one in (self.saver, self.uploader) if one
        )
        return "deadline" if needed_s > guard.GRACE_S and needed_s > until_power_off_s() else None

    def stop_news(self) -> StepReport | None:
        """What the coordinator must know of this node's end."""
        if not (why := self.why_to_stop()):
            return StepReport("warned") if os.path.exists(guard.ADVICE_FILE) else None
        left_s = time_to_stop_s(why, self.saver.took_s if self.saver else 0)
        return StepReport(
            "stop", why=why, left_s=left_s, is_replaced=os.path.exists(self._paths.root.replaced)
        )

    def check(self) -> list[str] | None:
        """Check the links and GPUs. Returns the faults that forbid a start, or None with no GPU."""
        plan, note = self._plan, self.logbook.note
        records.update_state(self._paths, started=plan.about.started or time.time())
        if self.uploader and self.saver:
            self.uploader.check_claim()
        # Every node has reached the head. Reaching the next one shows that each takes connections too.
        self.links.connect((plan.node_rank + 1) % len(plan.peers), "files").close()
        if why := why_on_cpu(plan.job, self._node, plan.gpus):
            note(f"warning: this node trains on its CPU: {why}")
        if not self._node.has_driver:
            return None
        if plan.gpus:
            gpu_health.await_start(note)
        self._old_faults = gpu_health.faults(plan.gpus)
        if self._old_faults and not plan.gpus:  # On a machine of the user's, they may be long mended.
            note(f"warning: {'; '.join(self._old_faults)}")
        return self._old_faults if plan.gpus else []

    def diagnose(self) -> list[str]:
        """The faults of its GPUs that have come about in this run."""
        found = gpu_health.faults(self._plan.gpus or len(self._node.gpus))
        return [fault for fault in found if fault not in self._old_faults]

    def pull(self, reference: str) -> PulledImage:
        paths = self._paths
        if scratch.ready(paths.root, self.logbook.note):
            scratch.take_in_docker(paths.root, self.logbook.note)
        self._image = pull_image(
            reference, paths, self._host_env, self._login, self.workload.run, self.logbook.note
        )
        records.update_state(paths, image=self._image.pinned)
        return self._image

    def find_data(self) -> dict[str, str]:
        from ec2ddp.node.runner.data import RunData

        scratch.ready(self._paths.root, self.logbook.note)
        self.data = RunData(self._paths, self._plan, self.links, self.logbook)
        return self.data.find({**self._host_env, **self._job_env}, self.workload.run)

    def get_data(self, keys: dict[str, str], below: int) -> None:
        assert self.data
        records.update_state(self._paths, data=keys)
        self.data.get(keys, below)

    def _lay_out_data(self) -> list[str]:
        if not self.data:
            return []
        from ec2ddp.node.environment import setup

        with setup.turn(self._paths, self.logbook):
            return self.data.lay_out()

    def prepare(self) -> None:
        paths, plan, state = self._paths, self._plan, records.read_state(self._paths)
        if scratch.ready(paths.root, self.logbook.note) and plan.cluster.get("spot"):
            scratch.stage_saves(paths)
        if plan.cluster.get("instance_type") and "TMPDIR" not in self._host_env:
            self._job_env.setdefault("TMPDIR", scratch.temporary_folder(paths.root))
        env, made = {**self._host_env, **self._job_env}, None
        views = self._lay_out_data()
        if plan.setup and self.packs:
            from ec2ddp.node.environment import setup

            try:
                env = setup.prepare(paths, plan, views, env, self.workload.run, self.logbook, self.packs)
            finally:
                self.packs.settled.set()
            made = f"{paths.root.environment(plan.setup.key)}.made"
        if not plan.uses_head_folder:
            workspace.mark_inputs(paths, workspace.link_inputs(paths, plan, paths.work, views, made))
        records.update_state(paths, linked=state.get("linked") or time.time())
        if self._image:
            self.workload.container = Container(
                paths, plan, self._image.id, self._host_env, bool(self._node.gpus)
            )
            self.keeper.look_into(self.workload.container.pid)
        self.workload.env = self._activity.hooked(self._job_env if self._image else env)

    def restore(self, stalled_s: float | None) -> str | None:
        """On the head, lay out a save on every node. Returns what `{latest}` stands for, if there is one.

        At a restart, `stalled_s` is how long the job had stood still before it was halted.
        """

        def restarted(run: RunInfo) -> RunInfo:
            halted = run.halted_at or time.time()
            gap = Gap(halted, halted, halted - (stalled_s or 0))
            return goodput.after_failure(replace(run, cause="script"), gap)

        if stalled_s is not None:
            records.account(self._paths, restarted)
            self._lay_out_data()
        self.workload.reset()
        return self.saver.restore().latest or None if self.saver else None

    def launch(self, latest: str | None) -> None:
        plan = self._plan
        if self.saver:
            self.saver.watch()
        self._activity.begin()
        records.account(self._paths, lambda run: goodput.launched(run, time.time()))
        path = latest and (path_of(self._paths, latest) if latest.startswith("/") else latest)
        planned = resuming(plan, self._node, path) if path else plan.processes
        with watching_efa(self._paths, self.logbook.note) if self._needs_efa else contextlib.nullcontext():
            has_succeeded = self.workload.launch(planned)
        if not has_succeeded:
            raise RanksFailed

    def halt(
        self, grace_s: float, why: StopReason | None = None, limit_s: float = 0, is_saved: bool = False
    ) -> list[Exit]:
        """End the job. While it writes a checkpoint, its grace is extended up to `limit_s`."""
        self._activity.is_launched, self.keeper.probes.is_frozen = False, True
        if why == "scheduler":  # A second SIGTERM could cut the ranks' save short.
            self.signals.await_own(signal.SIGTERM)
        limit, before = time.monotonic() + limit_s, (limit_s and self.workload.open_files()) or set()

        def is_writing() -> bool:
            return time.monotonic() < limit and (
                self.keeper.probes.ranks().is_writing or bool((self.workload.open_files() or before) - before)
            )

        on_signal = functools.partial(self.keeper.let_go, is_saved)
        exits = self.workload.halt(grace_s, self.signals.has_told, on_signal, is_writing)
        records.account(self._paths, lambda run: replace(run, halted_at=run.halted_at or time.time()))
        return exits

    def save(
        self, ending: str | None, blamed: str | None, tail: str | None, leaving: list[int]
    ) -> LastSave | None:
        """Take an attempt's last save, on the head. The node that is `blamed` failed with this `tail`."""
        if not self.saver:
            return None
        advice = self.saver.explain(blamed, tail) if ending and blamed and tail else None
        return LastSave(self.saver.finish(ending, blamed, leaving), advice)

    def store(self) -> str | None:
        """Store this node's part of a job that has ended well. Returns why that could not be done."""
        if self.packs and self.packs.storing:
            parallel.is_done_within(self.packs.storing, LONGEST_S)
        return self.uploader.store_files(self.why_to_stop) if self.uploader else None

    def conclude(self) -> None:
        """Store what a run that has not succeeded wrote after its last save, on the head."""
        if self.saver:
            self.saver.conclude()
