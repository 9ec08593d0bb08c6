"""Sends a node's record and log to the store now and then, and at the end whatever the store still lacks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import random
import sys
import threading
import time
from typing import Callable

from ec2ddp.core import entry
from ec2ddp.core.files import locks
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc.server import Caller, explain
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.core.store.connect import open_store
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.runs import records
from ec2ddp.node.saves import manifests
from ec2ddp.node.saves.stored_copy import store_code, store_log, store_record

RETRY_S = 5
# Where the node's disk outlasts it, the store is only a convenience, and is not tried for ever.
DURABLE_TRIES = 20
# A short job on such a node is copied once, at its end.
DURABLE_DELAY_S = 5


class Uploader:
    def __init__(self, paths: RunPaths, plan: Plan, note: Callable[[str], None]) -> None:
        self._paths, self._plan, self._note = paths, plan, note
        self._store: Store | None = None
        self._problem: str | None = None
        self._ending = threading.Event()
        # How long the latest copy took.
        self.took_s = 0.0

    @property
    def is_awaited(self) -> bool:
        """Whether the store may soon hold the only copy."""
        return self._plan.ephemeral or bool(self._plan.store and self._plan.store.url)

    def start(self) -> None:
        def loop() -> None:
            pause_s = 0.0 if self.is_awaited else DURABLE_DELAY_S
            # Spread out, or many nodes at once would overrun the door's sshd.
            while not self._ending.wait(pause_s * random.uniform(0.7, 1)):
                every_s = self._plan.job.mirror_every_s
                pause_s = every_s if self.copy(final=False) else min(every_s, 3 * RETRY_S)

        threading.Thread(target=loop, daemon=True).start()

    def copy(self, final: bool) -> bool:
        paths, plan, began = self._paths, self._plan, time.monotonic()
        if final:
            self._ending.set()
        assert plan.store
        try:
            store = self._store = self._store or open_store(plan.store, paths.root)
            # An earlier copy may take long yet, and the store should know of the end before that.
            announce = functools.partial(store_record, store, paths, plan) if final else None
            with locks.acquire(f"{paths.folder}/copy.lock", math.inf, announce) or contextlib.nullcontext():
                self._copy_to(store, final)
            problem, self.took_s = None, time.monotonic() - began
        except (Ec2ddpError, OSError) as error:
            problem = explain(error)
        if problem and problem != self._problem:
            self._note(f"warning: this run is not all in the store, which is tried again: {problem}")
        if problem or self._problem or final:
            with contextlib.suppress(OSError):
                records.update_state(paths, store_problem=problem and f"{plan.node}: {problem}")
        self._problem = problem
        return not problem

    def _copy_to(self, store: Store, final: bool) -> None:
        paths, plan = self._paths, self._plan
        is_over = store_record(store, paths, plan)  # First, so that a copy which is cut short says so.
        store_log(store, paths, plan)
        if plan.node_rank == 0:
            store_code(store, paths, plan)
        # The head commits saves while the run goes on. It may have failed to, or the store may be a new one.
        saves = manifests.read_saves(LocalFolder(paths.root.path), paths.id) if final else []
        for save in reversed(manifests.worth_keeping(saves, is_over=True)):
            try:
                manifests.store_part(store, save, plan.node_rank, paths, is_last=True)
            finally:
                if manifests.commit(store, save) and save in manifests.to_start_from(saves)[:1]:
                    records.note_save(paths, save.count, save.saved_at)
        if is_over:
            store_record(store, paths, plan, is_complete=True)

    def finish(self) -> None:
        """Repeat the last copy until it works. The node counts as busy meanwhile."""
        tries = itertools.count() if self.is_awaited else range(DURABLE_TRIES)
        for _ in tries:
            is_taken_over = locks.is_held(self._paths.lock)  # By a new attempt of the run.
            if is_taken_over or not os.path.exists(self._paths.plan) or self.copy(final=True):
                return
            time.sleep(RETRY_S * random.uniform(0.5, 1))


def copy_again(caller: Caller) -> None:
    """Copy all of this node's runs to a new door, whose disk is empty."""
    entry.in_background("runner.uploader", caller.root.path)


def main() -> None:
    root = Root(sys.argv[1])
    with locks.acquire(root.storing_lock("all"), 0) or contextlib.nullcontext():
        for run in records.describe_all(root):
            plan = PLAN.read_cache(root.run(run.id).plan)
            if plan and plan.store and plan.store.host != plan.node:
                Uploader(root.run(run.id), plan, lambda _: None).finish()
