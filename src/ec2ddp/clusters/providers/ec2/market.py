"""The node types, images, subnets, prices and quotas that would satisfy a spec in one region."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ec2ddp.clusters.providers.ec2 import catalog, network, pricing, quotas
from ec2ddp.clusters.providers.ec2.aws import Aws
from ec2ddp.clusters.providers.ec2.catalog import Image, InstanceType
from ec2ddp.clusters.providers.ec2.network import Subnet
from ec2ddp.clusters.providers.ec2.record import MAX_SPARES, Record, Spare
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.errors import Ec2ddpError, SettingError
from ec2ddp.model import cost, presets, prices, sizing
from ec2ddp.model.units import format_usd
from ec2ddp.settings.cluster import ClusterSpec

# The limits allow for the dearest spare type, so one that the user has not named must not cost much more.
MAX_SPARE_PRICE = 1.5


@dataclass(frozen=True)
class Option:
    """One node type that would do, with the subnets to try it in."""

    record: Record
    instance_type: InstanceType
    # None where no node is to be launched.
    image: Image | None
    subnets: list[Subnet]


@dataclass(frozen=True)
class RegionQuery:
    """What a search brings to each region, and learns there even if nothing fits."""

    cluster: str
    # The types that --gpus stands for.
    types: Sequence[str]
    caller_cidr: Callable[[], str]
    # Why, by type.
    dropped: dict[str, str]


class Market:
    """The look-ups for one proposal. They start together, and each is awaited where it is needed."""

    def __init__(
        self,
        aws: Aws,
        spec: ClusterSpec,
        existing: Record | None,
        launches_nodes: bool,
        launches_bastion: bool,
        query: RegionQuery,
    ) -> None:
        self._aws, self._spec, self._existing, self._query = aws, spec, existing, query
        self._preset = presets.preset(existing.preset if existing else spec.preset)
        self.reservation: Any = None
        if spec.capacity_reservation and launches_nodes:
            self.reservation = catalog.get_reservation(aws, spec.capacity_reservation)
        named = spec.instance_type or ([self.reservation["InstanceType"]] if self.reservation else [])
        self._named = bool(named)
        self._names = list(dict.fromkeys(named or self._preset.instance_types))
        self._bastion = None if spec.bastion is False else spec.bastion_type or cost.DEFAULT_BASTION_TYPE
        holds_store = not (spec.store or existing)
        choices = sizing.bastion_types(spec.bastion_type, holds_store, self._names, spec.nodes or 1)
        self._bastions = choices if self._bastion else []
        every = {*self._names, *self._bastions}
        start = parallel.background
        self._subnets = start(network.usable_subnets, aws, spec.subnet, bool(spec.private))
        self._zones = start(catalog.zones_offering, aws, every)
        self._types = start(lambda: catalog.describe_types(aws, self._zones.result()))
        self._used = start(quotas.vcpus_in_use, aws)
        # Starting stopped nodes must work even if their image has been withdrawn since.
        self._needs_image = launches_nodes
        self._given_image = start(catalog.get_image, aws, spec.ami) if spec.ami and launches_nodes else None
        families = set(map(presets.node_image, self._names)) if launches_nodes and not spec.ami else set()
        families |= {self._preset.bastion_image} if launches_bastion else set()
        self._images = {family: start(catalog.find_images, aws, family) for family in families}
        if not existing or spec.price:  # A cluster keeps the prices that it started with.
            self._prices = {name: start(pricing.on_demand, aws, name) for name in every}
            self._disk_price = start(pricing.gp3, aws)
            self._spot = start(lambda: pricing.spot_history(aws, self._sold()) if spec.spot else {})
        markets = {quotas.quota_of(name, bool(spec.spot) and name in self._names) for name in every}
        markets |= {
            quotas.quota_of(name, False) for name in (every if spec.fallback else [self._bastion or ""])
        }
        self._limits = {quota: start(quotas.limit, aws, quota) for quota in markets if quota}

    def _sold(self) -> list[str]:
        return [name for name in self._names if name in self._zones.result()]

    def options(self, size: int) -> tuple[list[Option], list[str]]:
        """Return the node types that would do, and warnings about them."""
        self._subnets.result()
        if self._bastion and self._bastion not in self._zones.result():
            raise Ec2ddpError(
                f"Not sold here: {self._aws.region} has no {self._bastion}. Choose a --bastion-type."
            )
        options, conflicts, dropped = [], [], self._query.dropped
        for name in self._names:
            try:
                found = self._option(name, size)
            except SettingError as error:
                conflicts.append(error)
                found = error.problem.partition(". ")[0].rstrip(".")
            if isinstance(found, str):
                dropped[name] = found
            else:
                options.append(found)
                if not self._named:  # The default's successor is not a fallback for a lack of capacity.
                    break
        if not options and conflicts:
            raise conflicts[0]
        if not options:
            raise Ec2ddpError(
                f"Not sold here: {'; '.join(dropped.values())}. Nothing was created.\n{self._alternatives()}"
            )
        if self._query.types:
            options.sort(key=lambda option: price.usd if (price := option.record.node_price) else math.inf)
        if not self._existing:
            most = MAX_SPARE_PRICE if self._query.types else math.inf
            options = [replace(option, record=_with_spares(option, options, most)) for option in options]
        notes = [
            f"warning: {family.title} does not list {name}, so its GPUs may not work. See --ami."
            for name in (
                option.instance_type.name for option in options if option.image and not self._spec.ami
            )
            if name.partition(".")[0] in (family := presets.node_image(name)).not_for
        ]
        return options, notes

    def _option(self, name: str, size: int) -> Option | str:
        """Return the option for a type, or why there is none."""
        spec, zones = self._spec, self._zones.result()
        if name not in zones:
            return f"{self._aws.region} does not offer {name}"
        usable = zones[name] & zones[self._bastion or name]
        usable &= {self.reservation["AvailabilityZone"]} if self.reservation else usable
        subnets = [subnet for subnet in self._subnets.result() if subnet.zone in usable]
        if not subnets:
            return f"no usable subnet is in a zone that offers {name} ({', '.join(sorted(zones[name]))})"
        kind, family = self._types.result()[name], presets.node_image(name)
        if not self._needs_image:
            return Option(self._record(kind, None, subnets, size), kind, None, subnets)
        if spec.store and family.has_old_python and not spec.ami:
            raise SettingError(
                "store",
                f"the image for {name} has Python 3.8, which is too old to reach S3. "
                "Drop --store, or choose another --preset, --instance-type or --ami.",
            )
        if self._given_image:
            image: Image | None = self._given_image.result()
        else:
            image = self._images[family].result().get(kind.architecture)
        if not image:
            return f"{self._aws.region} does not offer {family.title} for {name}; --ami names another image"
        if image.architecture != kind.architecture:
            raise SettingError(
                "ami", f"{image.id} is for {image.architecture}, but {name} is {kind.architecture}."
            )
        if spec.efa and not kind.efa:
            raise SettingError("efa", f"{name} has no EFA. g4dn.8xlarge is the smallest GPU type with one.")
        if spec.efa and (name.startswith("p6e") or kind.efas < kind.cards - 1):
            raise SettingError("efa", f"{name} needs a layout of cards that ec2ddp lacks. Drop --efa.")
        if spec.disk and spec.disk < image.size_gb:
            raise SettingError("disk", f"the image needs at least {image.size_gb} GB.")
        return Option(self._record(kind, image, subnets, size), kind, image, subnets)

    def _record(self, kind: InstanceType, image: Image | None, subnets: list[Subnet], size: int) -> Record:
        spec = self._spec
        if self._existing and not spec.price:
            return replace(self._existing, nodes=size, ssh_cidr=spec.ssh_cidr)
        bastion = self._prices[self._bastion].result() if self._bastion else None
        ceiling, bastion, disk = cost.with_given_price(
            spec.price, self._prices[kind.name].result(), bastion, self._disk_price.result()
        )
        spot = pricing.dearest(self._spot.result(), [subnet.zone for subnet in subnets]).get(kind.name)
        priced: Mapping[str, Any] = {
            "nodes": size,
            "ssh_cidr": spec.ssh_cidr,
            "node_price": spot or ceiling,
            "node_ceiling": ceiling,
            "bastion_price": bastion if self._bastion else None,
            "disk_price": disk,
        }
        if self._existing:
            return replace(self._existing, **priced)
        assert image  # A new cluster launches nodes.
        zones, sold = {subnet.zone for subnet in subnets}, self._zones.result()
        doors = {
            name: self._prices[name].result() for name in self._bastions if zones <= sold.get(name, set())
        }
        sizes = sizing.for_cluster(kind.name, size, spot or ceiling, disk, {} if spec.store else doors)
        door = self._bastion and (spec.bastion_type or sizes.bastion_type)
        priced = {**priced, "bastion_price": doors[door]} if door and door != self._bastion else priced
        return Record(
            instance_type=kind.name,
            ami=image.id,
            disk=spec.disk or max(sizes.disk, image.size_gb),
            subnet=subnets[0].id,
            bastion_type=door,
            chosen_subnet=bool(spec.subnet),
            preset=spec.preset,
            instance_profile=spec.instance_profile,
            ssh_user=spec.ssh_user or "ubuntu",
            spot=bool(spec.spot),
            efa=bool(spec.efa),
            capacity_reservation=spec.capacity_reservation,
            placement_group=size > 1 and kind.clusters and not self.reservation,
            on_deadline=spec.on_deadline or "stop",
            store=spec.store,
            gpus=kind.gpu_count,
            unattended=bool(spec.unattended),
            bastion_disk=spec.bastion_disk or sizes.bastion_disk,
            bastion_mibps=sizes.bastion_mibps,
            private=bool(spec.private),
            disk_mibps=sizes.disk_mibps,
            cards=kind.cards if spec.efa else 1,
            efas=min(kind.efas, kind.cards) if spec.efa else 1,
            gbit_per_s=kind.gbit_per_s if spec.efa else None,
            user_tags=dict(spec.tags),
            **priced,
        )

    def _alternatives(self) -> str:
        offers = [offer for offer in prices.offers(self._aws.region).values() if offer.gpus >= 1]
        sold = catalog.zones_offering(self._aws, [offer.instance_type for offer in offers]) if offers else {}
        lines = [
            f"  --instance-type {o.instance_type}: {o.gpus:g} x {o.gpu_name}, {format_usd(o.price.usd, 3)}/h"
            for o in cost.by_price_per_gpu(offers)
            if o.instance_type in sold and o.instance_type not in self._names
        ]
        # The cheapest, and the cheapest with several GPUs.
        shown = dict.fromkeys([*lines[:3], *[line for line in lines if " 1 x " not in line][:1]])
        return (
            "\n".join(["Alternatives here:", *shown]) if shown else "Try another --region or --instance-type."
        )

    def bastion_image(self) -> Image:
        family = self._preset.bastion_image
        image = self._images[family].result().get(self._types.result()[str(self._bastion)].architecture)
        if not image:
            raise Ec2ddpError(
                f"{self._aws.region} has no {family.title} image for the bastion. Use --no-bastion."
            )
        return image

    def check_reservation(self, nodes: int) -> None:
        if not self.reservation:
            return
        reserved, free = self.reservation["InstanceType"], self.reservation["AvailableInstanceCount"]
        # AWS counts a Capacity Block's instances only once it has started.
        if self._names != [reserved] or (free < nodes and not catalog.block_start(self.reservation)):
            wanted = f"{nodes} x {self._names[0]}"
            raise SettingError("capacity_reservation", f"it has room for {free} x {reserved}, not {wanted}.")

    def within_quota(
        self, options: list[Option], nodes: int, bastions: int, stand_ins: int, console: Console
    ) -> list[Option]:
        """Keep the options that the quotas allow, with room for `stand_ins` on-demand nodes besides."""
        warn_once = functools.cache(console.warn)
        fitting, problems = [], []
        for option in options:
            # Reserved machines have been counted against the quota already.
            wanted = [
                (option.instance_type, 0 if self._spec.capacity_reservation else nodes, option.record.spot)
            ]
            wanted += [(option.instance_type, stand_ins, False)]
            door = option.record.bastion_type
            wanted += [(self._types.result()[door], bastions, False)] if door else []
            short = []
            for quota, needed in quotas.needs(wanted).items():
                if (allowed := self._limits[quota].result()) is None:
                    warn_once(f"your {quota.title} vCPU quota cannot be read, so it was not checked.")
                elif why := quotas.shortfall(
                    self._aws.region, quota, needed, self._used.result().get(quota, 0), allowed
                ):
                    short.append(why)
            problems += short
            fitting += [] if short else [option]
            if short:
                self._query.dropped[option.instance_type.name] = short[0].partition(". Ask")[0]
        if not fitting:
            raise Ec2ddpError("\n".join(dict.fromkeys(problems)))
        for problem in [] if self._query.types else problems:
            console.warn(problem)
        return fitting


def _with_spares(own: Option, options: list[Option], most: float) -> Record:
    """Add the types that can replace a node: those with as many GPUs and cards, and the same image."""

    def shape(option: Option) -> object:
        return option.image, option.record.gpus, option.record.cards, option.record.efas

    def usd(option: Option) -> float:
        return ceiling.usd if (ceiling := option.record.node_ceiling) else math.inf

    alike = [
        o.record for o in options if o is not own and shape(o) == shape(own) and usd(o) <= most * usd(own)
    ]
    spares = [
        Spare(
            other.instance_type,
            *(round(p.usd, 4) if p else None for p in (other.node_price, other.node_ceiling)),
        )
        for other in alike[:MAX_SPARES]
    ]
    return replace(own.record, spares=tuple(spares))
