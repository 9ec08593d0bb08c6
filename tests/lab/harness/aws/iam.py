"""IAM and STS, which moto keeps, and the credentials of instances."""

import json
from urllib.parse import urlencode

from botocore.parsers import create_parser
from moto.iam.models import AWSManagedPolicy, iam_backends
from moto.sts.models import sts_backends

from tests.lab.harness.aws import backend
from tests.lab.harness.aws.wire import ACCOUNT_ID, AwsError

VERSIONS = {"iam": "2010-05-08", "sts": "2011-06-15"}
AWS_POLICIES = "arn:aws:iam::aws:policy/"
SESSION_SECONDS = 6 * 3600
# {access key: the ARN of the instance that it was issued to}. A key from AssumeRole is not in it.
source_instances = {}


def _iam():
    return iam_backends[ACCOUNT_ID]["aws"]


def _sts():
    return sts_backends[ACCOUNT_ID]["aws"]


def reset():
    iam_backends.reset()
    sts_backends.reset()
    source_instances.clear()


def answer(call):
    # moto is slow to load AWS's own policies, so each is made, empty, when it is first named.
    if (arn := call.params.get("PolicyArn", "")).startswith(AWS_POLICIES):
        policy = AWSManagedPolicy(arn.removeprefix(AWS_POLICIES), ACCOUNT_ID, "aws")
        _iam().managed_policies.setdefault(arn, policy)
    if call.action == "RemoveRoleFromInstanceProfile":  # moto crashes if the role is not in it
        profile = _iam().instance_profiles.get(call.params["InstanceProfileName"])
        if profile and call.params["RoleName"] not in [role.name for role in profile.roles]:
            raise AwsError("NoSuchEntity", "The role is not in the instance profile.", 404)
    if call.action == "CreateServiceLinkedRole":  # moto gives spot's another name
        path = f"/aws-service-role/{call.params['AWSServiceName']}/"
        if any(role.path == path for role in _iam().roles.values()):
            raise AwsError("InvalidInput", "Service role name has been taken in this account.")
        _iam().create_role("AWSServiceRoleForEC2Spot", "{}", path, None, "", [], None)
        return "<Response><CreateServiceLinkedRoleResult/></Response>"
    fields = call.params | {"Action": call.action, "Version": VERSIONS[call.service]}
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    headers["Authorization"] = f"AWS4-HMAC-SHA256 Credential={call.user}/0/{call.region}/{call.service}/"
    response = backend.send(call.service, "POST", "/", headers, urlencode(fields))
    if response.status_code >= 300:
        raw = {"status_code": response.status_code, "headers": {}, "body": response.data}
        error = create_parser("query").parse(raw, None)["Error"]
        raise AwsError(error["Code"], error["Message"], response.status_code)
    return response.text


def inventory():
    roles = {
        role.arn: {
            "RoleName": role.name,
            "Trust": role.assume_role_policy_document,
            "Inline": dict(role.policies),
            "Policies": list(role.managed_policies),
        }
        for role in _iam().roles.values()
        if "/aws-service-role/" not in role.arn
    }
    return roles | {
        profile.arn: {"InstanceProfileName": profile.name, "Roles": [role.arn for role in profile.roles]}
        for profile in _iam().instance_profiles.values()
    }


def roles_passed_by(profile_name):
    """The ARNs of the roles that a launch with this profile passes to EC2."""
    profile = _iam().instance_profiles.get(profile_name)
    return [role.arn for role in profile.roles] if profile else []


def role_in(profile_arn):
    """The name of the profile's role, if there is one that EC2 may assume."""
    profile = _iam().instance_profiles.get(profile_arn.rpartition("/")[2])
    roles = profile.roles if profile else []
    return next((r.name for r in roles if "ec2.amazonaws.com" in r.assume_role_policy_document), None)


def credentials(role, instance_arn):
    """New temporary credentials, as the metadata service words them."""
    arn, instance_id = _iam().get_role(role).arn, instance_arn.rpartition("/")[2]
    session = _sts().assume_role("us-east-1", instance_id, arn, None, SESSION_SECONDS, None)
    source_instances[session.access_key_id] = instance_arn
    return {
        "Code": "Success",
        "Type": "AWS-HMAC",
        "AccessKeyId": session.access_key_id,
        "SecretAccessKey": session.secret_access_key,
        "Token": session.session_token,
        "Expiration": f"{session.expiration:%Y-%m-%dT%H:%M:%SZ}",
    }


def role_of(access_key):
    """The name of the role that a key was issued for, or None for a user's key."""
    session = _sts().get_assumed_role_from_access_key(access_key)
    return session and session.role_arn.rpartition("/")[2]


def token_of(access_key):
    return _sts().get_assumed_role_from_access_key(access_key).session_token


def has_aws_policy(role_name):
    arns = [arn for r in _iam().roles.values() if r.name == role_name for arn in r.managed_policies]
    return any(arn.startswith(AWS_POLICIES) for arn in arns)


def inline_statements(role_name):
    texts = [text for r in _iam().roles.values() if r.name == role_name for text in r.policies.values()]
    groups = [json.loads(text)["Statement"] for text in texts]
    return [statement for group in groups for statement in (group if isinstance(group, list) else [group])]
