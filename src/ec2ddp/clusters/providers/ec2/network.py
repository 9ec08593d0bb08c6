"""Subnets, security groups and the placement group."""

import http.client
import ipaddress
import os
import socket
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ec2ddp.clusters.providers.ec2.aws import Aws, eventually, filters, once_visible, tolerating
from ec2ddp.clusters.providers.ec2.inventory import find_groups
from ec2ddp.clusters.providers.ec2.record import Label
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.remote.ssh_proxy import proxy_for

MY_ADDRESS_URL = "https://checkip.amazonaws.com"
# Marks the one SSH rule that ec2ddp may replace. Rules that the user adds are left alone.
OWN_RULE = "ec2ddp"
# A VPN may translate addresses, so which one the hosts see cannot be known beforehand.
PRIVATE_RANGES = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")


@dataclass(frozen=True)
class Subnet:
    id: str
    zone: str
    vpc: str
    cidr: str = ""
    # Whether a host without a public address can reach the internet from it.
    has_nat: bool = False
    has_endpoint: bool = False


def _has_ssh_proxy(name: str, address: str = "0.0.0.0") -> bool:
    return any(proxy_for(f"ec2ddp-{name}-{door}", address) for door in ("bastion", "node0"))


def caller_cidr(name: str) -> str:
    url = os.environ.get("EC2DDP_MY_IP_URL", MY_ADDRESS_URL)
    try:
        # By the way that SSH takes. A web proxy has another address than a connection that is made from here.
        is_direct = not (urllib.request.getproxies() and _has_ssh_proxy(name))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_direct else None))
        with opener.open(url, timeout=8) as reply:
            address = ipaddress.IPv4Address(reply.read(64).decode().strip())
        if address.is_unspecified:
            raise ValueError(f"it answered {address}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Ec2ddpError(
            f"Your public address could not be looked up at {url} ({error}). Say who may reach SSH with "
            "--ssh-cidr, such as 203.0.113.7/32."
        ) from None
    return f"{address}/32"


def require_route(subnet: Subnet, name: str) -> None:
    """Raise unless this machine has a way to the subnet. It asks ssh and the kernel, and sends nothing."""
    if _has_ssh_proxy(name, address := str(ipaddress.ip_network(subnet.cidr)[4])):
        return
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((address, 22))
    except OSError:
        raise Ec2ddpError(
            f"This machine has no route to {subnet.cidr} ({subnet.id}), so it could not reach the hosts. "
            "Connect to your VPN, put a ProxyCommand in ~/.ssh/config, or drop --private."
        ) from None


def usable_subnets(aws: Aws, chosen: str | None, private: bool = False) -> list[Subnet]:
    """Return the chosen subnet, or the default VPC's. A public door needs a route from the internet."""
    wanted = filters(subnet_id=chosen) if chosen else filters(default_for_az="true")
    found = aws.listed("describe_subnets", "Subnets", Filters=wanted)
    if not found and chosen:
        raise UsageError(f"There is no {chosen} in {aws.region}. Check --subnet and --region.")
    if not found:
        raise Ec2ddpError(
            f"There is no default VPC in {aws.region}. Name a subnet with --subnet, or run "
            f"`aws ec2 create-default-vpc --region {aws.region}`."
        )
    tables = aws.listed("describe_route_tables", "RouteTables", Filters=filters(vpc_id=found[0]["VpcId"]))
    # The main table serves every subnet that has none of its own.
    routes = {
        link.get("SubnetId") or link.get("Main"): table["Routes"]
        for table in tables
        for link in table["Associations"]
    }
    subnets = []
    for subnet in (one for one in found if one.get("CidrBlock")):
        live = [
            r for r in routes.get(subnet["SubnetId"], routes.get(True, ())) if r.get("State") != "blackhole"
        ]
        gateways = [r for r in live if r.get("GatewayId", "").startswith("igw-")]
        has_nat = any(r.get("DestinationCidrBlock") == "0.0.0.0/0" and r not in gateways for r in live)
        if gateways or private:
            place = (subnet["SubnetId"], subnet["AvailabilityZone"], subnet["VpcId"], subnet["CidrBlock"])
            has_endpoint = any(r.get("GatewayId", "").startswith("vpce-") for r in live)
            subnets.append(Subnet(*place, has_nat, has_endpoint))
    if not subnets:
        raise Ec2ddpError(
            f"{chosen or 'The default VPC'} has no route to an internet gateway, so SSH could not reach the "
            "cluster. Name a public subnet with --subnet, or over a VPN add --private."
        )
    return sorted(subnets, key=lambda subnet: subnet.zone)


