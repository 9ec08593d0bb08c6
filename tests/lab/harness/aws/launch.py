"""RunInstances, with the checks that AWS makes."""

import base64

from tests.lab.harness.aws.actions import action, find, tags_for
from tests.lab.harness.aws.catalog import TYPES, images, is_scheduled, locations
from tests.lab.harness.aws.firewall import update_firewalls
from tests.lab.harness.aws.groups import references
from tests.lab.harness.aws.instance import Instance
from tests.lab.harness.aws.limits import check_room
from tests.lab.harness.aws.resources import all_keys
from tests.lab.harness.aws.wire import ACCOUNT_ID, new_id, now, require

COMBINATION, VALUE = "InvalidParameterCombination", "InvalidParameterValue"


@action
def run_instances(region, params):
    card = network_card(params)
    subnet = chosen_subnet(region, params, card)
    token = params.get("ClientToken", new_id("token"))
    require(token.isascii() and len(token) <= 64, VALUE, "A client token has up to 64 ASCII characters")
    # With a subnet or a zone in the request, the token holds only within that zone.
    zonal = "SubnetId" in card or "AvailabilityZone" in params.get("Placement", {})
    scope = token, zonal and subnet["AvailabilityZone"]
    if scope in region.launches:
        earlier, instances = region.launches[scope]
        message = (
            "Arguments on this idempotent request are inconsistent with arguments used in previous requests."
        )
        require(earlier == params, "IdempotentParameterMismatch", message)
        alive = all(instance.state != "terminated" for instance in instances)
        require(alive, "IdempotentInstanceTerminated", "The client token belongs to a terminated instance.")
        return reply(instances)
    instances = create_instances(region, params, card, subnet)
    region.launches[scope] = params, instances
    result = reply(instances)  # before the start: the reply has no public address yet
    update_firewalls(region)
    for instance in instances:
        instance.wants_public_ip = card.get("AssociatePublicIpAddress", subnet["MapPublicIpOnLaunch"])
        instance.wants_public_ip &= not instance.further
        instance.start()
    return result


def reply(instances):
    described = [instance.describe() for instance in instances]
    return {"ReservationId": instances[0].reservation_id, "OwnerId": ACCOUNT_ID, "Instances": described}


def network_card(params):
    outer = {"SubnetId": params.get("SubnetId"), "Groups": params.get("SecurityGroupIds")}
    outer = {key: value for key, value in outer.items() if value}
    cards = params.get("NetworkInterfaces")
    if not cards:
        return outer
    message = "Network interfaces and an instance-level subnet or groups may not be specified together"
    require(not outer, COMBINATION, message)
    if len(cards) > 1:
        message = (
            "The associatePublicIPAddress parameter cannot be specified with multiple network interfaces."
        )
        require(not any(card.get("AssociatePublicIpAddress") for card in cards), COMBINATION, message)
    require(cards[0].get("DeviceIndex") == 0, VALUE, "An interface with device index 0 is required")
    return cards[0]


def chosen_subnet(region, params, card):
    zone = params.get("Placement", {}).get("AvailabilityZone")
    if "SubnetId" in card:
        subnet = find(region.moto("DescribeSubnets")["Subnets"], "subnet", "SubnetId", card["SubnetId"])
        require(zone in (None, subnet["AvailabilityZone"]), VALUE, f"The subnet is not in {zone}")
        return subnet
    subnets = [each for each in region.default_subnets() if zone in (None, each["AvailabilityZone"])]
    require(subnets, VALUE, f"Invalid availability zone: [{zone}]")
    return subnets[0]


def check_type(region, params, card, zone, image):
    name = params.get("InstanceType", "m1.small")
    require(name in TYPES, VALUE, f"Invalid value '{name}' for InstanceType.")
    message = f"Your requested instance type ({name}) is not supported in your requested zone ({zone})."
    require(zone in locations(region, name), "Unsupported", message)
    info = TYPES[name]
    message = (
        f"The architecture of {name} does not match the architecture '{image['Architecture']}' of the AMI."
    )
    require(image["Architecture"] in info["ProcessorInfo"]["SupportedArchitectures"], VALUE, message)
    check_cards(name, params.get("NetworkInterfaces", []))
    if "CreditSpecification" in params:
        require(info["BurstablePerformanceSupported"], COMBINATION, f"{name} does not support CPU credits")
    if group_name := params.get("Placement", {}).get("GroupName"):
        strategy = find(region.placement_groups.values(), "pg", "GroupName", group_name)["Strategy"]
        message = f"{strategy.title()} placement groups are not supported by the '{name}' instance type."
        require(strategy in info["PlacementGroupInfo"]["SupportedStrategies"], COMBINATION, message)
        places = [instance.facts["Placement"] for instance in region.running_instances()]
        zones = {place["AvailabilityZone"] for place in places if place["GroupName"] == group_name}
        require(strategy != "cluster" or zones <= {zone}, VALUE, "The placement group is in another zone")
    return name


