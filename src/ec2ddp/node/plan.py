"""A plan: one node's exact part in a run. The laptop builds it and the node's runner carries it out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .paths import FORMAT
from .wire import NodeError


@dataclass(frozen=True)
class Process:
    argv: list[str]
    env: dict[str, str]
    # None for a launcher, which starts the ranks itself.
    rank: int | None


@dataclass(frozen=True)
class Peer:
    name: str
    address: str
    port: int
    # What mpirun calls the node.
    alias: str


@dataclass(frozen=True)
class Setup:
    key: str
    digest: str
    base_python: str
    requirements: str | None
    commands: list[str]


@dataclass(frozen=True)
class Plan:
    # What the run is, as `status` shows it, and the job that `resume` plans again.
    about: dict[str, Any]
    job: dict[str, Any]
    peers: list[Peer]
    token: str
    node_rank: int
    nproc: int
    python: str
    env: dict[str, str]
    processes: list[Process]
    setup: Setup | None
    data: dict[str, str]
    checkpoint: str | None
    per_node: list[str]
    restarts: int
    hang_timeout_s: int | None
    # Runs that must have ended before this one starts.
    after: list[str]
    mirror_to: str | None
    mirror_every_s: int
    format: int = FORMAT
    # If any, they take the place of `processes` where there is a checkpoint.
    resuming: list[Process] = field(default_factory=list)

    @property
    def node(self) -> str:
        return self.peers[self.node_rank].name


def plan_from_record(record: dict[str, Any]) -> Plan:
    if record["format"] != FORMAT:
        raise NodeError("this run was started by a newer ec2ddp. Upgrade yours.")
    nested = {
        "peers": [Peer(**peer) for peer in record["peers"]],
        "processes": [Process(**process) for process in record["processes"]],
        "resuming": [Process(**process) for process in record.get("resuming", ())],
        "setup": record["setup"] and Setup(**record["setup"]),
    }
    return Plan(**{**record, **nested})
