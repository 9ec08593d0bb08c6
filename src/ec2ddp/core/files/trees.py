"""A tree lists files by their contents. A run's code and each of its data sets is one."""

from __future__ import annotations

import hashlib
import stat
from typing import Dict, NamedTuple

from ec2ddp.core.codec import encode
from ec2ddp.core.files.listing import Entry, Listing

# The time of every blob and of every file of data, so that a write to one shows. ZIP cannot hold 1970.
UNTOUCHED_NS = 946_684_800 * 10**9


class Content(NamedTuple):
    size: int
    modified_ns: int
    mode: int
    # Its name in a pool, which is its SHA-256. A link has none.
    blob: str = ""
    link: str | None = None

    @property
    def entry(self) -> Entry:
        return Entry(self.size, self.modified_ns, self.mode)

    @property
    def identity(self) -> tuple[str, str | None, int]:
        return self.blob, self.link, self.mode & stat.S_IXUSR


# By their relative paths. Data that is a single file has the name "".
Tree = Dict[str, Content]


def key_of(tree: Tree) -> str:
    """Name a tree by its files' names and contents, whatever their times."""
    return hashlib.sha256(
        encode([(name, tree[name].identity) for name in sorted(tree)]).encode()
    ).hexdigest()[:32]


def differing(new: Tree, old: Tree) -> list[str]:
    """The names that `old` lacks, or has with other contents."""
    return [name for name, file in new.items() if name not in old or old[name].identity != file.identity]


def blob_listing(tree: Tree) -> Listing:
    return {file.blob: Entry(file.size, UNTOUCHED_NS, file.mode) for file in tree.values() if file.blob}


def as_data(size: int, mode: int, blob: str) -> Content:
    return Content(size, UNTOUCHED_NS, stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644), blob)
