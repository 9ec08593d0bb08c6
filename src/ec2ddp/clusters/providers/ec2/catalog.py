"""What a region sells: instance types, their zones, and images."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ec2ddp.clusters.providers.ec2.aws import Aws, explained, filters, tolerating
from ec2ddp.core import parallel
from ec2ddp.errors import UsageError
from ec2ddp.model import gpus
from ec2ddp.model.gpus import GpuType
from ec2ddp.model.presets import ImageFamily

MAX_TYPES_IN_A_CALL = 100
# AWS starts terminating 30 minutes before a Capacity Block ends, and the last save needs some more.
BLOCK_ENDS_EARLY_S = 35 * 60


@dataclass(frozen=True)
class InstanceType:
    name: str
    vcpus: int
    gpus: str
    architecture: str
    efa: bool
    clusters: bool
    gpu_count: int = 0
    cards: int = 1
    efas: int = 0
    gbit_per_s: float | None = None


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    architecture: str
    root_device: str
    size_gb: int


def zones_offering(aws: Aws, names: Collection[str]) -> dict[str, set[str]]:
    """Return the zones that can launch each type. Price lists cannot say, for they carry retired types."""
    arguments = {"LocationType": "availability-zone", "Filters": filters(instance_type=names)}
    zones: dict[str, set[str]] = {}
    for offering in aws.listed(
        "describe_instance_type_offerings", "InstanceTypeOfferings", None, **arguments
    ):
        zones.setdefault(offering["InstanceType"], set()).add(offering["Location"])
    return zones


def describe_types(aws: Aws, names: Collection[str]) -> dict[str, InstanceType]:
    ordered = sorted(names)
    found = []
    for start in range(0, len(ordered), MAX_TYPES_IN_A_CALL):
        some = ordered[start : start + MAX_TYPES_IN_A_CALL]
        found += aws.listed("describe_instance_types", "InstanceTypes", InstanceTypes=some)
    return {described["InstanceType"]: _instance_type(described) for described in found}


def _nvidia(described: Mapping[str, Any]) -> list[Any]:
    return [
        gpu for gpu in described.get("GpuInfo", {}).get("Gpus", ()) if gpu.get("Manufacturer") == "NVIDIA"
    ]


def _instance_type(described: Mapping[str, Any]) -> InstanceType:
    network = described["NetworkInfo"]
    # As in "4x 100 Gigabit". The cards' own rates are of no use: their sum can exceed the instance's.
    rate = re.search(r"(?:(\d+)x )?([\d.]+) Gigabit", network.get("NetworkPerformance", ""))
    return InstanceType(
        described["InstanceType"],
        described["VCpuInfo"]["DefaultVCpus"],
        ", ".join(f"{gpu['Count']} x {gpu['Name']}" for gpu in described.get("GpuInfo", {}).get("Gpus", ())),
        "arm64" if "arm64" in described["ProcessorInfo"]["SupportedArchitectures"] else "x86_64",
        network.get("EfaSupported", False),
        "cluster" in described.get("PlacementGroupInfo", {}).get("SupportedStrategies", ()),
        sum(gpu["Count"] for gpu in _nvidia(described)),
        network.get("MaximumNetworkCards", 1),
        network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0),
        int(rate[1] or 1) * float(rate[2]) if rate else None,
    )


def gpu_types(aws: Aws) -> list[GpuType]:
    """List the region's types with whole NVIDIA GPUs."""
    found = aws.listed(
        "describe_instance_types", "InstanceTypes", Filters=filters(instance_type=["g*", "p*"])
    )
    return [
        GpuType(described["InstanceType"], gpu["Name"], gpu["Count"], gpu["MemoryInfo"]["SizeInMiB"])
        for described in found
        for gpu in _nvidia(described)
        if gpu["Count"]
    ]


def types_with(places: Sequence[Aws], wishes: Sequence[str]) -> list[str]:
    """List the types that have the wanted GPUs, from both the table and AWS, since each lacks some."""
    answers = parallel.attempt_each(explained()(gpu_types), places)
    listed = [one for answer in answers if isinstance(answer, list) for one in answer]
    return [one.instance_type for one in gpus.expand(wishes, [*gpus.in_table(), *listed])]


def newest_first(image: Mapping[str, Any]) -> tuple[list[int], str]:
    """Return an image's sort key. Old PyTorch lines are rebuilt too, so version counts before date."""
    version = re.search(r"PyTorch (\d+(?:\.\d+)*)", image["Name"])
    return [int(part) for part in version[1].split(".")] if version else [], image["CreationDate"]


def find_images(aws: Aws, family: ImageFamily) -> dict[str, Image]:
    """Return the family's newest image for each architecture."""
    wanted = filters(name=family.name, state="available")
    query: dict[str, Any] = {"Owners": [family.owner], "IncludeDeprecated": family.deprecated}
    found = aws.listed("describe_images", "Images", Filters=wanted, **query)
    return {image["Architecture"]: _image(image) for image in sorted(found, key=newest_first)}


def get_image(aws: Aws, image_id: str) -> Image:
    with tolerating("InvalidAMIID.NotFound", "InvalidAMIID.Unavailable", "InvalidAMIID.Malformed"):
        for image in aws.listed("describe_images", "Images", ImageIds=[image_id]):
            return _image(image)
    raise UsageError(
        f"There is no image {image_id} in {aws.region}. An image's id differs from region to region."
    )


def _image(image: Mapping[str, Any]) -> Image:
    root = image.get("RootDeviceName", "/dev/sda1")
    sizes = [
        d["Ebs"].get("VolumeSize", 8)
        for d in image["BlockDeviceMappings"]
        if d["DeviceName"] == root and "Ebs" in d
    ]
    name = image.get("Name", image["ImageId"])
    return Image(image["ImageId"], name, image["Architecture"], root, max(sizes, default=8))


def get_reservation(aws: Aws, reservation_id: str) -> Any:
    with tolerating("InvalidCapacityReservationId.NotFound", "InvalidCapacityReservationId.Malformed"):
        arguments = {"CapacityReservationIds": [reservation_id]}
        for found in aws.listed("describe_capacity_reservations", "CapacityReservations", None, **arguments):
            is_ahead = is_block(found) and found["State"] in ("scheduled", "payment-pending")
            if found["State"] != "active" and not is_ahead:
                raise UsageError(
                    f"Reservation {reservation_id} is {found['State']}. Only an active one can be used."
                )
            return found
    raise UsageError(f"There is no reservation {reservation_id} in {aws.region}. Check its id and --region.")


def is_block(reservation: Any) -> bool:
    return bool(reservation) and reservation.get("ReservationType") == "capacity-block"


def block_start(reservation: Any) -> int | None:
    """Return when a Capacity Block starts, unless it has."""
    return (
        int(reservation["StartDate"].timestamp())
        if reservation and reservation["State"] != "active"
        else None
    )


def block_end(reservation: Any) -> int | None:
    """Return when the nodes of a Capacity Block must have stored their work."""
    return int(reservation["EndDate"].timestamp()) - BLOCK_ENDS_EARLY_S if is_block(reservation) else None
