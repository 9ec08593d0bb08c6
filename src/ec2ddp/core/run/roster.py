"""Where a cluster's nodes and its store are, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ec2ddp.core.run.markets import Rates


@dataclass(frozen=True)
class StoreAt:
    """Where a cluster's store is: the disk of `host`, or else the bucket at `url`."""

    host: str | None = None
    url: str | None = None
    region: str | None = None
    # For nodes: an endpoint that is not AWS's, where credentials come from, and the folder with botocore.
    endpoint: str | None = None
    metadata_url: str | None = None
    library: str | None = None


class Endpoint(NamedTuple):
    """Where a process listens, and the token that it asks for."""

    address: str
    port: int
    token: str


@dataclass(frozen=True)
class Member:
    name: str
    address: str
    root: str
    id: str | None = None
    # How the door reaches it: by "ssh", as a "process" of its own, or by calling its "post".
    way: str = "post"
    post: Endpoint | None = None
    # On EC2: "spot" or "on-demand", and since when it bills.
    market: str | None = None
    launched: float | None = None


@dataclass(frozen=True)
class Roster:
    cluster: str
    nodes: list[Member]
    store: StoreAt | None = None
    # Whether the nodes' disks may end with them.
    ephemeral: bool = False
    # The settings with which `resume` makes a cluster, if there is none.
    like: dict[str, Any] = field(default_factory=dict)
    # Whether the nodes are folders on one machine, and the Python to try first there.
    one_machine: bool = False
    python: str | None = None
    # How many GPUs the instance type has.
    gpus: int | None = None
    cluster_id: str | None = None
    rates: Rates | None = None

    def member(self, name: str) -> Member:
        return next(node for node in self.nodes if node.name == name)
