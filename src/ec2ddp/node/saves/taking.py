"""Builds each save of an attempt from the last, and from what the nodes' files were at a moment."""

from __future__ import annotations

import fnmatch
import time
from dataclasses import replace
from typing import Container, Sequence

from ec2ddp.core.files.documents import read_listing
from ec2ddp.node.saves import merging, plain_rule
from ec2ddp.node.saves.checkpoints import Checkpoint
from ec2ddp.node.saves.latest import form_of, is_export, latest_of
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.manifests import File, Role, Save, shown
from ec2ddp.node.saves.observing import Observer
from ec2ddp.node.saves.places import ASIDE, is_within
from ec2ddp.node.saves.plain_rule import pattern_of
from ec2ddp.node.saves.watcher import Changed


class SaveBuilder:
    def __init__(self, ledger: Ledger, seen: Observer, start: Save) -> None:
        self._ledger, self._seen, self._start = ledger, seen, start
        self.last = start
        self._checkpoint: Checkpoint | None = None
        self._is_ignored = False
        self._patterns = {pattern_of(file.name) for file in start.checkpoint}

    def check_start(self, has_checkpoint: bool = False) -> None:
        """Act on what the first steps show: that set-up was no checkpoint, or the save was not read."""
        start, last, seen = self._start, self.last, self._seen
        if (
            seen.bar.parameters
            and self._checkpoint
            and not self._checkpoint.step
            and last.latest != last.path
        ):
            self.last = self._ledger.add(replace(start, files=last.files, deleted=last.deleted))
            self._checkpoint = None
        is_certain = has_checkpoint or seen.bar.lowest_step >= 2  # Some scripts load after a warm-up step.
        if is_certain and seen.seen & {"read", "unread"} == {"unread"} and not self._is_ignored:
            self._is_ignored = True
            self._ledger.each(lambda _, keeper: keeper.start_over())
            seen.bar.pulse()  # For the new count of steps.
            kept = f" Save {start.count} is kept until it has passed step {start.step}." if start.step else ""
            self._ledger.note(
                f"warning: the script has begun to train without reading {shown(start.latest)}, so it starts "
                f"over.{kept} Have it load that, or give its flag, as in --resume-args '--resume {{latest}}'."
            )

    def take(self, new: Checkpoint | None, is_last: bool = False) -> bool:
        """Make a save of the last look. False if files have changed before they could be taken."""
        self.check_start(has_checkpoint=bool(new and new.step))
        # What has come with earlier checkpoints is state, even where it does not count as one.
        known = {key for group in self.last.groups for key in group}
        state = set(new.names if new and known & {plain_rule.key_of(file) for file in new.files} else ())
        ledger, last, seen, calls = self._ledger, self.last, self._seen, len(self._seen.wrote)
        if (
            new
            and not self._is_more(new)
            and (is_export(new, last) or (not is_last and self._is_set_up(new)))
        ):
            new = None
        state.update(new.names if new else ())
        files = [file for file in seen.files if self._is_wanted(file, state, is_last)]
        is_sure = bool(last.path or seen.bar.highest_step or seen.wrote)
        fresh = stage(ledger, files, last, state, is_last, is_sure)
        taken = {(file.name, file.writer) for file in fresh}
        missed = [file for file in files if (file.name, file.node) not in taken]
        written = [last.path, *(call.name for call in seen.wrote)]
        if not is_last and any(
            file.name in state or (file.writes and any(is_within(file.name, top) for top in written))
            for file in missed
            if not file.is_log
        ):
            return False
        if not all(ledger.each(lambda _, keeper: keeper.confirm())):
            return False
        for file in missed:
            ledger.note_once(
                file.name, f"warning: node{file.node}: {shown(file.name)} could not be taken whole"
            )
        save = self._with_files(self._with_checkpoint(new, fresh) if new else last, fresh)
        if is_sure and (contested := merging.contested(save.files, self._start.files)):
            ledger.note_once(
                "contested",
                f"warning: the job wrote another {shown(contested[0])} on each of several nodes. The newest "
                "counts, and the others go to replaced-checkpoint/. If each needs its own, give --per-node.",
            )
        if save != last or any(seen.deleted):
            save = replace(save, known_by="job") if is_sure and save.known_by == "guess" else save
            by_node = [[file.name for file in fresh if file.writer == n] for n in range(len(seen.deleted))]
            self.last = ledger.add(save, by_node, _dropped(save, [*last.files, *fresh]))
        seen.forget(calls)
        return True

    def _is_more(self, new: Checkpoint) -> bool:
        """Whether the plain rule has taken the first files of this step's checkpoint already."""
        return bool(self._checkpoint and new.step and self._checkpoint.step == new.step)

    def _is_set_up(self, new: Checkpoint) -> bool:
        """Whether a job whose first step may be yet to come has written these for the first time."""
        files, path = [file for file, _ in new.weights], self.last.path
        is_named = path and not all(file.is_text and file.name != path for file in files)
        if is_named or self._seen.bar.highest_step or not self._seen.with_torch or self._seen.bar.ended_well:
            return False
        patterns = {pattern_of(file.name) for file in files}
        is_again = patterns & self._patterns or any(file.writes[1:] for file in files)
        self._patterns |= patterns
        return not is_again

    def _is_wanted(self, file: Changed, state: set[str], is_last: bool) -> bool:
        if file.is_gone or file.name in state:
            return not file.is_gone
        if is_last:
            return True
        if file.name.startswith(ASIDE):  # A copy of those can wait, and a checkpoint cannot.
            return not state
        return file.is_log or file.is_complete is not False or not (file.is_open or self._seen.bar.has_failed)

    def _with_checkpoint(self, new: Checkpoint, fresh: list[File]) -> Save:
        before, last, seen = self._checkpoint, self.last, self._seen
        if is_more := self._is_more(new):
            new = replace(new, weights=[*(before.weights if before else ()), *new.weights])
        self._checkpoint, step = new, new.step and new.step + seen.bar.offset
        calls = [call for _, call in sorted(new.weights, key=lambda pair: -pair[0].age_s) if call]
        fits = [call for call in calls if call.detail.startswith("fit")]
        is_behind = self._is_ignored and step < self._start.step
        if is_behind and last.kind == "whole" and self._leaves_start_alone(fresh):
            # It may be skipping work that is done, as a loop over folds does. One save can hold both.
            return replace(last, count=last.count + new.names.isdisjoint(file.name for file in last.files))
        return replace(
            last,
            count=last.count + (not (is_more or is_behind)),
            saved_at=time.time() - (time.monotonic() - seen.looked_at) - min(f.age_s for f in new.files),
            latest=latest_of(new, last, fresh, [file for file in seen.files if file.name.endswith("/")]),
            step=step,
            fits={**last.fits, **{key: c.name for c in fits for key in c.detail.split()[1:]}},
            groups=plain_rule.learn(last.groups, new.files, is_more),
            known_by="writer" if calls else last.known_by,
            form=form_of(new),
            kind="behind" if is_behind else "whole",
            work_folders=sorted({*last.work_folders, *seen.bar.work_folders}),
        )

    def _leaves_start_alone(self, fresh: list[File]) -> bool:
        """Whether the checkpoint that the attempt started from is still as it was."""
        touched = {*(file.name for file in fresh), *(name for part in self._seen.deleted for name in part)}
        start = self._start
        return touched.isdisjoint(
            f.name for f in start.checkpoint if is_within(f.name, start.latest) or start.latest == "."
        )

    def _with_files(self, save: Save, fresh: list[File]) -> Save:
        files = merging.merge(save.files, fresh, self._seen.deleted)
        names, gone = {file.name for file in files}, {name for part in self._seen.deleted for name in part}
        of_project = gone & read_listing(self._ledger.paths.deployed).keys() if gone else set()
        has_latest = save.latest == "." or any(is_within(name, save.latest) for name in names)
        deleted = sorted({*save.deleted, *of_project} - names)
        fits = {
            key: name for key, name in save.fits.items() if key != "first" or "fitted" not in self._seen.seen
        }
        return replace(
            save, files=files, deleted=deleted, fits=fits, latest=save.latest if has_latest else ""
        )

    def take_partly(self, is_last: bool = False) -> None:
        """Store the outputs as they are, for `fetch` alone. A checkpoint that is under way can wait."""
        last, ledger = self.last, self._ledger
        files = [file for file in self._seen.files if not file.is_gone]
        if not is_last:
            files = [
                f for f in files if f.is_log or not (is_within(f.name, last.path) or f.is_complete is False)
            ]
        if fresh := files and stage(ledger, files, last, (), False, False):
            merged = merging.merge(last.files, fresh, [])
            if [merged] != [save.files for save in ledger.agreed[:1]]:
                ledger.add(replace(last, files=merged, kind="partial"))