def door_group_name(label: Label) -> str:
    return f"{label.resource_name}-door"


def group_request(label: Label, name: str, vpc: str, tags: Mapping[str, str]) -> dict[str, Any]:
    purpose = "SSH from outside" if name == door_group_name(label) else "all traffic within the cluster"
    return {
        "GroupName": name,
        "Description": f"ec2ddp: {purpose}",
        "VpcId": vpc,
        "TagSpecifications": label.tagging(["security-group"], tags),
    }


def inner_rule(group_id: str) -> dict[str, Any]:
    """Build the rule that lets all traffic pass between hosts, since NCCL and Gloo pick random ports."""
    return {
        "GroupId": group_id,
        "IpPermissions": [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]}],
    }


def ssh_rule(group_id: str, cidrs: Sequence[str], mark: str = OWN_RULE) -> dict[str, Any]:
    ranges = [{"CidrIp": cidr, "Description": mark} for cidr in cidrs]
    rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": ranges}
    return {"GroupId": group_id, "IpPermissions": [rule]}


def ensure_group(
    aws: Aws, label: Label, name: str, vpc: str, tags: Mapping[str, str], existing: Any
) -> Mapping[str, Any]:
    if existing and existing["VpcId"] != vpc:
        raise Ec2ddpError(f"Group {name} is left over in another VPC. Run `ec2ddp down`, then `up` again.")
    if existing:
        return dict(existing)
    with tolerating("InvalidGroup.Duplicate"):
        return {"GroupId": aws.ec2.create_security_group(**group_request(label, name, vpc, tags))["GroupId"]}
    return dict(once_visible(lambda: [g for g in find_groups(aws, label) if g["GroupName"] == name], name)[0])


def open_within(aws: Aws, group: Mapping[str, Any], efa: bool) -> None:
    def is_missing(direction: str) -> bool:
        pairs = [
            p for r in group.get(direction, ()) if r["IpProtocol"] == "-1" for p in r["UserIdGroupPairs"]
        ]
        return all(pair.get("GroupId") != group["GroupId"] for pair in pairs)

    rule = inner_rule(group["GroupId"])
    if is_missing("IpPermissions"):
        with tolerating("InvalidPermission.Duplicate"):
            eventually(lambda: aws.ec2.authorize_security_group_ingress(**rule))
    # EFA traffic is not IP, so the usual open outbound rule does not cover it.
    if efa and is_missing("IpPermissionsEgress"):
        with tolerating("InvalidPermission.Duplicate"):
            eventually(lambda: aws.ec2.authorize_security_group_egress(**rule))


def admit(aws: Aws, door: Mapping[str, Any], cidrs: Sequence[str], mark: str = OWN_RULE) -> list[str]:
    """Make `cidrs` the sources of the SSH rules that bear `mark`. Returns the sources that they replaced."""
    ranges = [
        r for rule in door.get("IpPermissions", ()) if rule.get("ToPort") == 22 for r in rule["IpRanges"]
    ]
    stale = [r["CidrIp"] for r in ranges if r.get("Description") == mark and r["CidrIp"] not in cidrs]
    if new := [cidr for cidr in cidrs if all(r["CidrIp"] != cidr for r in ranges)]:
        with tolerating("InvalidPermission.Duplicate"):
            eventually(
                lambda: aws.ec2.authorize_security_group_ingress(**ssh_rule(door["GroupId"], new, mark))
            )
    if stale:
        with tolerating("InvalidPermission.NotFound"):
            aws.ec2.revoke_security_group_ingress(**ssh_rule(door["GroupId"], stale, mark))
    return stale


def delete_group(aws: Aws, group: Mapping[str, Any]) -> None:
    aws.ec2.delete_security_group(GroupId=group["GroupId"])


def placement_request(label: Label, tags: Mapping[str, str]) -> dict[str, Any]:
    tagging = label.tagging(["placement-group"], tags)
    return {"GroupName": label.resource_name, "Strategy": "cluster", "TagSpecifications": tagging}


def ensure_placement_group(aws: Aws, label: Label, tags: Mapping[str, str]) -> None:
    with tolerating("InvalidPlacementGroup.Duplicate"):
        aws.ec2.create_placement_group(**placement_request(label, tags))


def delete_placement_group(aws: Aws, group: Mapping[str, Any]) -> None:
    aws.ec2.delete_placement_group(GroupName=group["GroupName"])
