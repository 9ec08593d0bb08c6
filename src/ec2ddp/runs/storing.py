"""Getting the nodes ready to use the cluster's store, and putting data there for them."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ec2ddp.console import Console, Progress
from ec2ddp.core.codec import encode
from ec2ddp.core.files.listing import Listing, total_size
from ec2ddp.core.rpc.streaming import Sources
from ec2ddp.core.run.roster import StoreAt
from ec2ddp.core.store.pool import missing_from_pool, put_in_pool
from ec2ddp.core.store.protocol import Store
from ec2ddp.model.cluster import Host, metadata_url
from ec2ddp.model.units import count, format_size
from ec2ddp.node.environment.downloads import IN_STORE
from ec2ddp.remote.session import Session
from ec2ddp.runs.libraries import install, library_files
from ec2ddp.runs.pushing import following_links

_FOR_S3 = re.compile(r"(?!botocore/data/(?!s3/)[^/]+/).*")


def store_at(session: Session) -> StoreAt | None:
    cluster = session.cluster
    if not cluster.store:
        return StoreAt(host.name) if (host := cluster.store_host) else None
    library = f"lib/botocore-{importlib.metadata.version('botocore')}"
    return StoreAt(None, cluster.store, cluster.region, session.bucket.endpoint, metadata_url(), library)


def equip(session: Session, at: StoreAt | None, hosts: Sequence[Host], console: Console) -> None:
    if at and at.host and session.cluster.door.state == "running":
        session.agent(session.cluster.door)  # Puts the code there that receives the nodes' copies.
    if at and at.library:
        parts = functools.partial(library_files, ["botocore"], _FOR_S3)
        install(session, hosts, at.library, parts, console, "botocore.session")


def store_data(store: Store, source: Path, destination: str, console: Console) -> str:
    """Put local data in the store, and return the URL by which nodes ask for it."""
    top = source.resolve()
    found = following_links(top)
    renamed = {os.path.basename(destination) + name[len(top.name) :]: name for name in found}
    paths = {name: str(top.parent / old) for name, old in renamed.items()}
    listing = {name: found[old] for name, old in renamed.items()}
    return IN_STORE + store_files(store, listing, paths, destination, console)


def store_files(store: Store, listing: Listing, sources: Sources, what: str, console: Console) -> str:
    """Upload what the store's pool lacks of them. Returns the key of their listing."""
    missing = missing_from_pool(store, listing)
    console.say(f"Storing {format_size(total_size(missing))} of {what} ({count(len(listing), 'file')})")
    put_in_pool(store, missing, sources, Progress(console, "Uploading", total_size(missing)).advance)
    key = f"listings/{hashlib.sha256(encode(sorted(listing.items())).encode()).hexdigest()[:32]}.json"
    store.write(key, encode(listing))
    return key
