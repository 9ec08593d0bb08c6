"""Copying, moving and removing files within one host."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import subprocess
from typing import Iterable

from ec2ddp.core.files.listing import PARTIAL, Entry, Listing
from ec2ddp.errors import NodeError

DISK_RESERVE_BYTES = 200_000_000
# This much may go into the reserve, so that records and logs are still written.
SMALL_BYTES = 10_000_000


def room_in(folder: str) -> int:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    free = shutil.disk_usage(folder).free
    return max(free - DISK_RESERVE_BYTES, min(free // 10, SMALL_BYTES))


def require_space(folder: str, size: int) -> None:
    if size > (free := room_in(folder)):
        raise NodeError(
            f"{size / 1e6:,.0f} MB do not fit in {folder}, which has {free / 1e6:,.0f} MB to spare. "
            "Free some space, or use a larger disk."
        )


def inside(folder: str, name: str) -> str:
    """Join a name that came from another machine, which must not lead out of the folder."""
    if name.startswith("/") or ".." in name.split("/"):
        raise NodeError(f"{name!r} would lie outside {folder}.")
    return os.path.join(folder, name)


def draft_of(path: str) -> str:
    # The name is hashed so that it stays within the file system's limit on length.
    folder, name = os.path.split(path)
    return os.path.join(folder, "." + hashlib.sha256(os.fsencode(name)).hexdigest()[:16] + PARTIAL)


def remove_files(folder: str, names: Iterable[str]) -> None:
    """Remove files, and the folders that this leaves empty."""
    for name in names:
        with contextlib.suppress(OSError):
            if os.path.lexists(inside(folder, name)):
                os.unlink(inside(folder, name))
            while "/" in name:
                name = os.path.dirname(name)
                os.rmdir(os.path.join(folder, name))


def copy_files(source: str, names: Iterable[str], destination: str) -> None:
    """Copy files between two folders, with their modes and times."""
    for name in names:
        copy_file(os.path.join(source, name), os.path.join(destination, name))


def copy_file(source: str, target: str, link: bool = False) -> None:
    """Copy a file atomically. With `link`, the two share their content if the disk allows it."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = draft_of(target)
    discard(draft)
    with contextlib.suppress(OSError):
        if link:
            os.link(source, draft, follow_symlinks=False)
    if not os.path.lexists(draft):
        shutil.copy2(source, draft, follow_symlinks=False)
    os.replace(draft, target)
    discard(draft)  # Renaming does nothing where both names are of one file already.


def copy_tree(source: str, destination: str) -> None:
    shutil.rmtree(destination, ignore_errors=True)
    copied = subprocess.run(["cp", "-RPp", source, destination], capture_output=True, text=True)
    if copied.returncode:
        raise NodeError(f"the code could not be copied: {copied.stderr.strip()[:300]}")


def move_file(source: str, destination: str) -> None:
    os.makedirs(os.path.dirname(destination), exist_ok=True)
    shutil.move(source, destination)


def stamp(path: str, entry: Entry) -> None:
    if not stat.S_ISLNK(entry.mode):
        os.chmod(path, entry.mode & 0o777)
    os.utime(path, ns=(entry.modified_ns,) * 2, follow_symlinks=False)


def those_that_fit(listing: Listing, room: float) -> Listing:
    """Choose the files that fit, smallest first, so that a huge one keeps no other out."""
    fitting = {}
    for name, entry in sorted(listing.items(), key=lambda item: item[1].size):
        if (room := room - entry.size) >= 0 or not entry.size:
            fitting[name] = entry
    return fitting


def discard(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
