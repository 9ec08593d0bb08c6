"""Prices, and the permissions that ec2ddp needs."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ec2ddp import bundled
from ec2ddp.clusters.estimates import (
    estimate as estimate,
    live_cost as live_cost,
    rank_gpus as rank_gpus,
    refresh_prices as refresh_prices,
    regions_of as regions_of,
)
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.errors import UsageError
from ec2ddp.settings.cluster import DEFAULT_TARGET, Target

if TYPE_CHECKING:
    from ec2ddp.clusters.history import History


def iam_policy(
    role: str | None = None, buckets: Sequence[str] = (), account: bool = False, supervisor: bool = False
) -> Any:
    """Return the IAM policy that ec2ddp needs. `role` is an instance profile's, to be passed to EC2."""
    if supervisor:
        if role or buckets or account:
            raise UsageError(
                "--supervisor prints the policy of the bastion's role, and not yours. "
                "Give it without --account, --bucket and --pass-role."
            )
        return json.loads(bundled.infra("iam-policy-supervisor.json").read_bytes())
    policy = json.loads(
        bundled.infra("iam-policy-account.json" if account else "iam-policy.json").read_bytes()
    )
    [on_buckets] = [each for each in policy["Statement"] if each["Action"][0].startswith("s3:")]
    for bucket in dict.fromkeys(buckets):
        from ec2ddp.clusters.providers.ec2.account import check_bucket_name

        check_bucket_name(bucket)
        arn = f"arn:*:s3:::{bucket}"
        on_buckets["Resource"] += [arn] if account else [arn, f"{arn}/*"]
    if role:
        condition = {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}}
        policy["Statement"].append(
            {"Effect": "Allow", "Action": ["iam:PassRole"], "Resource": role, "Condition": condition}
        )
    return policy


def cost_history(
    target: Target = DEFAULT_TARGET, console: Console = UNATTENDED, offline: bool = False
) -> "History":
    """List the clusters that this machine has removed or still has, and those in the target's `store`."""
    from ec2ddp.clusters import history  # `cost` alone need not load what reaches hosts.

    return history.read_all(target, console, offline)