def check_cards(name, cards):
    info = TYPES[name]["NetworkInfo"]
    most_cards, most_efas = (
        info["MaximumNetworkCards"],
        info.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0),
    )
    places = [(card.get("NetworkCardIndex", 0), card["DeviceIndex"]) for card in cards]
    efas = [
        index
        for (index, _), card in zip(places, cards, strict=True)
        if "efa" in card.get("InterfaceType", "")
    ]
    require(not efas or info["EfaSupported"], VALUE, f"EFA interfaces are not supported on {name}")
    require(
        len(set(places)) == len(places), VALUE, "Each interface needs a device index of its own on its card"
    )
    require(all(index < most_cards for index, _ in places), VALUE, f"{name} has {most_cards} network cards")
    allowed = range(most_cards - most_efas, most_cards)
    require(
        len(set(efas)) == len(efas) and set(efas) <= set(allowed), VALUE, "That network card has no free EFA"
    )
    require(not cards or cards[0].get("InterfaceType") != "efa-only", VALUE, "The primary interface needs IP")
    require(len({card.get("SubnetId") for card in cards}) < 2, VALUE, "The interfaces must be in one subnet")


def market(params):
    options = params.get("InstanceMarketOptions", {})
    spot = options.get("SpotOptions", {})
    if options.get("MarketType") == "spot" and spot.get("SpotInstanceType", "one-time") == "one-time":
        behaviours = {
            spot.get("InstanceInterruptionBehavior"),
            params.get("InstanceInitiatedShutdownBehavior"),
        }
        valid = behaviours <= {None, "terminate"} and "ValidUntil" not in spot
        require(valid, COMBINATION, "A one-time Spot request can neither stop nor have an end date.")
    return options.get("MarketType")


def reservation_target(region, params, instance_type, zone):
    target = params.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget")
    if not target:
        return None
    found = find(region.reservations.values(), "cr", "CapacityReservationId", target["CapacityReservationId"])
    placement, group = params.get("Placement", {}), (found["PlacementGroupArn"] or "").partition("/")[2]
    matches = (found["InstanceType"], found["AvailabilityZone"]) == (instance_type, zone)
    matches &= found["Tenancy"] == placement.get("Tenancy", "default")
    matches &= not group or group == placement.get("GroupName")
    matches &= market(params) == ("capacity-block" if found["ReservationType"] == "capacity-block" else None)
    require(
        matches and not is_scheduled(found), VALUE, "The request does not match the Capacity Reservation."
    )
    return found["CapacityReservationId"]


def disk_requests(params, image):
    """{device: Ebs}. A mapping for another device than the image's root adds a second volume."""
    root = image["BlockDeviceMappings"][0]
    disks = {root["DeviceName"]: root["Ebs"]}
    for mapping in params.get("BlockDeviceMappings", []):
        if "Ebs" in mapping:
            disks[mapping["DeviceName"]] = disks.get(mapping["DeviceName"], {}) | mapping["Ebs"]
    size, least = disks[root["DeviceName"]]["VolumeSize"], root["Ebs"]["VolumeSize"]
    message = f"Volume of size {size}GB is smaller than the snapshot, expect size >= {least}GB"
    require(size >= least, "InvalidBlockDeviceMapping", message)
    sized = all(0 < disk.get("VolumeSize", 0) <= 65536 for disk in disks.values())
    require(sized, "InvalidBlockDeviceMapping", "Each volume needs a size of 1 to 65536 GB")
    paced = all(disk.get("Throughput", 0) * 4 <= disk.get("Iops", 3000) for disk in disks.values())
    require(paced, VALUE, "The ratio of throughput (MiBps) to IOPS is too high. The maximum is 0.25.")
    return disks


