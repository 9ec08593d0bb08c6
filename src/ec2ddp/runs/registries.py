"""Finds this machine's login for an image's registry, which nodes get as a secret."""

import base64
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from ec2ddp.core.files.documents import Document, read_cache
from ec2ddp.core.store.aws_session import session_for

HELPER_WAIT_S = 60
_DOCKER_HUB = "https://index.docker.io/v1/"
_ECR = re.compile(r"\d{12}\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.amazonaws\.com(\.cn)?")


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    is_host = slash and (first == "localhost" or re.search(r"[.:]", first)) and first != "docker.io"
    return first if is_host else _DOCKER_HUB


def login_for(image: str, profile: str | None) -> str | None:
    """Returns the login as Docker's credential helpers print it, or None, as for a public image."""
    registry = registry_of(image)
    ecr = _ECR.fullmatch(registry)
    pair = (ecr and _from_ecr(ecr[1], profile)) or _from_docker(registry)
    return json.dumps({"ServerURL": registry, "Username": pair[0], "Secret": pair[1]}) if pair else None


def _decoded(token: str) -> tuple[str, str]:
    user, _, password = base64.b64decode(token).decode().partition(":")
    return user, password


def _from_ecr(region: str, profile: str | None) -> tuple[str, str] | None:
    import botocore.exceptions

    with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        ecr: Any = session_for(profile).create_client("ecr", region)
        reply = ecr.get_authorization_token()
        return _decoded(reply["authorizationData"][0]["authorizationToken"])
    return None


def _from_docker(registry: str) -> tuple[str, str] | None:
    """Reads what `docker login` has left: in its config file, or with the helper that the file names."""
    config = (
        read_cache(Path(os.environ.get("DOCKER_CONFIG", "~/.docker"), "config.json").expanduser(), Document)
        or {}
    )
    with contextlib.suppress(OSError, ValueError, LookupError, AttributeError, subprocess.SubprocessError):
        if helper := config.get("credHelpers", {}).get(registry) or config.get("credsStore"):
            argv = [f"docker-credential-{helper}", "get"]
            said = subprocess.run(argv, input=registry, capture_output=True, text=True, timeout=HELPER_WAIT_S)
            return (found := json.loads(said.stdout))["Username"], found["Secret"]
        auths = config["auths"]
        return _decoded((auths.get(registry) or auths[f"https://{registry}"])["auth"])
    return None
