"""A botocore session that shares assumed roles with the AWS CLI, so that one MFA code lasts for hours."""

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