def create_instances(region, params, card, subnet):
    zone, count = subnet["AvailabilityZone"], params["MaxCount"]
    require(1 <= params["MinCount"] <= count, VALUE, "MinCount must be between 1 and MaxCount")
    image = find(images(region), "ami", "ImageId", params.get("ImageId"))
    instance_type = check_type(region, params, card, zone, image)
    user_data = base64.b64decode(params.get("UserData", ""))
    require(len(user_data) <= 16384, "InvalidUserData.Malformed", "User data is limited to 16384 bytes")
    key = find(all_keys(region), "key", "KeyName", params["KeyName"]) if "KeyName" in params else {}
    groups = references(region, card.get("Groups"), subnet["VpcId"])
    disks = disk_requests(params, image)
    kinds = [
        "instance",
        "volume",
        "network-interface",
        *(["spot-instances-request"] if market(params) else []),
    ]
    tags = {kind: tags_for(params, kind, *kinds) for kind in kinds}
    profile = params.get("IamInstanceProfile", {})
    profile_arn = profile.get("Arn", f"arn:aws:iam::{ACCOUNT_ID}:instance-profile/{profile.get('Name')}")
    shared = {
        "Architecture": image["Architecture"],
        "CapacityReservationId": reservation_target(region, params, instance_type, zone),
        "ClientToken": params.get("ClientToken", ""),
        "IamInstanceProfile": {"Arn": profile_arn} if profile else None,
        "ImageId": image["ImageId"],
        "InstanceLifecycle": market(params),
        "InstanceType": instance_type,
        "KeyName": params.get("KeyName"),
        "LaunchTime": now(),
        "MetadataOptions": {"HttpTokens": "optional"} | params.get("MetadataOptions", {}),
        "Placement": {"GroupName": "", **params.get("Placement", {}), "AvailabilityZone": zone},
        "RootDeviceName": image["RootDeviceName"],
        "RootDeviceType": "ebs",
        "StateTransitionReason": "",
        "Tags": tags["instance"],
    }
    check_room(region, [shared] * count)

    account, reservation_id, instances = region.account, new_id("r"), []
    for index in range(count):
        name, address = new_id("i"), account.new_private_address(subnet)
        facts = shared | {"InstanceId": name, "AmiLaunchIndex": index}
        facts["SpotInstanceRequestId"] = new_id("sir") if market(params) == "spot" else None
        interface = attach_interface(region, name, subnet, address, card)
        interface.update(Groups=groups, Tags=tags["network-interface"])
        volumes = [attach_volume(region, name, zone, *disk, tags["volume"]) for disk in disks.items()]
        boot = image["layer"], user_data, key.get("PublicKey", "").strip()
        machine = account.fleet.add_instance(name, address, *boot) if account.boot else None
        region.instances[name] = Instance(region, facts, params, reservation_id, interface, volumes, machine)
        for other in params.get("NetworkInterfaces", [])[1:]:  # The machine itself has only the first.
            further = attach_interface(region, name, subnet, None, other)
            further.update(
                Groups=references(region, other.get("Groups"), subnet["VpcId"]), Tags=interface["Tags"]
            )
            region.instances[name].further.append(further)
        region.created("i", name)
        instances.append(region.instances[name])
    return instances


def attach_interface(region, instance_id, subnet, address, card):
    name = new_id("eni")
    region.created("eni", name)
    region.interfaces[name] = {
        **{key: subnet[key] for key in ("AvailabilityZone", "SubnetId", "VpcId")},
        "NetworkInterfaceId": name,
        "InterfaceType": card.get("InterfaceType", "interface"),
        "PrivateIpAddress": address and str(address.ip),
        "PrivateDnsName": address
        and f"ip-{str(address.ip).replace('.', '-')}.{region.name}.compute.internal",
        "Status": "in-use",
        "Attachment": {
            "InstanceId": instance_id,
            "DeviceIndex": card.get("DeviceIndex", 0),
            "NetworkCardIndex": card.get("NetworkCardIndex", 0),
            "Status": "attached",
            "AttachTime": now(),
            "DeleteOnTermination": card.get("DeleteOnTermination", True),
        },
    }
    return region.interfaces[name]


def attach_volume(region, instance_id, zone, device, ebs, tags):
    name = new_id("vol")
    region.created("vol", name)
    attachment = {"InstanceId": instance_id, "VolumeId": name, "Device": device, "State": "attached"}
    attachment.update(AttachTime=now(), DeleteOnTermination=ebs.get("DeleteOnTermination", True))
    region.volumes[name] = {
        "Encrypted": False,
        "VolumeType": "gp2",
        **ebs,
        "VolumeId": name,
        "Size": ebs["VolumeSize"],
        "AvailabilityZone": zone,
        "CreateTime": now(),
        "State": "in-use",
        "Attachments": [attachment],
        "Tags": tags,
    }
    return region.volumes[name]
