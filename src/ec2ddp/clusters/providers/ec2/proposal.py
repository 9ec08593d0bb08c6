"""Deciding what `up` would do, from what is asked and what exists. It changes nothing."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ec2ddp.clusters.providers.ec2 import addresses, catalog, network
from ec2ddp.clusters.providers.ec2.account import require_store
from ec2ddp.clusters.providers.ec2.aws import Aws
from ec2ddp.clusters.providers.ec2.catalog import Image
from ec2ddp.clusters.providers.ec2.inventory import Instance, Inventory
from ec2ddp.clusters.providers.ec2.limits import OVERLAP_S, BudgetSpentError, with_limits
from ec2ddp.clusters.providers.ec2.market import Market, Option, RegionQuery
from ec2ddp.clusters.providers.ec2.record import NO_RECORD, Record
from ec2ddp.clusters.providers.ec2.roles import require_supervisor
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.run.markets import ON_DEMAND
from ec2ddp.core.store.protocol import bucket_of
from ec2ddp.errors import DamagedError, SettingError, UsageError
from ec2ddp.model.cluster import BASTION, node_name
from ec2ddp.model.units import format_time, parse_duration
from ec2ddp.settings.cluster import MAX_TAGS, ClusterSpec, DetachedSpec

# Settings that belong to the machines, and so cannot change while any exists.
_FIXED = (
    "ami",
    "disk",
    "subnet",
    "instance_profile",
    "ssh_user",
    "spot",
    "efa",
    "capacity_reservation",
    "on_deadline",
    "bastion_type",
    "preset",
    "store",
    "bastion_disk",
    "unattended",
    "private",
)


@dataclass(frozen=True)
class Proposal:
    inventory: Inventory
    # The first is meant, and the others are the user's fallbacks.
    options: list[Option]
    missing_ranks: list[int]
    # None unless a bastion is to be launched.
    bastion_image: Image | None
    to_start: list[Instance]
    to_remove: list[Instance]
    ssh_cidrs: Sequence[str]
    reservation: Any = None
    notes: Sequence[str] = ()

    @property
    def changes_hosts(self) -> bool:
        return bool(self.missing_ranks or self.bastion_image or self.to_start or self.to_remove)

    @property
    def changes_anything(self) -> bool:
        new, old = self.options[0].record, self.inventory.record
        limits = ("nodes", "deadline", "ttl_s", "idle_s", "budget", "ssh_cidr", "when_done", "replacements")
        return self.changes_hosts or any(
            getattr(new, name) != getattr(old, name, None) for name in (*limits, "fallback")
        )


def propose(
    aws: Aws, spec: ClusterSpec, inventory: Inventory, query: RegionQuery, console: Console
) -> Proposal:
    before, alive = inventory.record, {instance.host.name: instance for instance in inventory.alive}
    if (alive or inventory.key_pairs) and not before:
        raise DamagedError(NO_RECORD)
    spec = replace(spec, gpus=(), instance_type=query.types or spec.instance_type)
    # Consent is a cluster's. It does not pass to a new one that is described under the same name.
    has_consent = bool(before and before.fallback and (alive or spec.spot is None))
    if before:
        spec = _continuing(spec, before, bool(alive))
    when_done, spec = _when_done(spec, before), replace(spec, fallback=_fallback(spec, has_consent))
    size = spec.nodes or 1
    wanted = [*([BASTION] if spec.bastion is not False else []), *map(node_name, range(size))]
    missing_ranks = [rank for rank in range(size) if node_name(rank) not in alive]
    stopped = [alive[n] for n in wanted if n in alive and alive[n].host.state in ("stopping", "stopped")]
    needs_bastion = BASTION in wanted and BASTION not in alive
    market = Market(aws, spec, before if alive else None, bool(missing_ranks), needs_bastion, query)
    if spec.store and missing_ranks:
        require_store(aws, bucket_of(spec.store), bool(spec.instance_profile), console)
    if spec.unattended and needs_bastion:
        require_supervisor(aws)
    fixed = [spec.ssh_cidr] if spec.ssh_cidr else network.PRIVATE_RANGES if spec.private else None
    cidrs = parallel.background(lambda: fixed or [query.caller_cidr()])
    options, notes = market.options(size)
    if spec.private:
        network.require_route(options[0].subnets[0], query.cluster)
        notes += _check_private(options[0].subnets[0], spec)
    bastion_image = market.bastion_image() if needs_bastion else None
    if options[0].record.lacks_address and missing_ranks and size > addresses.USUAL_QUOTA:
        notes.append(
            f"warning: these nodes may need an Elastic IP each, and most accounts may have "
            f"{addresses.USUAL_QUOTA}. That shows only once they run. Check the quota L-0263D0A3 first."
        )
    restarted = [instance.host.name for instance in stopped]
    bastions = needs_bastion + restarted.count(BASTION)
    nodes = len(missing_ranks) + len(restarted) - restarted.count(BASTION)
    market.check_reservation(len(missing_ranks))
    standing_in = sum(i.host.market == ON_DEMAND and name != BASTION for name, i in alive.items())
    options = market.within_quota(
        options, nodes, bastions, max(0, size - standing_in) if spec.fallback else 0, console
    )
    reserved = market.reservation
    block_ends = catalog.block_end(reserved) or (
        before.block_ends if before and spec.capacity_reservation else None
    )
    terms: dict[str, Any] = {
        "when_done": when_done,
        "fallback": bool(spec.fallback),
        "block_ends": block_ends,
    }
    options = [replace(option, record=replace(option.record, **terms)) for option in options]
    options = within_limits(options, spec, inventory, query.dropped)
    surplus = [instance for name, instance in alive.items() if name not in wanted]
    if ends := catalog.block_end(reserved):
        _check_block(catalog.block_start(reserved), ends, spec)
        notes.append(f"AWS ends a Capacity Block's nodes, so no deadline lies after {format_time(ends)}")
    return Proposal(
        inventory, options, missing_ranks, bastion_image, stopped, surplus, cidrs.result(), reserved, notes
    )


def within_limits(
    options: list[Option], spec: ClusterSpec, inventory: Inventory, dropped: dict[str, str]
) -> list[Option]:
    """Give the options limits that count from now, and drop those that cannot keep the budget."""
    kept, errors = [], []
    for option in options:
        try:
            kept.append(replace(option, record=with_limits(option.record, spec, inventory)))
        except (BudgetSpentError, UsageError) as error:
            errors.append(error)
            dropped[option.instance_type.name] = str(error).partition(". ")[0]
    if not kept:
        raise errors[0]
    return kept


def _check_private(subnet: network.Subnet, spec: ClusterSpec) -> list[str]:
    if subnet.has_nat:
        toll = "warning: saves that cross a NAT gateway cost about $4.50 for 100 GB, outside the budget."
        return [f"{toll} An S3 gateway endpoint is free."] if spec.store and not subnet.has_endpoint else []
    needs = ["package indexes", "the store"] if spec.store else ["package indexes"]
    needs += ["EC2's API"] if spec.unattended else []
    return [
        f"warning: the hosts have no way out of {subnet.id}, which has no route through a NAT gateway. "
        f"Without a proxy or VPC endpoints they cannot reach {' or '.join(needs)}. --subnet names another."
    ]


def _check_block(starts: int | None, ends: int, spec: ClusterSpec) -> None:
    if ends < time.time() + OVERLAP_S:
        raise SettingError(
            "capacity_reservation", "that Capacity Block is about to end. Extend it in AWS first."
        )
    waits_s = (
        parse_duration(spec.wait, "wait") if spec.wait else math.inf if isinstance(spec, DetachedSpec) else 0
    )
    if starts and (not waits_s or time.time() + waits_s < starts):
        raise SettingError(
            "capacity_reservation",
            f"that Capacity Block starts at {format_time(starts)}. Wait for it with `run --detach` "
            f"and no --wait, or with --wait {math.ceil(max(0, starts - time.time()) / 3600 + 0.5)}h.",
        )


def _fallback(spec: ClusterSpec, has_consent: bool) -> str | None:
    """Return "on-demand" if a person allows such nodes in place of spot, now or since an earlier `up`."""
    if spec.fallback == ON_DEMAND and spec.spot is None:
        raise SettingError("fallback", "it says what stands in for spot nodes. Add --spot.")
    is_allowed = spec.fallback == ON_DEMAND if spec.fallback else has_consent
    return ON_DEMAND if is_allowed and spec.spot else None


def _when_done(spec: ClusterSpec, before: Record | None) -> str | None:
    """Return what the cluster does once its queue is empty. Refuses what would fail or lose results."""
    how = spec.when_done or (before and before.when_done)
    problem = None
    if spec.unattended and spec.bastion is False:
        problem = "the supervisor needs a host that runs no job. Drop --no-bastion."
    elif spec.unattended and spec.instance_profile:
        problem = "its role cannot pass yours to new nodes. Drop --instance-profile."
    elif spec.unattended and spec.preset == "classic":
        problem = "the classic bastion's Python is too old. Drop --preset."
    if problem:
        raise SettingError("unattended", problem)
    disks_end = spec.on_deadline == "terminate" or (spec.spot and spec.bastion is False)
    if how == "down" and not spec.store:
        problem = "`down` would destroy the results. Add --store, or choose stop."
    elif how == "down" and not spec.unattended:
        problem = "only a bastion with a role can do `down`. Add --unattended."
    elif how == "stop" and not spec.store and disks_end:
        problem = "these hosts end when they power off, and the results with them. Add --store."
    if problem:
        raise SettingError("when_done", problem)
    return how if how in ("stop", "down") else None


def _continuing(spec: ClusterSpec, before: Record, has_hosts: bool) -> ClusterSpec:
    """Return the spec, with what it leaves open taken from the cluster as it is."""
    current: dict[str, Any] = {key: getattr(before, key) for key in _FIXED}
    current["bastion"] = bool(before.bastion_type)
    if not before.bastion_type:
        current["bastion_disk"] = None
    given = {key: getattr(spec, key) for key in current if getattr(spec, key) is not None}
    same_type = before.instance_type in (spec.instance_type or [before.instance_type])
    if has_hosts:
        changed = [key for key in given if given[key] != current[key]]
        changed += [] if same_type else ["instance_type"]
        if changed := [key for key in changed if key != "bastion_type" or before.bastion_type]:
            value = current.get(changed[0], before.instance_type)
            raise SettingError(
                changed[0], f"this cluster has {value}. Run `ec2ddp down` first, or use another --name."
            )
        if not spec.tags.items() <= before.user_tags.items():
            raise SettingError(
                "tags", "a cluster keeps the tags that it was made with. Run `ec2ddp down` first."
            )
        given = {"instance_type": (before.instance_type,)}
    elif spec.instance_type or spec.preset:
        current = {}
    else:
        current |= {
            "instance_type": (before.instance_type,),
            "subnet": before.subnet if before.chosen_subnet else None,
        }
    kept = {"nodes": spec.nodes or before.nodes, "ssh_cidr": spec.ssh_cidr or before.ssh_cidr}
    tags = dict(list(before.user_tags.items())[:MAX_TAGS])  # An account's own tools may have added more.
    values: dict[str, Any] = current | given | kept | {"tags": spec.tags or tags}
    # The preset's type and image are spelled out by now. Its bastion is found through the record.
    if values.get("instance_type"):
        values["preset"] = None
    return replace(spec, **values)
