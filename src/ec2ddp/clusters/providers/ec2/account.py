"""`account init` and `account remove`: a bucket, the role of its nodes, and the supervisor's role."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from ec2ddp.clusters.providers.ec2.aws import DENIED, Aws, code, explain, explained
from ec2ddp.clusters.providers.ec2.roles import (
    NO_BUCKET,
    Grant,
    Role,
    Step,
    is_ready,
    is_tagged,
    look,
    policy,
    spot_steps,
    supervisor_removal,
    supervisor_steps,
    tagging,
)
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError, SettingError

POLICY_NAME = "store"
# Long enough for a slow upload. Parts that are left behind bill, and no listing of objects shows them.
ABORT_DAYS = 3
_ABORT_RULE = {
    "ID": "ec2ddp-abort-unfinished-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": ABORT_DAYS},
}
_PRIVATE = dict.fromkeys(
    ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"), True
)
OBJECT_ACTIONS = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
_RESERVED = r"(xn--|sthree-|amzn-s3-demo-).*|.*(-s3alias|--ol-s3|\.mrap|--x-s3|--table-s3)"


@dataclass(frozen=True)
class AccountChange:
    """What `account init` or `account remove` did, or in a dry run would do."""

    bucket: str
    # The bucket's, which for one that existed may not be the region that was asked for.
    region: str
    # The value for `up --store`.
    store: str
    instance_profile: str
    # False for a bucket that ec2ddp did not make, and so never changes or deletes.
    manages_bucket: bool
    changes: list[str]
    dry_run: bool


def node_profile(bucket: str) -> str:
    """Return the name of the role, and of the instance profile, with which nodes reach a bucket."""
    return f"ec2ddp-store-{hashlib.sha256(bucket.encode()).hexdigest()[:8]}"


def check_bucket_name(name: str) -> None:
    if "/" in name:
        bare = name.removeprefix("s3://").partition("/")[0] or "my-bucket"
        raise SettingError("bucket", f"give the bucket's name alone, such as {bare}, and not {name}.")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name) or ".." in name:
        raise SettingError(
            "bucket",
            f"{name!r} cannot name a bucket. Use 3 to 63 lower-case letters, digits, hyphens and single "
            "dots, and start and end with a letter or a digit.",
        )
    if re.fullmatch(rf"\d+(\.\d+){{3}}|{_RESERVED}", name):
        raise SettingError("bucket", f"S3 reserves names of the form of {name!r}. Choose another.")


@explained()
def require_store(aws: Aws, bucket: str, own_profile: bool, console: Console) -> str:
    """Return the bucket's region if nodes can use it. With `own_profile`, any account may own it."""
    advice = f"`ec2ddp account init --bucket {bucket}`"
    region = _region_of(aws, bucket, any_owner=own_profile)
    if not region:
        raise Ec2ddpError(f"There is no bucket {bucket}. Check the name, or make it with {advice}.")
    if not own_profile and not is_ready(aws, node_profile(bucket)):
        raise Ec2ddpError(
            f"Nodes have no instance profile with which to reach the bucket {bucket}. "
            f"Make it with {advice}, or give your own with --instance-profile."
        )
    if region != aws.region:
        console.warn(
            f"the bucket {bucket} is in {region}, and the cluster in {aws.region}. "
            "Transfers between regions are slower, and AWS charges for each GB."
        )
    return region


def init(
    aws: Aws, bucket: str | None, tags: Mapping[str, str], console: Console, dry_run: bool
) -> AccountChange:
    """Make what is missing of the bucket and the roles, so that a repeat completes an interrupted call."""
    with _explained():
        found = _BucketSetup(aws, bucket)
        steps = _bucket_steps(found, tags) + _role_steps(found, tags)
        steps += supervisor_steps(aws, found.role.name, tags) + spot_steps(aws)
        if not found.manages_bucket:
            console.say(f"The bucket {found.bucket} exists, and is used as it is.")
        if found.region != aws.region:
            console.warn(f"the bucket {found.bucket} is in {found.region}, and not in {aws.region}.")
        return _carry_out(found, steps, console, dry_run, making=True)


def remove(aws: Aws, bucket: str | None, console: Console, dry_run: bool) -> AccountChange:
    with _explained():
        found = _BucketSetup(aws, bucket)
        regions = (aws.region, found.region)
        own = found.role.steps_to_remove([POLICY_NAME], regions)
        # The right to pass a role goes before the role, whose name could be used again.
        steps = supervisor_removal(aws, found.role.name, regions) + own
        # The role goes first: it must not outlast its bucket, whose name anybody may then take.
        if found.exists and found.manages_bucket:
            _require_empty(found)
            steps.append(
                Step(f"Delete the bucket {found.bucket}", found.s3.delete_bucket, found.at, NO_BUCKET)
            )
        elif found.exists:
            console.say(f"The bucket {found.bucket} was not made by ec2ddp, and stays.")
        return _carry_out(found, steps, console, dry_run, making=False)


class _BucketSetup:
    """What the account has for one bucket."""

    def __init__(self, aws: Aws, bucket: str | None) -> None:
        self.account = aws.caller[0]
        self.bucket = bucket or f"ec2ddp-{self.account}-{aws.region}"
        region = _region_of(aws, self.bucket)
        self.exists, self.region = bool(region), region or aws.region
        self.s3 = aws.client("s3", self.region)
        self.at = {"Bucket": self.bucket, "ExpectedBucketOwner": self.account}
        tags = self.setting(self.s3.get_bucket_tagging, "NoSuchTagSet").get("TagSet", [])
        self.manages_bucket = not self.exists or is_tagged(tags)
        self.role = Role(aws, node_profile(self.bucket))

    def setting(self, call: Callable[..., Any], absent: str) -> dict[str, Any]:
        return look(call, absent, **self.at) if self.exists else {}


