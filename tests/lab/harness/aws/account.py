"""The state of the one AWS account, and the controls that tests have over it."""

import copy
import datetime
import fnmatch
import ipaddress
import itertools
import threading
from collections import Counter

from tests.lab.harness.aws import backend, iam, s3
from tests.lab.harness.aws.catalog import IMAGES, REGIONS
from tests.lab.harness.aws.groups import OPEN, SIDES, all_groups, rules_of
from tests.lab.harness.aws.resources import all_keys
from tests.lab.harness.aws.wire import ACCOUNT_ID, new_id, require
from tests.lab.harness.network import PUBLIC


class Region:
    def __init__(self, account, name):
        self.account, self.name = account, name
        self.instances, self.volumes, self.interfaces = {}, {}, {}
        self.placement_groups, self.reservations, self.launches = {}, {}, {}
        self.addresses, self.furnished = {}, False

    def moto(self, action, params=None):
        if not self.furnished:
            self.furnished = True
            self.add_default_route()
        return backend.call(self.name, action, params or {})

    def add_default_route(self):
        """moto's default VPC has no way out; AWS's has."""
        [table] = self.moto("DescribeRouteTables")["RouteTables"]
        gateway = self.moto("CreateInternetGateway")["InternetGateway"]["InternetGatewayId"]
        self.moto("AttachInternetGateway", {"InternetGatewayId": gateway, "VpcId": table["VpcId"]})
        route = {"DestinationCidrBlock": "0.0.0.0/0", "GatewayId": gateway}
        self.moto("CreateRoute", route | {"RouteTableId": table["RouteTableId"]})

    def default_subnets(self):
        subnets = [subnet for subnet in self.moto("DescribeSubnets")["Subnets"] if subnet["DefaultForAz"]]
        require(subnets, "VPCIdNotSpecified", "No default VPC for this user")
        return subnets

    def arn(self, kind, name):
        owner = "" if kind in ("image", "snapshot") else ACCOUNT_ID
        return f"arn:aws:ec2:{self.name}:{owner}:{kind}/{name}"

    def created(self, kind, *names):
        self.account.on_create(kind, names)

    def live_instances(self):
        return [instance for instance in self.instances.values() if instance.state != "terminated"]

    def running_instances(self):
        return [instance for instance in self.instances.values() if instance.state in ("pending", "running")]

    def free_places(self, reservation):
        taken = [instance.facts["CapacityReservationId"] for instance in self.running_instances()]
        return reservation["TotalInstanceCount"] - taken.count(reservation["CapacityReservationId"])


