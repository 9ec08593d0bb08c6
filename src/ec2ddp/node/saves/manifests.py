"""A save is a numbered manifest over blobs, which are chunks of files named by their content.

The manifest is written last. Order comes from its number, and never from a clock.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
from dataclasses import dataclass, field
from typing import Callable, Iterable, Literal, NamedTuple, Sequence

from ec2ddp.core.files.copying import those_that_fit
from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.files.listing import Entry, changed, list_files, signature
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.store.protocol import Store, blobs_key, read_document, saves_key
from ec2ddp.errors import DamagedError, NodeError
from ec2ddp.node.saves.places import ASIDE, name_of_setting, path_of

# What a job wrote as a checkpoint, what else lies in --checkpoint, and the rest.
Role = Literal["state", "beside", "output"]
# Held while a process sends a save to the store, as two senders of one blob would share its draft there.
storing = threading.Lock()


class Chunk(NamedTuple):
    hash: str
    size: int


class File(NamedTuple):
    name: str
    entry: Entry
    chunks: list[Chunk]
    # The rank of the node that wrote it, and whether it is for that node alone.
    writer: int
    own: bool = False
    link: str | None = None
    role: Role = "output"
    # Set for a file that only grows. Where several nodes have one of this name, each keeps its own.
    is_log: bool = False

    @property
    def is_checkpoint(self) -> bool:
        return self.role != "output"

    @property
    def content(self) -> object:
        return self.link or [chunk.hash for chunk in self.chunks]


@dataclass(frozen=True)
class Save:
    run: str
    number: int = 0
    # How many checkpoints the run has saved, and when it wrote the newest. One it was given does not count.
    count: int = 0
    saved_at: float = 0
    # The name of the job's --checkpoint, if it has one.
    path: str = ""
    # Of several versions of a name, the last counts.
    files: list[File] = field(default_factory=list)
    # Files of the project that the job has deleted.
    deleted: list[str] = field(default_factory=list)
    # What `{latest}` stands for, the step at which that was written, and the same for each framework's fit.
    latest: str = ""
    step: int = 0
    fits: dict[str, str] = field(default_factory=dict)
    # What the job has written together, for the plain rule.
    groups: list[dict[str, int]] = field(default_factory=list)
    # How the checkpoint is known: by a writer that the probe saw, by the job's steps or flag, or not at all.
    known_by: Literal["writer", "job", "guess"] = "guess"
    # Whether the checkpoint is text, weights, or known to have the optimizer too.
    form: Literal["text", "weights", "whole"] = "text"
    # An attempt starts from a "whole" one. "behind" is whole too, but of an attempt that ignored a better
    # one. "partial" is of no one moment, and only for `fetch`.
    kind: Literal["whole", "behind", "partial"] = "whole"
    # The working folders of this run and of those that it comes from, which pointer files may name.
    work_folders: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return f"{saves_key(self.run)}/{self.number:06}.json"

    def seen_by(self, rank: int | None) -> dict[str, File]:
        """The version of each name that a node gets."""
        seen = {file.name: file for file in self.files if not file.own}
        seen.update({f.name: f for f in self.files if f.writer == rank and (f.own or f.is_log)})
        return seen

    @property
    def checkpoint(self) -> list[File]:
        """The files without which no attempt can start from it."""
        files = [*self.seen_by(None).values(), *(file for file in self.files if file.own)]
        return [file for file in files if file.is_checkpoint and not file.name.endswith("/")]


def blobs_of(files: Iterable[File]) -> dict[str, int]:
    """The size of each blob."""
    return {chunk.hash: chunk.size for file in files for chunk in file.chunks}


def as_listing(blobs: dict[str, int]) -> dict[str, Entry]:
    return {blob: Entry(size, 0, 0o100600) for blob, size in blobs.items()}


def _with_whole_names(save: Document) -> Document:
    """Migrate format 1, which held --checkpoint alone, named files from there, and had one blob for each."""
    top = name_of_setting(save["path"])

    def whole(name: str) -> str:
        return top if save["is_file"] else os.path.normpath(f"{top}/{name}")

    files = [
        [
            whole(name),
            entry,
            [[blob, entry[0]]] if blob else [],
            writer,
            own,
            link,
            "beside" if is_side else "state",
        ]
        for name, entry, blob, writer, own, link, is_side, _ in save["files"]
    ]
    return {**save, "path": top, "files": files, "latest": whole(save["latest"]), "known_by": "job"}


SAVE = Format(Save, "The save before it is used.", _with_whole_names)


def read_saves(store: Store, run_id: str, on_damage: Callable[[str], object] = str) -> list[Save]:
    """A run's saves in a store, the newest first."""
    saves = []
    for name in filter(re.compile(r"\d+\.json").fullmatch, store.children(saves_key(run_id))):
        try:
            saves.append(read_document(store, f"{saves_key(run_id)}/{name}", SAVE))
        except DamagedError as damage:
            on_damage(str(damage))
    return sorted(filter(None, saves), key=lambda save: -save.number)


