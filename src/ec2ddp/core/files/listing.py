"""Which files a folder holds, and whether they have changed."""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import IO, Any, Callable, Container, Dict, NamedTuple, Sequence

CHUNK_BYTES = 256 * 1024
PARTIAL = ".ec2ddp-part"


class Entry(NamedTuple):
    size: int
    modified_ns: int
    mode: int


# Files by their relative paths.
Listing = Dict[str, Entry]


def signature(status: os.stat_result) -> Entry:
    return Entry(status.st_size, status.st_mtime_ns, status.st_mode)


def total_size(listing: Listing) -> int:
    return sum(entry.size for entry in listing.values())


def list_files(folder: str, skip: Container[str] = ("__pycache__",)) -> Listing:
    """Files and links below a folder. Links are not followed."""
    listing: Listing = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        # A running job may delete what is being listed.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(os.path.join(folder, prefix))):
                if entry.name in skip or entry.name.endswith(PARTIAL):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                elif entry.is_symlink() or entry.is_file():
                    with contextlib.suppress(FileNotFoundError):
                        listing[prefix + entry.name] = signature(entry.stat(follow_symlinks=False))
    return listing


def list_path(path: str) -> Listing:
    """A file or a folder, named relative to its parent."""
    name = os.path.basename(path)
    if os.path.isfile(path):
        return {name: signature(os.stat(path))}
    return {f"{name}/{inner}": entry for inner, entry in list_files(path).items()}


def list_within(top: str) -> Listing:
    """A folder's files, or a single file under the name that it has in a tree, which is empty."""
    return {"": signature(os.lstat(top))} if os.path.isfile(top) else list_files(top)


def changed(new: Listing, old: Listing) -> Listing:
    return {name: entry for name, entry in new.items() if old.get(name) != entry}


def digest_of(file: IO[bytes], size: int) -> Any:
    digest = hashlib.sha256()
    while size:
        chunk = file.read(min(size, CHUNK_BYTES))
        if not chunk:
            break
        digest.update(chunk)
        size -= len(chunk)
    return digest


def checksum(path: str, size: int | None = None) -> str:
    """The SHA-256 of a file, or of its first `size` bytes."""
    with open(path, "rb") as file:
        return str(digest_of(file, os.path.getsize(path) if size is None else size).hexdigest())


def is_same(here: Entry | None, there: Entry) -> bool:
    """Whether size and time agree, to the second, which is all that some file systems keep."""
    return bool(here and (here.size, here.modified_ns // 10**9) == (there.size, there.modified_ns // 10**9))


def checksums(files: Sequence[tuple[str, int]], on_bytes: Callable[[int], object] = int) -> list[str]:
    """The SHA-256 of each file up to its size, from several threads."""
    from concurrent.futures import (
        ThreadPoolExecutor,  # It is slow to import, and most runners do not need it.
    )

    def one(file: tuple[str, int]) -> str:
        found = checksum(*file)
        on_bytes(file[1])
        return found

    batch = len(files) // 256 + 1  # A task for each small file would cost more than its hash.
    batches = (files[start : start + batch] for start in range(0, len(files), batch))
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        return [found for part in threads.map(lambda some: list(map(one, some)), batches) for found in part]


def folders_of(name: str) -> list[str]:
    """The folders above a name, outermost first."""
    return [name[: index + 1] for index, letter in enumerate(name[:-1]) if letter == "/"]
