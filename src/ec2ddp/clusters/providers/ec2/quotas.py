"""vCPU quotas, which count per region, family and market."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from botocore.exceptions import BotoCoreError, ClientError

from ec2ddp.clusters.providers.ec2.aws import Aws, filters, tolerating
from ec2ddp.clusters.providers.ec2.catalog import InstanceType, describe_types
from ec2ddp.clusters.providers.ec2.inventory import describe_instances


@dataclass(frozen=True)
class Quota:
    title: str
    code: str


# Some accounts have a quota of its own for P5.
_SPOT_P, _SPOT_P5 = "L-7212CCBC", "L-C4BD4855"
# A family's pattern, its name, and its on-demand and spot codes.
_FAMILIES = (
    (r"(g|gr|vt)\d", "G and VT", "L-DB2E81BA", "L-3819A6DF"),
    (r"p\d", "P", "L-417A185B", _SPOT_P),
    (r"([acdhmrtz]|i[ms]?)\d", "standard", "L-1216C47A", "L-34B43A08"),
)


def quota_of(instance_type: str, spot: bool) -> Quota | None:
    for pattern, family, on_demand_code, spot_code in _FAMILIES:
        if re.match(pattern, instance_type):
            return Quota(f"{'spot' if spot else 'on-demand'} {family}", spot_code if spot else on_demand_code)
    return None


def increase_command(region: str, quota: Quota, vcpus: int | str) -> str:
    return (
        f"aws service-quotas request-service-quota-increase --region {region} --service-code ec2 "
        f"--quota-code {quota.code} --desired-value {vcpus}"
    )


def vcpus_in_use(aws: Aws) -> dict[Quota | None, int]:
    running = describe_instances(aws, Filters=filters(instance_state_name=["pending", "running"]))
    types: dict[str, InstanceType] = {}
    with tolerating("InvalidInstanceType"):  # A retired type may still be running.
        types = describe_types(aws, {instance["InstanceType"] for instance in running})
    used: dict[Quota | None, int] = {}
    for instance in running:
        if kind := types.get(instance["InstanceType"]):
            quota = quota_of(kind.name, instance.get("InstanceLifecycle") == "spot")
            used[quota] = used.get(quota, 0) + kind.vcpus
    return used


def limit(aws: Aws, quota: Quota) -> int | None:
    """Return a quota, or None if it cannot be read. Of two that may apply, the larger counts."""
    own = _value(aws, quota.code)
    return max(own, _value(aws, _SPOT_P5) or 0) if own is not None and quota.code == _SPOT_P else own


def _value(aws: Aws, code: str) -> int | None:
    try:
        reply = aws.optional("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=code)
    except (ClientError, BotoCoreError):
        return None
    return int(reply["Quota"]["Value"])


def needs(wanted: Sequence[tuple[InstanceType, int, bool]]) -> dict[Quota, int]:
    """Return the vCPUs needed of each quota, from (type, how many, spot)."""
    needed: dict[Quota, int] = {}
    for instance_type, number, spot in wanted:
        if number and (quota := quota_of(instance_type.name, spot)):
            needed[quota] = needed.get(quota, 0) + number * instance_type.vcpus
    return needed


def shortfall(region: str, quota: Quota, needed: int, used: int, allowed: int) -> str | None:
    if needed + used <= allowed:
        return None
    return (
        f"No quota: this needs {needed} {quota.title} vCPUs in {region}, but your quota is {allowed} and "
        f"{used} are in use. Ask for more with\n  {increase_command(region, quota, needed + used)}"
    )
