"""A folder as a store: this host's own, or another's at the end of a wire."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, ContextManager

from ec2ddp.core import parallel
from ec2ddp.core.files.copying import copy_file, inside, remove_files, room_in
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.listing import Listing, list_files, total_size
from ec2ddp.core.files.trees import UNTOUCHED_NS
from ec2ddp.core.rpc import transfer
from ec2ddp.core.rpc.client import call
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.rpc.streaming import OnBytes, Sources, source_path
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run.roster import Endpoint
from ec2ddp.core.store.protocol import POOL

# AWS limits each connection to 5 Gbit/s. Through SSH, each stream is a login.
STREAMS, SSH_STREAMS = 12, 3
BYTES_FOR_A_STREAM = 16 << 20


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def read(self, key: str) -> str | None:
        with contextlib.suppress(FileNotFoundError), open(inside(self._path, key), "rb") as file:
            return file.read().decode(errors="replace")
        return None

    def write(self, key: str, text: str) -> None:
        write_text(inside(self._path, key), text)

    def children(self, prefix: str) -> list[str]:
        folder = inside(self._path, prefix)
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def listing(self, prefix: str) -> Listing:
        return list_files(inside(self._path, prefix))

    def put(
        self, prefix: str, listing: Listing, sources: Sources, on_bytes: OnBytes | None = None
    ) -> Listing:
        for name in listing:
            copy_file(source_path(sources, name), inside(self._path, f"{prefix}/{name}"))
        return listing

    def get(self, prefix: str, listing: Listing, folder: str, on_bytes: OnBytes | None = None) -> Listing:
        source = inside(self._path, prefix)
        present = {name: entry for name, entry in listing.items() if os.path.lexists(inside(source, name))}
        return LocalFolder(folder).put(".", present, source)

    def remove(self, prefix: str, names: list[str]) -> None:
        remove_files(inside(self._path, prefix), names)

    def has_blobs(self, prefix: str, names: list[str]) -> list[str]:
        folder, found = inside(self._path, prefix), []
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found += [name] if os.lstat(inside(folder, name)).st_mtime_ns == UNTOUCHED_NS else []
        return found

    def room(self) -> float:
        return room_in(self._path)


def _read(caller: Caller, key: str) -> str | None:
    folder, name = os.path.split(caller.path(key))
    return LocalFolder(folder).read(name)


def _write(caller: Caller, key: str, text: str) -> None:
    write_text(caller.path(key), text)


def _children(caller: Caller, prefix: str) -> list[str]:
    return LocalFolder(caller.path(prefix)).children(".")


def _has_blobs(caller: Caller, prefix: str, names: list[str]) -> list[str]:
    return LocalFolder(caller.path(prefix)).has_blobs(".", names)


def _room(caller: Caller) -> float:
    return min(room_in(caller.path(name)) for name in ("saves", "mirror"))


READING = (_read, _children, _has_blobs, transfer.list_folder, transfer.send)
WRITING = (_write, _room, transfer.make_room, transfer.receive, transfer.remove)


def lend(caller: Caller, address: str) -> Endpoint:
    """Let other nodes read the store on this one, for as long as the session lasts."""
    return transfer.serving(caller.root, address, READING)


class RemoteFolder:
    """The root of another host. `connection` lends a wire to an agent or a runner there."""

    def __init__(self, connection: Callable[[], ContextManager[Wire]], streams: int = 1) -> None:
        self._connection, self._streams = connection, streams

    def _in_streams(self, listing: Listing, move: Callable[[Wire, Listing], Listing]) -> Listing:
        names = sorted(listing, key=lambda name: -listing[name].size)
        streams = max(1, min(self._streams, len(names), total_size(listing) // BYTES_FOR_A_STREAM))

        def stream(part: Listing) -> Listing:
            with self._connection() as wire:
                return move(wire, part)

        if streams == 1:
            return stream(listing)
        parts = [{name: listing[name] for name in names[first::streams]} for first in range(streams)]
        return {name: entry for part in parallel.each(stream, parts) for name, entry in part.items()}

    def read(self, key: str) -> str | None:
        with self._connection() as wire:
            return call(wire, _read, key)

    def write(self, key: str, text: str) -> None:
        with self._connection() as wire:
            call(wire, _write, key, text)

    def children(self, prefix: str) -> list[str]:
        with self._connection() as wire:
            return call(wire, _children, prefix)

    def listing(self, prefix: str) -> Listing:
        with self._connection() as wire:
            return call(wire, transfer.list_folder, prefix)

    def put(
        self, prefix: str, listing: Listing, sources: Sources, on_bytes: OnBytes | None = None
    ) -> Listing:
        return self._in_streams(
            listing, lambda wire, part: transfer.upload(wire, sources, part, prefix, on_bytes, prefix == POOL)
        )

    def get(self, prefix: str, listing: Listing, folder: str, on_bytes: OnBytes | None = None) -> Listing:
        return self._in_streams(
            listing, lambda wire, part: transfer.download(wire, prefix, part, folder, on_bytes)
        )

    def remove(self, prefix: str, names: list[str]) -> None:
        with self._connection() as wire:
            call(wire, transfer.remove, prefix, names)

    def has_blobs(self, prefix: str, names: list[str]) -> list[str]:
        with self._connection() as wire:
            return call(wire, _has_blobs, prefix, names)

    def room(self) -> float:
        with self._connection() as wire:
            return call(wire, _room)
