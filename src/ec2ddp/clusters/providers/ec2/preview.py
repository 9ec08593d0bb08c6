"""Showing a proposal in words, and as the calls that would carry it out."""

import time
from collections.abc import Sequence
from typing import Any

from ec2ddp.clusters.providers.ec2 import instances, keys, meter, network
from ec2ddp.clusters.providers.ec2.aws import Aws
from ec2ddp.clusters.providers.ec2.instances import Launch
from ec2ddp.clusters.providers.ec2.limits import describe_limits
from ec2ddp.clusters.providers.ec2.proposal import Proposal
from ec2ddp.clusters.providers.ec2.record import Label
from ec2ddp.model.cost import FREE_MIBPS, Choice
from ec2ddp.model.units import format_usd


def summary(aws: Aws, label: Label, p: Proposal, choosing: Sequence[str], fallbacks: bool) -> list[str]:
    """Describe a proposal in lines of text. `choosing` says how the type and the region came about."""
    option, record = p.options[0], p.options[0].record
    where = f"account {aws.caller[0]}, {aws.region}, owner {label.owner}"
    lines = [f"Cluster {label.name!r}: {where}", *choosing, *p.notes]
    if option.image:
        kind = f"{'spot ' if record.spot else ''}{record.instance_type}"
        parts = [
            option.instance_type.gpus or "no GPU",
            f"{record.disk} GB"
            + (f" at {record.disk_mibps} MiB/s" if record.disk_mibps > FREE_MIBPS else ""),
            *([f"{record.efas} x EFA"] if record.efa else []),
        ]
        lines.append(f"  create  {len(p.missing_ranks)} x {kind} ({', '.join(parts)}), from")
        lines.append(f"    {option.image.name}")
        lines += [
            f"  or else {other.instance_type}, at {format_usd(meter.full_rate(other))}/h in all"
            for other in (fallback.record for fallback in p.options[1:] if fallbacks)
        ]
    if p.bastion_image:
        image = p.bastion_image.name.rpartition("/")[2]
        lines.append(f"  create  bastion {record.bastion_type} ({record.bastion_disk} GB), from\n    {image}")
    if not p.inventory.record:
        placement = ", a placement group" if record.placement_group else ""
        lines.append(f"  create  a key pair{placement} and 2 security groups")
        lines.append(f"  allow   SSH from {', '.join(p.ssh_cidrs)} alone")
        if record.private:
            lines.append("  give    no host a public address")
        if record.user_tags:
            lines.append(f"  tag     all with {', '.join(map('='.join, record.user_tags.items()))}")
    if record.unattended:
        types = ", ".join([record.instance_type, *(spare.instance_type for spare in record.spares)])
        lines.append(f"  let     the bastion replace lost nodes with {types}")
    if record.fallback:
        lines.append("  use     on-demand nodes where there is no spot")
    if record.store:
        lines.append(f"  keep    runs in {record.store}, which bills for storage and outlasts `down`")
    for verb, group in (("start ", p.to_start), ("remove", p.to_remove)):
        lines += [f"  {verb}  {', '.join(instance.host.name for instance in group)}"] if group else []
    if not p.changes_anything:
        lines.append("  It is already as asked.")
    return [*lines, *describe_limits(record, time.time())]


def table(choices: Sequence[Choice]) -> list[str]:
    rows = [("region", "type", "per hour", "")] + [
        (
            c.region,
            c.instance_type,
            "" if c.dropped else format_usd(c.hourly_usd),
            c.dropped and f"dropped: {c.dropped}",
        )
        for c in choices
    ]
    return [f"  {region:<16}{kind:<18}{usd:>9}  {why or ''}".rstrip() for region, kind, usd, why in rows]


def requests(label: Label, p: Proposal) -> list[dict[str, Any]]:
    """List the changing calls, built as `apply` builds them. Ids that do not exist yet are named."""
    record = p.options[0].record
    calls: list[tuple[str, dict[str, Any]]] = []
    if not p.inventory.record:
        calls.append(("ImportKeyPair", keys.import_request(label, record, "<public key>")))
    ids = []
    for name, is_door in ((label.resource_name, False), (network.door_group_name(label), True)):
        existing = p.inventory.group(name)
        ids.append(existing["GroupId"] if existing else "<door group>" if is_door else "<cluster group>")
        if not existing:
            rule = network.ssh_rule(ids[-1], p.ssh_cidrs) if is_door else network.inner_rule(ids[-1])
            request = network.group_request(label, name, p.options[0].subnets[0].vpc, record.user_tags)
            calls.append(("CreateSecurityGroup", request))
            calls.append(("AuthorizeSecurityGroupIngress", rule))
            calls += [("AuthorizeSecurityGroupEgress", rule)] if record.efa and not is_door else []
    if image := p.options[0].image:
        calls += (
            [("CreatePlacementGroup", network.placement_request(label, record.user_tags))]
            if record.placement_group
            else []
        )
        launch = Launch(record, image, p.missing_ranks, p.reservation)
        calls.append(("RunInstances", instances.run_request(label, launch, ids[:1], "<token>")))
    if p.bastion_image:
        launch = Launch(record, p.bastion_image, None)
        calls.append(("RunInstances", instances.run_request(label, launch, ids, "<token>")))
    elif not record.bastion_type and 0 in p.missing_ranks and record.cards > 1:
        calls.append(
            ("ModifyNetworkInterfaceAttribute", {"NetworkInterfaceId": "<node0's first>", "Groups": ids})
        )
    elif not record.bastion_type and 0 in p.missing_ranks:
        calls.append(("ModifyInstanceAttribute", {"InstanceId": "<node0>", "Groups": ids}))
    for rank in p.missing_ranks if record.lacks_address else ():
        asking = {"NetworkInterfaceId": f"<node{rank}'s first>", "AssociatePublicIpAddress": True}
        calls.append(("ModifyNetworkInterfaceAttribute", asking))
    for action, group in (("StartInstances", p.to_start), ("TerminateInstances", p.to_remove)):
        calls += [(action, {"InstanceIds": [instance.id for instance in group]})] if group else []
    return [{"action": action, "parameters": parameters} for action, parameters in calls]
