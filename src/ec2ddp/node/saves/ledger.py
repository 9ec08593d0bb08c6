"""The head's list of a run's saves: it has all nodes agree on each, and commits them in the background."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import replace
from typing import Callable, Sequence, TypeVar

from ec2ddp.core import parallel
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.plan import Plan
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.runs import records
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves import manifests, run_index, stored_copy
from ec2ddp.node.saves.keeper import Keeper
from ec2ddp.node.saves.manifests import Save, blobs_of, to_start_from, worth_keeping

RETRY_S = 3

Result = TypeVar("Result")


class Ledger:
    def __init__(
        self, paths: RunPaths, plan: Plan, keepers: list[Keeper], links: Links, note: Callable[[str], None]
    ) -> None:
        self.paths, self.plan, self.keepers, self.links, self.note = paths, plan, keepers, links, note
        # The saves that the nodes hold, those that are committed, and those on their way. Newest first.
        self.agreed: list[Save] = []
        self.committed: list[Save] = []
        self._sending: list[Save] = []
        self.number = 0
        # How long the latest commit took.
        self.took_s = 0.0
        self.problem: str | None = None
        self._listing, self.committing, self._due = threading.Lock(), threading.Lock(), threading.Event()
        self._is_closed = self.is_left_to_nodes = False
        self._told: set[str] = set()
        # For each node that is leaving, the one that has its part.
        self._heirs: dict[int, int] = {}
        threading.Thread(target=self._keep_committing, daemon=True).start()

    def note_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self.note(text)

    def warn_of_risk(self, topic: str, risk: str) -> None:
        """Say once, in the log and in the run's record, what work is not protected."""
        if topic not in self._told:
            self.note_once(topic, f"warning: {risk}")
            records.update_state(self.paths, risk=risk)

    def each(self, work: Callable[[int, Keeper], Result]) -> list[Result]:
        """Call every node's keeper, with its rank."""
        if len(self.keepers) == 1:
            return [work(0, self.keepers[0])]
        return parallel.each(lambda pair: work(*pair), enumerate(self.keepers))

    def add(self, save: Save, taken: Sequence[list[str]] = (), deleted: Sequence[str] = ()) -> Save:
        """Number a new save, and have the nodes record it."""
        self.number += 1
        save = replace(save, number=self.number)
        self.agree([save, *self.agreed], taken, deleted)
        return save

    def agree(self, saves: list[Save], taken: Sequence[list[str]] = (), deleted: Sequence[str] = ()) -> None:
        """Make these the run's saves. The nodes are told of those that are new to them."""
        with self._listing:
            known, saves = {save.number for save in self.agreed}, worth_keeping(saves, self._is_closed)
            kept = [save.number for save in saves]
            kept += [save.number for save in (*self._sending, *to_start_from(self.committed)[:1])]
            for save in (save for save in reversed(saves) if save.number not in known):
                self._tell(save, kept, taken, list(deleted))
            self.agreed = saves
        self._due.set()

    def _tell(self, save: Save, kept: list[int], taken: Sequence[list[str]], deleted: list[str]) -> None:
        self.each(lambda rank, keeper: keeper.agree(save, kept, taken[rank] if taken else None, deleted))

    def _keep_committing(self) -> None:
        # Also now and then, for the store may be a new one.
        while not self._is_closed:
            self._due.wait(RETRY_S if self.problem else self.plan.job.mirror_every_s)
            self._due.clear()
            with self.committing:
                if not self._is_closed:
                    self._commit()

    def flush(self, has_succeeded: bool = False) -> None:
        """Commit what is not yet. After a success, one save is enough."""
        with self.committing:
            self._is_closed |= has_succeeded
            self.agreed = worth_keeping(self.agreed, has_succeeded)
            if self.problem or self.agreed != self.committed:
                self._commit(is_last=has_succeeded)
            if has_succeeded and self.agreed and not self.problem:
                kept = [save.number for save in self.agreed]
                self.each(lambda _, keeper: keeper.prune(kept))

    def hand_over(self, leaving: Sequence[int]) -> bool:
        """Give nodes that stay the `leaving` ones' parts of the best save. False if that cannot be done."""
        staying, best = [n for n in range(len(self.keepers)) if n not in leaving], to_start_from(self.agreed)
        if not (leaving and staying and best and self.plan.keeps_saves_in_store):
            return False
        self._heirs = {rank: staying[index % len(staying)] for index, rank in enumerate(sorted(leaving))}
        try:
            parallel.each(
                lambda rank: self.keepers[rank].hand_over(best[0].number, self._heirs[rank]), leaving
            )
        except (Ec2ddpError, OSError) as error:
            self.note(f"warning: the other nodes could not take the save: {explain(error)}")
            return False
        return True

    def leave_to_nodes(self, patience_s: float) -> bool:
        """After a hand-over, let the nodes that stay see to a store that takes longer than this."""
        if parallel.wait_until(lambda: self.committed[:1] == self.agreed[:1], patience_s):
            return False
        self._is_closed = self.is_left_to_nodes = True
        self.note("the nodes that stay hold the last save, and the store gets it from them")

        def tell(rank: int, keeper: Keeper) -> None:
            inherited = [one for one, heir in self._heirs.items() if heir == rank]
            keeper.take_charge([] if rank in self._heirs else [rank, *inherited], self.agreed[0].number)

        self.each(tell)
        return True

    def close(self) -> None:
        self._is_closed = True

    def _commit(self, is_last: bool = False) -> None:
        with self._listing:
            self._sending = saves = worth_keeping(self.agreed, is_over=True)
        if not saves:
            return
        began, best, problem = time.monotonic(), next(iter(to_start_from(saves)), None), None
        try:
            store = self.links.cluster_store() if self.plan.keeps_saves_in_store else None
            if store and (other := run_index.rival(store, self.plan)):
                raise NodeError(f"cluster {other} has taken the run over.")
            if store and self.problem and self.committed:  # It may be full, and one save is enough.
                manifests.collect(store, self.paths.id, [*to_start_from(self.committed)[:1], *saves])
            if store:
                stored_copy.store_code(store, self.paths, self.plan)
            for save in reversed(saves):
                left_out = self.each(lambda _, keeper: keeper.store(save.number, is_last))  # noqa: B023
                problem = next(filter(None, left_out), None)
                if store and not manifests.commit(store, save):
                    raise NodeError("a file of it has not arrived.")
            older = [] if is_last else [save for save in self.committed if save.number < saves[0].number]
            self.committed = worth_keeping(sorted([*saves, *older], key=lambda save: -save.number), is_last)
            size = sum(blobs_of(file for save in self.committed for file in save.files).values())
            if best:
                self.each(lambda _, keeper: keeper.record(best.count, best.saved_at))
            records.update_state(self.paths, stored_bytes=size)
            if store:
                stored_copy.store_record(store, self.paths, self.plan)
                manifests.collect(store, self.paths.id, self.committed)
            self.took_s = time.monotonic() - began
        except (Ec2ddpError, OSError) as error:
            what = f"save {best.count}" if best and best.count else "its output"
            problem = f"{what} is only on the nodes that wrote it: {explain(error)}"
        self._sending = []
        if problem and not self.problem:
            self.note(f"warning: this run is not all in the store, which is tried again: {problem}")
        if problem or self.problem:
            with contextlib.suppress(OSError):
                records.update_state(self.paths, store_problem=problem)
        self.problem = problem
