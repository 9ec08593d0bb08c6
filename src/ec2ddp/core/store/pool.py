"""Code and data in a store: each file's content once, under its hash, however many runs use it.

`trees/KEY.json` lists a tree, and `KEY.done` says that its blobs are all there. A run pins a tree, with
`uses/RUN/KEY`, before it relies on either. It then waits for any sweep, and a sweep announces itself before
it reads the pins. So one of the two always sees the other, and no lock is needed.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from typing import Callable, Container

from ec2ddp.core.codec import encode
from ec2ddp.core.files.copying import require_space
from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.files.listing import Listing, total_size
from ec2ddp.core.files.trees import Content, Tree, blob_listing
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.roster import Endpoint
from ec2ddp.core.store.connect import open_store
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import POOL, Store
from ec2ddp.errors import DamagedError, NodeError

TREES, USES = "trees", "uses"
# A job's data that is in a pool has this before the path of its tree.
IN_STORE = "store:"
_SWEEPING = "trees/sweeping"
# A sweep that has given no sign for this long was killed.
SWEEP_SILENCE_S, SWEEP_WAIT_S = 20, 3600
# A pin may belong to a run that a command is still uploading.
UPLOAD_S = 24 * 3600
DELETED_AT_ONCE = 1000
TREE = Format(Document, "")


def tree_path(key: str) -> str:
    return f"{TREES}/{key}.json"


def read_tree(store: Store, path: str) -> Tree | None:
    return None if (text := store.read(path)) is None else parse_tree(text, path)


def parse_tree(text: str, source: str) -> Tree:
    """Read a tree. The releases listed no hashes, and named a blob after its file's name, size and time."""
    try:
        document = json.loads(text)
        if isinstance(document.get("format"), int):
            return {name: Content(*file) for name, file in TREE.parse(document, source)["files"].items()}
        return {
            name: Content(*entry)._replace(
                blob=hashlib.sha256(encode([name, entry]).encode()).hexdigest()[:32]
            )
            for name, entry in document.items()
        }
    except (ValueError, TypeError, LookupError, AttributeError):
        raise DamagedError(f"{source} is damaged. Start the run anew, with --from.") from None


def dump_tree(tree: Tree) -> str:
    return TREE.dumps({"files": tree})


def pin(store: Store, user: str, key: str) -> bool:
    """Keep a tree for a run or a sweep. Returns whether all of it is there already."""
    store.write(f"{USES}/{user}/{key}", str(time.time()))
    give_up_at = time.monotonic() + SWEEP_WAIT_S
    while sign := store.read(_SWEEPING):
        if time.monotonic() > give_up_at:
            raise NodeError("`ec2ddp rm` has been clearing the store for an hour. Let it end first.")
        if not wait_until(lambda: store.read(_SWEEPING) != sign, SWEEP_SILENCE_S, 0.2):
            store.remove(TREES, [os.path.basename(_SWEEPING)])
    return is_whole(store, key)


def is_whole(store: Store, key: str) -> bool:
    return store.read(f"{TREES}/{key}.done") is not None


def mark_whole(store: Store, key: str, is_whole: bool = True) -> None:
    store.write(f"{TREES}/{key}.done", "") if is_whole else store.remove(TREES, [f"{key}.done"])


def begin_tree(store: Store, key: str, tree: Tree) -> Listing:
    """List a pinned tree in the store, and return the blobs of it that are not there."""
    store.write(tree_path(key), dump_tree(tree))
    blobs = blob_listing(tree)
    return {blob: blobs[blob] for blob in blobs.keys() - set(store.has_blobs(POOL, list(blobs)))}


def send_tree(source: str, store: Store, user: str, key: str) -> None:
    """Give a store a tree that the pool in this host's folder `source` has."""
    if not pin(store, user, key) and (tree := read_tree(LocalFolder(source), tree_path(key))) is not None:
        lacking = begin_tree(store, key, tree)
        mark_whole(store, key, len(store.put(POOL, lacking, f"{source}/{POOL}")) == len(lacking))


def get_tree(store: Store, home: str, user: str, key: str, top: str = "", share: float = 1) -> bool:
    """Copy a tree from a store's folder `top` to the pool in `home`, using at most this share of its room."""
    if pin(own := LocalFolder(home), user, key):
        return True
    if (tree := read_tree(store, top + tree_path(key))) is None:
        return False
    lacking = begin_tree(own, key, tree)
    require_space(home, int(total_size(lacking) / share))
    mark_whole(own, key, is_all := len(store.get(top + POOL, lacking, f"{home}/{POOL}")) == len(lacking))
    return is_all


def borrow_tree(caller: Caller, lent: Endpoint, user: str, key: str) -> None:
    get_tree(open_store(lent, caller.root), caller.root.common, user, key)


def sweep(
    store: Store, removed: Container[str], is_known: Callable[[str], bool], keeps_unpinned: bool
) -> None:
    """Drop the pins of `removed` runs, and delete what no pin holds. It may be killed at any point.

    With `keeps_unpinned`, a run of an earlier release is left, whose blobs have no pins.
    """

    shown = time.monotonic()

    def delete(folder: str, names: list[str]) -> None:
        for start in range(0, len(names), DELETED_AT_ONCE):
            show_life()
            store.remove(folder, names[start : start + DELETED_AT_ONCE])

    def show_life() -> None:
        nonlocal shown
        if time.monotonic() - shown > SWEEP_SILENCE_S / 2 and not store.read(_SWEEPING):
            raise NodeError("the store was too slow to be cleared safely. Repeat the command.")
        store.write(_SWEEPING, os.urandom(8).hex())
        shown = time.monotonic()

    def is_old(name: str) -> bool:
        return time.time() - float(store.read(f"{USES}/{name}") or 0) > UPLOAD_S

    show_life()
    try:
        pins = {name: name.partition("/") for name in store.listing(USES)}
        dead = [
            n for n, (user, _, _) in pins.items() if user in removed or (not is_known(user) and is_old(n))
        ]
        delete(USES, dead)
        live = {pins[name][2]: name for name in pins.keys() - set(dead)}
        needed: set[str] = set()
        for key, name in live.items():
            show_life()
            if (tree := read_tree(store, tree_path(key))) is None and not is_old(name):
                return  # Its blobs are being chosen just now. The next sweep takes the rest.
            needed.update(blob_listing(tree or {}))
        unused = [name for name in store.listing(TREES) if "." in name and name.partition(".")[0] not in live]
        delete(TREES, sorted(unused, key=lambda name: name.endswith(".json")))
        delete(
            POOL, [b for b in store.listing(POOL) if b not in needed and (len(b) == 64 or not keeps_unpinned)]
        )
        delete("listings", [] if keeps_unpinned else list(store.listing("listings")))
    finally:
        store.remove(TREES, [os.path.basename(_SWEEPING)])
