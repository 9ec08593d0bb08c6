"""Local nodes pass a command's variables on to its run. This says which of them are a part of the run."""

from __future__ import annotations

import re

# These belong to one terminal or login, and say nothing about the job.
_OF_SESSION = re.compile(
    r"_|SHLVL|(OLD)?PWD|LINES|COLUMNS|DISPLAY|WINDOWID|STY|(I?TERM|SSH_|TMUX|XDG_SESSION|DBUS_|VSCODE_|GPG_).*"
)
_CREDENTIAL = re.compile(r"TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|NOTIFY_URL", re.IGNORECASE)


def is_credential(name: str) -> bool:
    """Whether its name marks it as one, so that it is held in memory alone."""
    return bool(_CREDENTIAL.search(name.replace("TOKENIZER", ""))) and not _OF_SESSION.fullmatch(name)


def is_fixed(name: str) -> bool:
    return not (_OF_SESSION.fullmatch(name) or is_credential(name))
