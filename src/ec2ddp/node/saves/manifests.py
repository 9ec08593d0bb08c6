"""A save is a numbered manifest over blobs that are named by their content.

The manifest is written last. Order comes from its number, and never from a clock.
"""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from typing import Callable, Dict, NamedTuple, Sequence

from ec2ddp.core.files.documents import Format, read_cache
from ec2ddp.core.files.listing import Entry, changed, list_files, signature
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.store.protocol import Store, blobs_key, read_document, saves_key
from ec2ddp.errors import DamagedError, NodeError


class File(NamedTuple):
    # Within the checkpoint's folder, or the checkpoint's own name if it is one file.
    name: str
    entry: Entry
    # The blob's SHA-256. A link has its target in `link` instead.
    hash: str
    # The rank of the node that wrote it, and whether it is for that node alone.
    writer: int
    own: bool = False
    link: str | None = None
    # A log or status file, which is no part of the job's state.
    rider: bool = False  # A side file, by the name that stored saves give it.
    is_weights: bool = False


@dataclass(frozen=True)
class Save:
    run: str
    number: int
    # How many saves the run has made. One that it was given to start from does not count.
    count: int
    saved_at: float
    # The job's --checkpoint, and whether that is one file.
    path: str
    is_file: bool
    files: list[File]
    # What `{latest}` stands for, within the checkpoint.
    latest: str = ""
    # What the next save is expected to write, and how often each was awaited in vain. See `wholeness`.
    shape: dict[str, int] = field(default_factory=dict)
    misses: dict[str, int] = field(default_factory=dict)
    # Names under which nodes wrote different contents.
    contested: list[str] = field(default_factory=list)

    @property
    def blobs(self) -> dict[str, File]:
        return {file.hash: file for file in reversed(self.files) if file.hash}

    @property
    def size(self) -> int:
        return sum(file.entry.size for file in self.blobs.values())

    @property
    def key(self) -> str:
        return f"{saves_key(self.run)}/{self.number:06}.json"


class Saved(NamedTuple):
    entry: Entry
    hash: str


# The paths of a node's checkpoint files that are in a save, as they were then.
Known = Dict[str, Saved]
SAVE = Format(Save, "The save before it is used.")


def read_saves(store: Store, run_id: str, on_damage: Callable[[str], object] = str) -> list[Save]:
    """A run's saves in a store, the newest first."""
    saves = []
    for name in filter(re.compile(r"\d+\.json").fullmatch, store.children(saves_key(run_id))):
        try:
            saves.append(read_document(store, f"{saves_key(run_id)}/{name}", SAVE))
        except DamagedError as damage:
            on_damage(str(damage))
    return sorted(filter(None, saves), key=lambda save: -save.number)


def blob_paths(paths: RunPaths, save: Save) -> dict[str, str]:
    """Where this node has each blob: in its own store, or else as a checkpoint file that has not changed."""
    found = {}
    for path, (entry, blob) in (read_cache(paths.known, Known) or {}).items():
        with contextlib.suppress(OSError):
            if signature(os.lstat(path)) == entry:
                found[blob] = path
    found.update({blob: f"{paths.blobs}/{blob}" for blob in list_files(paths.blobs)})
    return {blob: found[blob] for blob in save.blobs if blob in found}


def store_part(store: Store, save: Save, rank: int, sources: dict[str, str]) -> None:
    """Send those of the blobs that this node wrote which the store lacks."""
    present = store.listing(blobs_key(save.run))
    lacking = [blob for blob, file in save.blobs.items() if file.writer == rank and blob not in present]
    if lost := [blob for blob in lacking if blob not in sources]:
        raise NodeError(f"{save.blobs[lost[0]].name} has changed, and this disk had no room to keep a copy.")
    wanted = {blob: signature(os.stat(sources[blob])) for blob in lacking}
    if wanted and (spoilt := list(changed(wanted, store.put(blobs_key(save.run), wanted, sources)))):
        store.remove(blobs_key(save.run), spoilt)
        raise NodeError(f"{save.blobs[spoilt[0]].name} changed while it was being stored.")


def commit(store: Store, save: Save) -> bool:
    """Write the manifest, if every blob is there."""
    if is_whole := save.blobs.keys() <= store.listing(blobs_key(save.run)).keys():
        store.write(save.key, SAVE.dumps(save))
    return is_whole


def collect(store: Store, run_id: str, kept: Sequence[Save]) -> None:
    """Delete every other save of the run, manifests first."""
    names = {os.path.basename(save.key) for save in kept}
    store.remove(
        saves_key(run_id), [n for n in store.children(saves_key(run_id)) if n[0].isdigit() and n not in names]
    )
    needed = {blob for save in kept for blob in save.blobs}
    store.remove(blobs_key(run_id), list(store.listing(blobs_key(run_id)).keys() - needed))
