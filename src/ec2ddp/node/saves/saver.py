"""The head's part in saves: it finds the moments at which to take one, by the bar or by the plain rule."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import replace
from typing import Callable, Sequence

from ec2ddp.core.rpc.server import explain
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.saves import plain_rule, sharing, starting_point
from ec2ddp.node.saves.bar import ANY_STEP
from ec2ddp.node.saves.checkpoints import Checkpoint
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.observing import Observer
from ec2ddp.node.saves.on_demand import Demand
from ec2ddp.node.saves.places import is_within
from ec2ddp.node.saves.risks import Risks
from ec2ddp.node.saves.taking import SaveBuilder

IDLE_POLL_S, BUSY_POLL_S = 0.5, 0.25
# Looking takes about this share of a core, unless a checkpoint would then wait longer than the second.
LOOK_SHARE, RARE_LOOK_S = 0.02, 2
# Once outputs are this late, they are stored as they are.
LATE_S = 10
# A job waits for its asynchronous save after this long, and for the copy once it has outrun this many.
ASYNC_WAIT_S, MAX_OUTRUN = 2, 2
# A reason for having no save is logged once it has held for this long.
COMPLAIN_AFTER_S = 120
HOLD_FOR_SIGNAL_S = 10
# After a hand-over, an attempt's end waits this long for the store.
STORE_PATIENCE_S = 2

_NO_STEP, _WRITING = "no step has come", "a checkpoint is being written"


class Saver:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._plan = ledger, ledger.plan
        self._lock, self._halted = threading.Lock(), threading.Event()
        self._is_claimed = self._was_launched = False
        self._taking_s, self._outrun = 0.0, 0
        self._begin(Save(ledger.paths.id))

    @property
    def took_s(self) -> float:
        """How long the latest save took until its commit, from the request if there was one."""
        return (self._demand.took_s or self._taking_s) + self._ledger.took_s

    def _begin(self, save: Save) -> None:
        self._seen = Observer(self._ledger, save)
        self._bar, self._builder = self._seen.bar, SaveBuilder(self._ledger, self._seen, save)
        self._saved_at = self._stored_at = time.monotonic() - RARE_LOOK_S
        self._demand, self._risks = Demand(self._plan), Risks(self._ledger)

    def restore(self) -> Save:
        ledger = self._ledger
        with self._lock, ledger.committing:
            if not self._is_claimed and (self._plan.job.checkpoint_path or self._plan.shares_work):
                passive = [keeper for keeper in ledger.keepers if keeper.claim(self._plan.token)]
                ledger.keepers[0].guests = passive if len(passive) == len(ledger.keepers) - 1 else []
            self._is_claimed, self._was_launched = True, False
            self._begin(starting_point.restore(ledger))
            return self._builder.last

    def watch(self) -> None:
        self._halted, self._was_launched = threading.Event(), True
        threading.Thread(target=self._watch, args=(self._halted,), daemon=True).start()

    def _watch(self, halted: threading.Event) -> None:
        since, probes, turned = None, self._ledger.keepers[0].probes, 0.0
        while not halted.is_set():
            probes.woken.wait(max(BUSY_POLL_S if since else IDLE_POLL_S, len(self._ledger.keepers) / 64))
            # Each turn takes a core from a rank, and all others wait for that one.
            is_doubted = self._demand.is_wanted or (since and time.monotonic() < since + LATE_S)
            is_due = time.monotonic() >= turned + RARE_LOOK_S
            if not (is_doubted or is_due or probes.stirred.is_set() or self._is_unsettled):
                continue
            probes.woken.clear()
            probes.stirred.clear()
            turned = time.monotonic()
            with self._lock:
                if halted.is_set():
                    return
                waited_s = time.monotonic() - since if since else 0
                try:
                    doubt = self._turn(waited_s)
                except Exception as error:  # Whatever it was, the ranks must not wait for it.
                    doubt = explain(error)
                    self._bar.let_go()
                last = self._builder.last
                if doubt and waited_s > COMPLAIN_AFTER_S and self._seen.checkpoint(last):
                    complaint = f"warning: no save has been taken, because {doubt}"
                    self._ledger.note_once(f"save {last.number}", complaint)
            since = (since or time.monotonic()) if doubt else None

    def _turn(self, waited_s: float) -> str | None:
        """Take a save if one is due. Returns why that could not be done."""
        bar, seen, builder, calls = self._bar, self._seen, self._builder, len(self._seen.wrote)
        bar.pulse()
        if bar.is_at_barrier:
            self._pass_barrier()
        builder.check_start()
        self._risks.check(builder.last, bar.can_save, self.took_s)
        is_asking = self._ask()
        is_answered = bar.have_answered(self._demand.step)
        every_s, now = self._plan.job.mirror_every_s, time.monotonic()
        is_moved = seen.is_moving and bar.is_usable
        is_allowed = is_moved or is_answered or now - self._saved_at >= self._apart_s
        is_told = is_allowed and len(seen.wrote) > calls and not waited_s
        if now - seen.looked_at >= self._look_every_s - BUSY_POLL_S or (is_told and not bar.is_usable):
            seen.look(None)
        is_by_clock = seen.has_changes and now - self._saved_at >= every_s
        # A job that has failed is about to end, and `finish` will look.
        is_due = is_moved or is_answered or is_by_clock or seen.may_have_checkpoint(builder.last)
        if bar.has_failed or not is_due:
            if is_asking and not bar.has_failed:
                return _NO_STEP
            bar.lift()
            return None
        if not is_allowed:
            return "the last one was a moment ago"
        doubt = self._save_at_step(waited_s) if bar.is_usable else _NO_STEP
        if doubt and seen.looked_at >= now:
            doubt = self._save_by_plain_rule(None)
        if doubt and seen.looked_at >= now and now - self._stored_at >= every_s + min(every_s, LATE_S):
            bar.lift()
            builder.take_partly()
            self._stored_at = time.monotonic()
        return doubt

    def _ask(self) -> bool:
        """Put a request for a checkpoint to the ranks. Returns whether it waits for their next step."""
        bar, demand = self._bar, self._demand
        if demand.is_due(self._ledger.took_s):
            demand.want()
        if not (demand.is_wanted and bar.can_save):
            return False
        if not bar.stand(BUSY_POLL_S):
            return True
        demand.note_asked(bar.ask(True, demand.hold_s))
        return False

    def request(self) -> None:
        """Have a checkpoint written soon, if the job can be asked."""
        with self._lock:
            if not (self._demand.step or self._demand.hold_s):
                self._demand.want()

    def save_and_hold(self, patience_s: float, left_s: Callable[[], float]) -> bool:
        """Save at the next step, and keep the ranks from taking another. False if that came to nothing."""
        halted, demand, give_up_at = self._halted, self._demand, time.monotonic() + patience_s
        with self._lock:
            self._bar.pulse()
            if not self._bar.can_save:
                return False
            demand.want(left_s())
        self._ledger.keepers[0].probes.stir(is_urgent=True)
        while not demand.done.wait(0.1):
            is_ignored = time.monotonic() > give_up_at and not self._bar.have_answered(demand.step)
            if halted.is_set() or is_ignored or left_s() < 0:
                return False
        return demand.is_saved

    def hold_at_own_checkpoint(self, hold_s: float, is_wanted: Callable[[], bool]) -> bool:
        """Let a job that cannot be asked take one step at a time, and hold it at the next that it saves."""
        bar, seen, step, before = self._bar, self._seen, ANY_STEP, None
        with self._lock:
            try:
                while is_wanted() and bar.is_usable and not self._halted.is_set():
                    if bar.is_at_barrier:
                        self._pass_barrier()
                    if not bar.stand(BUSY_POLL_S, step):
                        continue
                    seen.look("step")
                    new = seen.checkpoint(self._builder.last)
                    files = [(file.name, file.entry) for file in new.files] if new else []
                    # Only one that has come since the step before holds all of the work.
                    if files and before not in (None, files) and bar.highest_step == step:
                        self._demand.hold_s, count = hold_s, self._builder.last.count
                        bar.ask(False, hold_s)
                        return not self._save_at_step(0) and self._builder.last.count > count
                    step, before = bar.highest_step + 1, files
                return False
            finally:
                bar.lift()

    @property
    def can_be_asked(self) -> bool:
        return self._bar.can_save

    def release(self) -> None:
        with self._lock:
            self._demand.cancel()
            self._bar.ask(False, 0)

    def hold(self, patience_s: float) -> None:
        """Have all ranks stand before one step if one comes in time, so that a signal finds them level."""
        self.release()
        with self._lock:
            if self._bar.is_usable and not self._bar.is_writing and self._bar.stand(patience_s):
                self._demand.hold_s = HOLD_FOR_SIGNAL_S
                self._bar.ask(False, HOLD_FOR_SIGNAL_S)

    def secure(self, leaving: list[int]) -> None:
        if not self._ledger.hand_over(leaving):
            self._ledger.flush()

    @property
    def _is_unsettled(self) -> bool:
        """Whether files may be changing without the probe's knowledge."""
        last = self._builder.last
        is_unreported = bool(last.path) and last.known_by != "writer"
        return is_unreported or any(
            file.age_s < plain_rule.FIRST_REST_S and not file.is_log for file in self._seen.files
        )

    @property
    def _apart_s(self) -> float:
        """The least time between two saves, which keeps a job that is always writing from being slowed."""
        is_text = all(file.is_text for file in self._seen.scope if file.writes) and not self._seen.wrote
        if is_text and self._bar.is_usable and self._builder.last.form != "text":
            return RARE_LOOK_S
        if self._bar.is_usable:
            return min(RARE_LOOK_S, max(BUSY_POLL_S, self._seen.cpu_s / LOOK_SHARE))
        return 0 if self._builder.last.path or self._seen.wrote else RARE_LOOK_S

    @property
    def _look_every_s(self) -> float:
        seen = self._seen
        is_told = self._builder.last.known_by == "writer" and self._bar.is_usable and not seen.wrote
        share_s = RARE_LOOK_S if is_told else min(RARE_LOOK_S, seen.cpu_s / LOOK_SHARE)
        return max(share_s, 10 * seen.cpu_s, 2 * seen.took_s)

    def _pass_barrier(self) -> None:
        bar = self._bar
        try:
            if bar.highest_step:  # A rank is about to rename a folder.
                bar.pulse(ANY_STEP if bar.is_usable else None)
            else:
                bar.await_barrier()
                sharing.share(self._ledger)
        except (Ec2ddpError, OSError) as error:
            self._ledger.note(f"warning: files could not be shared between the nodes: {explain(error)}")
        self._ledger.each(lambda _, keeper: keeper.pass_barrier())

    def _save_at_step(self, waited_s: float) -> str | None:
        bar, seen = self._bar, self._seen
        if bar.is_writing and not (seen.is_moving or (seen.wrote and waited_s > ASYNC_WAIT_S)):
            bar.lift()
            return _WRITING
        if not bar.stand(BUSY_POLL_S):
            return _NO_STEP
        try:
            is_answered = bar.have_answered(self._demand.step)
            seen.look("step")
            if not bar.is_standing(lift=self._outrun < MAX_OUTRUN):
                return "the ranks did not stand still"
            if doubt := plain_rule.cut_short(seen.scope, (), is_at_step=True):
                self._saved_at = time.monotonic()  # A thread of the job's own is writing. Give it time.
                return doubt
            if not (doubt := self._save(seen.checkpoint(self._builder.last))) and is_answered:
                self._demand.finish()
            return doubt
        finally:
            bar.lift()

    def _save_by_plain_rule(self, failed: set[int] | None) -> str | None:
        """Take a save if the rule allows it. Once the job has ended, `failed` has the node to blame."""
        bar, seen, last, scope = self._bar, self._seen, self._builder.last, self._seen.scope
        if bar.is_writing or seen.is_moving or (bar.has_lost_one and failed is None):
            return _WRITING
        if doubt := plain_rule.cut_short(scope, last.groups, is_at_step=False):
            return doubt
        new, has_steps = seen.checkpoint(last), bar.is_usable
        whole = {event.name for event in seen.wrote if event.detail.startswith(("whole", "fit"))}
        since = [file for file in scope if file.step >= seen.step or not has_steps]
        found = plain_rule.last_round(since, last.groups, whole, has_steps, failed, bar.failed_for_s)
        if not self._is_vouched_for(new, failed):
            if found.doubt:
                return found.doubt
            # What was written after the last step may be the start of the next checkpoint.
            if has_steps and not (new and (new.step >= seen.step or not found.files)):
                return _NO_STEP
            if not new and any(is_within(name, last.latest) for names in seen.deleted for name in names):
                return "the job has deleted its checkpoint, and written no other"
        bar.lift()
        if new and last.count and not bar.highest_step and failed is None:
            self._ledger.note_once(
                "plain",
                "no step of an optimizer is seen, so saves are taken once the job's files have come to rest. "
                "Call ec2ddp_job.step() in its loop to have them exact.",
            )
        if new and not has_steps and (newest := seen.checkpoint(last, found.files)):
            new = replace(newest, names=new.names)
        return self._save(new)

    def _is_vouched_for(self, new: Checkpoint | None, failed: set[int] | None) -> bool:
        """Whether the job itself shows that no part of its checkpoint is yet to come."""
        last, names = self._builder.last, [file.name for file in self._seen.scope]
        if self._bar.ended_well or (failed == set() and self._bar.ended_by_itself):  # It was asked to stop.
            return True
        if names == [last.path]:  # One file is all there is, unless each node has its own.
            return not self._plan.job.per_node or (failed is not None and not last.groups)
        is_of_fit = new and all(call and call.detail.startswith("fit") for _, call in new.weights)
        return bool(is_of_fit and self._bar.have_all_written(self._seen.wrote))

    def _save(self, new: Checkpoint | None) -> str | None:
        began, count = time.monotonic(), self._builder.last.count
        if not self._builder.take(new):
            self._outrun += 1
            return "its files change faster than they can be copied"
        self._outrun = self._outrun if self._outrun >= MAX_OUTRUN else 0
        self._saved_at = self._stored_at = time.monotonic()
        if self._builder.last.count > count:
            self._taking_s = self._saved_at - began
            self._demand.note_checkpoint()
            self._risks.check(self._builder.last, self._bar.can_save, self.took_s)
        return None

    def finish(self, ending: str | None, blamed: str | None, leaving: Sequence[int] = ()) -> bool:
        """Take the last save, unless a node is gone and `ending` is None. Returns whether there is any."""
        self._halted.set()
        seen, builder, has_succeeded = self._seen, self._builder, ending == "succeeded"
        if ending and self._was_launched:
            with self._lock, contextlib.suppress(Ec2ddpError, OSError):
                self._was_launched = False
                self._ledger.each(lambda _, keeper: keeper.end_attempt(has_succeeded))
                self._bar.pulse()
                builder.check_start()
                seen.look("last" if has_succeeded else "end")
                # The outputs of a job that has shown no sign of checkpoints are none.
                may_save = builder.last.path or builder.last.count or seen.wrote or self._bar.highest_step
                if has_succeeded:
                    builder.take(seen.checkpoint(builder.last) if may_save else None, is_last=True)
                elif ending != "saved":
                    self._bar.pulse()  # The look has taken time, which is no rest.
                    self._save_by_plain_rule(
                        {n for n, one in enumerate(self._plan.peers) if one.name == blamed}
                    )
                if not (self._ledger.hand_over(leaving) and self._ledger.leave_to_nodes(STORE_PATIENCE_S)):
                    self._ledger.flush(has_succeeded)
        return bool(builder.last.latest or builder.last.count)

    def explain(self, node: str, tail: str) -> str | None:
        with self._lock, contextlib.suppress(Ec2ddpError, OSError):
            return sharing.missing_file(self._ledger, node, tail)
        return None

    def conclude(self) -> None:
        """Store what a run that is not started again has written since its last save."""
        with self._lock, contextlib.suppress(Ec2ddpError, OSError):
            self._ledger.each(lambda _, keeper: keeper.finish(False))
            if self._plan.store and self._seen.looked_at and not self._ledger.is_left_to_nodes:
                self._seen.look("last")
                self._builder.take_partly(is_last=True)
                self._ledger.flush()

    def close(self) -> None:
        self._halted.set()
        self._ledger.close()
