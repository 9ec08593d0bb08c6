"""Launching, starting and stopping instances, and waiting for them."""

import hashlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionError, HTTPClientError

from ec2ddp.clusters.providers.ec2 import quotas
from ec2ddp.clusters.providers.ec2.account import node_profile
from ec2ddp.clusters.providers.ec2.aws import Aws, code, eventually, once_visible
from ec2ddp.clusters.providers.ec2.catalog import Image, is_block
from ec2ddp.clusters.providers.ec2.guards import user_data
from ec2ddp.clusters.providers.ec2.inventory import Instance, as_instance, describe_instances, find_instances
from ec2ddp.clusters.providers.ec2.record import HOSTS, MAX_TAG_VALUE, Label, Record, pack_ranks
from ec2ddp.clusters.providers.ec2.roles import DOOR_TAG, SUPERVISOR_PROFILE
from ec2ddp.console import Console
from ec2ddp.core.run.markets import SPOT
from ec2ddp.core.store.protocol import bucket_of
from ec2ddp.errors import Ec2ddpError, NoCapacityError, TryLaterError
from ec2ddp.model.cluster import BASTION
from ec2ddp.model.cost import FREE_MIBPS, IOPS_PER_MIBPS, MAX_MIBPS

STATE_WAIT_S = 900
TAGS_WAIT_S = 120
POLL_S = 1.0
NEW_PROFILE_WAIT_S = 20

_ELSEWHERE_MAY_DO = {
    "InsufficientInstanceCapacity": "no capacity",
    "UnfulfillableCapacity": "no capacity",
    "SpotMaxPriceTooLow": "no capacity",
    "Unsupported": "not sold there",
    "InsufficientFreeAddressesInSubnet": "the subnet is full",
}
_OVER_QUOTA = ("VcpuLimitExceeded", "InstanceLimitExceeded", "MaxSpotInstanceCountExceeded")
_PASSING = ("RequestLimitExceeded", "Throttling", "InternalError", "Unavailable", "ServiceUnavailable")
# botocore would retry "no capacity" itself, which only delays trying the next zone.
_NO_RETRIES = Config(connect_timeout=10, read_timeout=60, retries={"total_max_attempts": 1})


class NoRoomError(Ec2ddpError):
    """This zone cannot take the launch, but another may."""


class OverQuotaError(Ec2ddpError):
    """No zone can take the launch, but another type may."""


@dataclass(frozen=True)
class Launch:
    """One RunInstances call: the bastion, or all the nodes in `ranks`."""

    record: Record
    image: Image
    ranks: Sequence[int] | None
    # The record's capacity reservation, as AWS describes it.
    reservation: Any = None
    # For the supervisor's own: its bastion's ARN, and the public key with which it logs in.
    door: str | None = None
    inner_key: str | None = None
    # Where that is not the record's first.
    market: str | None = None

    @property
    def is_spot(self) -> bool:
        return self.ranks is not None and (self.market or self.record.markets[0]) == SPOT

    @property
    def hosts(self) -> str:
        packed = BASTION if self.ranks is None else pack_ranks(self.ranks)
        if len(packed) > MAX_TAG_VALUE:
            raise Ec2ddpError(
                "Too many scattered nodes are missing. Shrink with `up --nodes`, then grow again."
            )
        return packed


def titled(record: Record, instance_type: str, market: str) -> str:
    """Name a type, with its market where the cluster has two."""
    return f"{market} {instance_type}" if record.fallback else instance_type


def run_request(label: Label, launch: Launch, groups: list[str], token: str) -> dict[str, Any]:
    record, is_node = launch.record, launch.ranks is not None
    spot = launch.is_spot
    instance_type = record.instance_type if is_node else str(record.bastion_type)
    disk = {
        "VolumeSize": record.disk if is_node else record.bastion_disk,
        "VolumeType": "gp3",
        "Encrypted": True,
        "DeleteOnTermination": True,
    }
    if (mibps := record.disk_mibps if is_node else record.bastion_mibps) > FREE_MIBPS:
        disk |= {"Throughput": mibps} | ({"Iops": mibps * IOPS_PER_MIBPS} if mibps > MAX_MIBPS else {})
    kinds = ["instance", "volume", "network-interface", *(["spot-instances-request"] if spot else [])]
    tags = {HOSTS: launch.hosts, "Name": f"ec2ddp-{label.name}-{'node' if is_node else BASTION}"}
    tags |= record.user_tags | ({DOOR_TAG: launch.door} if launch.door else {})
    request: dict[str, Any] = {
        "ImageId": launch.image.id,
        "InstanceType": instance_type,
        # Equal counts make it all or nothing.
        "MinCount": len(launch.ranks or [0]),
        "MaxCount": len(launch.ranks or [0]),
        "ClientToken": token,
        "KeyName": label.resource_name,
        "NetworkInterfaces": _interfaces(record, groups, is_node and record.efa),
        "BlockDeviceMappings": [{"DeviceName": launch.image.root_device, "Ebs": disk}],
        "MetadataOptions": {"HttpTokens": "required", "HttpEndpoint": "enabled"},
        "TagSpecifications": label.tagging(kinds, tags),
        "UserData": user_data(record, launch.inner_key),
    }
    if instance_type.startswith(("t3", "t4")):
        # The default, unlimited, can charge more than the hourly price.
        request["CreditSpecification"] = {"CpuCredits": "standard"}
    if spot:  # These always end when they power off.
        options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    else:  # A node that stands in for spot ends like one, for the store has its work.
        request["InstanceInitiatedShutdownBehavior"] = (
            "terminate" if is_node and record.spot else record.on_deadline
        )
    if record.unattended and not is_node:
        request["IamInstanceProfile"] = {"Name": SUPERVISOR_PROFILE}
    return request | (_node_options(label, launch) if is_node else {})


