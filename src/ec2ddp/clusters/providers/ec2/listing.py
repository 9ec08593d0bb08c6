"""Clusters as plain data, from what AWS lists."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ec2ddp.clusters.providers.ec2 import meter
from ec2ddp.clusters.providers.ec2.aws import Aws, explained, filters
from ec2ddp.clusters.providers.ec2.inventory import ROOT, Instance, as_instance, describe_instances
from ec2ddp.clusters.providers.ec2.record import CLUSTER, OWNER, Label, Record, read_record, tags_of
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.run.markets import ON_DEMAND
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model import cost
from ec2ddp.model.cluster import BASTION, Cluster, Host, node_name


def as_cluster(label: Label, region: str, record: Record | None, instances: Sequence[Instance]) -> Cluster:
    # While a node and its replacement both run, the old one is still the cluster's.
    newest_first = sorted(instances, key=lambda instance: -instance.launched)
    alive = {instance.host.name: instance.host for instance in newest_first if instance.alive}
    expected = (
        [*([BASTION] if record.bastion_type else []), *map(node_name, range(record.nodes))] if record else []
    )
    names = sorted({*expected, *alive} or [node_name(0)], key=lambda name: (name != BASTION, len(name), name))
    # Runs that are queued meanwhile note their nodes' type.
    kind = record.instance_type if record and record.wait_until else None
    hosts = tuple(alive.get(name) or Host(name, "", ROOT, "missing", None, kind) for name in names)
    cluster = Cluster(
        label.name, "ec2", hosts, region, label.owner, "ubuntu", hourly_usd=None, spent_usd=None
    )
    if not record:
        return cluster
    return replace(
        cluster,
        user=record.ssh_user,
        node_type=record.instance_type,
        spot=record.spot,
        store=record.store,
        ephemeral=record.spot or record.on_deadline == "terminate" or bool(record.block_ends),
        gpus=record.gpus,
        unattended=record.unattended,
        when_done=record.when_done,
        private=record.private,
        subnet=record.subnet if record.chosen_subnet else None,
        tags=record.user_tags,
        efas=record.efas * record.efa,
        gbit_per_s=record.gbit_per_s,
        fallback=ON_DEMAND if record.fallback else None,
        rates=meter.rates(record) if record.fallback else None,
        worst_hourly_usd=meter.full_rate(record, worst_case=True),
        wait_until=record.wait_until or None,
        deadline=record.deadline,
        idle_s=record.idle_s,
        budget_usd=record.budget,
        hourly_usd=cost.hourly_usd(meter.lines(record, hosts)),
        spent_usd=meter.spent(record, instances, time.time()),
        spent_is_bound=meter.is_bound(record, instances),
    )


@explained()
def list_clusters(aws: Aws, regions: Sequence[str] | None, console: Console) -> list[Cluster]:
    """List everyone's clusters in these regions, or in all that the account has enabled."""
    regions = regions or [r["RegionName"] for r in aws.listed("describe_regions", "Regions")]
    regions = list(dict.fromkeys(regions))
    answers = parallel.attempt_each(lambda region: in_region(aws, region), regions)
    found: list[Cluster] = []
    for region, answer in zip(regions, answers, strict=True):
        if not isinstance(answer, Ec2ddpError):
            found += answer
        elif all(isinstance(other, Ec2ddpError) for other in answers):
            raise answer
        else:  # An organisation may forbid some regions.
            console.warn(f"{region} was not searched: {answer}")
    return found


@explained()
def in_region(aws: Aws, region: str) -> list[Cluster]:
    def label_of(resource: Any) -> Label:
        return Label(tags_of(resource)[CLUSTER], tags_of(resource).get(OWNER, ""))

    tagged = filters(tag_key=CLUSTER)
    records = {
        label_of(k): read_record(k)
        for k in aws.listed("describe_key_pairs", "KeyPairs", region, Filters=tagged)
    }
    found: dict[Label, list[Any]] = {label: [] for label in records}
    for described in describe_instances(aws, region, Filters=tagged):
        found.setdefault(label_of(described), []).append(as_instance(described))
    return [
        as_cluster(label, region, records.get(label), members)
        for label, members in sorted(found.items(), key=lambda item: (item[0].name, item[0].owner))
        if label in records or any(instance.alive for instance in members)
    ]
