"""Code and data in a store: each version of a file once, however many runs use it."""

from __future__ import annotations

import hashlib
import os
import shutil

from ec2ddp.core.codec import encode
from ec2ddp.core.files.copying import inside, require_space
from ec2ddp.core.files.listing import PARTIAL, Listing, changed, total_size
from ec2ddp.core.rpc.streaming import OnBytes, Sources, make_parent, source_path
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import NodeError

POOL = "pool"


def _keys(listing: Listing) -> dict[str, str]:
    """Key files by name, size and time, so that none is read to learn that the store has it."""
    return {
        hashlib.sha256(encode([name, entry]).encode()).hexdigest()[:32]: name
        for name, entry in listing.items()
    }


def missing_from_pool(store: Store, listing: Listing) -> Listing:
    present = store.listing(POOL)
    return {name: listing[name] for key, name in _keys(listing).items() if key not in present}


def put_in_pool(store: Store, listing: Listing, sources: Sources, on_bytes: OnBytes | None = None) -> None:
    names = _keys(listing)
    paths = {key: source_path(sources, name) for key, name in names.items()}
    wanted = {key: listing[name] for key, name in names.items()}
    if spoilt := list(changed(wanted, store.put(POOL, wanted, paths, on_bytes))):
        store.remove(POOL, spoilt)
        raise NodeError(f"{names[spoilt[0]]} changed while it was being stored.")


def get_from_pool(store: Store, listing: Listing, folder: str) -> Listing:
    """Copy files from the pool to a folder, and return those that it has."""
    names, arriving = _keys(listing), f"{folder}/.pool{PARTIAL}"
    require_space(folder, total_size(listing))
    arrived = store.get(POOL, {key: listing[name] for key, name in names.items()}, arriving)
    for key in arrived:
        make_parent(folder, path := inside(folder, names[key]))
        os.replace(f"{arriving}/{key}", path)
    shutil.rmtree(arriving, ignore_errors=True)
    return {names[key]: entry for key, entry in arrived.items()}
