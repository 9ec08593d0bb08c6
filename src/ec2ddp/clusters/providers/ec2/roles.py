"""The IAM roles of nodes and of the supervisor: what exists, and the steps that change that."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ec2ddp import bundled
from ec2ddp.clusters.providers.ec2.aws import Aws, code, eventually, explained, filters, tolerating
from ec2ddp.errors import Ec2ddpError

_NOT_TERMINATED = ("pending", "running", "stopping", "stopped", "shutting-down")
TAG = "ec2ddp:account"
NO_BUCKET, NO_ENTITY = "NoSuchBucket", "NoSuchEntity"
SUPERVISOR_PROFILE = "ec2ddp-supervisor"
# Holds the ARN of the cluster's bastion. The policy compares it with the ARN of the calling instance.
DOOR_TAG = "ec2ddp:door"
_RECOVER = "recover"
# One policy for each bucket, so their names also tell which buckets still need the role.
_PASS = "pass-"


@dataclass(frozen=True)
class Step:
    text: str
    call: Callable[..., object]
    arguments: dict[str, Any]
    # The error that means it is done already, as when botocore repeats a call whose reply was lost.
    done: str = ""

    def take(self, making: bool) -> None:
        def is_too_new(error: Exception) -> bool:
            return making and code(error) in (NO_BUCKET, NO_ENTITY)

        with tolerating(self.done):
            eventually(lambda: self.call(**self.arguments), is_too_new)


def look(call: Callable[..., Any], absent: str, **arguments: str) -> dict[str, Any]:
    with tolerating(absent):
        return dict(call(**arguments))
    return {}


def tagging(purpose: str, more: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in {TAG: purpose, **more}.items()]


def is_tagged(tags: list[dict[str, str]]) -> bool:
    return any(tag["Key"] == TAG for tag in tags)


@dataclass(frozen=True)
class Grant:
    """One inline policy. `text` completes "Let the role"."""

    name: str
    text: str
    document: dict[str, Any]


def policy(*statements: dict[str, Any]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow"} | each for each in statements]}


def is_ready(aws: Aws, name: str) -> bool:
    """Say whether a role and its profile are complete. The role is put into the profile last."""
    return bool(_profile(aws, name).get("Roles"))


class Role:
    """What the account has under one name. It refuses what ec2ddp did not make."""

    def __init__(self, aws: Aws, name: str) -> None:
        self.name, self._aws, self._iam = name, aws, aws.client("iam")
        self._as_role: dict[str, Any] = {"RoleName": name}
        self._as_profile: dict[str, Any] = {"InstanceProfileName": name}
        self._role = look(self._iam.get_role, NO_ENTITY, **self._as_role).get("Role", {})
        self._profile = _profile(aws, name)
        self._require_ours()

    def _require_ours(self) -> None:
        for kind, entity in {"role": self._role, "instance profile": self._profile}.items():
            if entity and not is_tagged(entity.get("Tags", [])):
                raise Ec2ddpError(
                    f"The {kind} {self.name} lacks the tag {TAG}, so ec2ddp did not make it and will not "
                    "change it. Delete it in IAM, and repeat the command."
                )
        held = [role["RoleName"] for role in self._profile.get("Roles", [])]
        if held and held != [self.name]:
            raise Ec2ddpError(
                f"The instance profile {self.name} holds the role {held[0]}, which ec2ddp did not put there. "
                "Take it out in IAM, and repeat the command."
            )

    def steps_to_make(
        self, purpose: str, description: str, grants: Sequence[Grant], more: Mapping[str, str]
    ) -> list[Step]:
        """List the steps that are still missing to make the role. `purpose` is the value of the tag."""
        iam, name, tags, steps = self._iam, self.name, {"Tags": tagging(purpose, more)}, []
        if not self._role:
            trust = policy({"Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"})
            settings = {"AssumeRolePolicyDocument": json.dumps(trust), "Description": description}
            text = f"Make the role {name}, which only EC2 can assume"
            steps.append(Step(text, iam.create_role, self._as_role | settings | tags, "EntityAlreadyExists"))
        steps += [self._granting(grant) for grant in grants if self._document(grant.name) != grant.document]
        if not self._profile:
            request, text = self._as_profile | tags, f"Make the instance profile {name}"
            steps.append(Step(text, iam.create_instance_profile, request, "EntityAlreadyExists"))
        if not self._profile.get("Roles"):
            request, text = self._as_role | self._as_profile, f"Put the role {name} in its instance profile"
            steps.append(Step(text, iam.add_role_to_instance_profile, request, "LimitExceeded"))
        return steps

    def steps_to_remove(self, own_policies: Collection[str], regions: Iterable[str]) -> list[Step]:
        """List the steps that remove the role, unless it is used in `regions` or has a foreign policy."""
        iam, name, inline, steps = self._iam, self.name, self.inline_policies(), []
        self._require_unused(regions)
        self._require_none_added([each for each in inline if each not in own_policies])
        if self._profile.get("Roles"):
            request = self._as_role | self._as_profile
            text = f"Take the role {name} out of its instance profile"
            steps.append(Step(text, iam.remove_role_from_instance_profile, request, NO_ENTITY))
        if self._profile:
            text = f"Delete the instance profile {name}"
            steps.append(Step(text, iam.delete_instance_profile, self._as_profile, NO_ENTITY))
        steps += map(self.revoking, inline)
        if self._role:
            steps.append(Step(f"Delete the role {name}", iam.delete_role, self._as_role, NO_ENTITY))
        return steps

    def inline_policies(self) -> list[str]:
        return self._listed("list_role_policies", "PolicyNames")

    def revoking(self, policy_name: str) -> Step:
        text = f"Delete the policy {policy_name} of the role {self.name}"
        return Step(
            text, self._iam.delete_role_policy, self._as_role | {"PolicyName": policy_name}, NO_ENTITY
        )

    def _granting(self, grant: Grant) -> Step:
        request = self._as_role | {"PolicyName": grant.name, "PolicyDocument": json.dumps(grant.document)}
        return Step(f"Let the role {self.name} {grant.text}", self._iam.put_role_policy, request)

    def _document(self, policy_name: str) -> object:
        names = self._as_role | {"PolicyName": policy_name}
        return self._role and look(self._iam.get_role_policy, NO_ENTITY, **names).get("PolicyDocument")

    def _listed(self, operation: str, key: str) -> list[Any]:
        pages = self._iam.get_paginator(operation).paginate(**self._as_role) if self._role else []
        return [item for page in pages for item in page[key]]

    def _require_none_added(self, inline: list[str]) -> None:
        attached = self._listed("list_attached_role_policies", "AttachedPolicies")
        if added := inline + [each["PolicyName"] for each in attached]:
            raise Ec2ddpError(
                f"Nothing was changed, because the role {self.name} has policies that ec2ddp did not give "
                f"it: {', '.join(added)}. Take them off it in IAM, and repeat the command."
            )

    def _require_unused(self, regions: Iterable[str]) -> None:
        if not self._profile:
            return
        wanted = filters(
            **{"iam-instance-profile.arn": self._profile["Arn"]}, instance_state_name=_NOT_TERMINATED
        )
        for region in dict.fromkeys(regions):
            reservations = self._aws.listed("describe_instances", "Reservations", region, Filters=wanted)
            if ids := [instance["InstanceId"] for each in reservations for instance in each["Instances"]]:
                shown = ", ".join(ids[:3]) + (f" and {len(ids) - 3} more" if ids[3:] else "")
                raise Ec2ddpError(
                    f"Nothing was changed, because the instance profile {self.name} is in use in {region}, "
                    f"by {shown}. `ec2ddp ls --region {region}` shows the clusters, and `ec2ddp down` "
                    "removes one."
                )


def _profile(aws: Aws, name: str) -> dict[str, Any]:
    reply = look(aws.client("iam").get_instance_profile, NO_ENTITY, InstanceProfileName=name)
    return dict(reply.get("InstanceProfile", {}))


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


def spot_steps(aws: Aws) -> list[Step]:
    """Make the role with which AWS serves spot requests. It is the account's, and is never removed."""
    iam, service = aws.client("iam"), {"AWSServiceName": "spot.amazonaws.com"}
    with tolerating("AccessDenied"):  # A launch that needs the role says how to make it.
        if not look(iam.get_role, NO_ENTITY, RoleName="AWSServiceRoleForEC2Spot"):
            return [Step("Make AWS's role for spot", iam.create_service_linked_role, service, "InvalidInput")]
    return []


def supervisor_removal(aws: Aws, node_role: str, regions: Iterable[str]) -> list[Step]:
    """List the steps that remove one bucket's policy, and with the last bucket the role."""
    role, own = Role(aws, SUPERVISOR_PROFILE), _PASS + node_role
    inline = role.inline_policies()
    if any(name.startswith(f"{_PASS}ec2ddp-store-") and name != own for name in inline):
        return [role.revoking(own)] if own in inline else []
    return role.steps_to_remove((_RECOVER, own), regions)