class Account:
    boot, boot_seconds, shutdown_seconds = True, 0, 0

    def __init__(self, fleet):
        self.fleet, self.lock = fleet, threading.RLock()
        self.on_create = lambda kind, names: None
        self.regions = {}
        self.reset()

    def reset(self):
        with self.lock:
            for instance in self.instances():
                instance.moves += 1  # overtakes any change of state that is under way
            backend.reset()
            iam.reset()
            s3.reset()
            self.regions = {name: Region(self, name) for name in REGIONS}
            self.capacity, self.quotas, self.prices, self.spot_prices = {}, {}, {}, {}
            self.boot_seconds_by_type = {}
            self.elastic_only, self.demanded_tags, self.judged = False, (), []
            self.images, self.classic, self.doomed = IMAGES, False, 0
            self.addresses_used = Counter()
            self.public_ips = itertools.cycle(map(str, ipaddress.ip_network(PUBLIC).hosts()))

    def instances(self):
        return [instance for region in self.regions.values() for instance in region.instances.values()]

    def instance(self, instance_id):
        return {instance.id: instance for instance in self.instances()}[instance_id]

    def new_private_address(self, subnet):
        """Unique over all regions, because they share one bridge."""
        block = ipaddress.ip_network(subnet["CidrBlock"])
        self.addresses_used[block] += 1
        return ipaddress.ip_interface(f"{block[3 + self.addresses_used[block]]}/{block.prefixlen}")

    def new_public_ip(self):
        taken = {instance.public_ip for instance in self.instances()}
        taken |= {one["PublicIp"] for region in self.regions.values() for one in region.addresses.values()}
        return next(ip for ip in itertools.islice(self.public_ips, 254) if ip not in taken)

    def set(self, table, key, value):
        getattr(self, table)[key] = value

    def assign(self, name, value):
        setattr(self, name, value)

    def decisions(self):
        return self.judged

    def doom(self, count):
        self.doomed = count

    def offer_classic(self):
        self.classic = True

    def remove_images(self, name_glob):
        kept = [image for image in self.images if not fnmatch.fnmatchcase(image[0], name_glob)]
        assert kept != self.images, f"no image is named {name_glob}"
        self.images = kept

    def add_reservation(self, instance_type, zone, count, group=None, tenancy="default"):
        name = new_id("cr")
        self.regions[zone[:-1]].reservations[name] = {
            "CapacityReservationId": name,
            "InstanceType": instance_type,
            "InstancePlatform": "Linux/UNIX",
            "InstanceMatchCriteria": "targeted",
            "AvailabilityZone": zone,
            "TotalInstanceCount": count,
            "ReservationType": "default",
            "State": "active",
            "Tenancy": tenancy,
            "PlacementGroupArn": group and f"arn:aws:ec2:{zone[:-1]}:{ACCOUNT_ID}:placement-group/{group}",
        }
        return name

    def add_capacity_block(self, instance_type, zone, count, starts_in_s, lasts_s):
        name = self.add_reservation(instance_type, zone, count)
        start = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=starts_in_s)
        dates = {"StartDate": start, "EndDate": start + datetime.timedelta(seconds=lasts_s)}
        self.regions[zone[:-1]].reservations[name] |= {"ReservationType": "capacity-block", **dates}
        return name

    def remove_default_vpc(self, region_name):
        with self.lock:
            region = self.regions[region_name]
            for subnet in region.default_subnets():
                region.moto("DeleteSubnet", {"SubnetId": subnet["SubnetId"]})
            vpc = {"VpcId": subnet["VpcId"]}
            gateway = region.moto("DescribeInternetGateways")["InternetGateways"][0]["InternetGatewayId"]
            region.moto("DetachInternetGateway", vpc | {"InternetGatewayId": gateway})
            region.moto("DeleteVpc", vpc)

    def credentials(self, instance_id):
        """{role: new credentials} for an instance whose profile holds a role now, and otherwise {}."""
        with self.lock:
            found = next((each for each in self.instances() if each.id == instance_id), None)
            profile = found and found.facts["IamInstanceProfile"]
            role = profile and iam.role_in(profile["Arn"])
            return {role: iam.credentials(role, found.region.arn("instance", instance_id))} if role else {}

    def state(self, instance_id):
        with self.lock:
            return self.instance(instance_id).state

    def force_state(self, instance_id, state, reason="Client.UserInitiatedShutdown"):
        with self.lock:
            instance = self.instance(instance_id)
        instance.force(state, reason)

    def lose(self, name):
        if name.startswith("i-"):
            spot = self.instance(name).spot
            self.force_state(
                name, "terminated", f"Server.{'SpotInstanceTermination' if spot else 'InternalError'}"
            )

    def inventory(self):
        kinds = ["instances", "volumes", "interfaces", "groups", "keys", "placement_groups"]
        found = {kind: {} for kind in kinds}
        with self.lock:
            rarer = {"iam": iam.inventory(), "buckets": s3.inventory()}
            rarer["addresses"] = {
                k: v for region in self.regions.values() for k, v in region.addresses.items()
            }
            found |= {kind: entries for kind, entries in rarer.items() if entries}
            for region in self.regions.values():
                found["instances"] |= {
                    instance.id: instance.describe() for instance in region.live_instances()
                }
                found["volumes"] |= region.volumes
                found["interfaces"] |= region.interfaces
                found["placement_groups"] |= {g["GroupId"]: g for g in region.placement_groups.values()}
                if region.furnished:
                    found["groups"] |= {
                        g["GroupId"]: g for g in all_groups(region) if not is_untouched_default(g)
                    }
                    found["keys"] |= {key["KeyPairId"]: key for key in all_keys(region)}
            return copy.deepcopy(found)


def is_untouched_default(group):
    ingress, egress = (set(rules_of(group[side])) for side in SIDES.values())
    stock = ingress <= {OPEN._replace(peer=group["GroupId"])} and egress == {OPEN}
    return group["GroupName"] == "default" and stock and not group.get("Tags")