def to_start_from(saves: Iterable[Save]) -> list[Save]:
    """The saves that an attempt can start from, the best first."""
    usable = [save for save in saves if save.kind != "partial"]
    return sorted(usable, key=lambda save: (save.kind == "behind", -save.number))


def worth_keeping(saves: Sequence[Save], is_over: bool = False) -> list[Save]:
    """Of saves with the newest first: that one, the best, and the best with the checkpoint before."""
    best = to_start_from(saves)
    earlier = [] if is_over else [save for save in best if save.count < best[0].count]
    numbers = {save.number for save in (*saves[:1], *best[:1], *earlier[:1])}
    return list({save.number: save for save in saves if save.number in numbers}.values())


def blob_paths(paths: RunPaths, save: Save, rank: int) -> dict[str, str]:
    """Where a node has each blob: in its own store, or else as a file of the job's that has not changed."""
    kept = list_files(paths.blobs)
    found = {blob: f"{paths.blobs}/{blob}" for blob in blobs_of(save.files) if blob in kept}
    for file in {**save.seen_by(rank), **{f.name: f for f in save.files if f.writer == rank}}.values():
        if len(file.chunks) == 1 and file.chunks[0].hash not in found:
            with contextlib.suppress(OSError):
                if signature(os.lstat(path := path_of(paths, file.name))) == file.entry:
                    found[file.chunks[0].hash] = path
    return found


def store_part(store: Store, save: Save, rank: int, paths: RunPaths, is_last: bool) -> None:
    """Send the blobs that this node wrote and the store lacks. What fits is sent before this raises."""
    present = store.listing(blobs_key(save.run))
    owners = {c.hash: f for f in save.files if f.writer == rank for c in f.chunks if c.hash not in present}
    if not owners:
        return
    sources = blob_paths(paths, save, rank)
    wanted = {blob: signature(os.stat(sources[blob])) for blob in owners if blob in sources}
    needed = blobs_of(save.checkpoint)
    room, sent = store.room(), {}
    # The checkpoint goes first, and outputs must not crowd out the next one.
    for is_needed, reserve in ((True, 0), (False, 0 if is_last else 2 * sum(needed.values()))):
        part = {blob: entry for blob, entry in wanted.items() if (blob in needed) == is_needed}
        if fitting := those_that_fit(part, room - reserve):
            room -= sum(entry.size for entry in fitting.values())
            sent.update(fitting)
            if spoilt := list(changed(fitting, store.put(blobs_key(save.run), fitting, sources))):
                store.remove(blobs_key(save.run), spoilt)
                raise NodeError(f"{shown(owners[spoilt[0]].name)} changed while it was being stored.")
    if left := [owners[blob] for blob in wanted if blob not in sent]:
        file = max(left, key=lambda file: file.entry.size)
        raise NodeError(f"it has no room for {shown(file.name)} ({file.entry.size / 1e6:,.0f} MB).")
    if lost := [
        file for blob, file in owners.items() if blob not in wanted and not file.name.startswith(ASIDE)
    ]:
        raise NodeError(f"{shown(lost[0].name)} has changed, and this disk had kept no copy.")


def shown(name: str) -> str:
    return name[1:] if name.startswith("/~/") else name


def commit(store: Store, save: Save) -> bool:
    """Write the manifest, so that what has arrived can be fetched. Returns whether the checkpoint has."""
    store.write(save.key, SAVE.dumps(save))
    return blobs_of(save.checkpoint).keys() <= store.listing(blobs_key(save.run)).keys()


def collect(store: Store, run_id: str, kept: Sequence[Save]) -> None:
    """Delete every other save of the run, manifests first."""
    names = {os.path.basename(save.key) for save in kept}
    store.remove(
        saves_key(run_id), [n for n in store.children(saves_key(run_id)) if n[0].isdigit() and n not in names]
    )
    needed = {blob for save in kept for blob in blobs_of(save.files)}
    store.remove(blobs_key(run_id), list(store.listing(blobs_key(run_id)).keys() - needed))
