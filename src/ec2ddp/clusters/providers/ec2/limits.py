"""Working out when a cluster's time to live and its budget end, and putting that to the user."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from ec2ddp.clusters.providers.ec2.inventory import Instance, Inventory
from ec2ddp.clusters.providers.ec2.meter import SHUTDOWN_S, bastion_rate, full_rate, is_bound, metered, spent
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
    """Set the deadline to the end of the time to live, the budget or a Capacity Block, whichever is first."""
    latest = _earliest(record.expires, record.block_ends)
    if record.budget is None:
        return replace(record, deadline=latest)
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
    if record.fallback and record.unattended:  # Without this, nodes could never overlap to go back to spot.
        left_s -= min(2 * OVERLAP_S, left_s / 5)
    return replace(record, deadline=_earliest(int(now + min(left_s, 10 * MAX_DURATION_S)), latest))


def _earliest(*times: int | None) -> int | None:
    return min(filter(None, times), default=None)


def _counting_from(record: Record, start: float, spent_then: float | None) -> Record:
    """Return the record with the limits that it would have if its nodes began at `start`."""
    expires = int(start + record.ttl_s) if record.ttl_s else None
    return replace(
        with_deadline(replace(record, expires=expires, spent=spent_then), start), spent=record.spent
    )


def awaiting_nodes(record: Record, until: int) -> Record:
    """Return the record of a bastion that waits alone. Its limits allow for nodes that come last."""
    waiting_usd = cost.times(bastion_rate(record), (until - time.time()) / 3600)
    return replace(_counting_from(record, until, cost.total([record.spent, waiting_usd])), wait_until=until)


def once_begun(record: Record, instances: Sequence[Instance]) -> Record:
    """Return a waiting cluster's record for nodes that come now. No limit of it gets later."""
    own = _counting_from(record, now := time.time(), spent(record, instances, now))
    expires, deadline = _earliest(record.expires, own.expires), _earliest(record.deadline, own.deadline)
    return replace(record, expires=expires, deadline=deadline, wait_until=0)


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
        wait_until=before.wait_until and 0,
    )
    if record.spent is None and spec.price:  # The budget then counts from now.
        record = replace(record, spent=0.0)
    billing = banked.metered_nodes + banked.metered_bastions
    # Replacing lost nodes renews nothing, even if no host is left.
    starts_anew = bool(before.wait_until) or (not billing and (bool(inventory.alive) or not before.launches))
    renewed = record.ttl_s != before.ttl_s or starts_anew or (before.deadline or now + 1) <= now
    if renewed:
        record = replace(record, expires=int(now + record.ttl_s) if record.ttl_s else None)
    same_rate = full_rate(record, worst_case=True) == full_rate(before, worst_case=True)
    same_terms = all(
        getattr(record, name) == getattr(before, name) for name in ("budget", "fallback", "block_ends")
    )
    if not renewed and same_rate and same_terms:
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
    if before.wait_until:
        raise Ec2ddpError(
            "The cluster still waits for its nodes. Its limits count from their launch: extend it then."
        )
    now = time.time()
    wanted, banked = int(max(before.deadline, now) + seconds), metered(before, instances, now)
    record = with_deadline(replace(banked, expires=wanted, budget=budget or before.budget), now)
    if record.block_ends and record.block_ends < wanted:
        raise Ec2ddpError(
            f"The nodes must leave their Capacity Block by {format_time(record.block_ends)}. "
            "Extend that in AWS first."
        )
    if (deadline := record.deadline or wanted) < wanted:
        lacking_usd = (full_rate(record, worst_case=True) or 0) * (wanted - deadline + 2 * OVERLAP_S) / 3600
        raise Ec2ddpError(
            f"The budget of {format_usd(record.budget)} allows "
            f"{format_duration(deadline - before.deadline)} more. "
            f"Raise it with --budget {math.ceil((record.budget or 0) + lacking_usd)}."
        )
    return record


def describe_limits(record: Record, now: float) -> list[str]:
    """Describe the price, when the cluster stops, and the most that it can cost."""
    rate, ceiling, price = full_rate(record), full_rate(record, worst_case=True), record.node_price
    priced = "Price: unknown; `ec2ddp cost` shows which part"
    if rate and price:
        priced = f"Price: {format_usd(rate)}/h (node price: {price.source}, {price.date})"
    if record.fallback:
        priced += f"\nThat is on spot. With all nodes on-demand, an hour is {format_usd(ceiling)}"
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
    return [*priced.splitlines(), ending, worst]


def describe_wait(record: Record) -> list[str]:
    until = record.wait_until or 0
    usd = format_usd(cost.times(bastion_rate(record), (until - time.time()) / 3600))
    ends = f", and all ends by {format_time(record.deadline)}" if record.deadline else ""
    return [
        f"If there are no nodes now, the bastion waits for them until {format_time(until)}, for up to {usd}",
        f"The limits then count from their launch{ends}",
    ]


def is_within_budget(
    record: Record,
    instances: Sequence[Instance],
    nodes: Sequence[str],
    extra: Sequence[str],
    overlap_s: float = OVERLAP_S,
) -> bool:
    """Say whether the budget covers `nodes` of these types until the deadline, and `extra` for a while."""
    if record.budget is None or not record.deadline:
        return True

    def ceiling(types: Sequence[str]) -> float | None:
        machines = [replace(one.node, price=one.node_ceiling) for one in map(record.as_type, types)]
        return cost.hourly_usd(line for machine in machines for line in cost.itemise(machine, 1, None))

    rate = cost.total([ceiling(nodes), bastion_rate(record)])
    if not extra and rate is not None and rate <= (full_rate(record, worst_case=True) or 0) + 1e-9:
        return True  # That is what the deadline was set by.
    now = time.time()
    ahead = cost.times(rate, (record.deadline - now + SHUTDOWN_S) / 3600)
    overlap = cost.times(ceiling(extra), (overlap_s + SHUTDOWN_S) / 3600)
    most = cost.total([spent(record, instances, now), ahead, overlap])
    return most is not None and most <= record.budget
