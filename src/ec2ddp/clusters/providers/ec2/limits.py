"""Working out when a cluster's time to live and its budget end, and putting that to the user."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ec2ddp.clusters.providers.ec2.inventory import Instance, Inventory
from ec2ddp.clusters.providers.ec2.meter import SHUTDOWN_S, full_rate, is_bound, metered, spent
from ec2ddp.clusters.providers.ec2.record import Record
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.model import cost
from ec2ddp.model.units import MAX_DURATION_S, format_duration, format_time, format_usd, parse_limit
from ec2ddp.settings.cluster import DEFAULT_IDLE, DEFAULT_TTL, ClusterSpec

ASKING_S = 900
# The longest that a node runs beside its replacement.
OVERLAP_S = 300


class BudgetSpentError(Ec2ddpError):
    """Too little of the budget is left to run on."""


def with_deadline(record: Record, now: float) -> Record:
    """Set the deadline to the end of the time to live or of the budget, whichever is earlier."""
    if record.budget is None:
        return replace(record, deadline=record.expires)
    rate = full_rate(record, worst_case=True)
    if rate is None or record.spent is None:
        raise UsageError(
            f"--budget cannot be kept: a price for {record.instance_type}, the bastion or the disks is not "
            "known here. Give a node's hourly price, its disk included, with --price, or use --ttl."
        )
    left_s = (record.budget - record.spent) / rate * 3600 - SHUTDOWN_S
    if left_s < SHUTDOWN_S:
        raise BudgetSpentError(
            f"The budget of {format_usd(record.budget)}, with {format_usd(record.spent)} spent, leaves under "
            f"3 minutes at {format_usd(rate)}/h. Give a larger --budget."
        )
    end = int(now + min(left_s, 10 * MAX_DURATION_S))
    return replace(record, deadline=min(end, record.expires or end))


def with_limits(record: Record, spec: ClusterSpec, inventory: Inventory) -> Record:
    """Add the meter and the limits. A deadline that still holds moves only if the user asks."""
    now, before = time.time(), inventory.record
    if not before:
        ttl_s = parse_limit(spec.ttl or ("off" if spec.budget else DEFAULT_TTL), "ttl")
        idle_s = parse_limit(spec.idle or DEFAULT_IDLE, "idle")
        expires = int(now + ttl_s) if ttl_s else None
        limits = {"ttl_s": ttl_s, "idle_s": idle_s, "expires": expires}
        return with_deadline(replace(record, **limits, budget=spec.budget, metered_at=now), now)  # type: ignore[arg-type]
    banked = metered(before, inventory.instances, now)
    carried = ("spent", "metered_at", "metered_nodes", "metered_bastions", "launches", "expires", "deadline")
    record = replace(
        record,
        **{name: getattr(banked, name) for name in carried},
        ttl_s=parse_limit(spec.ttl, "ttl") if spec.ttl else before.ttl_s,
        idle_s=parse_limit(spec.idle, "idle") if spec.idle else before.idle_s,
        budget=spec.budget or before.budget,
        replacements=0,
    )
    if record.spent is None and spec.price:  # The budget then counts from now.
        record = replace(record, spent=0.0)
    billing = banked.metered_nodes + banked.metered_bastions
    # Replacing lost nodes renews nothing, even if no host is left.
    starts_anew = not billing and (bool(inventory.alive) or not before.launches)
    renewed = record.ttl_s != before.ttl_s or starts_anew or (before.deadline or now + 1) <= now
    if renewed:
        record = replace(record, expires=int(now + record.ttl_s) if record.ttl_s else None)
    same_rate = full_rate(record, worst_case=True) == full_rate(before, worst_case=True)
    if not renewed and same_rate and record.budget == before.budget:
        return record
    try:
        return with_deadline(record, now)
    except BudgetSpentError:
        if not is_bound(before, inventory.instances) or not starts_anew:
            raise
        # The hosts know when they stopped. They get just long enough to be asked.
        return replace(record, deadline=int(now + ASKING_S))


def extended(before: Record, instances: Sequence[Instance], seconds: int, budget: float | None) -> Record:
    if not before.deadline:
        raise Ec2ddpError("This cluster has no deadline. `ec2ddp up --ttl DURATION` gives it one.")
    now = time.time()
    wanted, banked = int(max(before.deadline, now) + seconds), metered(before, instances, now)
    record = with_deadline(replace(banked, expires=wanted, budget=budget or before.budget), now)
    if (deadline := record.deadline or wanted) < wanted:
        raise Ec2ddpError(
            f"The budget of {format_usd(record.budget)} allows "
            f"{format_duration(deadline - before.deadline)} more. Raise it with --budget."
        )
    return record


def describe_limits(record: Record, now: float) -> list[str]:
    """Describe the price, when the cluster stops, and the most that it can cost."""
    rate, ceiling, price = full_rate(record), full_rate(record, worst_case=True), record.node_price
    priced = "Price: unknown; `ec2ddp cost` shows which part"
    if rate and price:
        priced = f"Price: {format_usd(rate)}/h (node price: {price.source}, {price.date})"
    limits = []
    if record.deadline:
        limits.append(f"at {format_time(record.deadline)} (in {format_duration(record.deadline - now)})")
    if record.idle_s:
        limits.append(f"after {format_duration(record.idle_s)} idle")
    verb = "Terminates" if record.on_deadline == "terminate" else "Stops"
    ending = f"{verb} {', or '.join(limits)}" if limits else "Bills until `ec2ddp down`"
    if record.spot and limits and verb == "Stops" and record.store:
        ending += ". Spot nodes terminate then, and the store keeps their outputs"
    elif record.spot and limits and verb == "Stops":
        ending += ". Spot nodes terminate then, and the bastion keeps their outputs"
        if not record.bastion:
            ending = (
                f"Terminates {', or '.join(limits)}. With no bastion, outputs not fetched by then are lost"
            )
    if record.when_done:
        ending += f". Once its queue is empty, it {'stops' if record.when_done == 'stop' else 'is removed'}"
    worst = "Worst case: no limit, because there is no deadline"
    if record.deadline:
        hours = (record.deadline - now + SHUTDOWN_S) / 3600
        worst = f"Worst case: {format_usd(cost.total([record.spent, cost.times(ceiling, hours)]))}"
    kept = [*([] if record.spot else [record.node] * record.nodes), *filter(None, [record.bastion])]
    if kept and verb == "Stops":
        daily = cost.times(cost.total(machine.disk_hourly_usd for machine in kept), 24)
        charge = "a charge" if daily is None else f"{format_usd(daily)} a day"
        worst += (
            f"{', then' if record.deadline else '. Once stopped,'} {charge} for the disks until `ec2ddp down`"
        )
    return [priced, ending, worst]


def is_within_budget(
    record: Record, instances: Sequence[Instance], nodes: Sequence[str], extra: Sequence[str]
) -> bool:
    """Say whether the budget covers `nodes` of these types until the deadline, and `extra` for a while."""
    if record.budget is None or not record.deadline:
        return True

    def ceiling(types: Sequence[str]) -> float | None:
        machines = [replace(one.node, price=one.node_ceiling) for one in map(record.as_type, types)]
        return cost.hourly_usd(line for machine in machines for line in cost.itemise(machine, 1, None))

    rate = cost.total([ceiling(nodes), cost.hourly_usd(cost.itemise(record.node, 0, record.bastion))])
    if not extra and rate is not None and rate <= (full_rate(record, worst_case=True) or 0) + 1e-9:
        return True  # That is what the deadline was set by.
    now = time.time()
    ahead = cost.times(rate, (record.deadline - now + SHUTDOWN_S) / 3600)
    overlap = cost.times(ceiling(extra), (OVERLAP_S + SHUTDOWN_S) / 3600)
    most = cost.total([spent(record, instances, now), ahead, overlap])
    return most is not None and most <= record.budget
