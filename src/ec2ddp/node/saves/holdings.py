"""One node's own store of a run's saves, and its part in moving their blobs."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Callable, NamedTuple

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import copy_file, require_space
from ec2ddp.core.files.listing import PARTIAL
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import answer
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.folder import STREAMS, LocalFolder
from ec2ddp.core.store.protocol import blobs_key
from ec2ddp.errors import NodeError
from ec2ddp.node.runs import records
from ec2ddp.node.runs.links import Links
from ec2ddp.node.saves import blobs, manifests
from ec2ddp.node.saves.manifests import SAVE, Save, as_listing, blobs_of


class Holdings(NamedTuple):
    saves: list[Save]
    blobs: dict[str, bool]


class NodeStore:
    def __init__(self, paths: RunPaths, plan: Plan, links: Links, note: Callable[[str], None]) -> None:
        self._paths, self._plan, self._links, self._note = paths, plan, links, note
        self._own, self._rank = LocalFolder(paths.root.path), plan.node_rank
        self._saves: dict[int, Save] = {}
        self._sources: dict[str, str] = {}
        self._abandoned = threading.Event()

    def holdings(self, run_id: str) -> Holdings:
        """The saves of this run, or of the one that it continues, and which of their blobs are here."""
        saves = manifests.read_saves(self._own, run_id, lambda damage: self._note(f"warning: {damage}"))
        paths = self._paths.root.run(run_id)
        self._sources = {
            b: p for one in saves for b, p in manifests.blob_paths(paths, one, self._rank).items()
        }
        return Holdings(saves, dict.fromkeys(self._sources, True))

    def add(self, save: Save, kept: list[int]) -> None:
        """Record a save, and delete those whose numbers are not `kept`."""
        self._saves[save.number] = save
        if not self._plan.uses_head_folder:
            self._own.write(save.key, SAVE.dumps(save))
        self.prune(kept)

    def prune(self, kept: list[int]) -> None:
        self._saves = {number: one for number, one in self._saves.items() if number in kept}
        if self._saves.keys() >= set(kept) and not self._plan.uses_head_folder:
            manifests.collect(self._own, self._paths.id, list(self._saves.values()))

    def send(self, number: int, is_last: bool) -> str | None:
        """Give the blobs that this node wrote a second home. Says what is wrong with outputs alone."""
        if not (store := self._links.store_for_saves()):
            return None
        save = self._saves[number]
        try:
            with manifests.storing:
                manifests.store_part(store, save, self._rank, self._paths, is_last)
        except NodeError as error:
            needed = blobs_of(file for file in save.checkpoint if file.writer == self._rank)
            if not needed.keys() <= store.listing(blobs_key(save.run)).keys():
                raise
            return str(error)
        return None

    def hand_over(self, number: int, heir: int) -> None:
        manifests.store_part(self._links.disk_of(heir), self._saves[number], self._rank, self._paths, True)

    def take_charge(self, ranks: list[int], number: int) -> None:
        self.record(self._saves[number].count, self._saves[number].saved_at)
        records.update_state(self._paths, parts=ranks)

    def record(self, count: int, saved_at: float) -> None:
        records.note_save(self._paths, count, saved_at)

    def collect_blobs(self, save: Save, ring: dict[str, list[int]]) -> None:
        """Get a save's blobs. Those in `ring` go round it, from the ranks listed or else from the store."""
        if self._plan.uses_head_folder:
            return
        rank, size, sizes = self._rank, len(self._plan.peers), blobs_of(save.files)
        wanted = {
            **blobs_of(save.seen_by(rank).values()),
            **{blob: sizes[blob] for blob in ring if blob in sizes},
        }
        self._abandoned.clear()
        try:
            for blob in wanted.keys() & self._sources.keys() if save.run != self._paths.id else ():
                path = self._sources[blob]
                copy_file(path, f"{self._paths.blobs}/{blob}", link=os.path.basename(path) == blob)
            lacking = (
                wanted.keys() - self._sources.keys() - self._own.listing(blobs_key(self._paths.id)).keys()
            )
            require_space(self._paths.blobs, sum(wanted[blob] for blob in lacking))
            writers = {chunk.hash: file.writer % size for file in save.files for chunk in file.chunks}
            hops = {
                b: min((rank - one) % size for one in ring[b] or [writers[b]]) for b in lacking & ring.keys()
            }
            if own := {blob: wanted[blob] for blob in lacking if not hops.get(blob)}:
                store = self._links.store_for_saves()
                arrived = store.get(blobs_key(save.run), as_listing(own), self._paths.blobs) if store else {}
                if (own.keys() - arrived.keys()) & (ring.keys() | blobs_of(save.checkpoint).keys()):
                    raise NodeError("the store lacks a file of it.")
            # The nearest first, so that no two nodes wait for each other.
            if passed := sorted(filter(hops.get, hops), key=lambda blob: (hops[blob], blob)):
                what = manifests.shown(save.path) or "the save"
                self._note(f"copying {what} from {self._plan.peers[rank - 1].name}")
                streams = [passed[first::STREAMS] for first in range(min(STREAMS, len(passed)))]
                parallel.each(lambda some: self._receive({blob: wanted[blob] for blob in some}), streams)
        except BaseException:
            self._abandoned.set()
            raise

    def _receive(self, sizes: dict[str, int]) -> None:
        with contextlib.closing(self._links.connect(self._rank - 1, "blobs")) as wire:
            for blob, size in sizes.items():
                blobs.receive(wire, blob, size, self._paths.blobs)

    def serve_blobs(self, wire: Wire) -> None:
        def send(blob: str, size: int) -> None:
            kept = f"{self._paths.blobs}/{blob}"
            places = [kept, self._sources.get(blob, kept), kept + PARTIAL]
            blobs.pass_on(wire, lambda: next(filter(os.path.exists, places), None), size, self._abandoned)

        answer(wire, lambda request: send(*request.args))

    def abandon(self) -> None:
        self._abandoned.set()
