"""The head's part in saves: it finds the moments at which to take one, by the bar or by the plain rule."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import replace

from ec2ddp.core.files.documents import read_listing
from ec2ddp.core.rpc.server import explain
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.saves import checkpoints, merging, plain_rule, sharing, starting_point, taking
from ec2ddp.node.saves.bar import ANY_STEP, Bar
from ec2ddp.node.saves.checkpoints import Checkpoint, JobSigns, in_scope
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.manifests import File, Save, shown
from ec2ddp.node.saves.places import ASIDE, is_within
from ec2ddp.node.saves.probes import Event
from ec2ddp.node.saves.watcher import Changed

IDLE_POLL_S, BUSY_POLL_S = 0.5, 0.25
# Looking takes at most this share of a core. Where the probe reports checkpoints, it can be rare.
LOOK_SHARE, RARE_LOOK_S = 0.02, 2
# The least time between two saves at the bar, and between two that nothing but their files calls a checkpoint.
APART_S, GUESSES_APART_S = 1, 2
# Once outputs are this late, they are stored as they are.
LATE_S = 10
# A job is made to wait for its asynchronous save after this long, and for a copy after this many that it outran.
ASYNC_WAIT_S, MAX_OUTRUN = 2, 2
# A reason for having no save is logged once it has held for this long.
COMPLAIN_AFTER_S = 120


class Saver:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._plan, self._note = ledger, ledger.plan, ledger.note
        self._lock, self._halted = threading.Lock(), threading.Event()
        self._told: set[str] = set()
        self._is_claimed = self._was_launched = False
        self._taking_s = 0.0
        self._begin(Save(ledger.paths.id))

    @property
    def took_s(self) -> float:
        """How long the latest save took, from its moment to its commit."""
        return self._taking_s + self._ledger.took_s

    def _begin(self, save: Save) -> None:
        self._start = self._last = save
        self._bar = Bar(self._ledger, self._take_event)
        self._wrote: list[Event] = []
        self._moves: list[Event] = []
        self._seen: set[str] = set()
        self._files: list[Changed] = []
        self._deleted: list[list[str]] = []
        self._checkpoint: Checkpoint | None = None
        self._saved_at = self._stored_at = time.monotonic() - GUESSES_APART_S
        self._step_at_look = 0
        self._next_look, self._looked_at, self._outrun = 0.0, 0.0, 0
        self._is_moving = self._is_ignored = self._is_amended = False

    def restore(self) -> Save:
        ledger = self._ledger
        with self._lock, ledger.committing:
            if not self._is_claimed and (self._plan.job.checkpoint_path or self._plan.shares_work):
                passive = [keeper for keeper in ledger.keepers if keeper.claim(self._plan.token)]
                ledger.keepers[0].guests = passive if len(passive) == len(ledger.keepers) - 1 else []
            self._is_claimed, self._was_launched = True, False
            self._begin(starting_point.restore(ledger))
            return self._start

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._note(text)

    def _take_event(self, event: Event) -> None:
        if event.kind == "wrote":
            self._wrote.append(event)
        elif event.kind in ("renamed", "moved"):
            is_written = any(is_within(one.name, event.name) for one in self._wrote)
            is_state = is_written or event.step or is_within(event.detail, self._last.path)
            self._moves += [event] if event.kind == "moved" and is_state else []
            self._wrote = checkpoints.after_rename(self._wrote, event) if is_written else self._wrote
        elif event.kind in ("broken", "unattached"):
            self._say_once("probe", f"warning: the job goes on without a part of the probe: {event.detail}")
        elif event.kind == "resumed":
            self._say_once(f"resumed {event.name}", f"the trainer goes on from {shown(event.name)}")
        elif event.kind != "unread" or not event.node:  # Other nodes may get the state from rank 0.
            self._seen.add(event.kind)

    # While the job goes on

    def watch(self) -> None:
        self._halted, self._was_launched = threading.Event(), True
        threading.Thread(target=self._watch, args=(self._halted,), daemon=True).start()

    def _watch(self, halted: threading.Event) -> None:
        since, woken = None, self._ledger.keepers[0].probes.woken
        while True:
            woken.wait(max(BUSY_POLL_S if since else IDLE_POLL_S, len(self._ledger.keepers) / 64))
            woken.clear()
            with self._lock:
                if halted.is_set():
                    return
                try:
                    doubt = self._turn(time.monotonic() - since if since else 0)
                except Exception as error:  # Whatever it was, the ranks must not wait for it.
                    doubt = explain(error)
                    self._bar.let_go()
            since = (since or time.monotonic()) if doubt else None
            if since and time.monotonic() - since > COMPLAIN_AFTER_S and self._recognise():
                self._say_once(
                    f"late {self._last.number}", f"warning: no save has been taken, because {doubt}"
                )

    def _turn(self, waited_s: float) -> str | None:
        """Take a save if one is due. Returns why that could not be done."""
        bar, known = self._bar, len(self._wrote)
        bar.pulse()
        if bar.is_at_barrier and bar.highest_step:  # A rank is about to rename a folder.
            bar.pulse(ANY_STEP if bar.is_usable else None)
            self._ledger.each(lambda _, keeper: keeper.pass_barrier())
        elif bar.is_at_barrier:
            self._share()
        self._check_start()
        every_s, now = self._plan.job.mirror_every_s, time.monotonic()
        if bar.has_failed:  # The job is about to end, and `finish` will look.
            bar.lift()
            return None
        apart_s = APART_S if bar.is_usable else 0 if self._last.path or self._wrote else GUESSES_APART_S
        is_moved = bool(self._moves or self._is_moving) and bar.is_usable
        is_soon = is_moved or now - self._saved_at >= apart_s
        if now >= self._next_look or (is_soon and len(self._wrote) > known and not waited_s):
            self._look(None)
        is_new = bool(is_moved or self._wrote or self._recognise(is_wary=True))
        is_changed = self._is_amended or any(self._deleted) or any(not file.is_gone for file in self._files)
        if not (is_new or (is_changed and (self._is_amended or now - self._saved_at >= every_s))):
            bar.lift()
            return None
        if not is_soon:
            return "the last one was a moment ago"
        doubt = self._save_at_step(is_new, waited_s) if bar.is_usable else "no step has come"
        if doubt and self._looked_at >= now:
            doubt = self._save_by_plain_rule(None)
        if doubt and self._looked_at >= now and now - self._stored_at >= every_s + min(every_s, LATE_S):
            bar.lift()
            self._save_partly()
        return doubt

    def _share(self) -> None:
        self._bar.await_barrier()
        try:
            sharing.share(self._ledger)
        except (Ec2ddpError, OSError) as error:
            self._note(f"warning: files could not be shared at a barrier: {explain(error)}")
        finally:
            self._ledger.each(lambda _, keeper: keeper.pass_barrier())

    def _check_start(self) -> None:
        """Put right what the first steps show: that set-up was no checkpoint, or that the save was not read."""
        start, last, bar = self._start, self._last, self._bar
        if bar.parameters and self._checkpoint and not self._checkpoint.step and last.latest != last.path:
            self._last = replace(start, number=last.number, files=last.files, deleted=last.deleted)
            self._checkpoint, self._is_amended = None, True
        if (
            "unread" in self._seen
            and "read" not in self._seen
            and bar.lowest_step >= 2
            and not self._is_ignored
        ):
            self._is_ignored = True
            self._ledger.each(lambda _, keeper: keeper.start_over())
            kept = f" Save {start.count} is kept until it has passed step {start.step}." if start.step else ""
            self._note(
                f"warning: the script has begun to train without reading {shown(start.latest)}, so it starts over."
                f"{kept} Have it load that when it starts, or give its flag as --resume-args '--resume {{latest}}'."
            )

    def _look(self, moment: str | None) -> None:
        began, moves, self._moves = time.monotonic(), self._moves, []
        self._step_at_look = self._bar.lowest_step
        looks = self._ledger.each(lambda _, keeper: keeper.look(moves, moment))
        self._files = [file._replace(node=node) for node, look in enumerate(looks) for file in look.files]
        self._deleted, self._is_moving = (
            [look.deleted for look in looks],
            any(look.is_moving for look in looks),
        )
        self._looked_at = now = time.monotonic()
        is_told = self._last.known_by == "writer" and self._bar.is_usable and not self._wrote
        rest_s = RARE_LOOK_S if is_told else min(RARE_LOOK_S, max(look.cpu_s for look in looks) / LOOK_SHARE)
        self._next_look = now + max(rest_s, 3 * (now - began)) - BUSY_POLL_S
        if self._files and moment != "step":  # A writer may have begun or returned meanwhile.
            self._bar.pulse()

    def _recognise(self, files: list[Changed] | None = None, is_wary: bool = False) -> Checkpoint | None:
        """The new checkpoint, or if `is_wary` anything that may be one."""
        bar, last = self._bar, self._last
        has_optimizer = bool(bar.parameters or bar.highest_step or self._start.step)
        signs = JobSigns("torch" in self._seen, has_optimizer, bool(bar.highest_step), bar.parameters)
        files = [file for file in self._files if in_scope(file.name, last.path)] if files is None else files
        return checkpoints.recognise(
            files, self._wrote, replace(last, known_by="job") if is_wary else last, signs
        )

    def _save_at_step(self, is_new: bool, waited_s: float) -> str | None:
        bar = self._bar
        if (
            bar.is_writing
            and not (self._moves or self._is_moving)
            and not (self._wrote and waited_s > ASYNC_WAIT_S)
        ):
            bar.lift()
            return "a checkpoint is being written"
        if not bar.stand(BUSY_POLL_S):
            return "no step has come"
        try:
            self._look("step")
            if not bar.is_standing(lift=self._outrun < MAX_OUTRUN):
                return "the ranks did not stand still"
            scope = [file for file in self._files if in_scope(file.name, self._last.path)]
            if doubt := plain_rule.cut_short(scope, is_at_step=True):
                self._saved_at = time.monotonic()  # A thread of the job's own is writing.
                return doubt
            return self._save(self._recognise(), with_asides=not is_new)
        finally:
            bar.lift()

    def _save_by_plain_rule(self, failed: set[int] | None) -> str | None:
        """Take a save if the rule allows it. Once the job has ended, `failed` has the node that is to blame."""
        bar, last, ending = self._bar, self._last, failed is not None
        scope = [file for file in self._files if in_scope(file.name, last.path)]
        if bar.is_writing or self._is_moving or self._moves or (bar.has_lost_one and not ending):
            return "a checkpoint is being written"
        if doubt := plain_rule.cut_short(scope, is_at_step=False):
            return doubt
        new, has_steps = self._recognise(), bool(bar.highest_step) and not bar.is_broken
        since = [file for file in scope if file.step >= self._step_at_look or not has_steps]
        whole = {event.name for event in self._wrote if event.detail.startswith(("whole", "fit"))}
        found = plain_rule.last_round(since, last.groups, whole, has_steps, failed)
        # One file is all there is to such a --checkpoint, unless each node has its own.
        is_named = [file.name for file in scope] == [last.path] and (
            not self._plan.job.per_node or (ending and not last.groups)
        )
        is_declared = new and all(call and call.detail.startswith("fit") for _, call in new.weights)
        if not (bar.ended_well or is_named or (is_declared and bar.have_all_written(self._wrote))):
            if found.doubt:
                return found.doubt
            if has_steps and not (new and (new.step >= self._step_at_look or not found.files)):
                return "no step has come"
            if not new and any(is_within(name, last.latest) for names in self._deleted for name in names):
                return "the job has deleted its checkpoint, and written no other"
        bar.lift()
        new = new if has_steps or not found.files else self._recognise(found.files)
        if new and not bar.highest_step and not ending and last.count:
            self._say_once(
                "plain",
                "no step of an optimizer is seen, so saves are taken once the job's files have come to rest. "
                "Call ec2ddp_job.step() in its loop to have them exact.",
            )
        return self._save(new, with_asides=not new)

    def _save(self, new: Checkpoint | None, with_asides: bool, is_last: bool = False) -> str | None:
        """Make a save of the last look."""
        began, last, bar, used = time.monotonic(), self._last, self._bar, len(self._wrote)
        # A copy of what was set aside can wait, and a checkpoint cannot.
        files = [f for f in self._files if not f.is_gone and (with_asides or not f.name.startswith(ASIDE))]
        files = [
            f
            for f in files
            if is_last
            or f.is_complete is not False
            or f.is_log
            or f.name.startswith(ASIDE)
            or not (f.is_open or bar.has_failed)
        ]
        is_sure = bool(last.path or bar.highest_step or self._wrote)
        state = {file.name for file in new.files} if new else set()
        if is_last and not self._ledger.links.store_for_saves():  # No other disk would get the outputs.
            files = [f for f in files if f.name in state or f.name[0] == "/" or is_within(f.name, last.path)]
        fresh = taking.stage(self._ledger, files, last, state, is_last, is_sure)
        taken = {(file.name, file.writer) for file in fresh}
        missed = [file for file in files if (file.name, file.node) not in taken]
        if not is_last and any(
            file.name in state or (new and is_within(file.name, last.path) and not file.is_log)
            for file in missed
        ):
            self._outrun += 1
            return "its files change faster than they can be copied"
        for file in missed:
            self._say_once(
                file.name, f"warning: node{file.node}: {shown(file.name)} could not be taken whole"
            )
        if clash := merging.contested(fresh) if is_sure else []:
            self._say_once(
                "contested",
                f"warning: the job wrote another {shown(clash[0])} on each of several nodes. The newest "
                "counts, and the others go to replaced-checkpoint/. If each needs its own, give --per-node.",
            )
        save = self._counted(new, fresh) if new else last
        save = replace(save, files=merging.merge(last.files, fresh, self._deleted))
        save = replace(save, known_by="job") if is_sure and save.known_by == "guess" else save
        names, gone = {file.name for file in save.files}, {name for part in self._deleted for name in part}
        of_project = gone & read_listing(self._ledger.paths.deployed).keys() if gone else set()
        has_latest = save.latest == "." or any(is_within(name, save.latest) for name in names)
        save = replace(
            save, deleted=sorted({*last.deleted, *of_project} - names), latest=save.latest * has_latest
        )
        # Other nodes' files are deleted from their disks only where they are certainly the checkpoint.
        doomed = [
            f.name
            for f in (*last.files, *fresh)
            if f.name not in names and (f.is_checkpoint or f.name.endswith("/"))
        ]
        by_node = [[f.name for f in fresh if f.writer == node] for node in range(len(self._deleted))]
        if save != last or self._is_amended or gone:
            self._last = self._ledger.add(
                save, by_node, doomed if save.path or save.known_by == "writer" else []
            )
        del self._wrote[:used]
        self._files, self._deleted, self._is_amended = [], [], False
        self._outrun *= self._outrun >= MAX_OUTRUN
        self._saved_at = self._stored_at = time.monotonic()
        self._taking_s = self._saved_at - began
        return None

    def _counted(self, new: Checkpoint, fresh: list[File]) -> Save:
        before, last, start = self._checkpoint, self._last, self._start
        is_more = bool(before and new.step and before.step == new.step)
        self._checkpoint = new = (
            new._replace(weights=[*before.weights, *new.weights]) if before and is_more else new
        )
        step = new.step and new.step + self._bar.offset
        age_s = time.monotonic() - self._looked_at + min(file.age_s for file in new.files)
        save = replace(
            taking.with_checkpoint(last, new, fresh, is_more), step=step, saved_at=time.time() - age_s
        )
        save = replace(save, work_folders=sorted({*last.work_folders, *self._bar.work_folders}))
        if self._is_ignored and step < start.step:
            return replace(save, kind="behind", count=start.count)
        return replace(save, kind="whole")

    def _save_partly(self, is_last: bool = False) -> None:
        """Store the outputs as they are, for `fetch` alone."""
        last = self._last
        files = [
            file
            for file in self._files
            if not file.is_gone
            and (is_last or file.is_log or not (is_within(file.name, last.path) or file.is_complete is False))
        ]
        fresh = taking.stage(self._ledger, files, last, (), False, False) if files else []
        newest, merged = self._ledger.agreed[:1], merging.merge(last.files, fresh, [])
        if fresh and merged != (newest[0].files if newest else []):
            self._ledger.add(replace(last, files=merged, kind="partial"))
        self._stored_at = time.monotonic()

    # At its end

    def finish(self, ending: str | None, blamed: str | None) -> bool:
        """Take an attempt's last save, unless a node is gone and `ending` is None. Returns whether there is any."""
        self._halted.set()
        if ending and self._was_launched:
            with self._lock, contextlib.suppress(Ec2ddpError, OSError):
                self._was_launched, has_succeeded = False, ending == "succeeded"
                self._bar.pulse()
                self._check_start()
                self._look("last" if has_succeeded else "end")
                if has_succeeded:
                    is_sure = self._last.path or self._wrote or self._bar.highest_step or self._last.count
                    self._save(self._recognise() if is_sure else None, with_asides=True, is_last=True)
                else:
                    self._save_by_plain_rule(
                        {rank for rank, peer in enumerate(self._plan.peers) if peer.name == blamed}
                    )
                self._ledger.flush(has_succeeded)
        return bool(self._last.latest or self._last.count)

    def explain(self, node: str, tail: str) -> str | None:
        with self._lock, contextlib.suppress(Ec2ddpError, OSError):
            return sharing.missing_file(self._ledger, node, tail)
        return None

    def conclude(self) -> None:
        """Store what a run that is not started again has written since its last save."""
        with self._lock, contextlib.suppress(Ec2ddpError, OSError):
            self._ledger.each(lambda _, keeper: keeper.finish(False))
            if self._plan.store and self._looked_at:
                self._look("last")
                self._save_partly(is_last=True)
                self._ledger.flush()

    def close(self) -> None:
        self._halted.set()
        self._ledger.close()
