"""The key pair. Its name is unique in a region, so importing it also claims the cluster's name."""

import json
from collections.abc import Mapping
from typing import Any

from ec2ddp.clusters.providers.ec2.aws import Aws, eventually, once_visible, tolerating
from ec2ddp.clusters.providers.ec2.inventory import find_key_pairs
from ec2ddp.clusters.providers.ec2.record import BEGUN, Label, Record, as_tags
from ec2ddp.errors import Ec2ddpError
from ec2ddp.remote.keys import private_key, public_half


def import_request(label: Label, record: Record, public_key: str) -> dict[str, Any]:
    tagging = label.tagging(["key-pair"], record.user_tags | record.tags())
    return {"KeyName": label.resource_name, "PublicKeyMaterial": public_key, "TagSpecifications": tagging}


def claim(aws: Aws, label: Label, record: Record) -> str:
    """Import the laptop's public key, and return the key pair's id."""
    public_key = public_half(private_key(label.name))
    with tolerating("InvalidKeyPair.Duplicate"):
        return aws.ec2.import_key_pair(**import_request(label, record, public_key))["KeyPairId"]
    key_pair = once_visible(lambda: find_key_pairs(aws, label), f"key pair {label.resource_name}")[0]
    require_ours(label, key_pair)
    return str(key_pair["KeyPairId"])


def is_ours(label: Label, key_pair: Mapping[str, Any]) -> bool:
    path = private_key(label.name)
    return path.exists() and key_pair["PublicKey"].split()[:2] == public_half(path).split()


def require_ours(label: Label, key_pair: Mapping[str, Any]) -> None:
    if not is_ours(label, key_pair):
        raise Ec2ddpError(
            f"Cluster {label.name!r} exists, but its private key is not on this machine. Work from the "
            "machine that made it, choose another --name, or remove it with `ec2ddp down`."
        )


def write_record(aws: Aws, key_pair_id: str, record: Record, before: Record | None = None) -> None:
    """Write the record as tags. With `before`, only what has changed: all that a supervisor may write."""
    tags = {key: text for key, text in record.tags().items() if not before or before.tags()[key] != text}
    if tags:
        eventually(lambda: aws.ec2.create_tags(Resources=[key_pair_id], Tags=as_tags(tags)))


def delete(aws: Aws, key_pair: Mapping[str, Any]) -> None:
    aws.ec2.delete_key_pair(KeyName=key_pair["KeyName"])


def write_begun(aws: Aws, key_pair_id: str, record: Record, dry_run: bool = False) -> None:
    """Note the limits that count from the first nodes' launch. A supervisor may not write the others."""
    tags = as_tags({BEGUN: json.dumps([record.expires, record.deadline])})
    with tolerating("DryRunOperation"):
        eventually(lambda: aws.ec2.create_tags(Resources=[key_pair_id], Tags=tags, DryRun=dry_run))
