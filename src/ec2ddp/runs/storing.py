"""Getting the nodes ready to use the cluster's store, and putting data there for them."""

import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Sequence

from ec2ddp.console import Console, Progress
from ec2ddp.core.files.listing import total_size
from ec2ddp.core.files.trees import blob_listing
from ec2ddp.core.run.roster import StoreAt
from ec2ddp.core.store import pool
from ec2ddp.core.store.protocol import POOL, Store
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Host, metadata_url
from ec2ddp.model.units import count, format_size
from ec2ddp.remote.session import Session
from ec2ddp.runs.hashing import LocalTree
from ec2ddp.runs.libraries import install, library_files

# The rest of its room is for saves.
MAX_SHARE_OF_BASTION = 0.5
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


def store_data(session: Session, user: str, destination: str, data: LocalTree, console: Console) -> None:
    """Put local data where every attempt of a run finds it: in the store if it fits, or else on node0."""
    cluster, store = session.cluster, session.store
    if store and pool.pin(store, user, data.key):
        return
    is_bastion = cluster.store_host not in (None, *cluster.nodes)
    if store and is_bastion and data.size > MAX_SHARE_OF_BASTION * store.room():
        lacking = blob_listing(data.files)
        present = sum(lacking[blob].size for blob in store.has_blobs(POOL, list(lacking)))
        if total_size(lacking) - present > MAX_SHARE_OF_BASTION * store.room():
            store.remove(pool.USES, [f"{user}/{data.key}"])
            store = None
            console.warn(
                f"{destination} ({format_size(data.size)}) would crowd the bastion, so it is lost with the "
                "last node that has it. `up --bastion-disk` or `--store` makes room."
            )
    store_tree(store or session.disk_of(cluster.nodes[0]), user, destination, data, console)


def store_tree(store: Store, user: str, what: str, tree: LocalTree, console: Console) -> None:
    """Pin a tree for a run or a sweep, and upload what the store's pool lacks of it."""
    if pool.pin(store, user, tree.key):
        return
    lacking = pool.begin_tree(store, tree.key, tree.files)
    size, names = total_size(lacking), {file.blob: name for name, file in tree.files.items()}
    console.say(f"Storing {format_size(size)} of {what} ({count(len(tree.files), 'file')})")
    sources = {blob: tree.path(names[blob]) for blob in lacking}
    arrived = store.put(POOL, lacking, sources, Progress(console, "Uploading", size).advance)
    if missing := lacking.keys() - arrived.keys():
        raise Ec2ddpError(f"{sources[min(missing)]} changed while it was being stored. Try again.")
    pool.mark_whole(store, tree.key)
