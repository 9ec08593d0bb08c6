"""What AWS sells: images, instance types and spot capacity."""

import hashlib
import time

from tests.lab.harness.aws.actions import action, filtered, named
from tests.lab.harness.aws.backend import INSTANCE_TYPE_OFFERINGS, INSTANCE_TYPES
from tests.lab.harness.aws.wire import now, require

AMAZON, CANONICAL = "898082745236", "099720109477"
PYTORCH = "Deep Learning OSS Nvidia Driver AMI GPU PyTorch"
CLASSIC = "Deep Learning AMI GPU PyTorch 1.13.1 (Ubuntu 20.04)"
# Name, disk layer, GB, deprecated. The newest PyTorch is neither the newest image nor the last name.
IMAGES = [
    (f"{PYTORCH} 2.9 (Ubuntu 24.04) 20261101", "venv", 30, False),
    (f"{PYTORCH} 2.10 (Ubuntu 24.04) 20261030", "venv", 30, False),
    (f"{PYTORCH} 2.14 (Ubuntu 26.04) 20261024", "venv", 30, False),
    (f"{PYTORCH} 2.14 (Ubuntu 26.04) 20260920", "venv", 30, False),
    (f"{PYTORCH} 2.5.1 (Ubuntu 22.04) 20250602", "conda", 45, False),
    ("Deep Learning ARM64 AMI OSS Nvidia Driver GPU PyTorch 2.14 (Ubuntu 26.04) 20261102", "venv", 30, False),
    ("Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04) 20261103", "ubuntu", 75, False),
    (f"{CLASSIC} 20230103", "conda", 45, True),
    (f"{CLASSIC} 20230530", "conda", 45, True),
    ("ubuntu/images/hvm-ssd/ubuntu-focal-20.04-amd64-server-20250624", "ubuntu", 8, True),
    ("ubuntu/images/hvm-ssd/ubuntu-jammy-22.04-amd64-server-20261105", "ubuntu", 8, False),
    ("ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-20260801", "ubuntu", 8, False),
    ("ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-20261022", "ubuntu", 8, False),
    ("ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-arm64-server-20261023", "ubuntu", 8, False),
]
IMAGE_FILTERS = {
    "architecture": "Architecture",
    "image-id": "ImageId",
    "is-public": "Public",
    "name": "Name",
    "owner-alias": "ImageOwnerAlias",
    "owner-id": "OwnerId",
    "root-device-type": "RootDeviceType",
    "state": "State",
    "virtualization-type": "VirtualizationType",
}
TYPE_FILTERS = {
    "current-generation": "CurrentGeneration",
    "instance-type": "InstanceType",
    "network-info.efa-supported": "NetworkInfo.EfaSupported",
    "processor-info.supported-architecture": "ProcessorInfo.SupportedArchitectures",
    "supported-usage-class": "SupportedUsageClasses",
}
M60 = {"Count": 2, "Manufacturer": "NVIDIA", "MemoryInfo": {"SizeInMiB": 8192}, "Name": "M60"}
TYPES = INSTANCE_TYPES | {
    "g3.8xlarge": INSTANCE_TYPES["r4.8xlarge"]
    | {"InstanceType": "g3.8xlarge", "GpuInfo": {"Gpus": [M60], "TotalGpuMemoryInMiB": 16384}}
}
REGIONS = sorted(INSTANCE_TYPE_OFFERINGS["region"])


def vcpus(instance_type):
    return TYPES[instance_type]["VCpuInfo"]["DefaultVCpus"]


