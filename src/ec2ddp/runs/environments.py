"""Chooses the file that describes a job's environment, and the tool that installs it."""

import contextlib
import glob
import hashlib
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ec2ddp import state
from ec2ddp.console import Console
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.text import read_text
from ec2ddp.core.run.job import OF_INSTALLERS
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.runs.shell_jobs import shell_text
from ec2ddp.settings.job import Job

MAX_FILE_BYTES = 50_000_000
MAX_GROUP_DEPTH = 20
UV_WAIT_S = 20
# Tools look for these without being told to, so it matters whether they are there.
_READ_UNASKED = (
    *("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "uv.toml", ".python-version", "poetry.lock"),
    *("pixi.toml", "pixi.lock", "pdm.lock", "Pipfile", "Pipfile.lock", "Makefile"),
)
# The lock files that only their own tools can install, and the flags for that.
_OTHER_LOCKS = {
    "poetry.lock": "--setup 'pip install poetry && poetry install'",
    "pdm.lock": "--setup 'pip install pdm && pdm sync'",
    "pixi.lock": "--setup 'pixi install --locked', and `pixi run` in a --command",
}


@dataclass(frozen=True)
class Environment:
    """The fields of `ResolvedJob` that say what is installed."""

    requirements_file: str | None = None
    install_options: tuple[str, ...] = ()
    is_uv_project: bool = False
    setup_digest: str | None = None


def choose(job: Job) -> Environment:
    if job.docker_image:
        return Environment()
    file = job.requirements_file
    is_free = not (file or job.no_setup or job.setup or job.python or job.activate or job.trainer)
    # A shell script that builds its own environment is left to it.
    if is_free and not re.search(r"\buv\s+(sync|venv)\b", shell_text(job)):
        file = _found(job)
    if not file or os.path.basename(file) not in ("uv.lock", "pyproject.toml"):
        if job.extra or job.group:
            raise SettingError(
                "extra" if job.extra else "group",
                f"it needs a uv.lock or a pyproject.toml, not {file or 'none'}. "
                "Name one with --requirements.",
            )
        return Environment(file, setup_digest=setup_digest(job, file))
    folder, is_lock = (job.folder / file).parent, os.path.basename(file) == "uv.lock"
    document, top = _pyproject(folder), _workspace(job, folder)
    # pip would take a name that uv finds in a folder or an index of its own from the public index.
    is_uv = is_lock or top != folder or "uv" in _table(document, "tool")
    options = _options(job, file, document, is_uv)
    if is_uv and not is_lock and (top / "uv.lock").is_file():
        options += ("--locked",)
    return Environment(file, options, is_uv, setup_digest(job, file, options))


def _uv(
    folder: Path, *args: str, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str] | None:
    """Asks this machine's uv, if it has one."""
    with contextlib.suppress(FileNotFoundError, subprocess.TimeoutExpired):
        argv = ["uv", *args, "--offline", "--no-python-downloads"]
        return subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=UV_WAIT_S)
    return None


def _workspace(job: Job, folder: Path) -> Path:
    """Returns the root of a project's uv workspace, and refuses one that would not be deployed whole."""
    is_nested = any((above / "pyproject.toml").is_file() for above in folder.parents)
    if not (is_nested and (asked := _uv(folder, "workspace", "dir")) and not asked.returncode):
        return folder
    if not (top := Path(asked.stdout.rstrip("\n")).resolve()).is_relative_to(job.folder):
        member = folder.relative_to(top)
        raise UsageError(
            f"{folder} is a member of the uv workspace in {top}, which has its lock and its other packages. "
            f"Run ec2ddp from there, with `--requirements {member}/pyproject.toml`."
        )
    return top


def announce(job: Job, chosen: Environment, console: Console) -> None:
    """Say what was chosen, and as early as can be that a lock file is stale."""
    if job.image and not job.docker_image:
        console.say(f"Not using {job.image}: an Apptainer image is for schedulers alone")
    if not (file := chosen.requirements_file) or job.trainer:
        return
    tool = "uv" if chosen.is_uv_project else "conda" if file.endswith((".yml", ".yaml")) else "pip"
    console.say(f"Environment: {file}, with {tool}")
    is_locked = os.path.basename(file) == "uv.lock" or "--locked" in chosen.install_options
    if is_locked and not (checked := state.home() / "checked-locks" / str(chosen.setup_digest)).exists():
        _check_lock((job.folder / file).parent, job, checked)


