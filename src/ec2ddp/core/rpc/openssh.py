"""The one place where OpenSSH's command lines are put together."""

from __future__ import annotations

import re
from typing import Mapping, Sequence

CONNECT_WAIT_S, ALIVE_EVERY_S = 15, 15
# People's configs hold these for their own logins, and each would spoil a program's.
_PLAIN = {
    "RequestTTY": "no",
    "RemoteCommand": "none",
    "ClearAllForwardings": "yes",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
}
WAITS = {"ConnectTimeout": CONNECT_WAIT_S, "ServerAliveInterval": ALIVE_EVERY_S}


def command(
    destination: str,
    remote: Sequence[str],
    options: Mapping[str, object] | None = None,
    config: str | None = None,
) -> list[str]:
    """The ssh command that runs `remote` on a `user@host:port`, by default with no prompt."""
    chosen = {**_PLAIN, **WAITS, "BatchMode": "yes", **(options or {})}
    flags = [f"-o{name}={value}" for name, value in chosen.items()]
    return as_typed(destination, flags, [for_any_shell(remote)] if remote else [], config)


def as_typed(
    destination: str, flags: Sequence[str], remote: Sequence[str], config: str | None = None
) -> list[str]:
    """The ssh command for a person's own login, to which their config applies as it is."""
    host, _, port = destination.partition(":")
    options = [*(["-F", config] if config else []), *flags, *(["-p", port] if port else [])]
    if remote and "-oRemoteCommand=none" not in flags:  # ssh refuses a command beside the config's own.
        options.append("-oRemoteCommand=none")
    return ["ssh", *options, host, *remote]


def for_any_shell(argv: Sequence[str]) -> str:
    """Text that sh, zsh, tcsh and fish read alike, provided that it has no line break.

    Within single quotes, fish still acts on a backslash, and tcsh on an exclamation mark.
    """

    def quote(word: str) -> str:
        if re.fullmatch(r"[\w./+-]+", word, re.ASCII):
            return word
        return "'" + re.sub(r"['\\!]", r"'\\\g<0>'", word) + "'"

    return " ".join(map(quote, argv))


def bash(script: str) -> list[str]:
    """Words without a line break that run a script."""
    escaped = script.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
    return ["bash", "-c", f"eval $'{escaped}'"]


def path_value(path: object) -> str:
    """A path as the value of an option, where spaces divide and % begins a token."""
    return '"' + str(path).replace("%", "%%").replace('"', '\\"') + '"'
