"""What AWS holds of one cluster, found by its tags alone."""

import calendar
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ec2ddp.clusters.providers.ec2.aws import Aws
from ec2ddp.clusters.providers.ec2.record import HOSTS, Label, Record, read_record, tags_of, unpack_ranks
from ec2ddp.core import parallel
from ec2ddp.core.run.markets import ON_DEMAND, SPOT
from ec2ddp.model.cluster import BASTION, Host, node_name

ROOT = "~/ec2ddp"
GONE = ("shutting-down", "terminated")


@dataclass(frozen=True)
class Instance:
    host: Host
    launched: float
    # When it stopped or ended, if AWS says.
    ended: float | None
    reason: str
    token: str
    groups: tuple[str, ...]
    subnet: str = ""
    # The id of the primary network interface.
    interface: str | None = None

    @property
    def id(self) -> str:
        return str(self.host.id)

    @property
    def alive(self) -> bool:
        return self.host.state not in GONE


def as_instance(described: Mapping[str, Any], hosts: str | None = None) -> Instance:
    hosts = hosts or tags_of(described).get(HOSTS, "")
    try:
        name = hosts if hosts == BASTION else node_name(unpack_ranks(hosts)[described["AmiLaunchIndex"]])
    except (ValueError, IndexError):
        name = described["InstanceId"]
    host = Host(
        name,
        described.get("PrivateIpAddress", ""),
        ROOT,
        described["State"]["Name"],
        described["InstanceId"],
        described["InstanceType"],
        described.get("PublicIpAddress"),
        SPOT if described.get("InstanceLifecycle") == "spot" else ON_DEMAND,
        described["LaunchTime"].timestamp(),
    )
    when = re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", described.get("StateTransitionReason", ""))
    primary = [
        card["NetworkInterfaceId"]
        for card in described.get("NetworkInterfaces", ())
        if not (card["Attachment"].get("DeviceIndex") or card["Attachment"].get("NetworkCardIndex"))
    ]
    return Instance(
        host,
        described["LaunchTime"].timestamp(),
        calendar.timegm(time.strptime(when[0], "%Y-%m-%d %H:%M:%S")) if when else None,
        described.get("StateReason", {}).get("Message", ""),
        described.get("ClientToken", ""),
        tuple(group["GroupId"] for group in described.get("SecurityGroups", ())),
        described.get("SubnetId", ""),
        next(iter(primary), None),
    )


def describe_instances(aws: Aws, region: str | None = None, **arguments: Any) -> list[Any]:
    reservations = aws.listed("describe_instances", "Reservations", region, **arguments)
    return [instance for reservation in reservations for instance in reservation["Instances"]]


def find_instances(aws: Aws, label: Label) -> list[Instance]:
    return list(map(as_instance, describe_instances(aws, Filters=label.filters)))


@dataclass(frozen=True)
class Inventory:
    # Ended instances stay listed for about an hour.
    instances: list[Instance]
    key_pairs: list[Any]
    groups: list[Any]

    @property
    def alive(self) -> list[Instance]:
        return [instance for instance in self.instances if instance.alive]

    @property
    def is_established(self) -> bool:
        """Whether there is more than what a launch leaves that has failed, or was killed."""
        return bool(self.alive or (self.record and self.record.launches))

    @property
    def record(self) -> Record | None:
        return read_record(self.key_pairs[0]) if self.key_pairs else None

    @property
    def key_pair_id(self) -> str | None:
        return self.key_pairs[0]["KeyPairId"] if self.key_pairs else None

    def group(self, name: str) -> Any:
        return next((group for group in self.groups if group["GroupName"] == name), None)


def take_inventory(aws: Aws, label: Label) -> Inventory:
    instances = parallel.background(find_instances, aws, label)
    groups = parallel.background(find_groups, aws, label)
    key_pairs = find_key_pairs(aws, label)
    return Inventory(instances.result(), key_pairs, groups.result())


def find_key_pairs(aws: Aws, label: Label) -> list[Any]:
    return aws.listed("describe_key_pairs", "KeyPairs", Filters=label.filters, IncludePublicKey=True)


def find_groups(aws: Aws, label: Label) -> list[Any]:
    return aws.listed("describe_security_groups", "SecurityGroups", Filters=label.filters)
