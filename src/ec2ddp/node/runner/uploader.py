"""Sends a node's record and log to the store now and then, and at the end whatever the store still lacks."""

from __future__ import annotations

import contextlib
import math
import os
import random
import sys
import threading
import time
from typing import Callable

from ec2ddp.core import entry
from ec2ddp.core.files import locks
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc.server import Caller, explain
from ec2ddp.core.run.outcomes import Outcome
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.core.store.connect import open_store
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import Store, blobs_key
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.runs import records
from ec2ddp.node.saves import manifests, run_index
from ec2ddp.node.saves.manifests import blobs_of
from ec2ddp.node.saves.places import ASIDE
from ec2ddp.node.saves.stored_copy import store_code, store_log, store_record

RETRY_S = 5
# A run whose job has ended well waits this long for a store that is out of reach, or this often for room.
STORE_WAIT_S, ROOM_TRIES = 180, 3
# A node that cannot store then stays up for this long if its disk would end with it, or else a little.
EPHEMERAL_HOLD_S, DURABLE_HOLD_S = 1800, 60
# A short job on a node whose disk outlasts it is copied once, at its end.
DURABLE_DELAY_S = 5


class Uploader:
    def __init__(self, paths: RunPaths, plan: Plan, note: Callable[[str], None]) -> None:
        self._paths, self._plan, self._note = paths, plan, note
        self._store: Store | None = None
        self._ending, self._is_reachable = threading.Event(), False
        self.problem: str | None = None
        # The other cluster that has taken the run over, after which nothing more is sent.
        self.rival: str | None = None
        # How long the latest copy took.
        self.took_s = 0.0

    def start(self) -> None:
        plan = self._plan

        def loop() -> None:
            pause_s = 0.0 if plan.ephemeral or (plan.store and plan.store.url) else DURABLE_DELAY_S
            # Spread out, or many nodes at once would overrun the door's sshd.
            while not self._ending.wait(pause_s * random.uniform(0.7, 1)):
                every_s = plan.job.mirror_every_s
                pause_s = every_s if self._try(self._copy_record) else min(every_s, 3 * RETRY_S)

        threading.Thread(target=loop, daemon=True).start()

    def check_claim(self) -> None:
        if self._plan.store and self._plan.store.url and not self._try(lambda _: None) and self.rival:
            raise NodeError(str(self.problem))

    def _try(self, copy: Callable[[Store], None]) -> bool:
        paths, plan, began = self._paths, self._plan, time.monotonic()
        assert plan.store
        try:
            store = self._store = self._store or open_store(plan.store, paths.root)
            with locks.acquire(f"{paths.folder}/copy.lock", math.inf) or contextlib.nullcontext():
                if other := self.rival or run_index.rival(store, plan):
                    self.rival = other
                    raise NodeError(f"cluster {other} has taken the run over.")
                copy(store)
            problem, self.took_s = None, time.monotonic() - began
        except (Ec2ddpError, OSError) as error:
            problem = f"{plan.node}: {explain(error)}"
        if problem and problem != self.problem:
            self._note(f"warning: this run is not all in the store, which is tried again: {problem}")
        if problem or self.problem:
            with contextlib.suppress(OSError):
                records.update_state(paths, store_problem=problem)
        self.problem = problem
        return not problem

    def _copy_record(self, store: Store) -> None:
        if not self._ending.is_set():
            store_record(store, self._paths, self._plan)
        store_log(store, self._paths, self._plan)
        if self._plan.node_rank == 0:
            store_code(store, self._paths, self._plan)

    def _copy_files(self, store: Store) -> None:
        """Send this node's log and its part of the last save. The head may have failed to."""
        paths, plan, self._is_reachable = self._paths, self._plan, False
        store.room()
        self._is_reachable = not (plan.store and plan.store.url)
        self._copy_record(store)
        saves = manifests.read_saves(LocalFolder(paths.root.path), paths.id)
        for save in reversed(manifests.worth_keeping(saves, is_over=True)):
            try:
                with manifests.storing:
                    for rank in records.read_state(paths).get("parts") or [plan.node_rank]:
                        manifests.store_part(store, save, rank, paths, is_last=True)
            finally:
                if manifests.commit(store, save) and save in manifests.to_start_from(saves)[:1]:
                    records.note_save(paths, save.count, save.saved_at)

    def store_files(self, is_hurried: Callable[[], object]) -> str | None:
        """Store all of a job that has ended well, and return why that could not be done."""
        give_up_at, refusals = time.monotonic() + STORE_WAIT_S, 0
        while not self._try(self._copy_files):
            refusals += self._is_reachable
            is_hopeless = self.rival or refusals >= ROOM_TRIES or time.monotonic() > give_up_at
            if is_hopeless or wait_until(is_hurried, 1 if self._is_reachable else RETRY_S, 0.2):
                break
        return self.problem

    def store_record(self) -> None:
        """Store all but the files of a run that has ended."""

        def copy(store: Store) -> None:
            store_log(store, self._paths, self._plan)
            store_record(store, self._paths, self._plan)

        self._ending.set()
        self._try(copy)

    def store_end(self, **ending: object) -> bool:
        """Store the run as it has ended. The store learns of a success before this node's own record."""
        paths, plan = self._paths, self._plan
        self._ending.set()

        def copy(store: Store) -> None:
            final = dict(ending)
            if not final:  # First, so that a copy which is cut short says so.
                store_record(store, paths, plan)
            try:
                self._copy_record(store) if final else self._copy_files(store)
            except NodeError as error:
                with contextlib.suppress(NodeError):
                    store_record(store, paths, plan, store_problem=f"{plan.node}: {error}")
                raise
            if records.read_state(paths).get("cause") == "store":
                _require_all(store, paths)
                final = Outcome("succeeded", 0)._asdict()
            final.update(stored=True, store_problem=None)
            store_record(store, paths, plan, **final)
            records.update_state(paths, **final)

        return self._try(copy)

    def keep_trying(self) -> None:
        """Repeat the last copy for a while. The node counts as busy meanwhile."""
        give_up_at = time.monotonic() + (EPHEMERAL_HOLD_S if self._plan.ephemeral else DURABLE_HOLD_S)
        while time.monotonic() < give_up_at and not self.rival:
            is_taken_over = locks.is_held(self._paths.lock)  # By a new attempt of the run.
            if is_taken_over or not os.path.exists(self._paths.plan) or self.store_end():
                return
            time.sleep(RETRY_S * random.uniform(0.5, 1))


def _require_all(store: Store, paths: RunPaths) -> None:
    for save in manifests.read_saves(LocalFolder(paths.root.path), paths.id)[:1]:
        wanted = blobs_of(file for file in save.files if not file.name.startswith(ASIDE))
        if wanted.keys() - store.listing(blobs_key(paths.id)).keys():
            raise NodeError("another node's part of its last save has not arrived.")


def copy_again(caller: Caller) -> None:
    """Copy all of this node's runs to a new door, whose disk is empty."""
    entry.in_background("runner.uploader", caller.root.path)


def main() -> None:
    root = Root(sys.argv[1])
    with locks.acquire(root.storing_lock("all"), 0) or contextlib.nullcontext():
        for run in records.describe_all(root):
            plan = PLAN.read_cache(root.run(run.id).plan)
            if plan and plan.store and plan.store.host != plan.node:
                Uploader(root.run(run.id), plan, lambda _: None).keep_trying()
