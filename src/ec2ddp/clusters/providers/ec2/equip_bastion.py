"""What `up --unattended` gives the bastion: a claim on the cluster's resources, and the code to use it."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ec2ddp import bundled
from ec2ddp.clusters.providers.ec2.aws import Aws, eventually
from ec2ddp.clusters.providers.ec2.inventory import Instance
from ec2ddp.clusters.providers.ec2.record import Label, Record, as_tags
from ec2ddp.clusters.providers.ec2.roles import DOOR_TAG
from ec2ddp.console import Console
from ec2ddp.core.codec import encode
from ec2ddp.core.entry import job_modules
from ec2ddp.core.files.documents import Format
from ec2ddp.core.files.listing import list_files
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import BASTION, metadata_url
from ec2ddp.node.supervisor import queue_calls
from ec2ddp.remote import keys
from ec2ddp.remote.session import Session
from ec2ddp.runs.libraries import files_at, install, library_files
from ec2ddp.runs.spreading import ROOT

# The supervisor's stand-in for the laptop's state folder.
HOME = f"{ROOT.queue}/home"
_LIBRARIES = ("boto3", "PyYAML")
_NEEDED = re.compile(
    r"(?!botocore/data/(?!(s3|ec2/2016-11-15)/)[^/]+/|boto3/(data|examples)/|.*\.so$|ec2ddp/(infra|trainers)/).*"
)
_MODULE = "ec2ddp.clusters.unattended"
_LOADER = f"import os, sys; sys.path.insert(0, os.path.abspath(sys.argv[1])); import {_MODULE} as m"


@dataclass(frozen=True)
class BastionConfig:
    """Which cluster the supervisor serves, and how it reaches AWS."""

    name: str
    owner: str
    region: str
    key_pair_id: str
    door: str
    inner_key: str
    metadata_url: str
    # None for AWS's own.
    endpoint: str | None


BASTION_CONFIG = Format(BastionConfig, "`ec2ddp up` writes it anew.")


def _arn(aws: Aws, instance_id: str | None) -> str:
    return f"arn:{aws.ec2.meta.partition}:ec2:{aws.region}:{aws.caller[0]}:instance/{instance_id}"


def tag_for_door(
    aws: Aws, label: Label, record: Record, members: Sequence[Instance], others: Sequence[str]
) -> None:
    """Tag the cluster's resources with its bastion's ARN, which lets the shared role touch them."""
    door = next(instance for instance in members if instance.host.name == BASTION)
    groups = aws.listed("describe_placement_groups", "PlacementGroups", Filters=label.filters)
    ids = [*others, *(group["GroupId"] for group in groups), *(instance.id for instance in members)]
    if record.lacks_address:
        elastic = aws.listed("describe_addresses", "Addresses", Filters=label.filters)
        ids += [*(str(one.interface) for one in members), *(one["AllocationId"] for one in elastic)]
    eventually(lambda: aws.ec2.create_tags(Resources=ids, Tags=as_tags({DOOR_TAG: _arn(aws, door.id)})))


def equip_door(session: Session, aws: Aws, key_pair_id: str, console: Console) -> None:
    cluster, door = session.cluster, session.cluster.door
    parts = [*library_files(_LIBRARIES, _NEEDED), files_at(bundled.PACKAGE, _NEEDED)]
    infra = bundled.infra("boot.sh").parent
    trainers = list_files(str(bundled.TRAINERS))
    data, shipped = (
        (infra, list_files(str(infra))),
        (bundled.TRAINERS, {name: trainers[name] for name in job_modules()}),
    )
    version = hashlib.sha256(encode([listing for _, listing in [*parts, data, shipped]]).encode()).hexdigest()
    library = f"lib/supervisor-{version[:12]}"
    install(session, [door], f"{library}/ec2ddp/infra", lambda: [data], console)
    install(session, [door], f"{library}/ec2ddp/trainers", lambda: [shipped], console)
    install(session, [door], library, lambda: parts, console, _MODULE)
    endpoint = None if ".amazonaws.com" in (url := aws.ec2.meta.endpoint_url) else url
    public_key = keys.inner_public_key(cluster.name)
    place = (cluster.name, str(cluster.owner), aws.region, key_pair_id, _arn(aws, door.id))
    disk = session.disk_of(door)
    disk.write(
        f"{HOME}/commission.json",
        BASTION_CONFIG.dumps(BastionConfig(*place, public_key, metadata_url(), endpoint)),
    )
    for path in (keys.inner_key(cluster.name), keys.known_hosts(cluster.name)):
        disk.write(f"{HOME}/clusters/{cluster.name}/{path.name}", path.read_text())
    python = ["python3", "-I", "-S", "-c"]
    session.call(door, queue_calls.adopt_program, [*python, f"{_LOADER}; m.main()", library])
    if refusal := session.call(
        door, queue_calls.try_program, [*python, f"{_LOADER}; m.prove_role()", library]
    ):
        raise Ec2ddpError(
            f"The bastion's role could not replace a node: {refusal}\n"
            "Have an administrator run `ec2ddp account init`."
        )
