"""Finds AWS credentials. Assumed roles are shared with the AWS CLI, so one MFA code lasts for hours."""

from __future__ import annotations

import getpass
import os
from typing import Any

from ec2ddp.errors import Ec2ddpError


def session_for(profile: str | None, **settings: object) -> Any:
    import botocore.session
    import botocore.utils

    session = botocore.session.Session(profile=profile)
    for name, value in settings.items():
        session.set_config_variable(name, value)
    roles = session.get_component("credential_provider").get_provider("assume-role")
    roles.cache = botocore.utils.JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))
    roles._prompter = _ask_for_code
    return session


def _ask_for_code(prompt: str) -> str:
    try:
        return getpass.getpass(prompt)
    except EOFError:
        raise Ec2ddpError(
            "Your AWS profile needs an MFA code, and there is no terminal. Run `ec2ddp ls` in one first."
        ) from None


def has_aws_credentials(profile: str | None) -> bool:
    """Say whether credentials are set up. Broken ones count, so that the call that uses them says why."""
    import botocore.exceptions
    import botocore.session

    try:
        return botocore.session.Session(profile=profile).get_credentials() is not None
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return True