def _dropped(save: Save, files: list[File]) -> list[str]:
    """What nodes delete from their disks, since another has: old checkpoints, where a newer one stands.

    Anything else may be a node's own, which the job still needs there.
    """
    names = {file.name for file in save.files}
    kinds = {(file.writer, pattern_of(file.name)) for file in save.checkpoint}
    return [
        file.name
        for file in files
        if file.name not in names
        and (file.name.endswith("/") or (file.writer, pattern_of(file.name)) in kinds)
    ]


def stage(
    ledger: Ledger,
    files: Sequence[Changed],
    last: Save,
    state: Container[str],
    is_last: bool,
    is_sure: bool = True,
) -> list[File]:
    """Have the nodes keep their files, of which these are `state`. The node that wrote last comes last."""
    roles = {file.name: file.role for file in last.files}

    def role_of(name: str) -> Role:
        return (
            "state"
            if name in state
            else "beside"
            if is_within(name, last.path)
            else roles.get(name, "output")
        )

    def work(node: int) -> tuple[list[str], list[str]]:
        names = [file.name for file in files if file.node == node]
        return names, [name for name in names if is_sure and role_of(name) != "output"]

    taken = ledger.each(lambda node, keeper: keeper.stage(*work(node), is_last))
    # One node wins every name, so that two nodes' states are never mixed.
    finished = {
        f.node: (f.name in state, -f.age_s) for f in sorted(files, key=lambda f: (f.name in state, -f.age_s))
    }
    staged = []
    for file in sorted(files, key=lambda file: finished[file.node]):
        if found := taken[file.node].get(file.name):
            is_own = file.name.startswith(ASIDE) or any(
                fnmatch.fnmatchcase(f"/{file.name}", f"*/{pattern}") for pattern in ledger.plan.job.per_node
            )
            facts = (file.node, is_own, found.link, role_of(file.name), file.is_log)
            staged.append(File(file.name, found.entry, found.chunks, *facts))
    return staged
