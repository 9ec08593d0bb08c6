"""Pricing a cluster that does not exist yet: from AWS where it answers, and otherwise from the table."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ec2ddp import cost, presets, prices, providers
from ec2ddp.prices import Price
from ec2ddp.spec import DEFAULT_TARGET, FALLBACK_REGION, ClusterSpec, Target

if TYPE_CHECKING:
    from ec2ddp.providers.ec2.aws import Aws


@dataclass(frozen=True)
class Estimate:
    region: str
    lines: list[cost.Line]

    @property
    def hourly_usd(self) -> float | None:
        return cost.hourly_usd(self.lines)


def region_of(target: Target, spec: ClusterSpec) -> str:
    named = target.region or presets.preset(spec.preset).region
    named = named or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not named and Path(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")).expanduser().is_file():
        return connect(target, None).region
    return named or FALLBACK_REGION


def connect(target: Target, region: str | None, patient: bool = False) -> "Aws":
    from ec2ddp.providers.ec2.aws import Aws

    return Aws(region, target.profile, FALLBACK_REGION, patient)


def estimate(spec: ClusterSpec, target: Target = DEFAULT_TARGET, offline: bool = False) -> Estimate:
    """What a cluster would cost for each hour. An unknown price is None, and so is any sum with it."""
    region = region_of(target, spec)
    offers = prices.offers(region)
    wanted = spec.instance_type or presets.preset(spec.preset).instance_types
    sold = [name for name in wanted if name in offers and offers[name].offered]
    node_type = wanted[0] if spec.instance_type else (sold or wanted[-1:])[0]
    bastion_type = None if spec.bastion is False else spec.bastion_type or cost.DEFAULT_BASTION_TYPE
    if offline or not providers.aws_is_set_up(target):
        node = None if spec.spot else prices.on_demand(region, node_type)
        bastion, disk = prices.on_demand(region, bastion_type or ""), prices.gp3_gb_month(region)
    else:
        node, bastion, disk = _live_prices(connect(target, region), node_type, bastion_type, bool(spec.spot))
    given, bastion, disk = cost.with_given_price(spec.price, node, bastion, disk)
    node = node if spec.spot and node else given  # For spot nodes a given price is only the ceiling.
    nodes = cost.Machine(node_type, spec.disk or cost.DEFAULT_DISK_GB, node, disk, bool(spec.spot))
    door = cost.Machine(bastion_type, cost.BASTION_DISK_GB, bastion, disk) if bastion_type else None
    return Estimate(region, cost.itemise(nodes, spec.nodes or 1, door))


def _live_prices(aws: "Aws", node_type: str, bastion_type: str | None, spot: bool) -> list[Price | None]:
    from ec2ddp import parallel
    from ec2ddp.providers.ec2 import pricing

    asked = [
        parallel.background(pricing.spot if spot else pricing.on_demand, aws, node_type),
        parallel.background(lambda: pricing.on_demand(aws, bastion_type) if bastion_type else None),
        parallel.background(pricing.gp3, aws),
    ]
    return [answer.result() for answer in asked]
