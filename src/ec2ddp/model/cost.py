"""What a cluster costs, line by line. An unknown price stays unknown, and so does any sum that holds it."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ec2ddp.model import prices
from ec2ddp.model.prices import Price

HOURS_PER_MONTH = 730
BASTION_DISK_GB = 30
DEFAULT_DISK_GB = 100
DEFAULT_BASTION_TYPE = "t3.xlarge"
# What a gp3 disk gives for nothing, and the most that it gives without also buying IOPS.
FREE_MIBPS, MAX_MIBPS = 125, 750
# In every region, one further MiB/s costs half of what one GB does.
GB_PER_MIBPS = 0.5
# Each further MiB/s needs this many IOPS, and 16 of those cost what one GB does.
IOPS_PER_MIBPS, GB_PER_IOPS = 4, 1 / 16


@dataclass(frozen=True)
class Line:
    item: str
    quantity: float
    unit_usd: float | None
    hourly_usd: float | None
    source: str | None
    date: str | None


@dataclass(frozen=True)
class Machine:
    """One kind of host, and its prices."""

    instance_type: str
    disk_gb: int
    price: Price | None
    disk_price: Price | None
    spot: bool = False
    disk_mibps: int = FREE_MIBPS
    is_private: bool = False

    @property
    def bought_iops(self) -> int:
        return max(0, self.disk_mibps - MAX_MIBPS) * IOPS_PER_MIBPS

    @property
    def disk_hourly_usd(self) -> float | None:
        if self.disk_price:
            billed_gb = (
                self.disk_gb + (self.disk_mibps - FREE_MIBPS) * GB_PER_MIBPS + self.bought_iops * GB_PER_IOPS
            )
            return billed_gb * self.disk_price.usd / HOURS_PER_MONTH
        return None

    @property
    def running_hourly_usd(self) -> float | None:
        """The price of the instance and its public address, which both stop billing when it stops."""
        address_usd = 0 if self.is_private else prices.public_address_hour().usd
        return self.price.usd + address_usd if self.price else None


def xlarges(instance_type: str) -> int:
    """Returns a type's size in units of four vCPUs."""
    size = instance_type.partition(".")[2]
    return int(match[0]) if (match := re.search(r"\d+", size)) else 24 if size == "metal" else 1


def disk_mibps(instance_type: str) -> int:
    """Chooses a disk's throughput: 125 MiB/s for each 16 vCPUs, which every GPU type's link sustains."""
    if instance_type.startswith(
        "g3."
    ):  # The classic preset stays the recipe that it names, at the same price.
        return FREE_MIBPS
    return min(MAX_MIBPS, FREE_MIBPS * max(1, xlarges(instance_type) // 4))


def with_given_price(
    usd: float | None, node: Price | None, bastion: Price | None, disk: Price | None
) -> tuple[Price | None, Price | None, Price | None]:
    """Applies `--price` to the node, and to a bastion with no price. It includes a disk with no price."""
    if not usd:
        return node, bastion, disk
    given = Price(usd, "--price", time.strftime("%Y-%m-%d"))
    return given, bastion or given, disk or replace(given, usd=0.0)


def total(amounts: Iterable[float | None]) -> float | None:
    listed = list(amounts)
    return None if None in listed else sum(amount or 0.0 for amount in listed)


def times(amount: float | None, factor: float) -> float | None:
    return None if amount is None else amount * factor


def _line(item: str, quantity: float, price: Price | None, hours_per_unit: float = 1) -> Line:
    if not price:
        return Line(item, quantity, None, None, None, None)
    unit_usd = price.usd / hours_per_unit
    return Line(item, quantity, unit_usd, quantity * unit_usd, price.source, price.date)


def itemise(
    node: Machine, nodes: int, bastion: Machine | None, stopped: Iterable[Machine] = ()
) -> list[Line]:
    """Lists the costs of running machines, and of the disks of those and of the stopped ones."""
    running = [node] * nodes + ([bastion] if bastion else [])
    every = [*running, *stopped]
    disk_gb, bought_mibps = sum(m.disk_gb for m in every), sum(m.disk_mibps - FREE_MIBPS for m in every)
    lines = [
        _line(f"{'spot ' if node.spot else ''}node {node.instance_type}", nodes, node.price),
        *([_line(f"bastion {bastion.instance_type}", 1, bastion.price)] if bastion else []),
        _line("disk gp3 (GB)", disk_gb, node.disk_price, HOURS_PER_MONTH),
        _line("disk throughput (MiB/s)", bought_mibps, node.disk_price, HOURS_PER_MONTH / GB_PER_MIBPS),
        _line("disk IOPS", sum(m.bought_iops for m in every), node.disk_price, HOURS_PER_MONTH / GB_PER_IOPS),
        _line("public address", sum(not m.is_private for m in running), prices.public_address_hour()),
    ]
    return [line for line in lines if line.quantity]


def hourly_usd(lines: Iterable[Line]) -> float | None:
    return total(line.hourly_usd for line in lines)


def by_price_per_gpu(offers: Iterable[prices.Offer]) -> list[prices.Offer]:
    usable = [offer for offer in offers if offer.gpus and offer.offered]
    return sorted(usable, key=lambda offer: (offer.price.usd / offer.gpus, offer.instance_type))


@dataclass(frozen=True)
class Choice:
    """One type in one region that `up` has considered."""

    region: str
    instance_type: str
    # For the whole cluster. None if it is unknown, or was not looked up.
    hourly_usd: float | None
    # Why it is not tried.
    dropped: str | None = None
