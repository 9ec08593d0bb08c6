"""The keeper of one node's files. The head calls it, on its own node and over the network."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from typing import Callable, Literal, NamedTuple, Protocol

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import copy_file, remove_files, require_space
from ec2ddp.core.files.documents import read_listing, write_text
from ec2ddp.core.files.listing import PARTIAL, Listing, changed, signature, total_size
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc import transfer
from ec2ddp.core.run.plan import Plan
from ec2ddp.errors import DamagedError, Ec2ddpError
from ec2ddp.node.runs import format1, workspace
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves import manifests, outputs, restore
from ec2ddp.node.saves.holdings import Holdings, NodeStore
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.places import ASIDE, Places, is_within, path_of
from ec2ddp.node.saves.probes import BAR_S, BARRIER_S, Event, Probes, Ranks
from ec2ddp.node.saves.progress import StepRecord, watch_reading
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


class Pulse(NamedTuple):
    ranks: Ranks
    events: list[Event]
    # What the run's step is ahead of a rank's own count.
    offset: int
    has_failed: bool
    worst_status: int | None
    work: str


class Look(NamedTuple):
    """How a node's files differ from the last save."""

    files: list[Changed]
    deleted: list[str]
    cpu_s: float


class JobProcesses(Protocol):
    @property
    def worst_status(self) -> int | None: ...

    @property
    def has_failed(self) -> bool: ...

    def open_files(self) -> set[str] | None: ...


