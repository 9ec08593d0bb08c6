"""Which cluster a command is about, and what the user wants of it."""

import ipaddress
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ec2ddp import settings
from ec2ddp.errors import SettingError
from ec2ddp.units import parse_limit

MAX_NODES = 512
DEFAULT_TTL = "8h"
DEFAULT_IDLE = "1h"
# For questions that any region can answer.
FALLBACK_REGION = "us-east-1"

_ID_FORMS = {
    "ami": (r"ami-[0-9a-f]{8,17}", "an image id such as ami-0123456789abcdef0"),
    "subnet": (r"subnet-[0-9a-f]{8,17}", "a subnet id such as subnet-0123456789abcdef0"),
    "capacity_reservation": (r"cr-[0-9a-f]{8,17}", "a reservation id such as cr-0123456789abcdef0"),
    "ssh_user": (r"[a-z_][a-z0-9_-]{0,31}", "a login name"),
    "on_deadline": (r"stop|terminate", "stop or terminate"),
    "instance_profile": (r"[\w+=,.@:/-]{1,256}", "the name or ARN of an instance profile"),
}


@dataclass(frozen=True)
class Target:
    """Names a cluster. Each field is the flag, and the config key, of the same name."""

    name: str = "default"
    region: str | None = None
    profile: str | None = None
    owner: str | None = None

    def __post_init__(self) -> None:
        settings.normalise(self)
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", self.name):
            raise SettingError("name", f"{self.name!r} must be 1 to 40 letters, digits, - or _.")
        if self.region is not None and not re.fullmatch(r"[a-z]{2,4}(-[a-z]+)+-\d+", self.region):
            raise SettingError("region", f"{self.region!r} is not a region such as us-west-2.")
        if self.owner is not None and not re.fullmatch(r"[\w+=,.@/-]{1,200}", self.owner, re.ASCII):
            raise SettingError("owner", f"{self.owner!r} is not an owner as `ec2ddp ls` shows them.")


DEFAULT_TARGET = Target()


@dataclass(frozen=True)
class ClusterSpec:
    """What `up` is asked for. None means the default, or on an existing cluster, as it is."""

    nodes: int | None = None
    local: bool = False
    hosts: Sequence[str] = ()
    preset: str | None = None
    instance_type: Sequence[str] = ()
    ami: str | None = None
    disk: int | None = None
    subnet: str | None = None
    instance_profile: str | None = None
    ssh_cidr: str | None = None
    ssh_user: str | None = None
    bastion: bool | None = None
    bastion_type: str | None = None
    ttl: str | None = None
    idle: str | None = None
    budget: float | None = None
    price: float | None = None
    on_deadline: str | None = None
    spot: bool | None = None
    efa: bool | None = None
    capacity_reservation: str | None = None

    def __post_init__(self) -> None:
        settings.normalise(self)
        if self.nodes is not None and not 1 <= self.nodes <= MAX_NODES:
            raise SettingError("nodes", f"give a number from 1 to {MAX_NODES}. `down` removes a cluster.")
        if self.disk is not None and not 8 <= self.disk <= 16384:
            raise SettingError("disk", "give a size in GB from 8 to 16384.")
        for key in ("budget", "price"):
            if (usd := getattr(self, key)) is not None and not (math.isfinite(usd) and usd > 0):
                raise SettingError(key, "give an amount of dollars above zero.")
        for key in ("ttl", "idle"):
            if (text := getattr(self, key)) is not None:
                parse_limit(text, key)
        for key, (pattern, meaning) in _ID_FORMS.items():
            if (text := getattr(self, key)) is not None and not re.fullmatch(pattern, text, re.ASCII):
                raise SettingError(key, f"{text!r} is not {meaning}.")
        for key, names in (("instance_type", self.instance_type), ("bastion_type", [self.bastion_type])):
            for name in names:
                if name is not None and not re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", name):
                    raise SettingError(key, f"{name!r} is not an instance type such as g4dn.xlarge.")
        self._check_cidr()
        self._check_combinations()

    def _check_cidr(self) -> None:
        try:
            if self.ssh_cidr is not None:
                ipaddress.IPv4Network(self.ssh_cidr)
        except ValueError as error:
            raise SettingError("ssh_cidr", f"{error}. Give an IPv4 range such as 203.0.113.0/24.") from None

    def _check_combinations(self) -> None:
        if self.local and self.hosts:
            raise SettingError("hosts", "choose either --local or --hosts.")
        if self.hosts and self.nodes not in (None, len(self.hosts)):
            raise SettingError("nodes", f"it is {self.nodes}, but --hosts lists {len(self.hosts)}.")
        if self.spot and self.capacity_reservation:
            raise SettingError(
                "spot", "a capacity reservation holds on-demand machines. Drop one of the two."
            )
        if self.preset and (self.instance_type or self.ami):
            raise SettingError("preset", "a preset fixes the type and the image. Drop it to choose your own.")

    @property
    def ec2_settings(self) -> list[str]:
        """The given settings that mean something on EC2 alone."""
        general = ("nodes", "local", "hosts")
        return [f.name for f in fields(self) if f.name not in general and getattr(self, f.name) != f.default]