def _check_lock(folder: Path, job: Job, checked: Path) -> None:
    """Refuses a lock that is stale both with this machine's settings for uv and without, as on EC2."""
    bare = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    for env in (dict(os.environ), bare):
        asked = _uv(folder, "lock", "--check", env={**env, **job.env})
        if not asked or asked.returncode != 1:  # If uv cannot tell here, the nodes find it out.
            return write_text(checked, "") if asked and not asked.returncode else None
    raise SettingError("requirements", "uv.lock is out of date with its pyproject.toml. Run `uv lock`.")


def _found(job: Job) -> str | None:
    if not (job.folder / "pyproject.toml").is_file():
        return None
    if (job.folder / "uv.lock").is_file():
        return "uv.lock"
    for lock, flags in _OTHER_LOCKS.items():
        if (job.folder / lock).is_file():
            raise UsageError(
                f"Only its own tool can install {lock}. Add {flags}. "
                "`--requirements pyproject.toml` ignores the lock, and --no-setup installs nothing."
            )
    document = _pyproject(job.folder)
    project, tools = _table(document, "project"), _table(document, "tool")
    is_listed = project.get("dependencies") or "dependencies" in project.get("dynamic", ())
    is_managed = "dependencies" in _table(tools, "poetry") or "workspace" in _table(tools, "uv")
    return "pyproject.toml" if is_listed or is_managed or job.extra or job.group else None


def _pyproject(folder: Path) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(read_text(folder / "pyproject.toml", MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError("requirements", f"{folder / 'pyproject.toml'} cannot be read: {error}.") from None


def _table(document: dict[str, Any], key: str) -> dict[str, Any]:
    return table if isinstance(table := document.get(key), dict) else {}


def _options(job: Job, file: str, document: dict[str, Any], is_uv: bool) -> tuple[str, ...]:
    """Returns the options for `uv sync`, or else all that pip is to install."""
    project, groups = _table(document, "project"), _table(document, "dependency-groups")
    is_dynamic = "optional-dependencies" in project.get("dynamic", ())
    extras = [] if is_dynamic else _chosen("extra", job.extra, _table(project, "optional-dependencies"))
    grouped = _chosen("group", job.group, groups)
    if is_uv:
        return (*(f"--extra={name}" for name in job.extra), *(f"--group={name}" for name in job.group))
    listed = list(_expanded(grouped, groups, 0))
    # Otherwise it is no package, and pip could not build it.
    if "build-system" in document or project.get("dynamic"):
        suffix = f"[{','.join(job.extra)}]" if job.extra else ""
        return ("-e", f"./{os.path.dirname(file)}{suffix}", *listed)
    return tuple(map(str, [*project.get("dependencies", ()), *extras, *listed]))


def _chosen(key: str, names: Sequence[str], table: dict[str, Any]) -> list[Any]:
    def normal(name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower()

    known = {normal(name): items for name, items in table.items()}
    if unknown := [name for name in names if normal(name) not in known]:
        raise SettingError(
            key, f"pyproject.toml has no {key} {unknown[0]}. It has {', '.join(table) or 'none'}."
        )
    return [item for name in names for item in known[normal(name)]]


def _expanded(items: list[Any], groups: dict[str, Any], depth: int) -> Iterator[str]:
    if depth > MAX_GROUP_DEPTH:
        raise SettingError("group", f"groups include each other in a circle, or over {MAX_GROUP_DEPTH} deep.")
    for item in items:
        if isinstance(item, dict):
            yield from _expanded(
                _chosen("group", [str(item.get("include-group"))], groups), groups, depth + 1
            )
        else:
            yield str(item)


def setup_digest(job: Job, file: str | None, options: Sequence[str] = ()) -> str | None:
    """Hashes what a setup is told to do. Which files it then reads is seen on the node."""
    commands = () if job.no_setup else job.setup
    if not commands and not file:
        return None
    # The node does not see what is looked for and is not there.
    beside = (job.folder / (file or "-")).parent
    sought = {*_READ_UNASKED, *re.findall(r"(?<![\w.*?/-])[\w.*?-][\w.*?/-]{0,200}", " ".join(commands))}
    present = sorted(
        {name for top in {job.folder, beside} for one in sought for name in glob.glob(one, root_dir=top)}
    )
    settings = sorted(pair for pair in job.env.items() if pair[0].startswith(OF_INSTALLERS))
    digest = hashlib.sha256(repr((commands, file, options, present, settings)).encode())
    for path in filter(Path.is_file, [job.folder / file, beside / "pyproject.toml"] if file else []):
        with path.open("rb") as content:
            digest.update(content.read(MAX_FILE_BYTES))
    return digest.hexdigest()