def _bucket_steps(found: _BucketSetup, tags: Mapping[str, str]) -> list[Step]:
    if not found.manages_bucket:
        return []
    s3, steps = found.s3, []
    if not found.exists:
        # Tagged in the same call: after a kill, a bucket without the tag would pass for the user's own.
        settings: dict[str, Any] = {"Tags": tagging(found.bucket, tags)}
        if found.region != "us-east-1":  # S3 refuses to be told its default.
            settings["LocationConstraint"] = found.region
        request = {"Bucket": found.bucket, "CreateBucketConfiguration": settings}
        text = f"Make the bucket {found.bucket} in {found.region}"
        steps.append(Step(text, s3.create_bucket, request, "BucketAlreadyOwnedByYou"))
    blocks = found.setting(s3.get_public_access_block, "NoSuchPublicAccessBlockConfiguration")
    if blocks.get("PublicAccessBlockConfiguration") != _PRIVATE:
        request = found.at | {"PublicAccessBlockConfiguration": _PRIVATE}
        steps.append(Step("Block all public access to the bucket", s3.put_public_access_block, request))
    lifecycle = found.setting(s3.get_bucket_lifecycle_configuration, "NoSuchLifecycleConfiguration")
    rules = lifecycle.get("Rules", [])
    if not any("AbortIncompleteMultipartUpload" in rule for rule in rules):
        # The call replaces all rules, so those that the user has added go with it.
        request = found.at | {"LifecycleConfiguration": {"Rules": [*rules, _ABORT_RULE]}}
        text = f"Have the bucket discard unfinished uploads after {ABORT_DAYS} days"
        steps.append(Step(text, s3.put_bucket_lifecycle_configuration, request))
    return steps


def _role_steps(found: _BucketSetup, tags: Mapping[str, str]) -> list[Step]:
    arn = f"arn:{found.s3.meta.partition}:s3:::{found.bucket}"
    document = policy(
        {"Action": ["s3:ListBucket"], "Resource": arn}, {"Action": OBJECT_ACTIONS, "Resource": f"{arn}/*"}
    )
    grant = Grant(POLICY_NAME, f"list, read, write and delete the objects of {found.bucket}", document)
    return found.role.steps_to_make(
        found.bucket, f"Lets ec2ddp's nodes use the bucket {found.bucket}", [grant], tags
    )


def _require_empty(found: _BucketSetup) -> None:
    # Versions, because S3 also refuses to delete a bucket that holds only old ones.
    listing = found.s3.list_object_versions(**found.at, MaxKeys=1)
    if entries := listing.get("Versions", []) + listing.get("DeleteMarkers", []):
        url = f"s3://{found.bucket}"
        versioned = entries[0].get("VersionId", "null") != "null"
        if versioned:
            how = "in the S3 console, as it keeps old versions"
        else:
            how = f"with `aws s3 rm --recursive {url}`"
        raise Ec2ddpError(
            f"Nothing was changed, because the bucket {found.bucket} holds objects, such as "
            f"{entries[0]['Key']}.\nCopy what you want to keep with `aws s3 sync {url} FOLDER`, empty the "
            f"bucket {how}, and repeat the command."
        )


def _carry_out(
    found: _BucketSetup, steps: list[Step], console: Console, dry_run: bool, making: bool
) -> AccountChange:
    changes = [step.text for step in steps]
    if steps:
        console.say("\n  ".join([f"In the AWS account {found.account}:", *changes]))
    if steps and not dry_run:
        console.confirm("Go ahead?")
        for step in steps:
            step.take(making)
    store = f"s3://{found.bucket}"
    return AccountChange(
        found.bucket, found.region, store, found.role.name, found.manages_bucket, changes, dry_run
    )


def _region_of(aws: Aws, bucket: str, any_owner: bool = False) -> str | None:
    """Return the bucket's region, or None if there is no such bucket."""
    owner = {} if any_owner else {"ExpectedBucketOwner": aws.caller[0]}
    try:
        reply = aws.client("s3").head_bucket(Bucket=bucket, **owner)
    except ClientError as error:
        # The reply to a HEAD has no body, so its status is all that S3 tells.
        if code(error) in ("404", NO_BUCKET):
            return None
        if code(error) != "403":
            raise
        raise Ec2ddpError(
            f"The bucket {bucket} belongs to another AWS account, or you are not permitted to list it. All "
            f"accounts share one set of names, so choose another. If it is yours, `ec2ddp iam-policy "
            f"--bucket {bucket}` prints the policy to ask your administrator for."
        ) from error
    return str(reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", aws.region))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    with explained():
        try:
            yield
        except ClientError as error:
            if code(error) == "BucketAlreadyExists":
                raise Ec2ddpError(
                    "Another AWS account has a bucket of that name. Choose another with --bucket."
                ) from error
            if code(error) not in DENIED:
                raise
            advice = "`ec2ddp iam-policy --account` prints what this command needs in addition."
            raise Ec2ddpError(f"{explain(error)}\n{advice}") from error
