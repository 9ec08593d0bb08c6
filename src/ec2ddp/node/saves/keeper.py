"""The keeper of one node's checkpoint. The head's `Saver` calls it, on its own node and over the network."""

from __future__ import annotations

import atexit
import contextlib
import os
import stat
import threading
import time
from typing import Callable, NamedTuple, Protocol

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import copy_file, remove_files, require_space
from ec2ddp.core.files.documents import read_cache, write_json, write_text
from ec2ddp.core.files.listing import PARTIAL, Entry, Listing, signature
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import answer
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import blobs_key
from ec2ddp.errors import DamagedError, Ec2ddpError, NodeError
from ec2ddp.node.runs import records
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves import blobs, manifests, restore
from ec2ddp.node.saves.manifests import SAVE, Known, Save, Saved
from ec2ddp.node.saves.watcher import POLL_S, Look, Watcher, Written, folders_of
from ec2ddp.node.saves.wholeness import is_deleted


class Holdings(NamedTuple):
    saves: list[Save]
    blobs: dict[str, bool]


class JobProcesses(Protocol):
    @property
    def ended_well(self) -> bool: ...

    def open_files(self) -> set[str] | None: ...


class Keeper:
    def __init__(
        self, paths: RunPaths, plan: Plan, links: Links, workload: JobProcesses, note: Callable[[str], None]
    ) -> None:
        self._paths, self._plan, self._links, self._workload, self._note = paths, plan, links, workload, note
        self._live = paths.checkpoint(str(plan.job.checkpoint_path))
        self._own = LocalFolder(paths.root.path)
        self._watcher = Watcher(self._live, self._open_anywhere)
        self._lock = threading.RLock()
        self._is_first = not os.path.exists(paths.known)
        self._known: Known = read_cache(paths.known, Known) or {}
        self._staged: Known = {}
        self._looked_at: Listing = {}
        # Set where another node sees the same folder, and looks after it.
        self._is_passive = self._is_watching = False
        # The nodes that leave theirs to this one.
        self.guests: list[Keeper] = []
        self._abandoned = threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        while True:
            began = time.monotonic()
            with self._lock, contextlib.suppress(OSError):
                if self._is_watching:
                    began = time.monotonic()
                    self._watcher.poll()
            # A checkpoint of very many files is looked at less often.
            time.sleep(min(5, max(POLL_S, 20 * (time.monotonic() - began) * self._is_watching)))

    def claim(self, token: str) -> bool:
        """Settle which node looks after a checkpoint that several share: the first to be asked.

        Returns whether this one leaves it to another.
        """
        if self._plan.shares_work:
            self._is_passive = self._plan.uses_head_folder
        elif not os.path.realpath(self._live).startswith(os.path.realpath(self._paths.folder) + "/"):
            mark = f"{os.path.dirname(self._live)}/.{token[:8]}{PARTIAL}"
            self._is_passive = os.path.exists(mark)
            with contextlib.suppress(OSError):
                write_text(mark, "")
                atexit.register(remove_files, os.path.dirname(mark), [os.path.basename(mark)])
        return self._is_passive

    def open_files(self) -> list[str] | None:
        held = self._workload.open_files()
        return None if held is None else list(held)

    def _open_anywhere(self) -> set[str] | None:
        found = [self.open_files(), *parallel.attempt_each(lambda guest: guest.open_files(), self.guests)]
        known = [held for held in found if isinstance(held, list)]
        return {path for held in known for path in held} if len(known) == len(found) else None

    def holdings(self, run_id: str) -> Holdings:
        """The saves of this run, or of the one that it continues, and which of their blobs are here."""
        saves = manifests.read_saves(self._own, run_id, lambda damage: self._note(f"warning: {damage}"))
        paths = self._paths.root.run(run_id)
        return Holdings(saves, {blob: True for save in saves for blob in manifests.blob_paths(paths, save)})

    def look(self, given: bool) -> Look:
        """Say how the checkpoint has changed, or with `given` what was there before the job ran."""
        with self._lock:
            if self._is_passive or (given and not self._is_first):
                return Look([], [], ended_well=self._workload.ended_well)
            if given:
                restore.take_initial_checkpoint(self._paths, self._plan)
                self._watcher.reset()
            known = {self._name(path): saved.entry for path, saved in self._known.items()}
            look = self._watcher.look(known, self._workload.ended_well)
            self._looked_at = {file.name: file.entry for file in look.written}
            return look

    def stage(self, files: list[Written], is_last: bool) -> dict[str, str] | None:
        """Keep these files, and return their hashes or link targets. None if one has changed meanwhile."""
        found, share = {}, is_last and self._live.startswith(self._paths.work + "/")
        self._staged = {}
        for file in files:
            path = self._watcher.path(file.name)
            if stat.S_ISLNK(file.entry.mode):
                found[file.name] = os.readlink(path)
            elif blob := blobs.take(path, file.entry, self._paths.blobs, file.rider, share):
                found[file.name] = blob
            elif not file.rider:
                return None
            self._staged[path] = Saved(file.entry, found.get(file.name, ""))
        return found

    def agree(self, kept: list[Save], deleted: list[str]) -> None:
        """Record the first of `kept` as the run's newest save."""
        with self._lock:
            if self._plan.uses_head_folder:
                return
            self._own.write(kept[0].key, SAVE.dumps(kept[0]))
            manifests.collect(self._own, self._paths.id, kept)
            self._known.update(self._staged)
            self._staged, saved, present = {}, {file.name for file in kept[0].files}, self._watcher.listing()
            # What another node has deleted goes here too, unless the job has since written it again.
            doomed = [name for name in present if name not in saved and is_deleted(name, deleted)]
            doomed = [
                name
                for name in doomed
                if self._is_known(name, present[name])
                or (name not in deleted and self._looked_at.get(name) == present[name])
            ]
            remove_files(self._live, [] if self._is_passive else doomed)
            self._known = {path: one for path, one in self._known.items() if self._name(path) in saved}
            self._watcher.forget([*deleted, *(folder for name in doomed for folder in folders_of(name))])
            write_json(self._paths.known, self._known)

    def store(self, save: Save) -> None:
        """Give the blobs that this node wrote a second home."""
        if store := self._links.store_for_saves():
            manifests.store_part(store, save, self._plan.node_rank, manifests.blob_paths(self._paths, save))

    def record(self, count: int, saved_at: float) -> None:
        records.note_save(self._paths, count, saved_at)

    def collect_blobs(self, save: Save, holders: dict[str, list[int]]) -> None:
        """Get a save's blobs, round the ring from a node that has each, or else from the store."""
        if self._plan.uses_head_folder:
            return
        rank, size = self._plan.node_rank, len(self._plan.peers)
        self._abandoned.clear()
        try:
            for blob, path in manifests.blob_paths(self._paths.root.run(save.run), save).items():
                if save.run != self._paths.id:
                    copy_file(path, f"{self._paths.blobs}/{blob}", link=os.path.basename(path) == blob)
            here = manifests.blob_paths(self._paths, save)
            lacking = {blob: file for blob, file in save.blobs.items() if blob not in here}
            require_space(self._paths.blobs, sum(file.entry.size for file in lacking.values()))
            # A node that holds none of a blob gets it from the store, if the blob is its own to fetch.
            sources = {blob: holders.get(blob) or [file.writer % size] for blob, file in lacking.items()}
            hops = {blob: min((rank - holder) % size for holder in sources[blob]) for blob in lacking}
            if own := {blob: lacking[blob].entry for blob in lacking if not hops[blob]}:
                store = self._links.store_for_saves()
                if not store or len(store.get(blobs_key(save.run), own, self._paths.blobs)) < len(own):
                    raise NodeError("the store lacks a file of it.")
            # The nearest first, so that no two nodes wait for each other.
            if passed := sorted(lacking.keys() - own.keys(), key=lambda blob: (hops[blob], blob)):
                self._note(f"copying {self._plan.job.checkpoint_path} from {self._plan.peers[rank - 1].name}")
                with contextlib.closing(self._links.connect(rank - 1, "blobs")) as wire:
                    for blob in passed:
                        blobs.receive(wire, blob, lacking[blob].entry.size, self._paths.blobs)
        except BaseException:
            self._abandoned.set()
            raise

    def serve_blobs(self, wire: Wire) -> None:
        def send(blob: str, size: int) -> None:
            live = [
                path for path, saved in self._known.items() if saved.hash == blob and self._is_unchanged(path)
            ]
            places = [f"{self._paths.blobs}/{blob}", *live, f"{self._paths.blobs}/{blob}{PARTIAL}"]
            blobs.pass_on(wire, lambda: next(filter(os.path.exists, places), None), size, self._abandoned)

        answer(wire, lambda request: send(*request.args))

    def lay_out(self, save: Save | None) -> str | None:
        """Make the checkpoint exactly this save, or empty, and watch it from there. Returns any damage."""
        with self._lock:
            try:
                if not self._is_passive:
                    restore.lay_out(self._paths, self._plan, save, self._known, self._note)
            except DamagedError as damage:
                return str(damage)
            finally:
                self._known = read_cache(self._paths.known, Known) or {}
            self._is_first, self._is_watching = False, not self._is_passive
            self._watcher.reset()
        return None

    def finish(self, succeeded: bool) -> None:
        """Leave a whole checkpoint among the outputs. Those of a run that succeeded are never touched."""
        self._abandoned.set()
        with self._lock, contextlib.suppress(OSError, Ec2ddpError):
            was_watching, self._is_watching, self._is_passive = self._is_watching, False, True
            if was_watching and not succeeded:
                newest = next(iter(manifests.read_saves(self._own, self._paths.id)), None)
                restore.lay_out(self._paths, self._plan, newest, self._known, self._note, own_part=True)

    def _name(self, path: str) -> str:
        return os.path.basename(path) if path == self._live else path[len(self._live) + 1 :]

    def _is_known(self, name: str, entry: Entry) -> bool:
        saved = self._known.get(self._watcher.path(name))
        return bool(saved and saved.entry == entry)

    def _is_unchanged(self, path: str) -> bool:
        return os.path.exists(path) and signature(os.lstat(path)) == self._known[path].entry
