"""A job as the laptop has resolved it: plain data that needs nothing of the laptop."""

from __future__ import annotations

import re
import shlex
import sys
from dataclasses import dataclass, field
from typing import Any

# The name under which a webhook's address travels with a run's secrets.
WEBHOOK = "EC2DDP_NOTIFY_URL"
# And the name under which the login for an image's registry does.
REGISTRY_LOGIN = "EC2DDP_REGISTRY_LOGIN"
# On local nodes, the name under which the command's credentials do, which no file gets.
CREDENTIALS = "EC2DDP_CREDENTIALS"
# Before a run's id and a path among its outputs, where those are another's data.
FROM_RUN = "run:"
# The variable that tells editable packages where the run's copy of the project is.
PROJECT_FOLDER = "EC2DDP_PROJECT"
# Variables that begin so change what is installed.
OF_INSTALLERS = ("PIP_", "UV_", "CONDA_", "CMAKE_", "TORCH_CUDA_")
# In shell text, `${name}` is the shell's own.
SLOT = re.compile(r"(?<!\$)\{(\w[\w.-]*)\}")
PLACEHOLDER = re.compile(r"\{(\w+)\}")
_RENDEZVOUS_FLAGS = "--master_node {master_addr} --master_port {master_port}"
RANK_ARGS_PRESETS = {
    "per-process": "--local_rank {local_rank} --global_rank {rank} --world_size {world_size} "
    + _RENDEZVOUS_FLAGS,
    "per-node": "--world_size {world_size} --nprocs {nprocs} --start_rank {start_rank} " + _RENDEZVOUS_FLAGS,
}


def rank_template(rank_args: str | None) -> list[str]:
    return shlex.split(RANK_ARGS_PRESETS.get(rank_args or "", rank_args or ""))


@dataclass(frozen=True)
class ResolvedJob:
    """A job as hosts get it. Each field is filled from `Job` by name; give new ones a default."""

    entry: tuple[str, ...]
    launch_with: str
    module: str | None = None
    args: tuple[str, ...] = ()
    resume_args: tuple[str, ...] = ()
    rank_args: str | None = None
    head_only: bool = False
    nproc_per_node: int | None = None
    # How many processes a node without GPUs runs.
    cpu_processes: int = 1
    env: dict[str, str] = field(default_factory=dict)
    secret: tuple[str, ...] = ()
    nccl_debug: bool = False
    python: str | None = None
    activate: str | None = None
    is_built_in: bool = False
    setup: tuple[str, ...] = ()
    requirements_file: str | None = None
    # None if there is nothing to install.
    setup_digest: str | None = None
    # By destination: a URL, `run:RUN/PATH`, or `store:` and the path of a tree.
    downloads: dict[str, str] = field(default_factory=dict)
    checkpoint_path: str | None = None
    per_node: tuple[str, ...] = ()
    fresh: bool = False
    # Set where the user has named the run to start from, so that starting over would be wrong.
    needs_save: bool = False
    restarts: int = 0
    hang_timeout_s: int | None = None
    mirror_every_s: int = 60
    # None leaves it to ec2ddp, and 0 is never.
    save_every_s: int | None = None
    gpus_per_run: int | None = None
    notify: bool = False
    # Shell text, which takes the place of `entry`.
    command: str | None = None
    accelerate_settings: dict[str, Any] = field(default_factory=dict)
    docker_image: str | None = None
    # What the installer gets besides the file.
    install_options: tuple[str, ...] = ()
    # Whether uv installs a pyproject.toml, and not pip.
    is_uv_project: bool = False
    # The words that run a command in an Apptainer image.
    wrapper: tuple[str, ...] = ()
    # The key of its code's tree, and that of the folder which it came from.
    code: str | None = None
    project_key: str | None = None
    steps: int | None = None
    debug: bool = False

    @property
    def is_contained(self) -> bool:
        return bool(self.docker_image or self.wrapper)

    @property
    def interpreter(self) -> tuple[str | None, str | None]:
        """What the user has chosen on the host itself."""
        if self.wrapper:
            return sys.executable, self.activate
        return (None, None) if self.docker_image else (self.python, self.activate)
