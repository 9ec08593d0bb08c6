"""Which cluster a command is about, and what the user wants of it."""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ec2ddp.errors import SettingError
from ec2ddp.model.gpus import parse_gpus
from ec2ddp.model.units import parse_duration, parse_limit
from ec2ddp.settings.fields import Check, Settings, between, one_of, setting, shaped

MAX_NODES = 512
MAX_REGIONS = 40
MAX_TAGS = 10
DEFAULT_TTL = "8h"
DEFAULT_IDLE = "1h"
# For questions that any region can answer.
FALLBACK_REGION = "us-east-1"


DOLLARS = between(0.0001, 10**9, "an amount of dollars")
_TYPE = shaped(r"[a-z0-9-]+\.[a-z0-9-]+", "an instance type such as g4dn.xlarge")
_REGION = shaped(r"[a-z]{2,4}(-[a-z]+)+-\d+", "a region such as us-west-2")
_NAME = shaped(r"[A-Za-z0-9][\w-]{0,39}", "a name of 1 to 40 letters, digits, - or _")
_OWNER = shaped(r"[\w+=,.@/-]{1,200}", "an owner as `ec2ddp ls` shows them")
_PROFILE = shaped(r"[\w+=,.@:/-]{1,256}", "the name or ARN of an instance profile")
_USER = shaped(r"[a-z_][a-z0-9_-]{0,31}", "a login name")


def _id(prefix: str, what: str) -> Check:
    return shaped(rf"{prefix}-[0-9a-f]{{8,17}}", f"{what} id such as {prefix}-0123456789abcdef0")


def _cidr(text: str, key: str) -> None:
    try:
        ipaddress.IPv4Network(text)
    except ValueError as error:
        raise SettingError(key, f"{error}. Give an IPv4 range such as 203.0.113.0/24.") from None


def _regions(text: str, key: str) -> None:
    for region in text.split(","):
        _REGION(region, key)
    if text.count(",") >= MAX_REGIONS:
        raise SettingError(key, f"list at most {MAX_REGIONS} regions.")


def check_tags(tags: Mapping[str, str], key: str) -> None:
    if len(tags) > MAX_TAGS:
        raise SettingError(key, f"give at most {MAX_TAGS}. ec2ddp needs the others of AWS's 50.")
    for name, value in tags.items():
        if name.lower().startswith(("aws:", "ec2ddp:")):
            raise SettingError(key, f"{name!r} has a prefix that AWS or ec2ddp reserves. Rename it.")
        if not (0 < len(name) <= 128 and len(value) <= 256 and (name + value).isprintable()):
            raise SettingError(key, "a name has 1 to 128 printable characters, and a value up to 256.")


def _store() -> Any:
    """Declares --store: where a new cluster keeps its runs, and where to look for them without one."""
    url = shaped(
        r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/\w[\w.=+-]{0,60}){0,3}/?",
        "s3://BUCKET or s3://BUCKET/PREFIX",
    )
    return setting(
        None, "s3://BUCKET/PREFIX", "Keep runs there, so that they outlast the cluster.", check=url
    )


@dataclass(frozen=True)
class Target(Settings):
    """Names a cluster."""

    name: str = setting("default", "NAME", "The cluster's name.", check=_NAME)
    region: str | None = setting(
        None,
        "REGION",
        "AWS region, or several as A,B.",
        check=_regions,
        lower_case=True,
        split="commas",
        once=True,
    )
    profile: str | None = setting(None, "PROFILE", "AWS profile.")
    owner: str | None = setting(None, "OWNER", "Whose cluster, as in `ls`. Default: yours.", check=_OWNER)
    store: str | None = _store()

    @property
    def regions(self) -> list[str]:
        return list(dict.fromkeys(self.region.split(","))) if self.region else []

    @property
    def first_region(self) -> str | None:
        return next(iter(self.regions), None)


def name_flag(target: Target) -> str:
    """Return what a suggested command needs at its end to mean the same cluster."""
    return "" if target.name == Target.name else f" --name {target.name}"


DEFAULT_TARGET = Target()


