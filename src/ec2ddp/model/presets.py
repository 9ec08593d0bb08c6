"""Recipes from infra/presets.json: which node types, with which images."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ec2ddp import bundled
from ec2ddp.errors import SettingError


@dataclass(frozen=True)
class ImageFamily:
    title: str
    owner: str
    name: str
    deprecated: bool = False
    has_conda: bool = False
    # Whether its python3 is too old for the botocore that a bucket needs.
    has_old_python: bool = False
    # GPU families that AWS's release notes do not list for it.
    not_for: Sequence[str] = field(default=(), compare=False)


@dataclass(frozen=True)
class Preset:
    # In order of preference: the first that the region offers is taken.
    instance_types: list[str]
    bastion_image: ImageFamily
    region: str | None


def _data() -> Any:
    return json.loads(bundled.infra("presets.json").read_bytes())


def preset(name: str | None) -> Preset:
    data = _data()
    if (name or "default") not in data["presets"]:
        raise SettingError("preset", f"{name!r} is not one of {', '.join(data['presets'])}.")
    chosen = data["presets"][name or "default"]
    image = ImageFamily(**data["images"][chosen["bastion_image"]])
    return Preset(chosen["instance_types"], image, chosen.get("region"))


def node_image(instance_type: str) -> ImageFamily:
    """Chooses the image by the type, since current images have no driver for the oldest GPUs."""
    data = _data()
    by_family = data["node_images"]
    return ImageFamily(**data["images"][by_family.get(instance_type.partition(".")[0], by_family["default"])])


def gpu_mib() -> dict[str, int]:
    """The memory of one GPU in each family of types, as DescribeInstanceTypes gives it."""
    return dict(_data()["gpu_mib"])