def images(region):
    return [
        {
            "ImageId": "ami-0" + hashlib.sha256((region.name + name).encode()).hexdigest()[:16],
            "Name": name,
            "OwnerId": CANONICAL if name.startswith("ubuntu") else AMAZON,
            "ImageOwnerAlias": "amazon",
            "Architecture": "arm64" if "arm64" in name.lower() else "x86_64",
            "CreationDate": f"{name[-8:-4]}-{name[-4:-2]}-{name[-2:]}T08:00:00.000Z",
            "DeprecationTime": "2025-07-01T00:00:00.000Z" if deprecated else None,
            "State": "available",
            "Public": True,
            "RootDeviceName": "/dev/sda1",
            "RootDeviceType": "ebs",
            "VirtualizationType": "hvm",
            "BlockDeviceMappings": [
                {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": size, "DeleteOnTermination": True}},
                {"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"},
            ],
            "layer": layer,
        }
        for name, layer, size, deprecated in region.account.images
    ]


@action
def describe_images(region, params):
    found = named(images(region), "ami", "ImageId", params.get("ImageIds"))
    if owners := params.get("Owners"):
        found = [image for image in found if {image["OwnerId"], image["ImageOwnerAlias"]} & set(owners)]
    if not params.get("IncludeDeprecated") and not params.get("ImageIds"):
        found = [image for image in found if not image["DeprecationTime"]]
    return {"Images": filtered(found, params, IMAGE_FILTERS)}


@action
def describe_regions(_region, params):
    names = params.get("RegionNames", REGIONS)
    entries = [{"RegionName": name, "OptInStatus": "opt-in-not-required"} for name in names]
    return {
        "Regions": filtered(entries, params, {"region-name": "RegionName", "opt-in-status": "OptInStatus"})
    }


def offerings(region, location_type):
    listed = INSTANCE_TYPE_OFFERINGS[location_type][region.name]
    if region.account.classic and region.name in ("us-west-1", "us-west-2"):
        beside = [entry for entry in listed if entry["InstanceType"] == "g4dn.xlarge"]
        return listed + [entry | {"InstanceType": "g3.8xlarge"} for entry in beside]
    return listed


def locations(region, instance_type, location_type="availability-zone"):
    return [o["Location"] for o in offerings(region, location_type) if o["InstanceType"] == instance_type]


@action
def describe_instance_type_offerings(region, params):
    found = offerings(region, params.get("LocationType", "region"))
    paths = {"instance-type": "InstanceType", "location": "Location"}
    return {"InstanceTypeOfferings": filtered(found, params, paths)}


@action
def describe_instance_types(region, params):
    offered = {entry["InstanceType"] for entry in offerings(region, "region")} & TYPES.keys()
    names = params.get("InstanceTypes") or sorted(offered)
    unknown = ", ".join(name for name in names if name not in offered)
    require(
        not unknown, "InvalidInstanceType", f"The following supplied instance types do not exist: [{unknown}]"
    )
    return {"InstanceTypes": filtered([TYPES[name] for name in names], params, TYPE_FILTERS)}


@action
def describe_spot_price_history(region, params):
    history = []
    for name in params.get("InstanceTypes", []):
        for zone in locations(region, name):
            usual = vcpus(name) * (0.05 if "GpuInfo" in TYPES[name] else 0.01)
            prices = region.account.spot_prices
            price = prices.get((name, region.name), prices.get((name, None), usual))
            for product, surcharge in {"Windows": 0.2, "Linux/UNIX": 0}.items():
                wanted = product in params.get("ProductDescriptions", [product])
                if wanted and params.get("AvailabilityZone", zone) == zone:
                    entry = {"AvailabilityZone": zone, "InstanceType": name, "ProductDescription": product}
                    history.append(entry | {"SpotPrice": f"{price + surcharge:.6f}", "Timestamp": now()})
    paths = {"availability-zone": "AvailabilityZone", "product-description": "ProductDescription"}
    return {"SpotPriceHistory": filtered(history, params, paths)}


def is_scheduled(reservation):
    return "StartDate" in reservation and reservation["StartDate"].timestamp() > time.time()


@action
def describe_capacity_reservations(region, params):
    ids = params.get("CapacityReservationIds")
    found = named(region.reservations.values(), "cr", "CapacityReservationId", ids)
    found = [entry | {"AvailableInstanceCount": region.free_places(entry)} for entry in found]
    ahead = {"State": "scheduled", "AvailableInstanceCount": 0}
    found = [entry | ahead if is_scheduled(entry) else entry for entry in found]
    paths = {"availability-zone": "AvailabilityZone", "instance-type": "InstanceType", "state": "State"}
    return {"CapacityReservations": filtered(found, params, paths)}
