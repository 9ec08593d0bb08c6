"""What a batch script runs: it starts an attempt on the job's nodes, as a laptop would, and stays with it."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Dict

from ec2ddp.core import interrupts, parallel
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import read_json, write_json
from ec2ddp.core.rpc.client import NodeClient, begin_call
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import RunInfo, StopReason, summary
from ec2ddp.core.run.job import WEBHOOK
from ec2ddp.core.run.outcomes import Gap, stopped
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node import attempts
from ec2ddp.node.agent import run_calls
from ec2ddp.node.attempts import AttemptChanges
from ec2ddp.node.batch import layout
from ec2ddp.node.batch.agent import enter_work, stop_run, warn_ranks
from ec2ddp.node.batch.run_folder import BATCH_SPEC, BatchSpec, Notes, RunFolder
from ec2ddp.node.batch.start_agents import JobNodes, start_agents
from ec2ddp.node.batch.walltime import Walltime
from ec2ddp.node.notify import Notifier
from ec2ddp.node.runner.signals import WARNINGS
from ec2ddp.node.runs import records

STRAGGLER_S = 10
# After the scheduler's SIGTERM, the job must be queued again before its SIGKILL.
LAST_CHANCE_S = 5
_REASONS: dict[object, StopReason] = {signal.SIGINT: "user", "walltime": "walltime"}


class Head:
    def __init__(self, folder: RunFolder, spec: BatchSpec) -> None:
        assert spec.about.batch
        is_slurm = spec.about.batch.scheduler == "slurm"
        self._job_id = os.environ.get("SLURM_JOB_ID" if is_slurm else "PBS_JOBID")
        self._folder, self._spec = folder, spec
        self._walltime = Walltime(is_slurm, str(self._job_id), spec.walltime_s)
        self._notifier = Notifier(spec.about.cluster, {})
        self._secrets: dict[str, str] = {}
        # Signals, "walltime", and "ended".
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._is_out_of_time = self._is_terminated = self._is_requeued = False

    def run(self) -> int:
        interrupts.handle((signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *WARNINGS), self._take)
        folder, run = self._folder, self._spec.about
        if os.path.exists(folder.stopped):
            return 1
        try:
            write_json(folder.notes, Notes(self._job_id))
            self._take_secrets()
            if run.batch and run.batch.scheduler != "slurm":  # PBS replaces job.out as each attempt ends.
                folder.keep_output()
            if self._job_id:
                parallel.background(self._walltime.watch, lambda: self._events.put("walltime"), self._save_s)
            with start_agents(folder, self._spec, self._job_id) as nodes:
                run = self._attend(nodes, self._begin(nodes.client))
        except (Ec2ddpError, OSError) as error:
            if self._is_terminated:  # As while an image is unpacked.
                run = lifecycle.ended(run, "interrupted", stopped("node0", "scheduler").reason, "scheduler")
            else:
                run = lifecycle.ended(run, "failed", explain(error))
                with contextlib.suppress(OSError):
                    write_json(folder.notes, Notes(self._job_id, run.reason))
        if not (run.state == "interrupted" and self._spec.is_restartable):
            discard(folder.secrets)
        self._notifier.say(summary(run))
        self._notifier.post(summary(run), self._secrets.get(WEBHOOK))
        if run.state == "interrupted":
            self._go_on_later(run)
        self._notifier.finish()
        return run.exit_code or 0

    def _take(self, number: int, frame: object) -> None:
        self._is_terminated |= number == signal.SIGTERM
        self._events.put(number)

    def _save_s(self) -> float:
        return records.read_state(self._folder.node(0)).get("save_seconds") or 0

    def _take_secrets(self) -> None:
        """Read the job's secrets from its folder or, if it was submitted by hand, the environment."""
        job, filed = self._spec.job, read_json(self._folder.secrets, Dict[str, str]) or {}
        for name in (*job.secret, WEBHOOK) if job.notify else job.secret:
            given = os.environ.pop(name, "")
            if not (value := filed.get(name) or given):
                raise NodeError(f"{name} is a secret that this job was not given.")
            self._secrets[name] = value

    def _begin(self, client: NodeClient) -> dict[str, int]:
        """Start the attempt that is due, and return where the nodes' logs stood."""
        folder, spec, now = self._folder, self._spec, time.time()
        discard(*(folder.node(rank).lock for rank in range(spec.about.nodes)))  # Of a job that was killed.
        changes = read_json(folder.resume_file, AttemptChanges)
        if not (last := records.describe(folder.node(0))):
            layout.lay_out(folder, spec)
        client.each(spec.about.node_names, lambda name: client.call(name, enter_work, folder.id))
        if last:
            by_itself = spec.is_restartable and last.state == "interrupted" and not changes
            if by_itself and lifecycle.what_next(last) == "give_up":
                raise NodeError(lifecycle.why_given_up(last))
            changes = changes or AttemptChanges(gap=Gap(last.ended or now, now) if by_itself else None)
            offsets = attempts.next_attempt(
                client, last, changes, lambda _: self._secrets, self._notifier
            ).offsets
        else:
            offsets = self._begin_first(client, changes)
        discard(folder.resume_file)
        return offsets

    def _begin_first(self, client: NodeClient, changes: AttemptChanges | None) -> dict[str, int]:
        folder, spec = self._folder, self._spec
        args = spec.job.args if not changes or changes.args is None else tuple(changes.args)
        # By hand it runs in the project itself, where nothing is deleted.
        job = replace(spec.job, args=args, fresh=spec.job.fresh and not os.path.islink(folder.work))
        about = replace(spec.about, args=list(args), created=time.time())
        nodes = attempts.checked_nodes(client, about.node_names, job, self._notifier)
        attempt = attempts.describe_attempt(client.roster, about, job)
        attempt = replace(attempt, origin=layout.take_origin(folder, spec))
        attempts.first_attempt(client, attempt, nodes, self._secrets)
        return dict.fromkeys(nodes, 0)

    def _attend(self, nodes: JobNodes, offsets: dict[str, int]) -> RunInfo:
        run_id = self._folder.id

        def read(name: str) -> RunInfo | None:
            with nodes.readers.talking(name) as wire:
                return begin_call(wire, run_calls.read_log, run_id, offsets[name], True).result(_show)

        readers: list[Future[RunInfo | None]] = [parallel.background(read, name) for name in offsets]
        for reader in readers:  # The others soon end too, but for one whose node is gone.
            reader.add_done_callback(lambda _: self._events.put("ended"))
        while (event := self._events.get()) != "ended":
            if isinstance(event, int) and event in WARNINGS:
                parallel.attempt_each(
                    lambda name: nodes.client.call(name, warn_ranks, run_id, event), offsets
                )
                continue
            with contextlib.suppress(Ec2ddpError):
                nodes.client.call("node0", stop_run, run_id, _REASONS.get(event, "scheduler"))
            if self._is_out_of_time and event == signal.SIGTERM and wait(readers, LAST_CHANCE_S).not_done:
                run = records.describe(self._folder.node(0)) or self._spec.about
                self._go_on_later(
                    lifecycle.ended(run, "interrupted", stopped("node0", "walltime").reason, "walltime")
                )
            self._is_out_of_time |= event == "walltime"
        done = wait(readers, STRAGGLER_S).done
        reports = [one.result() for one in readers if one in done and not one.exception()]
        lost = lifecycle.ended(self._spec.about, "interrupted", "its nodes were lost", "lost")
        return lifecycle.reconcile([*filter(None, reports)] or [lost])

    def _go_on_later(self, run: RunInfo) -> None:
        if not self._spec.requeue or self._is_requeued or os.path.exists(self._folder.stopped):
            return
        if not self._walltime.may_go_on(self._is_out_of_time or bool(run.lost), self._is_terminated):
            return
        self._is_requeued = True
        try:
            if lifecycle.what_next(run) == "give_up":
                raise NodeError(lifecycle.why_given_up(run))
            write_json(self._folder.notes, Notes(self._walltime.requeue(self._folder), is_next=True))
        except NodeError as error:
            write_json(self._folder.notes, Notes(self._job_id, str(error)))
            discard(self._folder.secrets)


def _show(lines: bytes) -> None:
    with contextlib.suppress(OSError):  # A closed terminal or a full disk must not end the run.
        sys.stdout.buffer.write(lines)
        sys.stdout.flush()


def main() -> None:
    path, activation = sys.argv[1:]
    spec = BATCH_SPEC.loads(sys.stdin.read(), "The job in the batch script")
    job = replace(spec.job, activate=activation or None)
    sys.exit(Head(RunFolder(path), replace(spec, job=job)).run())
