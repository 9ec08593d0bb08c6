"""The role with which a bastion replaces the nodes of its own cluster. An account has one."""

import json
from collections.abc import Iterable, Mapping

from ec2ddp import bundled
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.clusters.providers.ec2.roles import Grant, Role, Step, is_ready, policy
from ec2ddp.errors import Ec2ddpError

SUPERVISOR_PROFILE = "ec2ddp-supervisor"
# Holds the ARN of the cluster's bastion. The policy compares it with the ARN of the calling instance.
DOOR_TAG = "ec2ddp:door"
_RECOVER = "recover"
# One policy for each bucket, so their names also tell which buckets still need the role.
_PASS = "pass-"


@explained()
def require_supervisor(aws: Aws) -> None:
    if not is_ready(aws, SUPERVISOR_PROFILE):
        raise Ec2ddpError(
            f"The bastion needs the instance profile {SUPERVISOR_PROFILE} to replace lost nodes, and this "
            "account's is missing or holds no role. Make it with `ec2ddp account init`."
        )


def supervisor_steps(aws: Aws, node_role: str, tags: Mapping[str, str]) -> list[Step]:
    recover = json.loads(bundled.infra("iam-policy-supervisor.json").read_bytes())
    passing = {
        "Action": ["iam:PassRole"],
        "Resource": f"arn:{aws.client('iam').meta.partition}:iam::{aws.caller[0]}:role/{node_role}",
        "Condition": {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}},
    }
    grants = [
        Grant(_RECOVER, "launch, stop and terminate the instances of its bastion's cluster", recover),
        Grant(_PASS + node_role, f"give new nodes the role {node_role}", policy(passing)),
    ]
    description = "Lets an ec2ddp bastion replace the lost nodes of its own cluster"
    return Role(aws, SUPERVISOR_PROFILE).steps_to_make("supervisor", description, grants, tags)


def supervisor_removal(aws: Aws, node_role: str, regions: Iterable[str]) -> list[Step]:
    """List the steps that remove one bucket's policy, and with the last bucket the role."""
    role, own = Role(aws, SUPERVISOR_PROFILE), _PASS + node_role
    inline = role.inline_policies()
    if any(name.startswith(f"{_PASS}ec2ddp-store-") and name != own for name in inline):
        return [role.revoking(own)] if own in inline else []
    return role.steps_to_remove((_RECOVER, own), regions)
