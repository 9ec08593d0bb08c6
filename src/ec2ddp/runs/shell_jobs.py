"""Checks a job's shell text, and reads its launcher's config, before any node is asked."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ec2ddp.console import Console
from ec2ddp.core.files.text import read_text
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.settings.job import Job

MAX_BYTES = 1_000_000
_ALONE = {
    r"--standalone": "--standalone",
    r"--(rdzv[-_]endpoint|master[-_]addr)[=\s]+[\"']?(localhost|127\.)": "a rendezvous on localhost",
    r"MASTER_ADDR=[\"']?(localhost|127\.)": "a rendezvous on localhost",
    r"--nnodes[=\s]+[\"']?1\b(?!:)": "--nnodes 1",
    r"(?s)\baccelerate\s+launch\b(?!.*--machine[-_]rank)": "`accelerate launch` (see --launcher)",
    r"(?ms)^\s*deepspeed\s(?!.*--no_ssh)": "`deepspeed` (see --launcher)",
}
_ACCELERATE_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED", "MEGATRON_LM")
_ACCELERATE_FILES = ("accelerate_config.yaml", "accelerate.yaml", "default_config.yaml")


def shell_text(job: Job) -> str:
    """Returns the command, or the shell script's content, without comment lines."""
    text = job.command or (read_text(job.folder / str(job.script), MAX_BYTES) if job.is_shell else "")
    return re.sub(r"(?m)^\s*#.*", "", text)


def check_shell_scripts(job: Job, files: Iterable[str]) -> None:
    """Refuses a script that bash would misread, if the job's shell text names it, however indirectly."""
    pending = [job.command or "", *job.setup, str(job.script) if job.is_shell else ""]
    left = set(files) if any(pending) else set()
    while pending:
        text = pending.pop()
        words = set(re.findall(r"[^\s/'\";|&()<>=]+", text))
        for name in [name for name in left if name == text or os.path.basename(name) in words]:
            left.remove(name)
            if (job.folder / name).is_file() and (script := _as_script(job.folder, name)):
                pending.append(re.sub(r"(?m)^\s*#.*", "", script))


def _as_script(folder: Path, name: str) -> str | None:
    text = read_text(folder / name, MAX_BYTES)
    if not (name.lower().endswith((".sh", ".bash")) or re.match(r"#!.*\b(ba|da|z)?sh\b", text)):
        return None
    with (folder / name).open("rb") as file:  # bash takes it byte by byte.
        start = file.read(MAX_BYTES)
    if b"\r\n" in start or not text.startswith(start.partition(b"\n")[0].decode(errors="replace")):
        raise UsageError(
            f"{name} was saved for Windows, with CRLF or a byte order mark, which bash cannot read. "
            "Convert it with `dos2unix`."
        )
    return text


def warn_if_alone(job: Job, nodes: int, console: Console) -> None:
    text = shell_text(job) if nodes > 1 else ""
    if found := next((what for pattern, what in _ALONE.items() if re.search(pattern, text)), None):
        console.warn(
            f"{job.script or 'the command'} holds {found}, so each node would train alone, or wait for ever. "
            "A bare `torchrun` joins all nodes."
        )


def accelerate_file(job: Job) -> Path | None:
    """Finds accelerate's config: the one named, the project's, or the user's own on this machine."""
    if job.accelerate_config:
        return job.folder / os.path.expanduser(job.accelerate_config)
    cache = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    places = [
        *(job.folder / name for name in _ACCELERATE_FILES),
        Path(cache, "accelerate/default_config.yaml").expanduser(),
    ]
    return next(filter(Path.is_file, places), None) if job.launcher == "accelerate" else None


def accelerate_settings(job: Job) -> dict[str, Any]:
    if not (path := accelerate_file(job)):
        return {}
    import yaml

    try:
        text = read_text(path, MAX_BYTES)
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            raise ValueError("it has an alias")
        settings = json.loads(json.dumps(yaml.safe_load(text)))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise SettingError("accelerate_config", f"{path} cannot be read: {error}.") from None
    if not isinstance(settings, dict):
        raise SettingError(
            "accelerate_config", f"{path} is no accelerate config. `accelerate config` writes one."
        )
    # A section whose lines are all comments is null, and YAML reads a bare NO as false.
    settings = {key.lower(): value for key, value in settings.items() if value is not None}
    kind = str(settings.get("distributed_type") or "NO").upper()
    if kind not in _ACCELERATE_KINDS:
        raise SettingError(
            "accelerate_config",
            f"distributed_type in {path} is {kind}. Use one of {', '.join(_ACCELERATE_KINDS)}.",
        )
    if odd := [
        key for key in ("deepspeed_config", "fsdp_config") if not isinstance(settings.get(key, {}), dict)
    ]:
        raise SettingError("accelerate_config", f"{odd[0]} in {path} must be a section of settings.")
    return {**settings, "distributed_type": kind}
