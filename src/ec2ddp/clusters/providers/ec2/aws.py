"""Clients for one account and region, who the caller is, and AWS's errors in plain words."""

from __future__ import annotations

import contextlib
import copy
import functools
import getpass
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import boto3
import botocore.exceptions as failures
from botocore.config import Config

from ec2ddp.core.store.aws_session import session_for
from ec2ddp.errors import Ec2ddpError, TryLaterError, UsageError

if TYPE_CHECKING:
    from types_boto3_ec2 import EC2Client

# A resource that was just made may be unknown to the next call for a while.
CONSISTENCY_WAIT_S = 120
DENIAL_WAIT_S = 7
NOT_YET_KNOWN = (
    "InvalidInstanceID.NotFound",
    "InvalidGroup.NotFound",
    "InvalidSecurityGroupID.NotFound",
    "InvalidKeyPair.NotFound",
    "InvalidPlacementGroup.Unknown",
    "InvalidAllocationID.NotFound",
    "InvalidElasticIpID.NotFound",
    "InvalidNetworkInterfaceID.NotFound",
)
DENIED = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException")
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "RequestExpired")
_REJECTED = ("AuthFailure", "InvalidClientTokenId", "SignatureDoesNotMatch", "UnrecognizedClientException")
_LOG_IN = "Log in again (`aws sso login`), or export fresh keys, and repeat the command."

# AWS has no codes for these, so its wording picks the advice. Nothing else depends on it.
_ADVICE = {
    "service control policy": "Your organisation forbids it, and no IAM policy helps. If it demands tags, "
    "give them with --tag. Otherwise ask its administrator.",
    "Free Tier": "An account on the free plan cannot launch this type. Upgrade the plan under Billing.",
}
_PATIENT = Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard", "total_max_attempts": 8})
# For what has a fallback, and so must not hold a command up.
_BRIEF = Config(connect_timeout=2, read_timeout=10, retries={"mode": "standard", "total_max_attempts": 1})

Result = TypeVar("Result")


class Aws:
    def __init__(
        self,
        region: str | None,
        profile: str | None,
        fallback_region: str | None = None,
        patient: bool = True,
    ) -> None:
        with explained():
            self._session = boto3.Session(botocore_session=session_for(profile))
            chosen = region or os.environ.get("AWS_REGION") or self._session.region_name or fallback_region
        if not chosen:
            raise UsageError(
                "No AWS region is set. Give --region, put `region:` in ec2ddp.yaml, or run `aws configure`."
            )
        self.region: str = chosen
        self.profile = profile
        self._config = _PATIENT if patient else _BRIEF
        self._clients: dict[tuple[str, str, Config], Any] = {}
        self._lock = threading.Lock()

    def client(self, service: str, region: str | None = None, config: Config | None = None) -> Any:
        config = config or self._config
        key = (service, region or self.region, config)
        with self._lock:  # A boto3 session is not made for threads, though its clients are.
            if key not in self._clients:
                self._clients[key] = self._session.client(service, key[1], config=config)  # type: ignore[call-overload]
            return self._clients[key]

    def in_region(self, region: str) -> Aws:
        """Return a copy for another region, which shares this one's credentials and loaded models."""
        other = copy.copy(self)
        other.region = region
        return other

    def optional(self, service: str, region: str | None = None) -> Any:
        return self.client(service, region, _BRIEF)

    @property
    def ec2(self) -> EC2Client:
        client: EC2Client = self.client("ec2")
        return client

    @functools.cached_property
    def caller(self) -> tuple[str, str]:
        """The account, and the owner that this person's clusters are filed under."""
        identity = self.client("sts").get_caller_identity()
        return identity["Account"], owner_of(identity["Arn"], _login())

    def listed(self, operation: str, key: str, region: str | None = None, **arguments: Any) -> list[Any]:
        """Return the items on every page of a Describe call."""
        client = self.client("ec2", region)
        if not client.can_paginate(operation):
            return list(getattr(client, operation)(**arguments)[key])
        return [item for page in client.get_paginator(operation).paginate(**arguments) for item in page[key]]