class Keeper:
    def __init__(
        self, paths: RunPaths, plan: Plan, links: Links, workload: JobProcesses, note: Callable[[str], None]
    ) -> None:
        self._paths, self._plan, self._links, self._workload, self._note = paths, plan, links, workload, note
        self._places = places = Places(paths, plan)
        self._scanner, self._steps = Scanner(places, plan), StepRecord(paths)
        self.probes = Probes(paths, paths.site if places.is_users_folder else paths.work, self._record_steps)
        self.node_store = NodeStore(paths, plan, links, note)
        self._lock = threading.RLock()
        # The nodes that leave their files to this one.
        self.guests: list[Keeper] = []
        self._is_laid_out, self._real_work = False, os.path.realpath(paths.work)
        self._begin(Save(paths.id), {})

    def _begin(self, save: Save, saved: Listing) -> None:
        rank = self._plan.node_rank
        self._save, self._at_start = save, dict(saved)
        self._logs = {name for name, file in save.seen_by(rank).items() if file.is_log}
        self._watcher = Watcher(self._places.path, saved, self._logs)
        self._stager = Stager(self._places, save, rank)
        self._listing: Listing = {}
        self._looked: dict[str, Changed] = {}
        self._looked_at = 0.0
        self._gone: list[str] = []
        self._assumed: Listing = {}
        self._rewritten: set[str] = set()
        self._was_wrong = False
        self._opened_in: dict[str, int] = {}
        self._folders: set[str] = set()
        self._renames = Renames(self._places, rank)

    def look_into(self, pid: int) -> None:
        """Find paths outside the job's own folders as this process does, which is in its container."""
        self._places.container_root = f"/proc/{pid}/root"

    def claim(self, token: str) -> bool:
        """Settle which node looks after a --checkpoint that several share: the first to be asked.

        Returns whether this one leaves it to another.
        """
        places, live = self._places, self._places.path(self._places.checkpoint)
        if not (
            self._plan.shares_work or is_within(os.path.realpath(live), os.path.realpath(self._paths.folder))
        ):
            mark = f"{os.path.dirname(live)}/.{token[:8]}{PARTIAL}"
            places.leaves_checkpoint = os.path.exists(mark)
            with contextlib.suppress(OSError):
                write_text(mark, "")
                atexit.register(remove_files, os.path.dirname(mark), [os.path.basename(mark)])
        return places.leaves_checkpoint

    def open_files(self) -> list[str] | None:
        held = self._workload.open_files()
        return None if held is None else list(held)

    def _open_anywhere(self) -> set[str] | None:
        found = [self.open_files(), *parallel.attempt_each(lambda guest: guest.open_files(), self.guests)]
        known = [held for held in found if isinstance(held, list)]
        return {path for held in known for path in held} if len(known) == len(found) else None

    # Before an attempt

    def holdings(self, run_id: str) -> Holdings:
        return self.node_store.holdings(run_id)

    def collect_blobs(self, save: Save, ring: dict[str, list[int]]) -> None:
        self.node_store.collect_blobs(save, ring)

    def look_at_given(self) -> list[Changed]:
        """What is in --checkpoint before the job has ever run."""
        places = self._places
        if places.leaves_checkpoint or not format1.has_no_saves(self._paths):
            return []
        restore.take_initial_checkpoint(self._paths, self._plan)
        walk(places.path(places.checkpoint), places.checkpoint, self._listing)
        self._looked = {file.name: file for file in self._watcher.look(self._listing, set, lambda *_: 0)}
        return list(self._looked.values())

    def lay_out(self, save: Save, attempt: int) -> str | None:
        """Make the job's files exactly this save. Returns any damage that it has."""
        with self._lock:
            self._places.aliases.clear()
            self._scanner.include({f.name for f in save.checkpoint if not self._scanner.is_walked(f.name)})
            try:
                restore.lay_out(
                    self._places, self._scanner.scan(), save, self._plan.node_rank, self._note, attempt
                )
            except DamagedError as damage:
                return str(damage)
        return None

    def begin(self, save: Save) -> None:
        """Watch the files from here on, and prepare the probe."""
        plan, present = self._plan, self._scanner.scan()
        seen, given = save.seen_by(plan.node_rank), workspace.given(self._paths)
        prepared = read_listing(self._paths.prepared)
        # The rest, which setup has made or which was set aside, goes with the next save.
        saved = {
            name: entry
            for name, entry in present.items()
            if (name in seen and seen[name].entry == entry)
            or (name in seen and not name.startswith(ASIDE) and prepared.get(name) != entry)
            or given.get(name) == entry
            or name.endswith("/")
        }
        with self._lock:
            self._begin(save, saved)
            self._at_start, self._is_laid_out = present, True
            self._logs.update(
                name for name, entry in prepared.items() if present.get(name) == entry and name not in saved
            )
        self._steps.begin(save)
        attempt = {
            "unread": watch_reading(
                self._places, [f for f in seen.values() if f.role == "state" and save.latest]
            ),
            "fits": {fit: path_of(self._paths, name) for fit, name in save.fits.items()},
            "shares": len(plan.peers) > 1 and not plan.shares_work,
            "nproc": plan.nproc,
        }
        self.probes.begin(attempt)

    # While it goes

    def _record_steps(self) -> None:
        self._steps.record(self.probes.progress())

    def start_over(self) -> None:
        self._steps.start_over(self.probes.progress())

    def pulse(self, bar: int | None) -> Pulse:
        """Move the bar, unless it is None, and say how the ranks stand and what they have done."""
        if bar is not None:
            self.probes.set_bar(bar)
        # First, so that a writer which is seen to have returned has its event here too.
        ranks, told = self.probes.ranks(), []
        for event in self.probes.take_events():
            if (
                event.kind == "fitted" and self.probes.is_frozen
            ):  # It has returned because it was told to stop.
                continue
            is_move = event.kind in ("renamed", "moved")
            detail = self._places.name(event.detail) if is_move else event.detail
            event = Event(
                event.kind,
                event.name and self._places.name(event.name),
                event.step,
                detail,
                self._plan.node_rank,
            )
            self._scanner.notice(event)
            if event.kind in ("opened", "writing", "renamed"):
                self._opened_in[event.detail or event.name] = event.step
            if event.kind == "appends":
                self._logs.add(event.name)
            elif event.kind in ("removed", "moved"):
                self._folders.add(f"{event.name}/")
            told += [] if event.kind in ("opened", "appends", "writing", "removed") else [event]
        offset = self._steps.offset(self.probes.progress())
        return Pulse(
            ranks, told, offset, self._workload.has_failed, self._workload.worst_status, self._real_work
        )

    def look(self, moves: list[Event], moment: Moment | None) -> Look:
        """Say what has changed, once the folders that other nodes have renamed are renamed here."""
        with self._lock:
            began = time.thread_time()
            self._looked_at, self._listing = time.monotonic(), self._scanner.scan(self._assume(moment))
            for move in (move for move in moves if move.node != self._plan.node_rank):
                self._scanner.notice(move)
            for name in self._renames.apply(self._listing, moves, self._step_finder(), bool(moment)):
                self._watcher.saved.pop(name, None)
            if moment == "last":
                self._listing.update(
                    {**outputs.written_through_links(self._paths), **self._scanner.named_outputs()}
                )
            look = self._watcher.look(
                self._listing, self._open_anywhere, self._step_finder(), moment == "step"
            )
            self._looked = {file.name: file for file in look}
            self._rewritten.update(self._looked.keys() & self._watcher.saved.keys())
            self._folders.update(name for name in self._looked if name.endswith("/"))
            gone = (self._watcher.saved.keys() | self._folders) - self._listing.keys()
            self._gone = [name for name in gone if self._places.is_mine(name) and not self._is_folder(name)]
            self._stager.read_small(file for file in look if moment == "step" or file.is_restless)
            return Look(look, self._gone, time.thread_time() - began)

    def _assume(self, moment: Moment | None) -> Listing:
        """Choose the files that are taken for unchanged while the ranks wait. `confirm` checks them later."""
        is_worth_it = moment == "step" and len(self._watcher.saved) > MANY_FILES and not self._was_wrong
        self._assumed = dict(self._watcher.saved) if is_worth_it else {}
        self._was_wrong &= moment != "step"
        for name in (*self._rewritten, *self._looked, *self._opened_in) if is_worth_it else ():
            self._assumed.pop(name, None)
        return self._assumed

    def confirm(self) -> bool:
        """Whether the files that the last look took for unchanged still are."""
        with self._lock:
            now = self._scanner.scan() if self._assumed else {}
            listed = self._assumed.keys() & self._listing.keys()
            wrong = {name for name in listed if now.get(name) != self._assumed[name]}
            self._rewritten.update(wrong)
            self._was_wrong = bool(wrong)
            return not wrong

    def _is_folder(self, name: str) -> bool:
        return name.endswith("/") and os.path.isdir(self._places.path(name))

    def _step_finder(self) -> Callable[[str, float], int]:
        """A function that gives the step in which a file was written. Its time alone leaves a few open."""
        step_at = self.probes.step_finder()

        def step_of(name: str, when: float) -> int:
            latest = step_at(when + FILE_TICK_S)
            told = self._opened_in.get(name.rstrip("/"), latest)
            if name.endswith("/"):  # A folder's time is that of its last file.
                return told
            return told if step_at(when - FILE_TICK_S) - 1 <= told <= latest else latest

        return step_of

    def stage(self, names: list[str], copied: list[str], is_last: bool) -> dict[str, Taken]:
        """Keep these files as the last look found them. Those that have changed since are left out."""
        self.probes.hold(BARRIER_S)
        try:
            return self._stager.take([self._looked[name] for name in names], set(copied), is_last)
        finally:
            self.probes.hold(BAR_S)

    def agree(self, save: Save, kept: list[int], taken: list[str] | None, deleted: list[str]) -> None:
        """Record a save. It has `taken` these of the node's files, and the job has `deleted` those."""
        self.node_store.add(save, kept)
        if taken is None:
            return
        with self._lock:
            self._save, gone = save, set(deleted)
            stale = self._remove(list(gone & self._listing.keys()), save)
            entries = {name: self._looked[name].entry for name in taken}
            self._watcher.agree(entries, [*self._gone, *stale], self._looked_at)
            self._folders -= {*gone, *self._gone}
            self._opened_in = dict(list(self._opened_in.items())[-MAX_OPENED:])

    def _remove(self, names: list[str], save: Save) -> list[str]:
        """Delete what another node has of the checkpoint, unless the job has since written it again."""
        held, removed = {file.name for file in save.files} if names else set(), []
        for name in sorted(set(names) - held, reverse=True):
            with contextlib.suppress(OSError):
                if (
                    not name.endswith("/")
                    and signature(os.lstat(self._places.path(name))) == self._listing[name]
                ):
                    os.unlink(self._places.path(name))
                    removed.append(name)
                elif any(one.startswith(name) for one in removed):
                    os.rmdir(self._places.path(name))
                    removed.append(name)
        return removed

    def store(self, number: int, is_last: bool) -> str | None:
        return self.node_store.send(number, is_last)

    def prune(self, kept: list[int]) -> None:
        self.node_store.prune(kept)

    def record(self, count: int, saved_at: float) -> None:
        self.node_store.record(count, saved_at)

    def written(self) -> Listing:
        """The files and folders that the job has made in the working folder in this attempt."""
        fresh = changed(self._scanner.scan(), self._at_start)
        return {name: entry for name, entry in fresh.items() if not name.startswith(("/", ASIDE))}

    def has(self, name: str) -> bool:
        return os.path.lexists(self._places.path(name))

    def receive(self, offers: list[Listing]) -> int:
        """Copy each node's offer here. Returns the number of files."""
        size, held = 0, self._workload.open_files() or ()
        for rank, offer in enumerate(offers):
            offer = {
                n: e
                for n, e in changed(offer, self._at_start).items()
                if f"{self._real_work}/{n}" not in held
            }
            files = {name: entry for name, entry in offer.items() if not name.endswith("/")}
            for name in offer.keys() - files.keys():
                os.makedirs(self._places.path(name), exist_ok=True)
            if files:
                require_space(self._paths.work, total_size(files))
                with contextlib.closing(self._links.connect(rank, "files")) as wire:
                    files = transfer.download(
                        wire, Root(".").run(self._paths.id).work, files, self._paths.work
                    )
            copies = {name: signature(os.lstat(self._places.path(name))) for name in files}
            workspace.mark_copies(self._paths, copies)
            with self._lock:
                for known in (self._at_start, self._watcher.saved):
                    known.update({**{name: offer[name] for name in offer if name.endswith("/")}, **copies})
            size += len(files)
        return size

    def pass_barrier(self) -> None:
        self.probes.pass_barrier()

    # At its end

    def halt(self) -> None:
        """Let the ranks go, and keep what their pages say."""
        self.probes.is_frozen = True
        self.probes.set_bar(0)

    def finish(self, succeeded: bool) -> None:
        """Leave a whole --checkpoint among the outputs. Those of a run that succeeded are never touched."""
        self.node_store.abandon()
        with self._lock, contextlib.suppress(OSError, Ec2ddpError):
            was_laid_out, self._is_laid_out, rank = self._is_laid_out, False, self._plan.node_rank
            self._record_steps()
            if was_laid_out and succeeded:  # A link keeps a file for its save, and takes no room.
                for blob, path in manifests.blob_paths(self._paths, self._save, rank).items():
                    if is_within(path, self._paths.work):
                        copy_file(path, f"{self._paths.blobs}/{blob}", link=True)
            elif was_laid_out and not self._places.leaves_checkpoint:
                logs = {name for name, file in self._looked.items() if file.is_log} | self._logs
                found = self._scanner.scan().items()
                present = {n: e for n, e in found if is_within(n, self._places.checkpoint) and n not in logs}
                restore.lay_out(self._places, present, self._save, rank, self._note, None)
            if was_laid_out:
                write_text(self._paths.left, "")
        self.probes.close()
