"""What a cluster costs: from AWS where it answers, and otherwise from the table."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ec2ddp import state
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.core import parallel
from ec2ddp.core.store.aws_session import has_aws_credentials
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model import cost, gpus, presets, prices, sizing
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.prices import Price
from ec2ddp.settings.cluster import DEFAULT_TARGET, FALLBACK_REGION, ClusterSpec, Target

if TYPE_CHECKING:
    from ec2ddp.clusters.providers.ec2.aws import Aws


@dataclass(frozen=True)
class Estimate:
    region: str
    lines: list[cost.Line]

    @property
    def hourly_usd(self) -> float | None:
        return cost.hourly_usd(self.lines)


def region_of(target: Target, spec: ClusterSpec) -> str:
    named = target.first_region or presets.preset(spec.preset).region
    named = named or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not named and Path(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")).expanduser().is_file():
        return _connect(target, None).region
    return named or FALLBACK_REGION


def _connect(target: Target, region: str | None, patient: bool = False) -> "Aws":
    from ec2ddp.clusters.providers.ec2.aws import Aws

    return Aws(region, target.profile, FALLBACK_REGION, patient)


def regions_of(target: Target, spec: ClusterSpec) -> list[str]:
    return target.regions or [region_of(target, spec)]


def estimate(spec: ClusterSpec, target: Target = DEFAULT_TARGET, offline: bool = False) -> Estimate:
    """Estimate a cluster's cost per hour. An unknown price is None, and so is any sum with it.

    Of several regions, and of the types that `gpus` stands for, it is the cheapest.
    """
    regions = regions_of(target, spec)
    aws = None if offline or not has_aws_credentials(target.profile) else _connect(target, regions[0])
    places = {region: aws and aws.in_region(region) for region in regions}
    types = _types_with(list(filter(None, places.values())), spec.gpus)
    choices = [(region, name) for region in regions for name in types or [_node_type(spec, region)]]
    found = parallel.each(lambda choice: _estimate(spec, places[choice[0]], *choice), choices)
    withdrawn = [
        bool((offer := prices.offers(region).get(name)) and not offer.offered) for region, name in choices
    ]
    return min(
        zip(withdrawn, found, strict=True), key=lambda pair: (pair[0], pair[1].hourly_usd or math.inf)
    )[1]


def _types_with(places: list["Aws"], wishes: Sequence[str]) -> list[str]:
    if not (places and wishes):
        return [one.instance_type for one in gpus.expand(wishes, gpus.in_table())] if wishes else []
    from ec2ddp.clusters.providers.ec2 import catalog

    return catalog.types_with(places, wishes)


def _node_type(spec: ClusterSpec, region: str) -> str:
    offers, wanted = prices.offers(region), spec.instance_type or presets.preset(spec.preset).instance_types
    sold = [name for name in wanted if name in offers and offers[name].offered]
    return wanted[0] if spec.instance_type else (sold or wanted[-1:])[0]


def _estimate(spec: ClusterSpec, aws: "Aws | None", region: str, node_type: str) -> Estimate:
    bastion_type = None if spec.bastion is False else spec.bastion_type or cost.DEFAULT_BASTION_TYPE
    if not aws:
        node = None if spec.spot else prices.on_demand(region, node_type)
        bastion, disk = prices.on_demand(region, bastion_type or ""), prices.gp3_gb_month(region)
    else:
        node, bastion, disk = _live_prices(aws, node_type, bastion_type, bool(spec.spot))
    given, bastion, disk = cost.with_given_price(spec.price, node, bastion, disk)
    node = node if spec.spot and node else given  # For spot nodes a given price is only the ceiling.
    choices = sizing.bastion_types(spec.bastion_type, not spec.store, [node_type], spec.nodes or 1)
    doors = {
        name: bastion if name == bastion_type else _price(aws, region, name)
        for name in choices
        if bastion_type
    }
    sizes = sizing.for_cluster(node_type, spec.nodes or 1, node, disk, {} if spec.store else doors)
    private, door = bool(spec.private), None
    nodes = cost.Machine(
        node_type, spec.disk or sizes.disk, node, disk, bool(spec.spot), sizes.disk_mibps, private
    )
    if bastion_type:
        kind, gb = spec.bastion_type or sizes.bastion_type, spec.bastion_disk or sizes.bastion_disk
        door = cost.Machine(kind, gb, doors[kind], disk, False, sizes.bastion_mibps, private)
    return Estimate(region, cost.itemise(nodes, spec.nodes or 1, door))


def _price(aws: "Aws | None", region: str, instance_type: str) -> Price | None:
    if not aws:
        return prices.on_demand(region, instance_type)
    from ec2ddp.clusters.providers.ec2 import pricing

    return pricing.on_demand(aws, instance_type)


def _live_prices(aws: "Aws", node_type: str, bastion_type: str | None, spot: bool) -> list[Price | None]:
    from ec2ddp.clusters.providers.ec2 import pricing

    asked = [
        parallel.background(pricing.spot if spot else pricing.on_demand, aws, node_type),
        parallel.background(lambda: pricing.on_demand(aws, bastion_type) if bastion_type else None),
        parallel.background(pricing.gp3, aws),
    ]
    return [answer.result() for answer in asked]


def live_cost(target: Target, console: Console) -> tuple[Cluster, Estimate] | None:
    expected = state.origin_file(target.name).exists()
    if not expected and not has_aws_credentials(target.profile):
        return None
    from ec2ddp.clusters.providers.ec2.provider import Ec2Provider

    try:
        provider = Ec2Provider(target, console, patient=expected)
        cluster = provider.find()
        return (cluster, Estimate(provider.aws.region, provider.cost_lines(cluster))) if cluster else None
    except Ec2ddpError as error:
        console.warn(f"this is an estimate, because no live cluster could be looked up. {error}")
        return None


def refresh_prices(target: Target, region: str) -> tuple[int, str]:
    from ec2ddp.clusters.providers.ec2 import pricing

    return pricing.refresh_table(_connect(target, region, patient=True))


def rank_gpus(
    spec: ClusterSpec, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED, offline: bool = False
) -> list[prices.Offer]:
    """List the table's GPU types in the target's regions, the cheapest GPU-hour first.

    `spec.gpus` narrows them down, and `spec.spot` ranks them by the spot market.
    """
    regions, wanted = regions_of(target, spec), _types_with([], spec.gpus)
    offers = cost.by_price_per_gpu(offer for region in regions for offer in prices.offers(region).values())
    for region in (region for region in regions if all(offer.region != region for offer in offers)):
        problem = f"The table has no GPU prices for {region}. `ec2ddp cost --refresh` gets them."
        if not offers:
            raise Ec2ddpError(problem)
        console.warn(problem)
    if not (offers := [offer for offer in offers if offer.instance_type in wanted or not wanted]):
        raise Ec2ddpError(
            f"The table has no {' or '.join(spec.gpus)} in {', '.join(regions)}. Try another --region."
        )
    if not spec.spot:
        return offers
    now = {} if offline else _spot_prices(_connect(target, regions[0]), regions, offers)
    priced = [
        replace(o, price=price) for o in offers if (price := now.get(o.region, {}).get(o.instance_type))
    ]
    if not priced:
        raise Ec2ddpError(
            "Only AWS knows spot prices, and it gave none. Set up credentials, or add --on-demand."
        )
    return cost.by_price_per_gpu(priced)


def _spot_prices(aws: "Aws", regions: list[str], offers: list[prices.Offer]) -> dict[str, dict[str, Price]]:
    from ec2ddp.clusters.providers.ec2 import pricing

    def ask(region: str) -> dict[str, Price]:
        types = [offer.instance_type for offer in offers if offer.region == region]
        return pricing.dearest(pricing.spot_history(aws.in_region(region), types))

    return dict(zip(regions, parallel.each(ask, regions), strict=True))
