"""Tags: whose a resource is, which hosts a launch holds, and the cluster's record on its key pair."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any, NamedTuple

from ec2ddp.core.files.documents import Format
from ec2ddp.core.run.markets import ON_DEMAND, SPOT
from ec2ddp.errors import DamagedError
from ec2ddp.model.cluster import BASTION, Host
from ec2ddp.model.cost import BASTION_DISK_GB, FREE_MIBPS, Machine
from ec2ddp.model.prices import Price

CLUSTER, OWNER, FORMAT_TAG, HOSTS = "ec2ddp:cluster", "ec2ddp:owner", "ec2ddp:format", "ec2ddp:hosts"
MAX_TAG_VALUE = 256
# As many as fit in one tag.
MAX_SPARES = 5
# A resource has 50 tags at most, and ten are left for the user's.
_IN_ONE_TAG = (
    "gpus",
    "unattended",
    "when_done",
    "private",
    "disk_mibps",
    "cards",
    "efas",
    "gbit_per_s",
    "bastion_mibps",
    "fallback",
    "wait_until",
    "block_ends",
)
# Where a bastion has waited, the limits that count from its first nodes. They only shorten the record's.
BEGUN = "ec2ddp:begun"
NO_RECORD = (
    "This cluster's record, the tags on its key pair, is gone or damaged. Fetch what you need, "
    "then run `ec2ddp down`."
)


@dataclass(frozen=True)
class Label:
    """What marks a resource as one cluster's."""

    name: str
    owner: str

    @property
    def resource_name(self) -> str:
        return f"ec2ddp-{self.name}-{hashlib.sha256(self.owner.encode()).hexdigest()[:8]}"

    @property
    def filters(self) -> list[dict[str, Any]]:
        return [
            {"Name": f"tag:{CLUSTER}", "Values": [self.name]},
            {"Name": f"tag:{OWNER}", "Values": [self.owner]},
        ]

    def tagging(self, kinds: Iterable[str], more: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        own = {
            "Name": f"ec2ddp-{self.name}",
            CLUSTER: self.name,
            OWNER: self.owner,
            FORMAT_TAG: str(_RECORD.version),
        }
        return [{"ResourceType": kind, "Tags": as_tags({**own, **(more or {})})} for kind in kinds]


def as_tags(tags: Mapping[str, str]) -> list[Any]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tags_of(resource: Mapping[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags") or resource.get("TagSet") or ()}


def pack_ranks(ranks: Iterable[int]) -> str:
    """Write ranks as `0-3,7`. A launch has one set of tags, from which the launch index picks a rank."""
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def unpack_ranks(text: str) -> list[int]:
    spans = [part.split("-") for part in text.split(",")]
    return [rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)]


class Spare(NamedTuple):
    """Another type that may replace a node: its price, and the most that it can cost."""

    instance_type: str
    usd: float | None
    ceiling_usd: float | None


@dataclass(frozen=True)
class Record:
    """What a cluster should be, even when every node is gone. One tag for each field, in JSON."""

    nodes: int
    instance_type: str
    ami: str
    disk: int
    subnet: str
    bastion_type: str | None
    chosen_subnet: bool = False
    preset: str | None = None
    instance_profile: str | None = None
    ssh_cidr: str | None = None
    ssh_user: str = "ubuntu"
    spot: bool = False
    efa: bool = False
    capacity_reservation: str | None = None
    placement_group: bool = False
    on_deadline: str = "stop"
    ttl_s: int | None = None
    idle_s: int | None = None
    budget: float | None = None
    # When the time to live ends, and the earlier of that and the budget's end.
    expires: int | None = None
    deadline: int | None = None
    node_price: Price | None = None
    # The most that a node can cost: the on-demand price, even for spot.
    node_ceiling: Price | None = None
    bastion_price: Price | None = None
    disk_price: Price | None = None
    # What had been spent at `metered_at`, and how many nodes and bastions were running then.
    spent: float | None = 0.0
    metered_at: float = 0.0
    metered_nodes: int = 0
    metered_bastions: int = 0
    # Counts finished launches, so that each has a client token of its own.
    launches: int = 0
    store: str | None = None
    bastion_disk: int = BASTION_DISK_GB
    gpus: int | None = None
    spares: tuple[Spare, ...] = ()
    unattended: bool = False
    when_done: str | None = None
    # How often nodes have been replaced since the last `up`.
    replacements: int = 0
    private: bool = False
    disk_mibps: int = FREE_MIBPS
    bastion_mibps: int = FREE_MIBPS
    # With `efa`: the network cards that a node launches with, and how many of them have an adapter.
    cards: int = 1
    efas: int = 1
    gbit_per_s: float | None = None
    # Whether on-demand nodes may stand in for spot.
    fallback: bool = False
    # Until when the bastion waits for the first nodes. It is 0 once it has waited.
    wait_until: int | None = None
    # When the nodes must have left their Capacity Block.
    block_ends: int | None = None
    # These are on the key pair as they are, like on every other resource.
    user_tags: dict[str, str] = field(default_factory=dict)

    def as_type(self, instance_type: str | None) -> "Record":
        """Return the record as it would be if its nodes were of one of its spare types."""
        for spare in self.spares:
            if spare.instance_type == instance_type:
                price, ceiling = (Price(usd, "as at `up`", "") if usd else None for usd in spare[1:])
                return replace(
                    self, instance_type=spare.instance_type, node_price=price, node_ceiling=ceiling
                )
        return self

    @property
    def node(self) -> Machine:
        prices = (self.node_price, self.disk_price)
        return Machine(self.instance_type, self.disk, *prices, self.spot, self.disk_mibps, self.private)

    def machine_of(self, host: Host) -> Machine:
        if host.name == BASTION and self.bastion:
            return self.bastion
        return self.as_type(host.instance_type).on(host.market)

    def on(self, market: str | None) -> Machine:
        """Return a node as it is priced on a market."""
        return (
            replace(self.node, price=self.node_ceiling, spot=False)
            if self.spot and market == ON_DEMAND
            else self.node
        )

    @property
    def markets(self) -> tuple[str, ...]:
        """Where its nodes may come from, in the order of their price."""
        return (SPOT, ON_DEMAND) if self.fallback else (SPOT,) if self.spot else (ON_DEMAND,)

    @property
    def bastion(self) -> Machine | None:
        if not self.bastion_type:
            return None
        prices = (self.bastion_price, self.disk_price)
        return Machine(self.bastion_type, self.bastion_disk, *prices, False, self.bastion_mibps, self.private)

    @property
    def lacks_address(self) -> bool:
        """Whether nodes need a public address that a launch cannot give, because they have several cards."""
        return self.cards > 1 and not self.private

    def tags(self) -> dict[str, str]:
        values = dict(zip((one.name for one in fields(self)), astuple(self), strict=True))
        del values["user_tags"]
        values["more"] = {name: values.pop(name) for name in _IN_ONE_TAG}
        if self.wait_until is not None:  # It takes one of the user's ten.
            values["begun"] = None
        return {_key(name): json.dumps(value) for name, value in values.items()}


def _key(name: str) -> str:
    return f"ec2ddp:{name.replace('_', '-')}"


_RECORD = Format(Record, "")


def read_record(key_pair: Mapping[str, Any]) -> Record | None:
    """Parse a key pair's tags. None if someone has edited them beyond use; `down` still works then."""
    tags = tags_of(key_pair)
    names = {_key(name): name for name in ("format", "more", "begun", *(one.name for one in fields(Record)))}
    own = {key: text for key, text in tags.items() if not key.startswith(("ec2ddp:", "aws:"))}
    if own.get("Name") == f"ec2ddp-{tags.get(CLUSTER)}":
        del own["Name"]
    try:
        values = {names[key]: json.loads(text) for key, text in tags.items() if key in names}
        values = {**values.pop("more", {}), **values, "user_tags": own}
        if begun := values.pop("begun", None):
            for name, at in zip(("expires", "deadline"), begun, strict=True):
                values[name] = min(filter(None, [values.get(name), at]), default=None)
            values["wait_until"] = 0
        return _RECORD.parse(values, f"Cluster {tags.get(CLUSTER)!r}")
    except (ValueError, TypeError, DamagedError):
        return None
