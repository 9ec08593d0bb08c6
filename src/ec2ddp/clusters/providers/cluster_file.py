"""What this machine stores of a cluster: the record of a local or adopted one, and a cache of one on EC2."""

from pathlib import Path
from typing import IO

from ec2ddp import state
from ec2ddp.core.files import locks
from ec2ddp.core.files.documents import Format, write_text
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Cluster
from ec2ddp.remote import keys

LOCK_WAIT_S = 2
# Format 2 has only gained fields.
_CLUSTER = Format(
    Cluster, "Delete it, and repeat the `ec2ddp up` that made the cluster. Its runs are kept.", dict
)


def cluster_file(name: str) -> Path:
    return state.cluster_folder(name) / "cluster.json"


def save(cluster: Cluster) -> None:
    _CLUSTER.write(cluster_file(cluster.name), cluster)
    if cluster.store:
        write_text(state.last_store(cluster.name), cluster.store)
    if cluster.ssh_config:
        keys.write_laptop_config(cluster)


def load(name: str) -> Cluster | None:
    return (_CLUSTER.read_cache if state.origin_file(name).exists() else _CLUSTER.read)(cluster_file(name))


def changing(name: str) -> IO[str]:
    """Take the lock to hold, in a `with`, while a command creates, changes or removes the cluster."""
    if not (lock := locks.acquire(str(state.home() / "locks" / f"{name}.lock"), LOCK_WAIT_S)):
        raise Ec2ddpError(f"Another ec2ddp command is changing {name!r}. Wait for it to end.")
    return lock
