"""What has changed on one node in one attempt: found by a look, then taken, and then agreed to be saved."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable, Container, Literal, NamedTuple

from ec2ddp.core.files.listing import Listing, signature
from ec2ddp.node.saves import outputs
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.places import Places
from ec2ddp.node.saves.probes import Event, Probes
from ec2ddp.node.saves.renames import Renames
from ec2ddp.node.saves.scanning import MAX_OPENED, Scanner, walk
from ec2ddp.node.saves.staging import Stager, Taken
from ec2ddp.node.saves.watcher import Changed, Watcher

# Looking at more files than this would hold training up for some milliseconds.
MANY_FILES = 1000
# A file's time is that of the kernel's last tick.
FILE_TICK_S = 0.01

# At the bar, once an attempt's ranks have gone, and once the run's have.
Moment = Literal["step", "end", "last"]


class Look(NamedTuple):
    """How a node's files differ from the last save."""

    files: list[Changed]
    deleted: list[str]
    cpu_s: float


class Changes:
    def __init__(
        self, places: Places, scanner: Scanner, probes: Probes, save: Save, saved: Listing, rank: int
    ) -> None:
        """`saved` is what the node has of the save and of the project, as the attempt begins."""
        self._places, self._scanner, self._probes, self._rank = places, scanner, probes, rank
        self.saved, self.logs = saved, {name for name, file in save.seen_by(rank).items() if file.is_log}
        self._watcher, self._stager = Watcher(places.path, saved, self.logs), Stager(places, save, rank)
        self._renames = Renames(places, rank)
        # The step in which the probe saw each file opened, and the folders that were there at some time.
        self._opened_in: dict[str, int] = {}
        self._folders: set[str] = set()
        # The last look.
        self.looked: dict[str, Changed] = {}
        self._listing: Listing = {}
        self._gone: list[str] = []
        self._assumed: Listing = {}
        self._looked_at, self._was_wrong = 0.0, False
        self._rewritten: set[str] = set()
        # Known once the run's last look has been taken.
        self.has_left_data_alone = False

    def notice(self, event: Event) -> None:
        self._scanner.notice(event)
        if event.kind in ("opened", "writing", "renamed"):
            self._opened_in[event.detail or event.name] = event.step
        elif event.kind == "appends":
            self.logs.add(event.name)
        elif event.kind in ("removed", "moved"):
            self._folders.add(f"{event.name}/")

    def look_at_checkpoint(self) -> list[Changed]:
        walk(self._places.path(self._places.checkpoint), self._places.checkpoint, self._listing)
        self.looked = {file.name: file for file in self._watcher.look(self._listing, set, lambda *_: 0)}
        return list(self.looked.values())

    def look(
        self, moves: list[Event], moment: Moment | None, open_files: Callable[[], Container[str] | None]
    ) -> Look:
        """Say what has changed, once the folders that other nodes have renamed are renamed here."""
        began, places, self._looked_at = time.thread_time(), self._places, time.monotonic()
        self._listing = listing = self._scanner.scan(self._assume(moment))
        for move in (move for move in moves if move.node != self._rank):
            self._scanner.notice(move)
        step_of = self._step_finder()
        for name in self._renames.apply(listing, moves, step_of, bool(moment)):
            self.saved.pop(name, None)
        if moment == "last":
            in_data = outputs.written_through_links(places.paths)
            self.has_left_data_alone = not in_data
            listing.update({**in_data, **self._scanner.named_outputs()})
        files = self._watcher.look(listing, open_files, step_of, moment == "step")
        self.looked = {file.name: file for file in files}
        self._rewritten.update(self.looked.keys() & self.saved.keys())
        self._folders.update(name for name in self.looked if name.endswith("/"))
        gone = filter(places.is_mine, (self.saved.keys() | self._folders) - listing.keys())
        self._gone = [name for name in gone if not (name.endswith("/") and os.path.isdir(places.path(name)))]
        self._stager.read_small(file for file in files if moment == "step" or file.is_restless)
        return Look(files, self._gone, time.thread_time() - began)

    def _step_finder(self) -> Callable[[str, float], int]:
        """A function that gives the step in which a file was written. Its time alone leaves a few open."""
        step_at = self._probes.step_finder()

        def step_of(name: str, when: float) -> int:
            latest = step_at(when + FILE_TICK_S)
            told = self._opened_in.get(name.rstrip("/"), latest)
            is_folder = name.endswith("/")  # Its time says nothing of when it was made.
            return told if is_folder or step_at(when - FILE_TICK_S) - 1 <= told <= latest else latest

        return step_of

    def _assume(self, moment: Moment | None) -> Listing:
        """Choose the files that are taken for unchanged while the ranks wait. `confirm` checks them later."""
        is_worth_it = moment == "step" and len(self.saved) > MANY_FILES and not self._was_wrong
        self._assumed = dict(self.saved) if is_worth_it else {}
        self._was_wrong &= moment != "step"
        for name in (*self._rewritten, *self.looked, *self._opened_in) if is_worth_it else ():
            self._assumed.pop(name, None)
        return self._assumed

    def confirm(self) -> bool:
        """Whether the files that the last look took for unchanged still are."""
        now = self._scanner.scan() if self._assumed else {}
        wrong = {
            name
            for name in self._assumed.keys() & self._listing.keys()
            if now.get(name) != self._assumed[name]
        }
        self._rewritten.update(wrong)
        self._was_wrong = bool(wrong)
        return not wrong

    def take(self, names: list[str], copied: set[str], is_last: bool) -> dict[str, Taken]:
        return self._stager.take([self.looked[name] for name in names], copied, is_last)

    def agree(self, taken: list[str], dropped: set[str]) -> None:
        """Note that a save has `taken` these files, and delete those that another node has `dropped`."""
        removed: list[str] = []
        for name in sorted(dropped & self._listing.keys(), reverse=True):
            with contextlib.suppress(OSError):
                path = self._places.path(name)
                if name.endswith("/") and any(one.startswith(name) for one in removed):
                    os.rmdir(path)
                elif signature(os.lstat(path)) == self._listing[name]:  # Or the job has written it again.
                    os.unlink(path)
                else:
                    continue
                removed.append(name)
        entries = {name: self.looked[name].entry for name in taken}
        self._watcher.agree(entries, [*self._gone, *removed], self._looked_at)
        self._folders -= {*dropped, *self._gone}
        self._opened_in = dict(list(self._opened_in.items())[-MAX_OPENED:])
