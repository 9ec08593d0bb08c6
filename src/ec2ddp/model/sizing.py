"""Pure: the disks and the bastion that carry a checkpoint as large as a cluster's GPUs can make."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ec2ddp.model import cost, gpus
from ec2ddp.model.prices import Price

# Up to this much GPU memory, a cluster keeps the smallest sizes.
SMALL_GB = 64
# Weights and Adam's state are three quarters of what training holds.
CHECKPOINT_SHARE = 0.75
MAX_EXTRA = 0.03
# The nodes are to write a checkpoint in the first of these, and the bastion to take it in the second.
WRITE_S, STORE_S = 25, 600
# What each type sustains to its disk, in MiB/s, by DescribeInstanceTypes.
BASTION_MIBPS = {cost.DEFAULT_BASTION_TYPE: 80, "m5.2xlarge": 270, "m5.4xlarge": 560}
# Every GPU type with 16 vCPUs or more sustains this for each four, up to gp3's limit.
MIBPS_PER_XLARGE, GP3_MIBPS, MAX_DISK_GB = 70, 2000, 16384


@dataclass(frozen=True)
class Sizes:
    disk: int
    disk_mibps: int
    bastion_type: str = cost.DEFAULT_BASTION_TYPE
    bastion_disk: int = cost.BASTION_DISK_GB
    bastion_mibps: int = cost.FREE_MIBPS


def gpu_gb(node_type: str, nodes: int) -> int:
    return nodes * next((one.gpus * one.gb for one in gpus.in_table() if one.instance_type == node_type), 0)


def is_large(node_type: str, nodes: int) -> bool:
    return gpu_gb(node_type, nodes) > SMALL_GB and not node_type.startswith("g3")


def for_cluster(
    node_type: str, nodes: int, node: Price | None, disk: Price | None, bastions: Mapping[str, Price | None]
) -> Sizes:
    """The largest sizes that add at most 3% to the price. One of the `bastions` holds the store."""
    least = Sizes(cost.DEFAULT_DISK_GB, cost.disk_mibps(node_type))
    if not (is_large(node_type, nodes) and node and disk):
        return least
    known = {name: price.usd for name, price in bastions.items() if price}
    xlarges = cost.xlarges(node_type)
    most_mibps = min(GP3_MIBPS, MIBPS_PER_XLARGE * xlarges) if xlarges >= 4 else cost.FREE_MIBPS

    def carrying(gb: float, kind: str | None = None) -> Sizes:
        mibps = min(most_mibps, math.ceil(1000 * gb / nodes / WRITE_S))
        # A node holds the checkpoint that it resumed from, the next, and the blobs of one.
        sizes = min(MAX_DISK_GB, max(least.disk, round(40 + 3 * gb))), max(least.disk_mibps, mibps)
        if not known:
            return Sizes(*sizes)
        kind = kind or next(
            (name for name in known if BASTION_MIBPS.get(name, math.inf) >= 1000 * gb / STORE_S), [*known][-1]
        )
        room = min(MAX_DISK_GB, max(least.bastion_disk, round(3 + 3 * gb)))
        return Sizes(*sizes, kind, room, max(cost.FREE_MIBPS, BASTION_MIBPS.get(kind, 0)))

    def usd(sizes: Sizes) -> float:
        own = cost.Machine("", sizes.disk, None, disk, disk_mibps=sizes.disk_mibps).disk_hourly_usd or 0
        door = (
            cost.Machine("", sizes.bastion_disk, None, disk, disk_mibps=sizes.bastion_mibps).disk_hourly_usd
            or 0
        )
        return nodes * (node.usd + own) + door + known.get(sizes.bastion_type, min(known.values(), default=0))

    def largest(kind: str | None) -> Sizes:
        every = (carrying(gpu_gb(node_type, nodes) * CHECKPOINT_SHARE * 0.9**n, kind) for n in range(60))
        return next((sizes for sizes in every if usd(sizes) <= (1 + MAX_EXTRA) * usd(least)), least)

    # What is left once the next type of bastion costs too much goes to the disks.
    return largest(largest(None).bastion_type)


def bastion_types(given: str | None, holds_store: bool, node_types: list[str], nodes: int) -> list[str]:
    """The types to choose a bastion from."""
    if given or not (holds_store and any(is_large(name, nodes) for name in node_types)):
        return [given or cost.DEFAULT_BASTION_TYPE]
    return list(BASTION_MIBPS)
