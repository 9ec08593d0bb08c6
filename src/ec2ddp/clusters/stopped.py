"""The runs of a stopped cluster, which only its disks know. They are read once, and then remembered."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ec2ddp.core.files.documents import Format
from ec2ddp.core.run.info import RunInfo
from ec2ddp.model.cluster import BASTION, Cluster
from ec2ddp.remote.session import Session
from ec2ddp.runs import querying


@dataclass(frozen=True)
class _Seen:
    runs: list[RunInfo]
    # The cluster's hosts and deadline, if its nodes had stopped by then. Nothing changes until those do.
    stopped_as: str | None


_SEEN = Format(_Seen, "")


def _path(cluster: Cluster) -> Path:
    return cluster.folder / "runs.json"


def _mark(cluster: Cluster) -> str:
    return f"{cluster.deadline} {' '.join(str(host.id) for host in cluster.hosts)}"


def is_asleep(cluster: Cluster) -> bool:
    return cluster.state == "stopped" and not cluster.store


def can_wake(cluster: Cluster) -> bool:
    return is_asleep(cluster) and cluster.door.name == BASTION and cluster.door.state != "missing"


def survey(session: Session) -> list[RunInfo]:
    """List the runs, and remember them."""
    runs = querying.survey_runs(session)[0]
    remember(session.cluster, runs)
    return runs


def remember(cluster: Cluster, runs: list[RunInfo]) -> None:
    if cluster.is_metered and not cluster.store and cluster.folder.exists():
        is_final = not set(cluster.running) & set(cluster.nodes)
        with contextlib.suppress(OSError):
            _SEEN.write(_path(cluster), _Seen(runs, _mark(cluster) if is_final else None))


def remembered(cluster: Cluster, even_if_old: bool = False) -> list[RunInfo] | None:
    seen = _SEEN.read_cache(_path(cluster))
    return seen.runs if seen and (even_if_old or seen.stopped_as == _mark(cluster)) else None


def forget(cluster: Cluster) -> None:
    _path(cluster).unlink(missing_ok=True)
