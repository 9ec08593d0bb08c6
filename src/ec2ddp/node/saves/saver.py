"""The head's part in saves: it commits each for all nodes or none, and chooses where an attempt starts."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import replace
from typing import Callable, Container, TypeVar

from ec2ddp.core import parallel
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.protocol import blobs_key
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.runs import records, stored_copy
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves import manifests
from ec2ddp.node.saves.keeper import Holdings, Keeper
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.wholeness import Whole, judge, merge

IDLE_POLL_S, BUSY_POLL_S = 0.5, 0.25
RETRY_S = 3
# A reason for having no save is logged once it has held for this long.
COMPLAIN_AFTER_S = 120

Result = TypeVar("Result")


class Saver:
    def __init__(
        self, paths: RunPaths, plan: Plan, keepers: list[Keeper], links: Links, note: Callable[[str], None]
    ) -> None:
        self._paths, self._plan, self._keepers, self._links, self._note = paths, plan, keepers, links, note
        # The newest that the nodes hold, the one before it, and the newest two that are committed.
        self._agreed: list[Save] = []
        self._committed: list[Save] = []
        self._number = 0
        self._lock, self._halted = threading.Lock(), threading.Event()
        self._is_claimed = self._was_launched = False
        self._problem: str | None = None
        # How long the latest save took, from the first look at it to its commit.
        self.took_s = 0.0

    def _each(self, work: Callable[[Keeper], Result]) -> list[Result]:
        return parallel.each(work, self._keepers) if len(self._keepers) > 1 else [work(self._keepers[0])]

    def restore(self) -> Save | None:
        """Lay out the newest save that can be had on every node, and say which it is."""
        with self._lock:
            if not self._is_claimed:
                passive = [keeper for keeper in self._keepers if keeper.claim(self._plan.token)]
                self._keepers[0].guests = passive if len(passive) == len(self._keepers) - 1 else []
            self._is_claimed, self._was_launched = True, False
            save = self._lay_out_newest(self._paths.id)
            # A checkpoint outside the run's folder is shared by all runs, so what is there now comes first.
            is_shared = (
                str(self._plan.job.checkpoint_path).startswith(("/", "~")) and not self._plan.job.needs_save
            )
            sources = [self._lay_out_origin, self._lay_out_given]
            for source in reversed(sources) if is_shared else sources:
                save = save or source()
            if not save and self._plan.job.needs_save:
                raise NodeError(f"run {self._plan.origin} has no save to start from. Leave out --from.")
            if not save:
                self._each(lambda keeper: keeper.lay_out(None))
            self._announce(save)
            if save and (save.run != self._paths.id or not save.number):
                self._agree(self._as_own(save), [])
            return save

    def _lay_out_origin(self) -> Save | None:
        return self._lay_out_newest(self._plan.origin) if self._plan.origin else None

    def _lay_out_given(self) -> Save | None:
        return self._lay_out_newest(self._paths.id) if self._agree_on_what_is_there("given") is True else None

    def _announce(self, save: Save | None) -> None:
        name = self._plan.job.checkpoint_path
        is_restart = bool(records.read_state(self._paths).get("launched"))
        if save and save.count:
            whose = "" if save.run == self._paths.id else f" of run {save.run}"
            self._note(
                f"resuming with save {save.count}{whose}" + (f" ({save.latest})" if save.latest else "")
            )
        elif save:
            self._note(f"resuming with the {name} that this run was given")
        elif is_restart or self._plan.is_resumed or self._plan.origin:
            self._note(f"warning: there is no save of {name}, so the job starts over")
        records.update_state(self._paths, launched=True)

    def _as_own(self, save: Save) -> Save:
        size, self._number = 1 if self._keepers[0].guests else len(self._keepers), 0
        files = [
            file._replace(writer=file.writer % size)
            for file in save.files
            if file.writer < size or not file.own
        ]
        if save.is_file:
            files = [
                file._replace(name=os.path.basename(str(self._plan.job.checkpoint_path))) for file in files
            ]
        return replace(
            save,
            run=self._paths.id,
            number=0,
            count=0,
            path=str(self._plan.job.checkpoint_path),
            files=files,
            shape={},
            misses={},
            contested=[],
        )

    def _lay_out_newest(self, run_id: str) -> Save | None:
        held = self._each(lambda keeper: keeper.holdings(run_id))
        saves = {save.number: save for one in held for save in one.saves}
        stored: list[Save] = []
        in_store: Container[str] = ()
        # A run that has never been launched has nothing there, and need not wait for the store.
        if self._plan.keeps_saves_in_store and (
            self._plan.is_resumed or self._plan.job.needs_save or self._committed or run_id != self._paths.id
        ):
            try:
                store = self._links.cluster_store()
                stored = manifests.read_saves(store, run_id, self._note)
                in_store = store.listing(blobs_key(run_id))
            except (Ec2ddpError, OSError) as error:
                if not saves or not saves[max(saves)].blobs.keys() <= {b for one in held for b in one.blobs}:
                    raise NodeError(
                        f"the store may hold a save, but cannot be read: {explain(error)}"
                    ) from None
                self._note(f"warning: the nodes' own save is used, as the store failed: {explain(error)}")
        saves.update({save.number: save for save in stored})
        if run_id == self._paths.id:
            self._number = max([self._number, *saves])
            self._committed = self._committed or stored[:2]
        newest_first = [saves[number] for number in sorted(saves, reverse=True)]
        for index, save in enumerate(newest_first):
            if not (problem := self._lay_out(save, held, in_store)):
                self._agreed = newest_first[index : index + 2] if run_id == self._paths.id else []
                for keeper in self._keepers if self._agreed else ():
                    keeper.agree(self._kept(), [])
                return save
            self._note(f"warning: save {save.count} cannot be used, so an earlier one is tried: {problem}")
        return None

    def _lay_out(self, save: Save, held: list[Holdings], in_store: Container[str]) -> str | None:
        """Lay out one save on all nodes. Returns why it cannot be done, if the save is at fault."""
        size = len(self._keepers)
        save = replace(save, files=[file for file in save.files if file.writer < size or not file.own])
        # A damaged copy is dropped when it is found, and another may be whole.
        for _ in range(3):
            holders = {
                blob: [rank for rank, one in enumerate(held) if blob in one.blobs] for blob in save.blobs
            }
            if lost := [
                file for blob, file in save.blobs.items() if not holders[blob] and blob not in in_store
            ]:
                return f"no host has {lost[0].name} any more."
            self._each(lambda keeper: keeper.collect_blobs(save, holders))  # noqa: B023
            if not (damage := next(filter(None, self._each(lambda keeper: keeper.lay_out(save))), None)):
                break
            held = self._each(lambda keeper: keeper.holdings(save.run))
        else:
            return damage
        owners = {file.writer for file in save.files if file.own}
        if owners and (bare := [f"node{rank}" for rank in range(size) if rank not in owners]):
            self._note(f"warning: {', '.join(bare)}: no --per-node file is there")
        return None

    def watch(self) -> None:
        self._halted, self._was_launched = threading.Event(), True
        threading.Thread(target=self._watch, args=(self._halted,), daemon=True).start()

    def _watch(self, halted: threading.Event) -> None:
        since, told, next_commit = None, None, 0.0
        while not halted.wait(BUSY_POLL_S if since else IDLE_POLL_S):
            with self._lock:
                if halted.is_set():
                    return
                began = time.monotonic()
                try:
                    outcome = self._agree_on_what_is_there(None, began - (since or began))
                except (Ec2ddpError, OSError) as error:
                    outcome = explain(error)
                since = (since or began) if isinstance(outcome, str) else None
                if since and began - since > COMPLAIN_AFTER_S and not told:
                    self._note(told := f"warning: no save has been taken, because {outcome}")
                if outcome is True or began >= next_commit:
                    # Also now and then, for the store may be a new one.
                    next_commit = time.monotonic() + (
                        self._plan.job.mirror_every_s if self._commit() else RETRY_S
                    )
                if outcome is True:
                    told, self.took_s = None, time.monotonic() - began

    def finish(self, ending: str | None) -> bool:
        """Take the last save, unless a node is gone and `ending` is None. Returns whether there is any."""
        self._halted.set()
        if ending and self._was_launched:
            with self._lock, contextlib.suppress(Ec2ddpError, OSError):
                self._was_launched = False
                self._agree_on_what_is_there(ending)
                self._commit(is_last=ending == "succeeded")
        return bool(self._agreed)

    def _agree_on_what_is_there(self, ending: str | None, waited_s: float = 0) -> bool | str:
        """True if that is a new save, False if there is nothing, and otherwise why it is not whole."""
        last, job = next(iter(self._agreed), None), self._plan.job
        looks = self._each(lambda keeper: keeper.look(ending == "given"))
        if self._keepers[0].guests:  # To the judge, ranks that write to one folder are one node's.
            looks = [looks[0]._replace(ended_well=all(look.ended_well for look in looks))]
        if not isinstance(whole := judge(last, looks, waited_s, ending), Whole):
            return whole or False
        parts = {
            keeper: [f for node, f in whole.parts if node == rank]
            for rank, keeper in enumerate(self._keepers)
        }
        staged = self._each(lambda keeper: keeper.stage(parts[keeper], ending == "succeeded"))
        if any(hashes is None for hashes in staged):
            return "its files change faster than they can be copied"
        files, contested = merge(
            last, whole, [hashes or {} for hashes in staged], job.per_node, str(job.checkpoint_path)
        )
        if contested and ending != "given" and not (last and last.contested):
            self._note(
                f"warning: the job wrote another {contested[0]} on each of several nodes. The newest "
                "counts, and the others go to replaced-checkpoint/. If each needs its own, give --per-node."
            )
        ages = [file.age_s for _, file in whole.parts if not file.rider]
        count = (last.count if last else 0) + bool(ages and ending != "given")
        saved_at = time.time() - min(ages) if ages or not last else last.saved_at
        is_file = any(look.is_file for look in looks)
        self._number += 1
        path, latest = str(job.checkpoint_path), "" if is_file else whole.latest
        save = Save(self._paths.id, self._number, count, saved_at, path, is_file, files, latest)
        self._agree(replace(save, shape=whole.shape, misses=whole.misses, contested=contested), whole.deleted)
        return True

    def _agree(self, save: Save, deleted: list[str]) -> None:
        self._agreed = [save, *self._agreed[:1]]
        self._each(lambda keeper: keeper.agree(self._kept(), deleted))

    def _kept(self) -> list[Save]:
        return [*self._agreed, *(save for save in self._committed[:1] if save not in self._agreed)]

    def _commit(self, is_last: bool = False) -> bool:
        if not self._agreed:
            return True
        save, problem = self._agreed[0], None
        earlier = [] if is_last else [one for one in self._committed if one.number != save.number][:1]
        try:
            store = self._links.cluster_store() if self._plan.keeps_saves_in_store else None
            if store and self._problem and self._committed:  # It may be full, and one save is enough.
                manifests.collect(store, save.run, [self._committed[0], save])
            if store:
                stored_copy.store_code(store, self._paths, self._plan)
            self._each(lambda keeper: keeper.store(save))
            if store and not manifests.commit(store, save):
                raise NodeError("a file of it has not arrived.")
            self._committed = [save, *earlier]
            self._each(lambda keeper: keeper.record(save.count, save.saved_at))
            if store:
                stored_copy.store_record(store, self._paths, self._plan)
                manifests.collect(store, save.run, self._committed)
            if is_last:
                self._each(lambda keeper: keeper.agree([save], []))
        except (Ec2ddpError, OSError) as error:
            problem = f"save {save.count} is only on the nodes that wrote it: {explain(error)}"
            if not self._problem:
                self._note(f"warning: the store is tried again, since {problem}")
        if problem or self._problem:
            with contextlib.suppress(OSError):
                records.update_state(self._paths, store_problem=problem)
        self._problem = problem
        return not problem
