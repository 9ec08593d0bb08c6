"""Working out what a cluster has cost, and what it costs now."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ec2ddp.clusters.providers.ec2.inventory import Instance
from ec2ddp.clusters.providers.ec2.record import Record
from ec2ddp.core.run.markets import ON_DEMAND, SPOT, Rates
from ec2ddp.model import cost
from ec2ddp.model.cluster import BASTION, Host

# Machines bill on for the run's grace and their own shutdown, so a budget's deadline comes this much early.
SHUTDOWN_S = 90
_BILLING = ("pending", "running")


def spent(record: Record, instances: Sequence[Instance], now: float) -> float | None:
    """Return what the cluster has cost. A machine whose end is unknown counts as long as it could run."""
    latest_end = min(now, record.deadline + SHUTDOWN_S if record.deadline else now)
    amounts = [record.spent]

    def charge(hourly_usd: float | None, start: float, end: float) -> None:
        if (seconds := end - max(start, record.metered_at)) > 0:
            amounts.append(None if hourly_usd is None else hourly_usd * seconds / 3600)

    dearest = record.on(record.markets[-1])  # For nodes that AWS no longer lists.
    kinds = ((dearest, False, record.metered_nodes), (record.bastion, True, record.metered_bastions))
    for machine, is_bastion, unaccounted in kinds:
        if not machine:
            continue
        for instance in (i for i in instances if (i.host.name == BASTION) == is_bastion):
            end = now if instance.host.state in _BILLING else min(now, instance.ended or latest_end)
            if not instance.alive and not instance.ended:
                continue
            charge(record.machine_of(instance.host).running_hourly_usd, instance.launched, end)
            charge(machine.disk_hourly_usd, instance.launched, now if instance.alive else end)
            unaccounted -= instance.alive or end >= int(record.metered_at)
        for _ in range(unaccounted):
            charge(cost.total([machine.running_hourly_usd, machine.disk_hourly_usd]), 0, latest_end)
    return cost.total(amounts)


def is_bound(record: Record, instances: Sequence[Instance]) -> bool:
    """Say whether some machine that was running has stopped or gone at a time that is not known."""
    known = [i for i in instances if i.host.state in _BILLING or (i.ended or 0) >= int(record.metered_at)]
    return len(known) < record.metered_nodes + record.metered_bastions


def with_stop_times(instances: Sequence[Instance], stopped_at: Mapping[str, float | None]) -> list[Instance]:
    """Fill in when hosts say they stopped. AWS has no time for a power-off from within, as at a limit."""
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
    billing = [host for host in hosts if host.state in _BILLING]
    stopped = [record.machine_of(host) for host in hosts if host.state in ("stopping", "stopped")]
    bastion = record.bastion if any(host.name == BASTION for host in billing) else None
    nodes = Counter(record.machine_of(host) for host in billing if host.name != BASTION)
    own = cost.itemise(record.node, nodes.pop(record.node, 0), bastion, stopped)
    return [*(line for other, number in nodes.items() for line in cost.itemise(other, number, None)), *own]


def bastion_rate(record: Record) -> float | None:
    return cost.hourly_usd(cost.itemise(record.node, 0, record.bastion))


def rates(record: Record) -> Rates | None:
    spot, on_demand = (cost.hourly_usd(cost.itemise(record.on(one), 1, None)) for one in (SPOT, ON_DEMAND))
    bastion = bastion_rate(record)
    return Rates(spot, on_demand, bastion) if spot and on_demand and bastion is not None else None


def full_rate(record: Record, worst_case: bool = False) -> float | None:
    if worst_case and record.unattended and record.node_ceiling:  # Any node may become the dearest type.
        dearest = max(record.spares, key=lambda spare: spare.ceiling_usd or 0, default=None)
        if dearest and (dearest.ceiling_usd or 0) > record.node_ceiling.usd:
            record = record.as_type(dearest.instance_type)
    node = replace(record.node, price=record.node_ceiling) if worst_case else record.node
    return cost.hourly_usd(cost.itemise(node, record.nodes, record.bastion))