def filters(**wanted: str | Collection[str]) -> list[dict[str, Any]]:
    return [
        {"Name": name.replace("_", "-"), "Values": [values] if isinstance(values, str) else list(values)}
        for name, values in wanted.items()
    ]


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def owner_of(arn: str, login: str) -> str:
    """Name the owner of a caller's clusters. The login name tells apart people who share a key or role."""
    kind, *path = arn.rpartition(":")[2].split("/")
    # A role's session name is new each time, unless single sign-on has put the person's name there.
    is_role = kind == "assumed-role" and not path[0].startswith("AWSReservedSSO_") and "@" not in path[-1]
    principal = path[0] if is_role else (path or [kind])[-1]
    return re.sub(r"[^\w+=,.@/-]", "_", f"{principal}/{login}", flags=re.ASCII)[:200]


def code(error: BaseException) -> str | None:
    return error.response.get("Error", {}).get("Code") if isinstance(error, failures.ClientError) else None


@contextlib.contextmanager
def tolerating(*codes: str) -> Iterator[None]:
    try:
        yield
    except failures.ClientError as error:
        if code(error) not in codes:
            raise


def eventually(call: Callable[[], Result], also: Callable[[Exception], bool] = lambda _: False) -> Result:
    """Repeat a call for as long as AWS denies knowing what it has just made."""
    started, pause_s = time.monotonic(), 0.25
    while True:
        try:
            return call()
        except Exception as error:
            # A policy that goes by tags denies a call on a resource whose tags it cannot see yet.
            patience_s = DENIAL_WAIT_S if code(error) in DENIED else 0
            patience_s = CONSISTENCY_WAIT_S if code(error) in NOT_YET_KNOWN or also(error) else patience_s
            if time.monotonic() - started >= patience_s:
                raise
        time.sleep(pause_s)
        pause_s = min(5, pause_s * 2)


def once_visible(look: Callable[[], Result | None], what: str) -> Result:
    """Repeat a search that must find something, because AWS has said that it exists."""
    deadline = time.monotonic() + CONSISTENCY_WAIT_S
    while not (found := look()):
        if time.monotonic() > deadline:
            raise Ec2ddpError(
                f"AWS says that {what} exists, but does not list it as this cluster's. Use another --name."
            )
        time.sleep(0.5)
    return found


def explain(error: failures.ClientError | failures.BotoCoreError) -> Ec2ddpError:
    if isinstance(error, failures.NoCredentialsError):
        return Ec2ddpError(
            "No AWS credentials were found. Run `aws configure` or `aws sso login`, or give --profile. "
            "With no account, try `ec2ddp up --local`."
        )
    if isinstance(error, failures.ProfileNotFound):
        return UsageError(f"{error}. `aws configure list-profiles` shows the profiles.")
    if isinstance(error, failures.SSOError | failures.TokenRetrievalError) or code(error) in _EXPIRED:
        return Ec2ddpError(f"Your AWS credentials have expired. {_LOG_IN}")
    if isinstance(error, failures.ConnectionError | failures.HTTPClientError):
        return TryLaterError(f"AWS cannot be reached: {error} Check the network and the region's name.")
    if not isinstance(error, failures.ClientError):
        return Ec2ddpError(f"AWS is not set up correctly: {error}")
    said = error.response.get("Error", {}).get("Message", "").partition("Encoded authorization")[0].strip()
    advice = next((text for words, text in _ADVICE.items() if words in said), "")
    if code(error) in _REJECTED:
        return Ec2ddpError(f"AWS rejects your credentials, or the region is not enabled: {said} {_LOG_IN}")
    if code(error) in DENIED:
        advice = advice or "`ec2ddp iam-policy` prints the policy to ask your administrator for."
        return Ec2ddpError(f"You are not permitted to call {error.operation_name}: {said}\n{advice}")
    if code(error) in ("RequestLimitExceeded", "Throttling"):
        return TryLaterError(
            f"AWS keeps throttling {error.operation_name}. Wait a minute and repeat the command."
        )
    is_passing = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
    return (TryLaterError if is_passing else Ec2ddpError)(
        f"AWS refused {error.operation_name} with {code(error)}: {said}\n{advice}".strip()
    )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn AWS's errors into plain ones. It wraps everything that the rest of ec2ddp calls."""
    try:
        yield
    except (failures.ClientError, failures.BotoCoreError) as error:
        raise explain(error) from error
