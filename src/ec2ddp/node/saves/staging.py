"""Turns the files that one node had at a moment into blobs, while the job goes on."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import stat
import time
from typing import IO, Container, Iterable, NamedTuple

from ec2ddp.core.files.copying import room_in
from ec2ddp.core.files.listing import Entry, signature
from ec2ddp.node.saves import blobs
from ec2ddp.node.saves.manifests import Chunk, Save
from ec2ddp.node.saves.places import Places
from ec2ddp.node.saves.watcher import Changed

# Files up to this size are read while the ranks stand still, for at most this long.
SMALL_BYTES, STANDING_S = 1 << 20, 0.02
# Of other new files than the checkpoint, one save copies this much. A data set must not take twice its room.
COPIED_BYTES = 64 << 20


class Taken(NamedTuple):
    entry: Entry
    chunks: list[Chunk]
    link: str | None = None


class Stager:
    def __init__(self, places: Places, save: Save, rank: int) -> None:
        self._places = places
        self._before = {name: Taken(file.entry, file.chunks) for name, file in save.seen_by(rank).items()}
        self._in_place: set[str] = set()
        self._read: dict[str, bytes | str] = {}

    def read_small(self, files: Iterable[Changed]) -> None:
        """Read links and small files now, the newest first, since those are the likeliest to change again."""
        self._read, give_up_at = {}, time.monotonic() + STANDING_S
        for file in sorted(files, key=lambda file: file.age_s):
            with contextlib.suppress(OSError):
                if stat.S_ISLNK(file.entry.mode):
                    self._read[file.name] = os.readlink(self._places.path(file.name))
                elif stat.S_ISREG(file.entry.mode) and file.entry.size <= SMALL_BYTES and not file.is_gone:
                    with open(self._places.path(file.name), "rb") as source:
                        data = source.read(file.entry.size)
                        now = signature(os.fstat(source.fileno()))
                    if len(data) == file.entry.size and (now == file.entry or file.is_log):
                        self._read[file.name] = data
            if time.monotonic() > give_up_at:
                return

    def take(self, files: Iterable[Changed], copied: Container[str], is_last: bool) -> dict[str, Taken]:
        """Keep these files, and leave out those that are no longer as they were. The `copied` go first.

        With `is_last`, nobody writes the job's own folder again.
        """
        taken, room, allowance = {}, room_in(self._places.paths.blobs), COPIED_BYTES
        disk_bytes = shutil.disk_usage(self._places.paths.folder).total
        for file in sorted(files, key=lambda file: (file.name not in copied, file.entry.size)):
            name, size = file.name, file.entry.size
            if (
                size > disk_bytes and name not in copied
            ):  # It is mostly holes, and hashing those could take days.
                continue
            if is_last and not (name.startswith("/") or size <= SMALL_BYTES):
                is_copied = file.is_log and name in self._before
            elif name in copied or name in self._before:
                is_copied = True
            else:
                is_copied = (allowance := allowance - size) >= 0
            is_copied = is_copied and (room := room - size) >= 0 if size else True
            with contextlib.suppress(
                FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError
            ):
                if found := self._take(file, is_copied):
                    taken[name] = self._before[name] = found
        self._read = {}
        return taken

    def _take(self, file: Changed, is_copied: bool) -> Taken | None:
        name, entry, path = file.name, file.entry, self._places.path(file.name)
        read, before = self._read.get(name), self._before.get(name, Taken(entry, []))
        if name.endswith("/"):
            return Taken(entry, [])
        if stat.S_ISLNK(entry.mode):
            return Taken(entry, [], read if isinstance(read, str) else os.readlink(path))
        if name in self._in_place and before.entry == entry and not is_copied:
            return before

        def chunks_of(source: IO[bytes]) -> list[Chunk]:
            if is_copied:
                return blobs.keep(source, entry.size, before.chunks, self._places.paths.blobs)
            self._in_place.add(name)
            return blobs.in_place(source, entry.size)

        if isinstance(read, bytes):
            return Taken(entry, chunks_of(io.BytesIO(read)))
        with open(path, "rb") as source:
            if signature(os.fstat(source.fileno())) != entry and not file.is_log:
                return None
            chunks = chunks_of(source)
            if signature(os.fstat(source.fileno())) != entry:
                # A log may have grown, but a database rewrites its head as it does. Only a hash tells.
                source.seek(0)
                if (
                    not (file.is_log and is_copied)
                    or [c for c, _ in blobs.cut(source, entry.size, chunks)] != chunks
                ):
                    return None
        return Taken(entry, chunks) if sum(chunk.size for chunk in chunks) == entry.size else None
