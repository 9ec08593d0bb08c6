"""The software that a job runs in, as shell text that activates it."""

import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ec2ddp import bundled
from ec2ddp.console import Console
from ec2ddp.core.files.text import read_text
from ec2ddp.errors import SettingError
from ec2ddp.node.planning import shell
from ec2ddp.runs import environments
from ec2ddp.runs.environments import Environment
from ec2ddp.schedulers.login import Login, quote_path
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources

MAX_ENVIRONMENT_BYTES = 64 * 1024
MINIFORGE_VERSION = "25.3.1-0"
MINIFORGE_RELEASES = "https://github.com/conda-forge/miniforge/releases/download"
TOOLS = ("tmux", "git", "htop")
INSTALL_WAIT_S = 2 * 3600


@dataclass(frozen=True)
class Software:
    python: str
    activation: str | None
    environment: Environment
    # Shell text that brings a named conda environment up to date with the project's file.
    conda_update: str | None


def choose(job: Job, resources: Resources) -> Software:
    picked = next((key for key in ("conda", "venv", "image") if getattr(resources, key)), None)
    if picked and job.activate:
        raise SettingError("activate", f"--{picked} already picks the environment. Keep one.")
    # A project's own file is installed unasked only where no environment was named.
    is_open = job.requirements or job.trainer or job.extra or job.group or not picked
    environment = environments.choose(job) if is_open else Environment()
    if (file := environment.requirements_file) and resources.image:
        raise SettingError("image", f"{file} cannot be installed into an image. Add --no-setup.")
    file = file if file and file.endswith((".yml", ".yaml")) else None
    if file and (resources.venv or job.python or job.activate):
        raise SettingError("requirements", f"{file} makes an environment of its own. Name it with --conda.")
    if file or not is_open:
        environment = Environment(setup_digest=environments.setup_digest(job, None))
    conda = resources.conda or (file and environment_name(job.folder / file))

    steps, update = _load_modules(resources, "module" in (job.activate or "")), None
    if conda or "conda" in (job.activate or ""):
        # `conda activate` is a shell function, which a batch shell does not have.
        steps += [f'eval "$(PATH={quote_path(resources.conda_dir)}/bin:$PATH conda shell.bash hook)"']
    if conda and file:
        command = f"CONDA_ALWAYS_YES=true conda env update {_conda_target(conda)} --file {shell.quote(file)}"
        # This runs outside any setup, so nothing sees which of pip's files it reads.
        listed = sorted(path for path in (job.folder / file).parent.glob("*requirements*") if path.is_file())
        inputs = [command, *(read_text(path, MAX_ENVIRONMENT_BYTES) for path in listed)]
        stamp = f"../../conda-{environments.setup_digest(job, file, inputs)}"
        update = f"[[ -e {stamp} ]] || {{ {' && '.join([*steps, command])} && : >{stamp}; }}"
    steps += [f"conda activate {quote_path(conda)}"] if conda else []
    steps += [f"source {quote_path(resources.venv)}/bin/activate"] if resources.venv else []
    steps += [shell.join(["eval", job.activate])] if job.activate else []
    is_elsewhere = steps or picked or "--container-image" in " ".join(resources.directive)
    python = job.python or ("python3" if is_elsewhere else _default_python(resources))
    return Software(python, " && ".join(steps) or None, environment, update)


def finding_python(activation: str | None, preferred: str | None = None) -> list[str]:
    """Return shell text that sets $python to one that runs ec2ddp, and $environment to the activation."""
    first = f"{shell.quote(preferred)} " if preferred else ""
    return [
        f"environment={shell.quote(activation or '')}",
        "find_python() {",
        f"  for python in {first}python3 python3.{{14..8}} ~/miniforge3/bin/python3; do",
        """    "$python" -ISc 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && return""",
        "  done",
        "}",
        'find_python || { eval "$environment" >&2 </dev/null && find_python; } ||',
        "  { echo 'No Python is new enough. Use --modules, or: ec2ddp prepare' >&2; exit 127; }",
    ]


def environment_name(path: Path) -> str:
    """Return the name in an environment.yml, or else its folder's."""
    import yaml

    try:
        document = yaml.load(_read_environment(path), Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingError("requirements", f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise SettingError("requirements", f"{path} must hold `name:` and `dependencies:`.")
    name = document.get("name") or re.sub(r"\W+", "-", path.resolve().parent.name).strip("-")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise SettingError(
            "requirements", f"the name in {path} cannot name an environment. Add --conda NAME."
        )
    return name


def prepare(
    resources: Resources, file: Path | None, tools: bool, mirror: str | None, console: Console
) -> str | None:
    """Install conda where there is none, the file's environment and the tools. Returns the environment."""
    name = resources.conda or (environment_name(file) if file else None)
    releases = mirror or MINIFORGE_RELEASES
    if not releases.startswith(("https://", "http://")):
        raise SettingError("mirror", f"{releases!r} is not an http(s):// URL.")
    settings = {
        "conda_dir": quote_path(resources.conda_dir),
        "installer": shell.quote(
            f"{releases.rstrip('/')}/{MINIFORGE_VERSION}/Miniforge3-{MINIFORGE_VERSION}"
        ),
        "target": f"({_conda_target(name) if name and file else ''})",
        "tools": f"({shell.join(TOOLS if tools else ())})",
    }
    content = _read_environment(file) if file else b""
    lines = ["exec 2>&1", *(f"{step} || exit" for step in _load_modules(resources))]
    lines += [f"{key}={value}" for key, value in settings.items()]
    Login(resources.login).run(
        "\n".join([*lines, bundled.infra("batch/prepare.sh").read_text()]),
        "The account is not prepared yet. Mend what is reported above, and run this again.",
        content,
        console.say,
        INSTALL_WAIT_S,
    )
    return name if file else None


def _read_environment(path: Path) -> bytes:
    if not path.is_file():
        raise SettingError("requirements", f"there is no {path}.")
    if path.stat().st_size > MAX_ENVIRONMENT_BYTES:
        raise SettingError("requirements", f"{path} is over the limit of {MAX_ENVIRONMENT_BYTES // 1024} kB.")
    return path.read_bytes()


def _conda_target(environment: str) -> str:
    return f"--{'prefix' if '/' in environment else 'name'} {quote_path(environment)}"


def _load_modules(resources: Resources, needed: bool = False) -> list[str]:
    names = [name for listed in resources.modules for name in listed.replace(",", " ").split()]
    steps = ["type module &>/dev/null || { source /etc/profile >/dev/null; type module >/dev/null; }"]
    if names:
        return [*steps, shell.join(["module", "load", *names])]
    return steps if needed else []


def _default_python(resources: Resources) -> str:
    """Return ec2ddp's interpreter if it has PyTorch, unless the user has activated an environment."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base"
    return "python3" if resources.login or active or not importlib.util.find_spec("torch") else sys.executable
