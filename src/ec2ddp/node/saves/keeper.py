"""The keeper of one node's files. The head calls it, on its own node and over the network."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import shutil
import threading
from dataclasses import replace
from typing import Callable, NamedTuple, Protocol

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import copy_file, discard, remove_files, require_space
from ec2ddp.core.files.documents import read_listing, write_text
from ec2ddp.core.files.listing import PARTIAL, Listing, changed, folders_of, signature, total_size
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc import transfer
from ec2ddp.core.rpc.client import kept_open
from ec2ddp.core.run.plan import Plan
from ec2ddp.errors import DamagedError, Ec2ddpError
from ec2ddp.node.probe import page as at
from ec2ddp.node.runs import format1, workspace
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves import blobs, manifests, outside, restore
from ec2ddp.node.saves.changes import Changes, Look, Moment
from ec2ddp.node.saves.holdings import Holdings, NodeStore
from ec2ddp.node.saves.manifests import File, Save
from ec2ddp.node.saves.older import OlderCheckpoints, older_of
from ec2ddp.node.saves.places import ASIDE, Places, is_within, path_of
from ec2ddp.node.saves.probes import BAR_S, BARRIER_S, MOVES, Event, Probes, Ranks
from ec2ddp.node.saves.progress import StepRecord, watch_reading
from ec2ddp.node.saves.scanning import Scanner
from ec2ddp.node.saves.staging import Taken
from ec2ddp.node.saves.watcher import Changed

NEWS_APART_S = 0.4


class Pulse(NamedTuple):
    ranks: Ranks
    events: list[Event]
    # What the run's step is ahead of a rank's own count.
    offset: int
    failed_for_s: float | None
    worst_status: int | None
    work: str


class JobProcesses(Protocol):
    @property
    def worst_status(self) -> int | None: ...

    @property
    def failed_for_s(self) -> float | None: ...

    def open_files(self) -> set[str] | None: ...


class Keeper:
    def __init__(
        self, paths: RunPaths, plan: Plan, links: Links, workload: JobProcesses, note: Callable[[str], None]
    ) -> None:
        self._paths, self._plan, self._links, self._workload, self._note = paths, plan, links, workload, note
        self._places = places = Places(paths, plan)
        self._scanner, self._steps = Scanner(places, plan), StepRecord(paths, plan.job.steps)
        self.probes = Probes(paths, paths.site if places.is_users_folder else paths.work, self._record_steps)
        self.node_store = NodeStore(paths, plan, links, note)
        self._lock, self._older = threading.RLock(), OlderCheckpoints(paths.site, note)
        # The files of the save that may come after the launch, and the ring by which they do.
        self._later: dict[str, str] = {}
        self._ring: dict[str, list[int]] = {}
        # The nodes that leave their files to this one.
        self.guests: list[Keeper] = []
        self._is_laid_out, self._real_work = False, os.path.realpath(paths.work)
        self._begin(Save(paths.id), {})
        if plan.node_rank:
            threading.Thread(target=self._tell_head, daemon=True).start()

    def _tell_head(self) -> None:
        """Pass on that the ranks have news, so that the head need not keep asking."""
        probes, connection = self.probes, kept_open(lambda: self._links.connect(0, "news"))
        while probes.stirred.wait():
            probes.stirred.clear()
            is_urgent = probes.woken.is_set()
            probes.woken.clear()
            with contextlib.suppress(OSError, Ec2ddpError), connection() as wire:
                wire.send(is_urgent)
            probes.woken.wait(NEWS_APART_S)

    def _begin(self, save: Save, saved: Listing) -> None:
        self._save, self._at_start = save, dict(saved)
        self._changes = Changes(self._places, self._scanner, self.probes, save, saved, self._plan.node_rank)

    def look_into(self, pid: int) -> None:
        """Find paths outside the job's own folders as this process does, which is in its container."""
        self._places.container_root = f"/proc/{pid}/root"

    def claim(self, token: str) -> bool:
        """Settle which node looks after a --checkpoint that several share: the first to be asked.

        Returns whether this one leaves it to another.
        """
        places, live = self._places, self._places.path(self._places.checkpoint)
        if places.checkpoint.startswith("/") and not (places.leaves_checkpoint or places.is_users_folder):
            outside.claim(self._paths, self._plan, live, self._note)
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
        """Get what the job needs in order to start."""
        is_own = save.run == self._paths.id and save.number and not self._plan.about.batch
        self._later, self._ring = older_of(save) if is_own else {}, ring
        self.node_store.collect_blobs(
            replace(save, files=[f for f in save.files if f.name not in self._later]), ring
        )

    def _bring_older(self, save: Save, missing: list[File]) -> None:
        changes = self._changes
        self.node_store.collect_blobs(save, self._ring)
        sources = manifests.blob_paths(self._paths, save, self._plan.node_rank)
        for file in missing:
            path = self._places.path(file.name)
            blobs.place(file, sources, draft := f"{path}{PARTIAL}")
            with self._lock:  # No look may take it for the job's own work.
                if self._changes is not changes or not self._is_laid_out:
                    return discard(draft)
                os.replace(draft, path)
                self._at_start[file.name] = self._changes.saved[file.name] = signature(os.lstat(path))
        own = self._plan.node_rank
        return workspace.mark_copies(
            self._paths, {f.name: self._at_start[f.name] for f in missing if f.writer != own}
        )

    def look_at_given(self) -> list[Changed]:
        """What is in --checkpoint before the job has ever run."""
        places = self._places
        if places.leaves_checkpoint or not format1.has_no_saves(self._paths):
            return []
        restore.take_initial_checkpoint(self._paths, self._plan)
        return self._changes.look_at_checkpoint()

    def lay_out(self, save: Save, attempt: int) -> str | None:
        """Make the job's files exactly this save. Returns any damage that it has."""
        with self._lock:
            self._places.aliases.clear()
            self._scanner.include({f.name for f in save.checkpoint if not self._scanner.is_walked(f.name)})
            try:
                restore.lay_out(
                    self._places,
                    self._scanner.scan(),
                    save,
                    self._plan.node_rank,
                    self._note,
                    attempt,
                    self._later if save.number else {},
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
            self._changes.logs.update(
                name for name, entry in prepared.items() if present.get(name) == entry and name not in saved
            )
        self._record_steps()  # The last that the attempt before has taken.
        attempt = {
            "unread": watch_reading(
                self._places, [f for f in seen.values() if f.role == "state" and save.latest]
            ),
            "fits": {fit: path_of(self._paths, name) for fit, name in save.fits.items()},
            "shares": len(plan.peers) > 1 and not plan.shares_work,
            "nproc": plan.nproc,
            "work": self._real_work,
        }
        later = self._later if save.number else {}
        missing = [f for n, f in seen.items() if n in later and n not in present and self._places.is_mine(n)]
        # A node that lacks none still passes them on.
        self._older.begin(
            set(map(self._places.path, later.values())), lambda: self._bring_older(save, missing)
        )
        self.probes.begin(attempt)
        self._steps.begin(save)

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
        ranks, name = self.probes.ranks(), self._places.name
        events = [
            Event(
                kind,
                path and name(path),
                step,
                name(detail) if kind in MOVES else detail,
                self._plan.node_rank,
            )
            for kind, path, step, detail, _ in self.probes.take_events()
            if not (
                kind == "fitted" and self.probes.is_frozen
            )  # It has returned because it was told to stop.
        ]
        for event in events:
            self._changes.notice(event)
        told = [event for event in events if event.kind not in ("opened", "appends", "writing", "removed")]
        offset = self._steps.offset(self.probes.progress())
        return Pulse(
            ranks, told, offset, self._workload.failed_for_s, self._workload.worst_status, self._real_work
        )

    def look(self, moves: list[Event], moment: Moment | None) -> Look:
        with self._lock:
            return self._changes.look(moves, moment, self._open_anywhere)

    def confirm(self) -> bool:
        with self._lock:
            return self._changes.confirm()

    def stage(self, names: list[str], copied: list[str], is_last: bool) -> dict[str, Taken]:
        """Keep these files as the last look found them. Those that have changed since are left out."""
        self.probes.hold(BARRIER_S)
        try:
            return self._changes.take(names, set(copied), is_last)
        finally:
            self.probes.hold(BAR_S)

    def agree(self, save: Save, kept: list[int], taken: list[str] | None, deleted: list[str]) -> None:
        """Record a save. It has `taken` these of the node's files, and the job has `deleted` those."""
        self.node_store.add(save, kept)
        if taken is not None:
            with self._lock:
                self._save = save
                self._changes.agree(taken, set(deleted) - {file.name for file in save.files})

    def store(self, number: int, is_last: bool) -> str | None:
        return self.node_store.send(number, is_last)

    def hand_over(self, number: int, heir: int) -> None:
        self.node_store.hand_over(number, heir)

    def take_charge(self, ranks: list[int], number: int) -> None:
        """Note whose parts of a save this node is to store after its attempt. One that leaves has none."""
        self.node_store.take_charge(ranks, number)

    def ask(self, step: int, hold_s: float) -> None:
        if not self.probes.is_frozen:
            self.probes.ask(step, at.STAND if hold_s else 0, hold_s)

    def prune(self, kept: list[int]) -> None:
        self.node_store.prune(kept)

    def record(self, count: int, saved_at: float) -> None:
        self.node_store.record(count, saved_at)

    def written(self) -> Listing:
        """The files and folders that the job has made in the working folder in this attempt."""
        with self._lock:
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
                for known in (self._at_start, self._changes.saved):
                    known.update({**{name: offer[name] for name in offer if name.endswith("/")}, **copies})
            size += len(files)
        return size

    def pass_barrier(self) -> None:
        self.probes.pass_barrier()

    # At its end

    def let_go(self, is_saved: bool) -> None:
        """Let ranks that have been signalled go on, or with their work saved, have them exit."""
        self.probes.ask(0, at.EXIT if is_saved else 0, math.inf)
        self.probes.set_bar(0)

    @property
    def has_left_data_alone(self) -> bool:
        return self._changes.has_left_data_alone

    def end_attempt(self, has_succeeded: bool) -> None:
        """Before the last look at a success: wait for older checkpoints, and delete those made on demand."""
        if not has_succeeded:
            return
        self._older.wait()
        for name in {folder for file in self._save.files for folder in folders_of(f"{file.name}-")}:
            if os.path.basename(name[:-1]).startswith(at.ON_DEMAND) and self._places.is_mine(name):
                shutil.rmtree(self._places.path(name), ignore_errors=True)

    def finish(self, succeeded: bool) -> None:
        """Leave a whole --checkpoint among the outputs. Those of a run that succeeded are never touched."""
        self.node_store.abandon()
        with self._lock, contextlib.suppress(OSError, Ec2ddpError):
            was_laid_out, self._is_laid_out, rank = self._is_laid_out, False, self._plan.node_rank
            self._record_steps()
            if was_laid_out and succeeded:  # A link keeps a file for its save, and takes no room.
                for blob, path in manifests.blob_paths(self._paths, self._save, rank).items():
                    if is_within(path, self._paths.work) and not os.path.islink(self._paths.blobs):
                        copy_file(path, f"{self._paths.blobs}/{blob}", link=True)
            elif was_laid_out and not self._places.leaves_checkpoint:
                logs = {
                    name for name, file in self._changes.looked.items() if file.is_log
                } | self._changes.logs
                found = self._scanner.scan().items()
                present = {n: e for n, e in found if is_within(n, self._places.checkpoint) and n not in logs}
                restore.lay_out(self._places, present, self._save, rank, self._note, None)
            if was_laid_out:
                write_text(self._paths.left, "")
        self.probes.close()
