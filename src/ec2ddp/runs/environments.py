"""Chooses the file that describes a job's environment, and tells when setup must run again."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ec2ddp import state
from ec2ddp.console import Console
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.text import read_text
from ec2ddp.errors import SettingError
from ec2ddp.runs.project import scan
from ec2ddp.runs.shell_jobs import shell_text
from ec2ddp.settings.job import Job

MAX_FILE_BYTES = 50_000_000
MAX_GROUP_DEPTH = 20
LOCK_CHECK_WAIT_S = 20
# Tools read these without being told to.
_READ_UNASKED = (
    *("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "uv.toml", ".python-version", "poetry.lock"),
    *("pixi.toml", "pixi.lock", "pdm.lock", "Pipfile", "Pipfile.lock", "Makefile"),
)
# What installing a package of the project's own compiles, even where that is editable.
_NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".rs")
_INCLUDE = re.compile(
    r"^\s*(?:-[rc]\s*|--(?:requirement|constraint)[=\s]+)(.+?)(?:\s+#.*)?\s*$", re.MULTILINE
)


@dataclass(frozen=True)
class Environment:
    """The fields of `ResolvedJob` that say what is installed."""

    requirements_file: str | None = None
    install_options: tuple[str, ...] = ()
    is_setup_optional: bool = False
    setup_digest: str | None = None


def choose(job: Job) -> Environment:
    """Chooses what to install. A uv.lock or pyproject.toml that was not asked for is allowed to fail."""
    if job.docker_image:
        return Environment()
    named = job.requirements_file
    is_free = not (named or job.no_setup or job.setup or job.python or job.activate or job.trainer)
    # A shell script that builds its own environment is left to it.
    file = named or (
        _found(job) if is_free and not re.search(r"\buv\s+(sync|venv)\b", shell_text(job)) else None
    )
    kind, is_optional = os.path.basename(file or ""), bool(file) and not (named or job.extra or job.group)
    if (job.extra or job.group) and kind not in ("uv.lock", "pyproject.toml"):
        raise SettingError(
            "extra" if job.extra else "group",
            f"it needs a uv.lock or a pyproject.toml, not {file or 'none'}. Name one with --requirements.",
        )
    options = _options(job, file) if file and kind in ("uv.lock", "pyproject.toml") else ()
    digest = setup_digest(job, file, (*options, "optional") if is_optional else options)
    return Environment(file, options, is_optional, digest)


def announce(job: Job, chosen: Environment, console: Console) -> None:
    """Say what was chosen, and as early as can be that a lock file is stale."""
    if job.image and not job.docker_image:
        console.say(f"Not using {job.image}: an Apptainer image is for schedulers alone")
    if not (file := chosen.requirements_file) or job.trainer:
        return
    tool = {"uv.lock": "uv", "environment.yml": "conda", "environment.yaml": "conda"}.get(
        os.path.basename(file), "pip"
    )
    console.say(f"Environment: {file}, with {tool}")
    if tool == "uv" and _is_stale(job.folder / file, str(chosen.setup_digest)):
        problem = f"{file} is out of date with its pyproject.toml. Run `uv lock`."
        if not chosen.is_setup_optional:
            raise SettingError("requirements", problem)
        console.warn(problem)


def _is_stale(lock: Path, digest: str) -> bool:
    """Asks uv whether the lock file is out of date. Without a uv here, the nodes find it out."""
    if (checked := state.home() / "checked-locks" / digest).exists() or not (uv := shutil.which("uv")):
        return False
    argv = [uv, "lock", "--check", "--offline", "--no-python-downloads"]
    try:
        status = subprocess.run(
            argv, cwd=lock.parent, capture_output=True, timeout=LOCK_CHECK_WAIT_S
        ).returncode
    except subprocess.TimeoutExpired:
        return False
    if not status:
        write_text(checked, "")
    return status == 1


def _found(job: Job) -> str | None:
    if not (job.folder / "pyproject.toml").is_file():
        return None
    if (job.folder / "uv.lock").is_file():
        return "uv.lock"
    with contextlib.suppress(SettingError):
        has_dependencies = _table(_pyproject(job.folder), "project").get("dependencies")
        return "pyproject.toml" if has_dependencies or job.extra or job.group else None
    return "pyproject.toml" if job.extra or job.group else None


def _pyproject(folder: Path) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(read_text(folder / "pyproject.toml", MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError("requirements", f"{folder / 'pyproject.toml'} cannot be read: {error}.") from None


def _table(document: dict[str, Any], key: str) -> dict[str, Any]:
    return table if isinstance(table := document.get(key), dict) else {}


def _options(job: Job, file: str) -> tuple[str, ...]:
    """Returns the options for `uv sync`, or else all that pip is to install."""
    is_lock = os.path.basename(file) == "uv.lock"
    if is_lock and not (job.extra or job.group):
        return ()
    document = _pyproject((job.folder / file).parent)
    project, groups = _table(document, "project"), _table(document, "dependency-groups")
    extras = _chosen("extra", job.extra, _table(project, "optional-dependencies"))
    grouped = _chosen("group", job.group, groups)
    if is_lock:
        return (*(f"--extra={name}" for name in job.extra), *(f"--group={name}" for name in job.group))
    listed = list(_expanded(grouped, groups, 0))
    if "build-system" in document:  # Otherwise it is no package, and pip could not build it.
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
    """Hashes the setup commands, and every file of the project that they read, however indirectly."""
    commands = () if job.no_setup else job.setup
    if not commands and not file:
        return None
    digest = hashlib.sha256(repr((commands, file, *options)).encode())
    for path in sorted(files_read(job, file)):
        with path.open("rb") as content:
            digest.update(content.read(MAX_FILE_BYTES))
    return digest.hexdigest()


def included(folder: Path, file: str | None) -> set[str]:
    """Lists a requirements file, and those that it names with -r or -c, as pip finds them."""
    found, pending = set(), [file] if file else []
    while pending:
        name = os.path.normpath(pending.pop())
        if name not in found and (folder / name).is_file():
            found.add(name)
            text = read_text(folder / name, MAX_FILE_BYTES).replace("\\\n", "")
            pending += [
                os.path.join(os.path.dirname(name), inner.strip("'\"")) for inner in _INCLUDE.findall(text)
            ]
    return found


def files_read(job: Job, file: str | None) -> set[Path]:
    commands, top = () if job.no_setup else job.setup, job.folder
    pending = [top / name for name in included(top, file)]
    pending += _named_in("\n".join(commands), top)
    if commands or os.path.basename(file or "") in ("uv.lock", "pyproject.toml"):
        pending += [(top / (file or "-")).with_name(name) for name in _READ_UNASKED]
    if os.path.basename(file or "") in ("uv.lock", "pyproject.toml"):
        pending += _sources((top / str(file)).parent, _NATIVE)
    requirements, seen = {top / name for name in included(top, file)}, set()
    while pending:
        path = pending.pop().resolve()
        if path not in seen and path.is_relative_to(top) and path.is_file():
            seen.add(path)
            if path.suffix in (".txt", ".in", ".sh", ".yml", ".yaml") or (
                path in requirements and path.suffix not in (".lock", ".toml")
            ):
                text = read_text(path, MAX_FILE_BYTES)
                pending += [*_named_in(text, path.parent), *_named_in(text, top)]
    return seen


def _named_in(text: str, folder: Path) -> Iterator[Path]:
    for line in text.splitlines():
        yield from (folder / inner.strip("'\"") for inner in _INCLUDE.findall(line))
        words = re.findall(r"[\w./-]{1,200}", line)
        for place in (folder / word for word in words):
            yield place
            if (place / "pyproject.toml").is_file() or (place / "setup.py").is_file():
                yield from (place / name for name in _READ_UNASKED)
                is_editable = {"-e", "--editable"} & set(words)
                if is_editable or "install" in words or place == folder / words[0]:
                    # Installed as a copy, a package of the project's own would stay as it was.
                    yield from _sources(place, _NATIVE if is_editable else (*_NATIVE, ".py"))


def _sources(package: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [package / name for name in scan(package).files if name.endswith(suffixes)]
