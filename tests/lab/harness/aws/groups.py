"""Security groups: moto keeps them, the lab checks them and turns them into nftables rules."""

import ipaddress
import re
from typing import NamedTuple

from tests.lab.harness.aws.actions import action, filtered, find, named, tags_for
from tests.lab.harness.aws.wire import ACCOUNT_ID, require

ALLOWED_TEXT = re.compile(r"[a-zA-Z0-9 ._\-:/()#,@\[\]+=&;{}!$*]{0,255}")
SIDES = {"Ingress": "IpPermissions", "Egress": "IpPermissionsEgress"}
PROTOCOLS = {"1": "icmp", "6": "tcp", "17": "udp", "all": "-1"}
FILTERS = {
    "description": "Description",
    "egress.ip-permission.group-id": "IpPermissionsEgress[].UserIdGroupPairs[].GroupId",
    "group-id": "GroupId",
    "group-name": "GroupName",
    "ip-permission.cidr": "IpPermissions[].IpRanges[].CidrIp",
    "ip-permission.group-id": "IpPermissions[].UserIdGroupPairs[].GroupId",
    "vpc-id": "VpcId",
}
PEER_KEYS = {"IpRanges": "CidrIp", "Ipv6Ranges": "CidrIpv6", "UserIdGroupPairs": "GroupId"}


class Rule(NamedTuple):
    protocol: str
    low: int | None
    high: int | None
    peer: str


OPEN = Rule("-1", None, None, "0.0.0.0/0")


def rules_of(permissions):
    """{Rule: description}"""
    rules = {}
    for entry in permissions:
        protocol = PROTOCOLS.get(entry["IpProtocol"], entry["IpProtocol"])
        ports = (None, None) if protocol == "-1" else (entry.get("FromPort"), entry.get("ToPort"))
        for field, key in PEER_KEYS.items():
            for peer in entry.get(field, []):
                rules[Rule(protocol, *ports, peer[key])] = peer.get("Description")
    return rules


def permission(rule, description):
    field = (
        "UserIdGroupPairs"
        if rule.peer.startswith("sg-")
        else "Ipv6Ranges"
        if ":" in rule.peer
        else "IpRanges"
    )
    peer = {PEER_KEYS[field]: rule.peer} | ({"Description": description} if description else {})
    if field == "UserIdGroupPairs":
        peer["UserId"] = ACCOUNT_ID
    ports = {} if rule.low is None else {"FromPort": rule.low, "ToPort": rule.high}
    return {"IpProtocol": rule.protocol, field: [peer]} | ports


def all_groups(region):
    return region.moto("DescribeSecurityGroups")["SecurityGroups"]


def requested_group(groups, params):
    key = "GroupId" if "GroupId" in params else "GroupName"
    return find(groups, "sg", key, params.get(key))


def references(region, group_ids, vpc_id):
    """The groups as an instance or an interface lists them."""
    groups = all_groups(region)
    defaults = [group for group in groups if (group["GroupName"], group["VpcId"]) == ("default", vpc_id)]
    chosen = named(groups, "sg", "GroupId", group_ids) if group_ids else defaults
    message = "Security group and subnet belong to different networks."
    require(all(group["VpcId"] == vpc_id for group in chosen), "InvalidParameter", message)
    require(len(chosen) <= 5, "SecurityGroupsPerInterfaceLimitExceeded", "At most 5 groups per interface")
    return [{"GroupId": group["GroupId"], "GroupName": group["GroupName"]} for group in chosen]


@action
def describe_security_groups(region, params):
    found = named(all_groups(region), "sg", "GroupId", params.get("GroupIds"))
    found = named(found, "sg", "GroupName", params.get("GroupNames"))
    return {"SecurityGroups": filtered(found, params, FILTERS)}


@action
def create_security_group(region, params):
    for text in (params["GroupName"], params["Description"]):
        require(ALLOWED_TEXT.fullmatch(text), "InvalidParameterValue", f"Invalid security group text: {text}")
    message = "Group names may not be in the format sg-*."
    require(not params["GroupName"].startswith("sg-"), "InvalidParameterValue", message)
    tags_for(params, "security-group")
    vpc_id = params.get("VpcId") or region.default_subnets()[0]["VpcId"]
    result = region.moto("CreateSecurityGroup", params | {"VpcId": vpc_id})
    region.created("sg", result["GroupId"])
    return result


@action
def delete_security_group(region, params):
    groups = all_groups(region)
    group = requested_group(groups, params)
    group_id = group["GroupId"]
    require(group["GroupName"] != "default", "CannotDelete", "The default group cannot be deleted by a user")
    used = {entry["GroupId"] for interface in region.interfaces.values() for entry in interface["Groups"]}
    for other in groups:
        if other is not group:
            used |= {rule.peer for side in SIDES.values() for rule in rules_of(other[side])}
    require(group_id not in used, "DependencyViolation", f"resource {group_id} has a dependent object")
    return region.moto("DeleteSecurityGroup", {"GroupId": group_id}) | {"Return": True}


def requested_rules(params):
    flat = [params | {"IpRanges": [{"CidrIp": params["CidrIp"]}]}] if "CidrIp" in params else []
    rules = rules_of(params.get("IpPermissions", flat))
    require(rules, "MissingParameter", "The request must contain at least one rule")
    return rules


def is_cidr(text):
    try:
        return bool(ipaddress.ip_network(text, strict=False)) and "/" in text
    except ValueError:
        return False


def authorize(region, params, side):
    groups = all_groups(region)
    group = requested_group(groups, params)
    rules = requested_rules(params)
    for rule, description in rules.items():
        if rule.protocol in ("tcp", "udp"):
            valid = None not in (rule.low, rule.high) and 0 <= rule.low <= rule.high <= 65535
            require(valid, "InvalidParameterValue", f"Invalid port range {rule.low}-{rule.high}")
        if rule.peer.startswith("sg-"):
            find(groups, "sg", "GroupId", rule.peer)
        else:
            require(is_cidr(rule.peer), "InvalidParameterValue", f"CIDR block {rule.peer} is malformed")
        require(
            ALLOWED_TEXT.fullmatch(description or ""), "InvalidParameterValue", "Invalid rule description."
        )
        fresh = rule not in rules_of(group[SIDES[side]])
        require(fresh, "InvalidPermission.Duplicate", f'the specified rule "{rule}" already exists')
    request = {"GroupId": group["GroupId"], "IpPermissions": [permission(*item) for item in rules.items()]}
    return region.moto(f"AuthorizeSecurityGroup{side}", request)


def revoke(region, params, side):
    group = requested_group(all_groups(region), params)
    existing, rules = rules_of(group[SIDES[side]]), requested_rules(params)
    message = "The specified rule does not exist in this security group."
    require(rules.keys() <= existing.keys(), "InvalidPermission.NotFound", message)
    permissions = [permission(rule, existing[rule]) for rule in rules]
    return region.moto(
        f"RevokeSecurityGroup{side}", {"GroupId": group["GroupId"], "IpPermissions": permissions}
    )


@action
def authorize_security_group_ingress(region, params):
    return authorize(region, params, "Ingress")


@action
def authorize_security_group_egress(region, params):
    return authorize(region, params, "Egress")


@action
def revoke_security_group_ingress(region, params):
    return revoke(region, params, "Ingress")


@action
def revoke_security_group_egress(region, params):
    return revoke(region, params, "Egress")
