"""Turns files on this machine into a tree. Each is hashed once, and again only after it has been touched."""

import contextlib
import functools
import hashlib
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ec2ddp import state
from ec2ddp.console import Console, Progress
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.files.listing import PARTIAL, checksums
from ec2ddp.core.files.trees import Tree, as_data, key_of
from ec2ddp.errors import UsageError

MAX_DATA_FILES = 5_000_000
# A file that was written this recently could change again without its times showing it.
FINE_TICK_NS, COARSE_TICK_NS = 20_000_000, 2_000_000_000

Statuses = dict[str, os.stat_result]


@dataclass(frozen=True)
class LocalTree:
    top: str
    key: str
    # Listing many files takes time, and a store that has the key needs no list.
    list_files: Callable[[], Tree]

    @functools.cached_property
    def files(self) -> Tree:
        return self.list_files()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def path(self, name: str) -> str:
        return f"{self.top}/{name}" if name else self.top


def hash_files(top: str, statuses: Statuses, on_bytes: Callable[[int], object] = int) -> dict[str, str]:
    """Each regular file's SHA-256. No program can set a file's time of change, so that tells an edit."""
    cache, now = _cache_of(top), time.time_ns()
    known: Any = read_cache(cache, dict[str, Any]) or {}
    marks = {
        name: f"{one.st_size} {one.st_mtime_ns} {one.st_ctime_ns} {one.st_ino} "
        for name, one in statuses.items()
        if stat.S_ISREG(one.st_mode)
    }
    hashes = {
        name: line[-64:] for name, mark in marks.items() if (line := str(known.get(name))).startswith(mark)
    }
    if new := [name for name in marks if name not in hashes]:
        try:
            found = checksums(
                [(f"{top}/{name}" if name else top, statuses[name].st_size) for name in new], on_bytes
            )
        except OSError as error:
            raise UsageError(
                f"{error.filename} cannot be read: {error.strerror}. Leave it out, or try again."
            ) from None
        hashes |= zip(new, found, strict=True)
        settled = (name for name in marks if _is_settled(statuses[name].st_ctime_ns, now))
        with contextlib.suppress(OSError):
            write_json(cache, {name: marks[name] + hashes[name] for name in settled})
    return hashes


def _is_settled(changed_ns: int, now_ns: int) -> bool:
    return now_ns - changed_ns > (FINE_TICK_NS if changed_ns % 10**9 else COARSE_TICK_NS)


def hash_data(source: Path, console: Console) -> LocalTree:
    now, statuses = time.time_ns(), list_data(top := os.path.realpath(source))

    @functools.cache
    def files() -> Tree:
        progress = Progress(console, f"Reading {source}", sum(one.st_size for one in statuses.values()))
        hashes = hash_files(top, statuses, progress.advance)
        return {name: as_data(one.st_size, one.st_mode, hashes[name]) for name, one in statuses.items()}

    marks = "\0".join(
        f"{name}\0{one.st_ino} {one.st_size} {one.st_mtime_ns} {one.st_ctime_ns}"
        for name, one in statuses.items()
    )
    mark, memory = hashlib.sha256(os.fsencode(marks)).hexdigest(), _cache_of(top).with_suffix(".key")
    if key := (read_cache(memory, dict[str, str]) or {}).get(mark):
        return LocalTree(top, key, files)
    key = key_of(files())
    with contextlib.suppress(OSError):
        if all(_is_settled(one.st_ctime_ns, now) for one in statuses.values()):
            write_json(memory, {mark: key})
    return LocalTree(top, key, files)


def _cache_of(top: str) -> Path:
    return state.home() / "hashes" / f"{hashlib.sha256(os.fsencode(top)).hexdigest()[:16]}.json"


def list_data(top: str) -> Statuses:
    """List a file, or a folder's files. Links are followed, since they would dangle on a node."""
    if not os.path.isdir(top):
        return {"": os.stat(top)} if os.path.isfile(top) else {}
    statuses: Statuses = {}
    pending = [("", [os.path.realpath(top)])]
    while pending:
        prefix, above = pending.pop()
        for entry in os.scandir(f"{top}/{prefix}"):
            if entry.name == "__pycache__" or entry.name.endswith(PARTIAL):
                continue
            if entry.is_file():
                statuses[prefix + entry.name] = entry.stat()
            elif entry.is_symlink() or entry.is_dir():
                real = os.path.realpath(entry.path)
                if not os.path.exists(real) or any(
                    f"{one}/".startswith(f"{real.rstrip('/')}/") for one in above
                ):
                    name = f"{os.path.basename(top)}/{prefix}{entry.name}"
                    raise UsageError(
                        f"The link {name} leads nowhere, or in a circle. Remove it, and try again."
                    )
                pending += [(f"{prefix}{entry.name}/", [*above, real])] if entry.is_dir() else []
        if len(statuses) > MAX_DATA_FILES:
            raise UsageError(f"{top} has over {MAX_DATA_FILES:,} files. Pack them into shards.")
    return statuses