def _interfaces(record: Record, groups: list[str], efa: bool) -> list[dict[str, Any]]:
    """Describe a launch's network interfaces.

    Only the first card carries IP. Where a type has one card more than adapters, that is a plain one.
    """
    common = {"SubnetId": record.subnet, "Groups": groups, "DeleteOnTermination": True}
    first = {
        "DeviceIndex": 0,
        **common,
        **({"InterfaceType": "efa"} if efa and record.efas == record.cards else {}),
    }
    if not efa or record.cards == 1:
        # For outbound traffic, at a ninth of the price of a NAT gateway. No rule lets anything in.
        return [first | {"AssociatePublicIpAddress": not record.private}]
    further = {"DeviceIndex": 1, "InterfaceType": "efa-only", **common}
    first |= {"NetworkCardIndex": 0} | ({"AssociatePublicIpAddress": False} if record.private else {})
    return [first, *({"NetworkCardIndex": card, **further} for card in range(1, record.cards))]


def _node_options(label: Label, launch: Launch) -> dict[str, Any]:
    record = launch.record
    options: dict[str, Any] = {}
    if record.placement_group:
        options["Placement"] = {"GroupName": label.resource_name}
    if profile := record.instance_profile or (record.store and node_profile(bucket_of(record.store))):
        options["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
    if record.capacity_reservation:
        target = {"CapacityReservationId": record.capacity_reservation}
        options["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
    reserved = launch.reservation or {}
    # A launch that differs from its reservation in either of these is refused.
    if group := reserved.get("PlacementGroupArn"):
        options["Placement"] = {"GroupName": group.partition("/")[2]}
    if reserved.get("Tenancy", "default") != "default":
        options.setdefault("Placement", {})["Tenancy"] = reserved["Tenancy"]
    if is_block(reserved):
        options["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    return options


def run(aws: Aws, label: Label, launch: Launch, groups: list[str], key_pair_id: str) -> list[Instance]:
    """Launch exactly once, even across a lost reply or a killed command.

    The token repeats for a repeated attempt. The key pair's id makes it new for each cluster of one name.
    """
    record = launch.record
    client = aws.client("ec2", config=_NO_RETRIES)
    began = time.monotonic()

    def may_pass(error: Exception) -> bool:
        # EC2 takes some seconds to learn of a profile that `account init` has just made.
        is_early = bool(record.store or record.unattended) and time.monotonic() - began < NEW_PROFILE_WAIT_S
        return _may_pass(error) or (is_early and code(error) == "InvalidParameterValue")

    for generation in range(5):
        seed = (key_pair_id, record.launches, generation, launch.hosts, record.instance_type, record.subnet)
        token = hashlib.sha256(repr((*seed, launch.is_spot)).encode()).hexdigest()
        request = run_request(label, launch, groups, token)
        try:
            reply = eventually(lambda request=request: client.run_instances(**request), may_pass)  # type: ignore[misc]
            launched = [as_instance(described, launch.hosts) for described in reply["Instances"]]
        except ClientError as error:
            if code(error) == "IdempotentInstanceTerminated":
                continue
            if code(error) != "IdempotentParameterMismatch":
                raise _refusal(aws, request, error) from error
            launched = _launched_earlier(aws, label, token)
        if any(instance.alive for instance in launched):
            return launched
    raise Ec2ddpError("Instances keep ending as soon as they start. Run `ec2ddp down`, then `up` again.")


def _launched_earlier(aws: Aws, label: Label, token: str) -> list[Instance]:
    return once_visible(
        lambda: [i for i in find_instances(aws, label) if i.token == token], "an earlier launch"
    )


def _may_pass(error: Exception) -> bool:
    return isinstance(error, ConnectionError | HTTPClientError) or code(error) in _PASSING


def _refusal(aws: Aws, request: dict[str, Any], error: ClientError) -> Exception:
    name, why = request["InstanceType"], code(error) or ""
    if why in _ELSEWHERE_MAY_DO:
        return NoRoomError(_ELSEWHERE_MAY_DO[why])
    if why in _OVER_QUOTA:
        quota = quotas.quota_of(name, "SpotOptions" in request.get("InstanceMarketOptions", ()))
        if quota:
            remedy = f"with\n  {quotas.increase_command(aws.region, quota, 'VCPUS')}"
        else:
            remedy = "in Service Quotas."
        return OverQuotaError(
            f"No quota for {request['MaxCount']} x {name} in {aws.region}. Ask for more {remedy}"
        )
    if why == "AuthFailure.ServiceLinkedRoleCreationNotPermitted":
        return Ec2ddpError(
            "This account has never used spot. Have an administrator run "
            "`aws iam create-service-linked-role --aws-service-name spot.amazonaws.com` once."
        )
    return error


def refreshed(aws: Aws, ids: Collection[str]) -> list[Instance]:
    # An empty list would mean every instance in the region.
    described = eventually(lambda: describe_instances(aws, InstanceIds=sorted(ids))) if ids else []
    return list(map(as_instance, described))


def require_alive(instances: Sequence[Instance]) -> None:
    for instance in instances:
        if not instance.alive:
            raise TryLaterError(
                f"{instance.host.name} ({instance.id}) ended while it was starting: "
                f"{instance.reason or 'AWS gives no reason'}. Try again. If it repeats, check the account's "
                "EBS limits and its default KMS key."
            )


def wait_for_state(
    aws: Aws, ids: Collection[str], state: str, console: Console, only: str | None = None
) -> list[Instance]:
    """Wait until all instances, or the host named `only`, are in the state. Returns them all."""
    began = told = time.monotonic()
    while True:
        instances = refreshed(aws, ids)
        require_alive(instances)
        behind = [i.host for i in instances if i.host.state != state and only in (None, i.host.name)]
        # Just after a launch, a reply may lack the tags that name the hosts.
        is_untagged = any(i.host.name == i.id for i in instances) and time.monotonic() - began < TAGS_WAIT_S
        if not (behind or is_untagged) and len(instances) == len(ids):
            return instances
        names = ", ".join(f"{host.name} is {host.state}" for host in behind[:5])
        if time.monotonic() - told > 30:
            told = time.monotonic()
            console.say(f"Waiting for AWS: {names}")
        if time.monotonic() - began > STATE_WAIT_S:
            raise Ec2ddpError(f"After {STATE_WAIT_S // 60} minutes {names}, and not {state}. Try again.")
        time.sleep(POLL_S)


def stop(aws: Aws, ids: Sequence[str]) -> None:
    if ids:  # One that is still pending cannot be stopped yet.
        eventually(
            lambda: aws.ec2.stop_instances(InstanceIds=ids), lambda e: code(e) == "IncorrectInstanceState"
        )


def start(aws: Aws, ids: Sequence[str], console: Console) -> None:
    wait_for_state(aws, ids, "stopped", console)
    try:
        aws.ec2.start_instances(InstanceIds=ids)
    except ClientError as error:
        if code(error) not in _ELSEWHERE_MAY_DO:
            raise
        raise NoCapacityError("No capacity to start the stopped nodes. Their disks are safe.") from error


def wait_for_door(
    aws: Aws, ids: Collection[str], door_name: str, door_group: str, console: Console, cards: int = 1
) -> list[Instance]:
    """Wait until the door is running, and open it to SSH. Returns all of the instances."""
    found = wait_for_state(aws, ids, "running", console, only=door_name)
    if not (door := next((instance for instance in found if instance.host.name == door_name), None)):
        raise TryLaterError(f"AWS lists no instance with the tags of {door_name}. Try again.")
    if door_group not in door.groups:
        # The nodes launch in one call, with the same groups, and only node0 may take SSH.
        groups = [*door.groups, door_group]
        if cards > 1:  # AWS will not guess which interface is meant.
            card = str(door.interface)
            eventually(
                lambda: aws.ec2.modify_network_interface_attribute(NetworkInterfaceId=card, Groups=groups)
            )
        else:
            eventually(lambda: aws.ec2.modify_instance_attribute(InstanceId=door.id, Groups=groups))
    return found
