"""Public addresses for nodes with several network cards, to which a launch gives none."""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from botocore.exceptions import ClientError

from ec2ddp.clusters.providers.ec2.aws import DENIED, Aws, code, eventually, tolerating
from ec2ddp.clusters.providers.ec2.instances import POLL_S, refreshed
from ec2ddp.clusters.providers.ec2.inventory import Instance
from ec2ddp.clusters.providers.ec2.record import Label
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model import prices
from ec2ddp.model.units import count, format_usd

ORDINARY_WAIT_S, ELASTIC_WAIT_S = 20, 120
USUAL_QUOTA = 5
_IN_USE = "InvalidIPAddress.InUse"


class NoAddressError(Ec2ddpError):
    """The account has as many Elastic IPs as it may."""


def give_addresses(
    aws: Aws, label: Label, tags: Mapping[str, str], running: list[Instance], console: Console
) -> list[Instance]:
    """Give each node a public address: an ordinary one if possible, since only Elastic IPs have a quota."""
    if not _without_address(running):
        return running
    if all(_ask_for_ordinary(aws, instance) for instance in _without_address(running)):
        running = _once_addressed(aws, running, ORDINARY_WAIT_S)
    if not (lacking := _without_address(running)):
        return running
    owned = aws.listed("describe_addresses", "Addresses", Filters=label.filters)
    taken = {one.get("NetworkInterfaceId") for one in owned}
    free = [one["AllocationId"] for one in owned if not one.get("AssociationId")]
    for instance in (one for one in lacking if one.interface not in taken):
        _associate(aws, free.pop() if free else _allocate(aws, label, tags, len(lacking)), instance)
    console.warn(
        f"{count(len(lacking), 'node')} got an Elastic IP, because AWS gave no other address. Each costs "
        f"{format_usd(24 * prices.public_address_hour().usd)} a day until `ec2ddp down`, even when stopped."
    )
    if _without_address(running := _once_addressed(aws, running, ELASTIC_WAIT_S)):
        raise Ec2ddpError("AWS lists no address for the nodes that got an Elastic IP. Try again.")
    return running


def _without_address(instances: Sequence[Instance]) -> list[Instance]:
    return [instance for instance in instances if not instance.host.public_address]


def _ask_for_ordinary(aws: Aws, instance: Instance) -> bool:
    try:
        eventually(
            lambda: aws.ec2.modify_network_interface_attribute(
                NetworkInterfaceId=str(instance.interface), AssociatePublicIpAddress=True
            )
        )
    except ClientError as error:
        if code(error) in DENIED:
            raise
        return False
    return True


def _once_addressed(aws: Aws, instances: list[Instance], wait_s: float) -> list[Instance]:
    give_up_at = time.monotonic() + wait_s
    while True:
        found = {one.id: one for one in refreshed(aws, [instance.id for instance in instances])}
        instances = [found.get(instance.id, instance) for instance in instances]
        if not _without_address(instances) or time.monotonic() > give_up_at:
            return instances
        time.sleep(POLL_S)


def _allocate(aws: Aws, label: Label, tags: Mapping[str, str], needed: int) -> str:
    try:
        tagging: Any = label.tagging(["elastic-ip"], tags)
        return aws.ec2.allocate_address(Domain="vpc", TagSpecifications=tagging)["AllocationId"]
    except ClientError as error:
        if code(error) != "AddressLimitExceeded":
            raise
        raise NoAddressError(
            f"Nodes with several network cards need an Elastic IP each, and your quota in {aws.region} "
            f"has no room for {needed}. Ask for more of L-0263D0A3 in Service Quotas, or use --private with "
            "a NAT gateway."
        ) from None


def _associate(aws: Aws, allocation: str, instance: Instance) -> None:
    card = str(instance.interface)
    eventually(lambda: aws.ec2.associate_address(AllocationId=allocation, NetworkInterfaceId=card))


def release(aws: Aws, address: Mapping[str, Any]) -> None:
    if association := address.get("AssociationId"):
        with tolerating("InvalidAssociationID.NotFound"):
            aws.ec2.disassociate_address(AssociationId=association)
    with tolerating("InvalidAllocationID.NotFound"):
        aws.ec2.release_address(AllocationId=address["AllocationId"])


def release_those_of(aws: Aws, label: Label, ending: Sequence[Instance]) -> None:
    """Release the Elastic IPs of these instances, and unused ones. What fails now is left for `down`."""
    cards = {None, *(instance.interface for instance in ending)}
    with contextlib.suppress(ClientError):
        for address in aws.listed("describe_addresses", "Addresses", Filters=label.filters):
            if address.get("NetworkInterfaceId") in cards:
                with contextlib.suppress(ClientError):
                    eventually(functools.partial(release, aws, address), lambda error: code(error) == _IN_USE)
