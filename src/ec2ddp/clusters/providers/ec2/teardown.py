"""Removing a cluster: instances first, since they cost, then the rest, until AWS lists nothing."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from ec2ddp.clusters.providers.ec2 import addresses, keys, network
from ec2ddp.clusters.providers.ec2.aws import (
    DENIAL_WAIT_S,
    DENIED,
    Aws,
    code,
    eventually,
    explain,
    tolerating,
)
from ec2ddp.clusters.providers.ec2.inventory import find_instances
from ec2ddp.clusters.providers.ec2.record import Label
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.units import count

TERMINATION_WAIT_S = 1200
IN_USE_WAIT_S = 45
DELETING_WAIT_S = 600


@dataclass(frozen=True)
class _Kind:
    title: str
    operation: str
    key: str
    name: str
    delete: Callable[[Aws, Mapping[str, Any]], object]


_ADDRESS = _Kind("Elastic IP", "describe_addresses", "Addresses", "AllocationId", addresses.release)
# In the order of deletion. The key pair holds the cluster's record, so it goes when all else has.
_KINDS = (
    _Kind(
        "volume",
        "describe_volumes",
        "Volumes",
        "VolumeId",
        lambda aws, v: aws.ec2.delete_volume(VolumeId=v["VolumeId"]),
    ),
    _ADDRESS,
    _Kind(
        "network interface",
        "describe_network_interfaces",
        "NetworkInterfaces",
        "NetworkInterfaceId",
        lambda aws, i: aws.ec2.delete_network_interface(NetworkInterfaceId=i["NetworkInterfaceId"]),
    ),
    _Kind("security group", "describe_security_groups", "SecurityGroups", "GroupId", network.delete_group),
    _Kind(
        "placement group",
        "describe_placement_groups",
        "PlacementGroups",
        "GroupName",
        network.delete_placement_group,
    ),
    _Kind("key pair", "describe_key_pairs", "KeyPairs", "KeyName", keys.delete),
)


def _listed(aws: Aws, label: Label, kind: _Kind) -> list[Any]:
    # The first release's policy may not list addresses, and whoever has that policy cannot make any.
    with tolerating(*(DENIED if kind is _ADDRESS else ())):
        return aws.listed(kind.operation, kind.key, Filters=label.filters)
    return []


def _others(aws: Aws, label: Label) -> dict[str, tuple[_Kind, Any]]:
    listings = parallel.each(lambda kind: _listed(aws, label, kind), _KINDS)
    return {
        f"{kind.title} {resource[kind.name]}": (kind, resource)
        for kind, listing in zip(_KINDS, listings, strict=True)
        for resource in listing
        if resource.get("State") != "deleted"
    }


def leftovers(aws: Aws, label: Label) -> list[str]:
    instances = [i.host for i in find_instances(aws, label) if i.host.state != "terminated"]
    listed = [f"instance {host.id} ({host.name}, {host.state})" for host in instances]
    try:
        return [*listed, *_others(aws, label)]
    except ClientError:
        if listed:  # What cannot be listed must not keep the instances billing.
            return listed
        raise


def terminate(aws: Aws, ids: Collection[str]) -> dict[str, str]:
    """Terminate instances. Returns the reason for each that AWS refuses to terminate."""
    if not ids:
        return {}
    try:
        eventually(lambda: aws.ec2.terminate_instances(InstanceIds=sorted(ids)))
    except ClientError as error:
        if code(error) not in ("OperationNotPermitted", *DENIED):
            raise
        if len(ids) == 1:
            return {f"instance {min(ids)}": str(explain(error))}
        # One protected instance fails the whole call.
        return {name: why for one in ids for name, why in terminate(aws, [one]).items()}
    return {}


def remove(aws: Aws, label: Label, console: Console, just_launched: Collection[str] = ()) -> None:
    """Remove all of a cluster. `just_launched` are instances that a search by tag may not show yet."""
    refused = terminate(aws, just_launched)
    first_seen: dict[str, float] = {}
    empty_looks = 0
    while empty_looks < 2:  # A resource made moments ago may be missing from one answer.
        refused |= _end_instances(aws, label, console, refused)
        others, waiting = _others(aws, label), False
        for name, (kind, resource) in others.items():
            if name in refused or (kind is _KINDS[-1] and (waiting or refused)):
                continue
            age_s = time.monotonic() - first_seen.setdefault(name, time.monotonic())
            why, patience_s = _delete(aws, kind, resource)
            if age_s > patience_s:
                refused[name] = why or "AWS still lists it."
            waiting |= bool(why) and name not in refused
        if refused and not waiting:
            _report(aws, label, refused)
            return
        empty_looks = 0 if others else empty_looks + 1
        time.sleep(1 if waiting else 0.2 if empty_looks == 1 else 0)


def _delete(aws: Aws, kind: _Kind, resource: Mapping[str, Any]) -> tuple[str | None, float]:
    """Try to delete a resource. Returns why it is not gone, if so, and for how long to keep trying."""
    if resource.get("State") == "deleting":
        return "AWS has not finished deleting it.", DELETING_WAIT_S
    try:
        kind.delete(aws, resource)
    except ClientError as error:
        if not (code(error) or "").endswith(("NotFound", "Unknown")):
            # What an ended instance used stays in use for a moment, under several error codes.
            return str(explain(error)), DENIAL_WAIT_S if code(error) in DENIED else IN_USE_WAIT_S
    return None, IN_USE_WAIT_S


def _report(aws: Aws, label: Label, reasons: Mapping[str, str]) -> None:
    if left := leftovers(aws, label):
        lines = [
            f"  {name}: {why}" if (why := reasons.get(name.partition(" (")[0])) else f"  {name}"
            for name in left
        ]
        raise Ec2ddpError(
            "\n".join(["These remain:", *lines, "Clear what holds them, and run `ec2ddp down` again."])
        )


def _end_instances(aws: Aws, label: Label, console: Console, refused: Mapping[str, str]) -> dict[str, str]:
    refused, started, told = dict(refused), time.monotonic(), 0.0
    while True:
        found = find_instances(aws, label)
        left = [i for i in found if i.host.state != "terminated" and f"instance {i.id}" not in refused]
        waited = time.monotonic() - started
        if not left:
            return refused
        if waited > TERMINATION_WAIT_S:
            return refused | {f"instance {i.id}": "AWS has not finished terminating it." for i in left}
        if waited >= told:
            console.say(f"Terminating {count(len(left), 'instance')}")
            told = waited + 30
        refused |= terminate(aws, [instance.id for instance in left if instance.alive])
        time.sleep(min(5, 0.2 + waited / 4))
