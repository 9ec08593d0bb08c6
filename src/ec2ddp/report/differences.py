"""Finds the settings in which runs differ."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ec2ddp.core.run.variables import is_credential

_FLAG = re.compile(r"--?([A-Za-z][^=]*)(?:=(.*))?", re.DOTALL)
# As Hydra takes them.
_ASSIGNMENT = re.compile(r"[+~]*([A-Za-z][\w./@-]*)=(.*)", re.DOTALL)
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_CREDENTIAL = re.compile(r"passw|secret|apikey|credential|(?<![a-z])(token|key|auth)(?![a-z])", re.IGNORECASE)
# Before the name of a setting that is an environment variable.
VARIABLE = "$"


def _named(args: Sequence[str]) -> dict[str, str]:
    """Reads `--key value`, `--key=value` and `key=value`. Other words go under "args"."""
    found: dict[str, list[str]] = {}
    flag = None
    for word in args:
        is_awaited = flag is not None and not found[flag]
        if named := _FLAG.fullmatch(word) or (not is_awaited and _ASSIGNMENT.fullmatch(word)):
            found.setdefault(named[1], []).extend([] if named[2] is None else [named[2]])
            flag = named[1] if named[2] is None else None
        else:
            found.setdefault(flag or "args", []).append(word)
    return {key: " ".join(words) if words else "yes" for key, words in found.items()}


def settings_of(params: Mapping[str, str], args: Sequence[str], record: Mapping[str, Any]) -> dict[str, str]:
    """A report is sent to others, so what looks like a credential is left out."""
    job = record["job"] if isinstance(record.get("job"), dict) else {}
    env = job["env"] if isinstance(job.get("env"), dict) else {}
    own = {
        "script": record.get("name"),
        "nodes": record.get("nodes"),
        "commit": record.get("commit") and str(record["commit"])[:8] + ("+" if record.get("dirty") else ""),
    }
    words = [*_WORD.findall(str(job.get("command") or "")), *args]
    given = {key: value for key, value in _named(words).items() if not _CREDENTIAL.search(key)}
    given |= {f"{VARIABLE}{key}": value for key, value in env.items() if not is_credential(key)}
    found = {**params, **{key: str(one) for key, one in (own | given).items() if one is not None}, **params}
    return {key: re.sub(r"(?<=://)[^/\s]+@", "", value) for key, value in found.items()}


def differences(settings: Sequence[Mapping[str, str]], swept: set[str]) -> dict[str, list[str | None]]:
    """Each setting that is not the same for all, with every run's value."""
    keys = dict.fromkeys(key for one in settings for key in one)
    columns = {key: [one.get(key) for one in settings] for key in keys}
    # A value of a sweep that was put in `optim.lr={lr}` is there twice.
    twins = [columns[key] for key in swept if key in columns]
    return {
        key: values
        for key, values in columns.items()
        if len(set(values)) > 1 and (key in swept or values not in twins)
    }