@dataclass(frozen=True)
class ClusterSpec(Settings):
    """What `up` is asked for. None means the default, or on an existing cluster, as it is."""

    nodes: int | None = setting(
        None, "N", "How many nodes. Default: 1, or as many as there are.", check=between(1, MAX_NODES)
    )
    local: bool = setting(False, None, "Use folders on this machine as the nodes.", replaces=["hosts"])
    hosts: Sequence[str] = setting(
        (), "USER@A,B:PORT", "Adopt machines that you have.", split="commas", replaces=["local", "nodes"]
    )
    preset: str | None = setting(
        None, "NAME", "A fixed recipe: classic.", lower_case=True, replaces=["instance_type", "ami", "gpus"]
    )
    instance_type: Sequence[str] = setting(
        (),
        "TYPE",
        "Node type, then fallbacks.",
        check=_TYPE,
        split="commas",
        lower_case=True,
        replaces=["preset", "gpus"],
    )
    ami: str | None = setting(
        None, "ID", "Node image. Default: the newest PyTorch Deep Learning AMI.", check=_id("ami", "an image")
    )
    disk: int | None = setting(
        None,
        "GB",
        "Each node's disk. Default: 100, or more to fit the GPUs.",
        check=between(8, 16384, "a size in GB"),
    )
    subnet: str | None = setting(None, "ID", "Default: the default VPC's.", check=_id("subnet", "a subnet"))
    instance_profile: str | None = setting(None, "NAME", "The nodes' IAM instance profile.", check=_PROFILE)
    ssh_cidr: str | None = setting(None, "CIDR", "Who may reach SSH. Default: your address.", check=_cidr)
    ssh_user: str | None = setting(None, "USER", "The login user of --ami. Default: ubuntu.", check=_USER)
    bastion: bool | None = setting(
        None, None, "Without one, node0 is the door.", flags=["--bastion/--no-bastion"]
    )
    bastion_type: str | None = setting(
        None, "TYPE", "Default: t3.xlarge, or larger to fit the GPUs.", check=_TYPE, lower_case=True
    )
    ttl: str | None = setting(
        None, "DURATION", f"Stop after this long, or off. Default: {DEFAULT_TTL}.", check=parse_limit
    )
    idle: str | None = setting(
        None, "DURATION", f"Stop when unused this long, or off. Default: {DEFAULT_IDLE}.", check=parse_limit
    )
    budget: float | None = setting(None, "USD", "Stop before the cluster has cost this much.", check=DOLLARS)
    price: float | None = setting(None, "USD", "A node's hourly price, where it is not known.", check=DOLLARS)
    on_deadline: str | None = setting(
        None,
        "stop|terminate",
        "Default: stop, which keeps the disks.",
        check=one_of("stop", "terminate"),
        lower_case=True,
    )
    spot: bool | None = setting(None, None, "Use spot nodes.", flags=["--spot/--on-demand"])
    efa: bool | None = setting(None, None, "Attach all of the nodes' Elastic Fabric Adapters.")
    capacity_reservation: str | None = setting(
        None, "ID", "Launch the nodes into this reservation.", check=_id("cr", "a reservation")
    )
    store: str | None = _store()
    bastion_disk: int | None = setting(
        None,
        "GB",
        "The bastion's disk, which holds saves. Default: 30, or more.",
        check=between(8, 16384, "a size in GB"),
    )

    unattended: bool | None = setting(None, None, "Let the bastion replace lost nodes. Needs `account init`.")
    when_done: str | None = setting(
        None,
        "stop|down",
        "What the cluster does once its queue is empty.",
        check=one_of("stop", "down", "nothing"),
        lower_case=True,
    )
    gpus: Sequence[str] = setting(
        (),
        "NAME:COUNT",
        "Each node's GPUs, such as H100:8,A100-80GB:8. The cheapest type is tried first.",
        check=parse_gpus,
        split="commas",
        replaces=["instance_type", "preset"],
    )
    wait: str | None = setting(
        None, "DURATION", "Keep trying for this long when there is no capacity.", check=parse_duration
    )
    tags: Mapping[str, str] = setting(
        {}, "K=V", "A tag for every resource. Repeatable.", check=check_tags, flags=["--tag", "--tags"]
    )
    private: bool | None = setting(None, None, "Give no host a public address. Needs a VPN.")
    fallback: str | None = setting(
        None,
        "on-demand|off",
        "Allow on-demand nodes where there is no spot.",
        check=one_of("on-demand", "off"),
        lower_case=True,
    )

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        if self.local and self.hosts:
            yield "hosts", "choose either --local or --hosts."
        if self.hosts and self.nodes not in (None, len(self.hosts)):
            yield "nodes", f"it is {self.nodes}, but --hosts lists {len(self.hosts)}."
        if self.spot and self.capacity_reservation:
            yield "spot", "a capacity reservation holds on-demand machines. Drop one of the two."
        if self.bastion_disk and self.bastion is False:
            yield "bastion_disk", "with --no-bastion there is none. --disk sizes the nodes' disks."
        if self.gpus and self.instance_type:
            yield "gpus", "choose either --gpus or --instance-type."
        if self.preset and (self.instance_type or self.ami or self.gpus):
            yield "preset", "a preset fixes the type and the image. Drop it to choose your own."

    @property
    def ec2_settings(self) -> list[str]:
        """The given settings that mean something on EC2 alone."""
        general = ("nodes", "local", "hosts")
        given = [one.name for one in fields(self) if getattr(self, one.name) not in (one.default, {})]
        return [name for name in given if name not in general]


class DetachedSpec(ClusterSpec):
    """The spec of a cluster that is left alone once it is up, and so waits for its nodes on the bastion."""
