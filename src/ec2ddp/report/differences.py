"""Finds the settings in which runs differ."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_FLAG = re.compile(r"--?([A-Za-z][^=]*)(?:=(.*))?", re.DOTALL)
# As Hydra takes them.
_ASSIGNMENT = re.compile(r"[+~]*([A-Za-z][\w./@-]*)=(.*)", re.DOTALL)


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
    job = record["job"] if isinstance(record.get("job"), dict) else {}
    env = job["env"] if isinstance(job.get("env"), dict) else {}
    own = {
        "script": record.get("name"),
        "command": None if params else job.get("command"),
        "nodes": record.get("nodes"),
        "commit": record.get("commit") and str(record["commit"])[:8] + ("+" if record.get("dirty") else ""),
    }
    # A report is sent to others, so what is named like a credential stays out of it.
    given = {key: value for key, value in {**_named(args), **env}.items() if not _is_secret(key)}
    return {**params, **{key: str(one) for key, one in (own | given).items() if one is not None}, **params}


def _is_secret(key: str) -> bool:
    return any(word in ("TOKEN", "SECRET", "PASSWORD", "KEY") for word in re.split(r"[\W_]", key.upper()))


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
