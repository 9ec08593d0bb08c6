"""What the head knows of an attempt: how its ranks stand, what they report, and their changed files."""

from __future__ import annotations

import time
from dataclasses import replace

from ec2ddp.node.probe.page import ON_DEMAND
from ec2ddp.node.saves import checkpoints
from ec2ddp.node.saves.bar import Bar
from ec2ddp.node.saves.changes import Moment
from ec2ddp.node.saves.checkpoints import Checkpoint, in_scope
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.manifests import Save, shown
from ec2ddp.node.saves.places import is_within
from ec2ddp.node.saves.plain_rule import key_of
from ec2ddp.node.saves.probes import MOVES, Event
from ec2ddp.node.saves.watcher import Changed


class Observer:
    def __init__(self, ledger: Ledger, start: Save) -> None:
        self._ledger, self._start = ledger, start
        self.bar = Bar(ledger, self._take)
        # The calls that have written a checkpoint since the last save, and the other kinds of event so far.
        self.wrote: list[Event] = []
        self.seen: set[str] = set()
        # By node and pid, the processes that have imported PyTorch, and so may yet take a step.
        self.with_torch: set[tuple[int, str]] = set()
        self._moves: list[Event] = []
        # The last look: what it found, when, at which step of the slowest rank, and at what cost.
        self.files: list[Changed] = []
        self.deleted: list[list[str]] = []
        self.looked_at, self.step, self.cpu_s, self.took_s = 0.0, 0, 0.0, 0.0

    def _take(self, event: Event) -> None:
        if event.kind == "wrote":
            self.wrote.append(event)
        elif event.kind in MOVES:
            is_written = any(is_within(one.name, event.name) for one in self.wrote)
            if event.kind == "moved" and (
                is_written or event.step or is_within(event.detail, self._start.path)
            ):
                self._moves.append(event)
            if is_written:
                self.wrote = checkpoints.after_rename(self.wrote, event)
        elif event.kind in ("broken", "unattached"):
            self._ledger.note_once(
                "probe", f"warning: the job goes on without a part of the probe: {event.detail}"
            )
        elif event.kind == "torch":
            self.with_torch.add((event.node, event.detail))
        elif event.kind == "launcher":
            self.with_torch.discard((event.node, event.detail))
        elif event.kind == "repeats":
            self._ledger.note_once(
                "repeats",
                f"warning: Lightning cannot restore this loader's place, so the epoch's first {event.detail} "
                "batches repeat. torchdata's StatefulDataLoader keeps it.",
            )
        elif event.kind == "unsaved":
            self.wrote = [one for one in self.wrote if one.step != event.step or ON_DEMAND not in one.name]
            self._ledger.warn_of_risk(
                "unsaved",
                "a notice will cost the steps since the script's own last checkpoint, because the trainer "
                f"failed to write one on demand: {event.detail}",
            )
        elif event.kind == "resumed":
            self._ledger.note_once(f"resumed {event.name}", f"the trainer goes on from {shown(event.name)}")
        elif event.kind != "unread" or not event.node:  # Other nodes may get the state from rank 0.
            self.seen.add(event.kind)

    @property
    def is_moving(self) -> bool:
        """Whether a folder that one node has renamed has yet to be renamed on the others."""
        return bool(self._moves)

    @property
    def has_changes(self) -> bool:
        return any(self.deleted) or any(not file.is_gone for file in self.files)

    @property
    def scope(self) -> list[Changed]:
        """The changed files that could be a part of the checkpoint."""
        return [file for file in self.files if in_scope(file.name, self._start.path)]

    def look(self, moment: Moment | None) -> None:
        began, moves, self._moves, self.step = time.monotonic(), self._moves, [], self.bar.lowest_step
        looks = self._ledger.each(lambda _, keeper: keeper.look(moves, moment))
        self.files = [file._replace(node=node) for node, look in enumerate(looks) for file in look.files]
        self.deleted = [look.deleted for look in looks]
        self.cpu_s = max(look.cpu_s for look in looks)
        self.looked_at = time.monotonic()
        self.took_s = self.looked_at - began
        if self.files and moment != "step":  # A writer may have begun or returned meanwhile.
            self.bar.pulse()

    def checkpoint(self, last: Save, files: list[Changed] | None = None) -> Checkpoint | None:
        """The new checkpoint among these files, or else among all."""
        bar = self.bar
        has_optimizer = bool(bar.parameters or bar.highest_step or self._start.step)
        return checkpoints.recognise(
            self.scope if files is None else files,
            self.wrote,
            last,
            bar.parameters if has_optimizer else None,
        )

    def may_have_checkpoint(self, last: Save) -> bool:
        """Whether a save is due now. A job may write some checkpoints with calls that the probe misses."""
        is_begun = any(
            f.is_open and not f.is_log and key_of(f) in one for one in last.groups for f in self.files
        )
        return bool(self.wrote or is_begun or self.checkpoint(replace(last, known_by="job")))

    def forget(self, calls: int) -> None:
        """Note that a save has the last look, and this many of the calls."""
        self.files, self.deleted, self.wrote = [], [], self.wrote[calls:]
