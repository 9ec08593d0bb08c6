"""A node's blobs: cut from the job's files, joined again, and passed on from node to node as they arrive."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shutil
import threading
import time
from collections import Counter
from typing import IO, Callable, Container, Iterator, Mapping, Sequence, TypeVar

from ec2ddp.core.files.copying import discard, draft_of, inside, stamp
from ec2ddp.core.files.listing import CHUNK_BYTES, PARTIAL, digest_of
from ec2ddp.core.rpc.server import Request
from ec2ddp.core.rpc.streaming import OnBytes, make_parent
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.store.protocol import Store, blobs_key
from ec2ddp.errors import DamagedError, NodeError
from ec2ddp.node.saves.manifests import Chunk, File, as_listing, blobs_of, shown

WAIT_S = 3600
BLOB_BYTES = 8 << 20
MAX_THREADS = 16

Result = TypeVar("Result")


def _sizes(size: int, before: Sequence[Chunk]) -> list[int]:
    """Cut a file where its last version was cut, so that one which has grown has only a new tail."""
    sizes = [chunk.size for chunk in before]
    if sum(sizes) > size or max(sizes, default=0) > BLOB_BYTES:
        sizes = []
    tail = size - sum(sizes)
    # Tails of like size are joined, so that a log of many small steps has few chunks.
    while sizes and sizes[-1] <= tail and sizes[-1] + tail <= BLOB_BYTES:
        tail += sizes.pop()
    return [*sizes, *(min(BLOB_BYTES, tail - start) for start in range(0, tail, BLOB_BYTES))]


def cut(source: IO[bytes], size: int, before: Sequence[Chunk]) -> Iterator[tuple[Chunk, bytes]]:
    for length in _sizes(size, before):
        data = source.read(length)
        yield Chunk(hashlib.sha256(data).hexdigest(), len(data)), data


def keep(source: IO[bytes], size: int, before: Sequence[Chunk], folder: str) -> list[Chunk]:
    """Copy a file's chunks into a folder, but for those that are there. Each is hashed as it is copied."""
    os.makedirs(folder, exist_ok=True)
    sizes, reading = _sizes(size, before), threading.Lock()

    def keep_one(start: int, length: int) -> Chunk:
        with reading:
            source.seek(start)
            data = source.read(length)
        chunk = Chunk(hashlib.sha256(data).hexdigest(), len(data))
        if not os.path.exists(path := f"{folder}/{chunk.hash}"):
            draft = draft_of(f"{path}.{start}")  # Two chunks may be alike.
            try:
                with open(draft, "wb") as file:
                    file.write(data)
                os.replace(draft, path)
            finally:
                discard(draft)
        return chunk

    return _on_threads(keep_one, sizes)


def _on_threads(work: Callable[[int, int], Result], sizes: list[int]) -> list[Result]:
    """Do work on each of a file's chunks, given its start and its length."""
    starts = [0, *itertools.accumulate(sizes)]
    if len(sizes) < 4:
        return list(map(work, starts, sizes))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as threads:
        return list(threads.map(work, starts, sizes))


def in_place(source: IO[bytes], size: int) -> list[Chunk]:
    """Hash a file that is not copied. It stands for its one blob for as long as it does not change."""
    return [Chunk(digest_of(source, size).hexdigest(), size)]


def place(file: File, sources: Mapping[str, str], path: str, spent: Container[str] = ()) -> None:
    """Put a file of a save in place, checking its content on the way. `spent` blobs are used up."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    discard(draft := draft_of(path))
    if file.link:
        os.symlink(file.link, draft)
    elif len(file.chunks) == 1 and (blob := file.chunks[0].hash) in spent and _can_move(sources[blob], path):
        _copy_checked(file, file.chunks[0], sources[blob], None)
        os.replace(sources[blob], draft)
    elif not any(chunk.hash in spent for chunk in file.chunks):
        chunks = dict(zip(itertools.accumulate([0, *(chunk.size for chunk in file.chunks)]), file.chunks))
        open(draft, "wb").close()

        def copy(start: int, _: int) -> None:
            with open(draft, "r+b") as target:
                target.seek(start)
                _copy_checked(file, chunks[start], sources[chunks[start].hash], target)

        _on_threads(copy, [chunk.size for chunk in file.chunks])
    else:
        last = {chunk.hash: index for index, chunk in enumerate(file.chunks)}
        with open(draft, "wb") as target:
            for index, chunk in enumerate(file.chunks):
                _copy_checked(file, chunk, sources[chunk.hash], target)
                if chunk.hash in spent and last[chunk.hash] == index:
                    os.unlink(sources[chunk.hash])
    stamp(draft, file.entry)
    os.replace(draft, path)


def _can_move(source: str, path: str) -> bool:
    status = os.stat(source)
    return status.st_nlink == 1 and status.st_dev == os.stat(os.path.dirname(path)).st_dev


def _copy_checked(file: File, chunk: Chunk, path: str, target: IO[bytes] | None) -> None:
    digest = hashlib.sha256()
    with open(path, "rb") as source:
        while data := source.read(1 << 20):
            digest.update(data)
            if target:
                target.write(data)
    if digest.hexdigest() != chunk.hash:
        if os.path.basename(path) == chunk.hash:
            os.unlink(path)
        raise DamagedError(f"a copy of {shown(file.name)} is damaged.")


def pass_on(wire: Wire, locate: Callable[[], str | None], size: int, abandoned: threading.Event) -> None:
    """Send a blob that may still be arriving here. `locate` gives its path once it has begun to."""
    give_up_at, file = time.monotonic() + WAIT_S, None
    with contextlib.ExitStack() as stack:
        while not file or file.tell() < size:
            with contextlib.suppress(FileNotFoundError):
                file = file or ((path := locate()) and stack.enter_context(open(path, "rb"))) or None
            if file and (chunk := file.read(CHUNK_BYTES)):
                wire.send_data(chunk)
            elif (not file or file.tell() < size) and (abandoned.wait(0.02) or time.monotonic() > give_up_at):
                raise NodeError("the node before this one could not get the save.")


def receive(wire: Wire, blob: str, size: int, blobs: str) -> None:
    os.makedirs(blobs, exist_ok=True)
    # Unbuffered, because the next node reads it as it grows.
    with open(draft := f"{blobs}/{blob}{PARTIAL}", "wb", buffering=0) as file:
        wire.send(Request("blob", [blob, size], {}))
        wire.reply(object, file.write)
    os.replace(draft, f"{blobs}/{blob}")


def get_files(
    sources: Sequence[tuple[Store, Container[str] | None]],
    run_id: str,
    files: Mapping[str, File],
    to: str,
    on_bytes: OnBytes | None = None,
) -> list[str]:
    """Write a save's files into a folder, from stores that hold these blobs. Returns those written."""
    arriving, wanted = f"{to}/.blobs{PARTIAL}", as_listing(blobs_of(files.values()))
    paths: dict[str, str] = {}
    written = []
    for store, held in sources:
        if part := {
            blob: wanted[blob] for blob in wanted.keys() - paths.keys() if held is None or blob in held
        }:
            paths |= {
                blob: f"{arriving}/{blob}" for blob in store.get(blobs_key(run_id), part, arriving, on_bytes)
            }
    uses = Counter(blob for file in files.values() for blob in blobs_of([file]))
    for name, file in files.items():
        uses.subtract(own := blobs_of([file]).keys())
        if own <= paths.keys():
            make_parent(to, path := inside(to, name))
            place(file, paths, path, {blob for blob in own if not uses[blob]})
            written.append(name)
    shutil.rmtree(arriving, ignore_errors=True)
    return written
