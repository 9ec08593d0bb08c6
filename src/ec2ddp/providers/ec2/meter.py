"""Pure: what a cluster has cost, what it costs now, and when its limits end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ec2ddp import cost
from ec2ddp.cluster import BASTION, Cluster, Host, node_name
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.providers.ec2.inventory import ROOT, Instance
from ec2ddp.providers.ec2.record import Label, Record
from ec2ddp.units import format_duration, format_time, format_usd

# Machines bill on for the run's grace and their own shutdown, so a budget's deadline comes this much early.
SHUTDOWN_S = 90
_BILLING = ("pending", "running")


class BudgetSpentError(Ec2ddpError):
    """Too little of the budget is left to run on."""


def spent(record: Record, instances: Sequence[Instance], now: float) -> float | None:
    """Where AWS no longer says when a machine ended, it is taken to have run as long as it could."""
    latest_end = min(now, record.deadline + SHUTDOWN_S if record.deadline else now)
    amounts = [record.spent]

    def charge(hourly_usd: float | None, start: float, end: float) -> None:
        if (seconds := end - max(start, record.metered_at)) > 0:
            amounts.append(None if hourly_usd is None else hourly_usd * seconds / 3600)

    kinds = ((record.node, False, record.metered_nodes), (record.bastion, True, record.metered_bastions))
    for machine, is_bastion, unaccounted in kinds:
        if not machine:
            continue
        for instance in (i for i in instances if (i.host.name == BASTION) == is_bastion):
            end = now if instance.host.state in _BILLING else min(now, instance.ended or latest_end)
            if not instance.alive and not instance.ended:
                continue
            charge(machine.running_hourly_usd, instance.launched, end)
            charge(machine.disk_hourly_usd, instance.launched, now if instance.alive else end)
            unaccounted -= instance.alive or end >= int(record.metered_at)
        for _ in range(unaccounted):
            charge(cost.total([machine.running_hourly_usd, machine.disk_hourly_usd]), 0, latest_end)
    return cost.total(amounts)


def is_bound(record: Record, instances: Sequence[Instance]) -> bool:
    """Whether some machine that was running has stopped or gone at a time that is not known."""
    known = [i for i in instances if i.host.state in _BILLING or (i.ended or 0) >= int(record.metered_at)]
    return len(known) < record.metered_nodes + record.metered_bastions


def with_stop_times(instances: Sequence[Instance], stopped_at: Mapping[str, float | None]) -> list[Instance]:
    """AWS gives no time for a power-off from within, which is how every limit ends."""
    return [
        replace(i, ended=at + SHUTDOWN_S / 3)
        if i.alive and not i.ended and (at := stopped_at.get(i.host.name))
        else i
        for i in instances
    ]


def metered(record: Record, instances: Sequence[Instance], now: float) -> Record:
    """Bank what has been spent. Done before any change, because starting a machine resets its launch time."""
    billing = [instance.host.name for instance in instances if instance.host.state in _BILLING]
    return replace(
        record,
        spent=spent(record, instances, now),
        metered_at=now,
        metered_nodes=len(billing) - billing.count(BASTION),
        metered_bastions=billing.count(BASTION),
    )


def lines(record: Record, hosts: Sequence[Host]) -> list[cost.Line]:
    def machine(host: Host) -> cost.Machine:
        return record.bastion if host.name == BASTION and record.bastion else record.node

    billing = [host.name for host in hosts if host.state in _BILLING]
    stopped = [machine(host) for host in hosts if host.state in ("stopping", "stopped")]
    bastion = record.bastion if BASTION in billing else None
    return cost.itemise(record.node, len(billing) - billing.count(BASTION), bastion, stopped)


def full_rate(record: Record, worst_case: bool = False) -> float | None:
    node = replace(record.node, price=record.node_ceiling) if worst_case else record.node
    return cost.hourly_usd(cost.itemise(node, record.nodes, record.bastion))


def with_deadline(record: Record, now: float) -> Record:
    """The earlier of the time to live and the moment at which the budget is spent."""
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
    end = int(now + left_s)
    return replace(record, deadline=min(end, record.expires or end))


def as_cluster(
    label: Label, region: str, record: Record | None, instances: Sequence[Instance], now: float
) -> Cluster:
    alive = {instance.host.name: instance.host for instance in instances if instance.alive}
    expected = (
        [*([BASTION] if record.bastion_type else []), *map(node_name, range(record.nodes))] if record else []
    )
    names = sorted({*expected, *alive} or [node_name(0)], key=lambda name: (name != BASTION, len(name), name))
    hosts = tuple(alive.get(name) or Host(name, "", ROOT, "missing") for name in names)
    if not record:
        return Cluster(
            label.name, "ec2", hosts, region, label.owner, "ubuntu", hourly_usd=None, spent_usd=None
        )
    return Cluster(
        label.name,
        "ec2",
        hosts,
        region,
        label.owner,
        record.ssh_user,
        record.spot,
        record.deadline,
        record.idle_s,
        record.budget,
        cost.hourly_usd(lines(record, hosts)),
        spent(record, instances, now),
        is_bound(record, instances),
    )


def describe_limits(record: Record, now: float) -> list[str]:
    """The price, when the cluster stops, and the most that it can cost."""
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
    if record.spot and limits and verb == "Stops":
        ending += ". Spot nodes terminate then, and the bastion keeps their outputs"
        if not record.bastion:
            ending = (
                f"Terminates {', or '.join(limits)}. With no bastion, outputs not fetched by then are lost"
            )
    if not record.deadline:
        return [priced, ending, "Worst case: no limit, because there is no deadline"]
    hours = (record.deadline - now + SHUTDOWN_S) / 3600
    worst = f"Worst case: {format_usd(cost.total([record.spent, cost.times(ceiling, hours)]))}"
    kept = [*([] if record.spot else [record.node] * record.nodes), *filter(None, [record.bastion])]
    if kept and verb == "Stops":
        daily = cost.times(cost.total(machine.disk_hourly_usd for machine in kept), 24)
        worst += f", then {format_usd(daily)} a day for the disks until `ec2ddp down`"
    return [priced, ending, worst]
