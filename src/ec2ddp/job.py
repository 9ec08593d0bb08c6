"""A job: what the user asks to run, whatever it runs on."""

import hashlib
import itertools
import json
import math
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from ec2ddp import bundled, settings
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.units import parse_duration

LAUNCHERS = ("torchrun", "launch", "mpirun", "direct", "spawn", "single")
NODE_PLACEHOLDERS = (
    "world_size",
    "nprocs",
    "nnodes",
    "node_rank",
    "start_rank",
    "master_addr",
    "master_port",
)
RANK_PLACEHOLDERS = ("rank", "local_rank")
PLACEHOLDER = re.compile(r"\{(\w+)\}")
MAX_SWEEP_RUNS = 200

_RENDEZVOUS_FLAGS = "--master_node {master_addr} --master_port {master_port}"
RANK_ARGS_PRESETS = {
    "per-process": "--local_rank {local_rank} --global_rank {rank} --world_size {world_size} "
    + _RENDEZVOUS_FLAGS,
    "per-node": "--world_size {world_size} --nprocs {nprocs} --start_rank {start_rank} " + _RENDEZVOUS_FLAGS,
}


@dataclass(frozen=True)
class Trainer:
    """A built-in trainer and how it likes to be run."""

    file: str
    launcher: str = "torchrun"
    checkpoint: str | None = "snapshot.pt"
    head_only: bool = False
    cpu_processes: int = 1
    # Other arguments mean another experiment, whose snapshot must not be picked up.
    args_define_experiment: bool = True
    requirements: str | None = None


TRAINERS = {
    "singlegpu": Trainer("singlegpu.py", "single", checkpoint=None),
    "multigpu": Trainer("multigpu.py", "spawn", checkpoint=None, head_only=True, cpu_processes=2),
    "torchrun": Trainer("multigpu_torchrun.py", args_define_experiment=False),
    "multinode": Trainer("multinode.py"),
    "resnet": Trainer("resnet.py"),
    "cassava": Trainer("cassava.py", requirements="requirements-cassava.txt"),
}


@dataclass(frozen=True)
class Job:
    """Each field is the flag, and the config key, of the same name."""

    script: str | None = None
    module: str | None = None
    args: Sequence[str] = ()
    project: str = "."
    launcher: str | None = None
    nproc_per_node: int | None = None
    rank_args: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    secret: Sequence[str] = ()
    python: str | None = None
    activate: str | None = None
    setup: Sequence[str] = ()
    requirements: str | None = None
    no_setup: bool = False
    data: Mapping[str, str] = field(default_factory=dict)
    checkpoint: str | None = None
    per_node: Sequence[str] = ()
    fresh: bool = False
    restarts: int = 0
    hang_timeout: str | None = None
    nccl_debug: bool = False
    mirror_every: str = "1m"
    sweep: Sequence[str] = ()
    resume_args: Sequence[str] = ()

    def __post_init__(self) -> None:
        settings.normalise(self)
        if self.script and self.module:
            raise SettingError("module", "give a script or a module, not both.")
        if self.module and not all(part.isidentifier() for part in self.module.split(".")):
            raise SettingError("module", f"{self.module!r} is not a module name such as package.train.")
        if self.launcher and self.launcher not in LAUNCHERS:
            raise SettingError("launcher", f"{self.launcher!r} is not one of {', '.join(LAUNCHERS)}.")
        if self.nproc_per_node is not None and not 1 <= self.nproc_per_node <= 256:
            raise SettingError("nproc_per_node", "give a number from 1 to 256.")
        if not 0 <= self.restarts <= 1000:
            raise SettingError("restarts", "give a number from 0 to 1000.")
        if self.python and self.activate:
            raise SettingError("activate", "give an activation command or --python, not both.")
        if self.hang_timeout:
            parse_duration(self.hang_timeout, "hang_timeout")
        parse_duration(self.mirror_every, "mirror_every")
        if any("\0" in text for text in (*self.args, *self.resume_args, *self.env.values(), *self.setup)):
            raise SettingError("args", "an argument or a variable cannot hold a NUL character.")
        self._check_variables()
        self._check_paths()
        self._check_rank_args()
        _sweep_axes(self.sweep)

    def _check_variables(self) -> None:
        for key, names in (("env", self.env), ("secret", self.secret)):
            for name in names:
                if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                    # The text is not repeated: it may be the secret itself.
                    raise SettingError(key, "give a variable's name: letters, digits and _ alone.")

    def _check_paths(self) -> None:
        if self.checkpoint is not None:
            path = PurePosixPath(self.checkpoint)
            if str(path) in (".", "/", "~") or ".." in path.parts:
                raise SettingError("checkpoint", "name the checkpoint's own file or folder, without '..'.")
        if self.resume_args and not self.checkpoint_path:
            raise SettingError("resume_args", "they are added once there is a checkpoint. Give --checkpoint.")
        for destination, source in self.data.items():
            check_destination(destination, "data")
            if not source or ("://" in source and not source.startswith(("s3://", "https://", "http://"))):
                raise SettingError(
                    "data", f"{destination} must come from a path, or an s3:// or http(s):// URL."
                )

    def _check_rank_args(self) -> None:
        try:
            names = {name for word in self.rank_template for name in PLACEHOLDER.findall(word)}
        except ValueError as error:
            raise SettingError("rank_args", f"{error}. Balance the quotes.") from None
        known = NODE_PLACEHOLDERS if self.launcher == "spawn" else NODE_PLACEHOLDERS + RANK_PLACEHOLDERS
        if unknown := sorted(names - set(known)):
            raise SettingError("rank_args", f"{{{unknown[0]}}} is not known here. Use {', '.join(known)}.")

    @property
    def trainer(self) -> Trainer | None:
        return TRAINERS.get(self.script or "")

    @property
    def name(self) -> str:
        name = self.module or PurePosixPath(self.script or "job").stem
        return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:32] or "job"

    @property
    def launch_with(self) -> str:
        return self.launcher or (self.trainer.launcher if self.trainer else "torchrun")

    @property
    def head_only(self) -> bool:
        return self.launch_with == "single" or bool(self.trainer and self.trainer.head_only)

    @property
    def folder(self) -> Path:
        """The folder that is deployed, and that the script runs in."""
        return bundled.TRAINERS if self.trainer else Path(self.project).expanduser().resolve()

    @property
    def entry(self) -> tuple[str, ...]:
        """What follows `python`, up to the script's arguments."""
        if self.trainer:
            return (self.trainer.file,)
        if self.module:
            return ("-m", self.module)
        relative = os.path.relpath(self.folder / (self.script or ""), self.folder)
        return (f"./{relative}" if relative.startswith("-") else relative,)

    @property
    def checkpoint_path(self) -> str | None:
        return self.checkpoint or (self.trainer.checkpoint if self.trainer else None)

    @property
    def resumed(self) -> "Job":
        """The job as it starts where there is a checkpoint."""
        return replace(self, args=(*self.args, *self.resume_args), resume_args=())

    @property
    def local_data(self) -> dict[str, Path]:
        """The part of `data` that comes from this machine."""
        return {
            destination: Path(self.project).expanduser() / os.path.expanduser(source)
            for destination, source in self.data.items()
            if "://" not in source
        }

    @property
    def rank_template(self) -> list[str]:
        template = self.rank_args or ""
        return shlex.split(RANK_ARGS_PRESETS.get(template, template))

    @property
    def requirements_file(self) -> str | None:
        """The pip or conda file to install: the one named, or else the project's own."""
        if self.no_setup:
            return None
        if self.trainer:
            return self.trainer.requirements
        if self.requirements or self.python or self.activate or self.setup:
            return self.requirements
        usual = ("requirements.txt", "environment.yml", "environment.yaml")
        return next((name for name in usual if (self.folder / name).is_file()), None)

    def processes_on(self, gpus: int) -> int:
        """How many processes a node with this many GPUs runs."""
        if self.launch_with == "single":
            return 1
        return self.nproc_per_node or gpus or (self.trainer.cpu_processes if self.trainer else 1)

    def lineage(self, params: Mapping[str, str]) -> str:
        """Equal for runs that continue each other's checkpoint."""
        args = self.args if self.trainer and self.trainer.args_define_experiment else ()
        project = "" if self.trainer else self.folder.name
        identity = [project, self.entry, self.checkpoint_path, args, sorted(params.items())]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def check_runnable(job: Job) -> None:
    """Catch on the laptop what would otherwise fail after machines have started to bill."""
    if not job.script and not job.module:
        raise UsageError(f"Name what to train: a script, -m MODULE, or one of {', '.join(TRAINERS)}.")
    if not job.folder.is_dir():
        raise SettingError("project", f"{job.folder} is not a folder.")
    if job.script and not job.trainer:
        if not (job.folder / job.script).is_file():
            raise UsageError(
                f"{job.script} is neither a file in {job.folder} nor a built-in trainer "
                f"({', '.join(TRAINERS)})."
            )
        if PurePosixPath(job.entry[0]).parts[0] == "..":
            raise UsageError(f"{job.script} lies outside {job.folder}. Run ec2ddp from the project's folder.")
        if job.script.endswith((".sh", ".bash", ".ipynb")):
            raise UsageError(f"{job.script} is no Python script. Name the one that torchrun would be given.")
    if job.script == "torchrun" and (own := next((arg for arg in job.args if arg.endswith(".py")), None)):
        raise UsageError(f"Here torchrun names a built-in trainer. Leave it out: {own} runs under torchrun.")
    if missing := [path for path in job.local_data.values() if not path.exists()]:
        raise SettingError("data", f"{missing[0]} does not exist.")
    if job.requirements and job.trainer:
        raise SettingError("requirements", "a built-in trainer brings its own. Use --setup to add packages.")
    if job.requirements and not (job.folder / job.requirements).is_file():
        raise SettingError("requirements", f"there is no {job.requirements} in {job.folder}.")
    secret_values(job.secret)


def check_destination(destination: str, key: str) -> None:
    path = PurePosixPath(destination)
    if str(path) in (".", "/", "~") or ".." in path.parts:
        raise SettingError(key, f"{destination!r} must name a file or folder of its own, without '..'.")


def secret_values(names: Sequence[str]) -> dict[str, str]:
    if missing := [name for name in names if not os.environ.get(name)]:
        raise SettingError("secret", f"{missing[0]} is not set in your environment. Export it first.")
    return {name: os.environ[name] for name in names}


def new_run_id(job: Job) -> str:
    return f"{job.name}-{time.strftime('%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def abbreviates(short: str, run_id: str) -> bool:
    return run_id.startswith(short) or run_id.endswith(f"-{short}")


@dataclass(frozen=True)
class Variant:
    """One run to be made of a job: the job itself, or one combination of its sweep."""

    id: str
    job: Job
    params: Mapping[str, str]
    sweep_id: str | None


def variants(job: Job) -> list[Variant]:
    """A sweep's values replace `{key}` in the arguments, or else are added as `--key value`."""
    run_id = new_run_id(job)
    axes = _sweep_axes(job.sweep)
    if not axes:
        return [Variant(run_id, job, {}, None)]
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    width = len(str(len(combinations)))
    return [
        Variant(f"{run_id}-{number:0{width}}", _with_params(job, params), params, run_id)
        for number, params in enumerate(combinations, 1)
    ]


def _with_params(job: Job, params: Mapping[str, str]) -> Job:
    slot = re.compile(r"\{(" + "|".join(map(re.escape, params)) + r")\}")
    placed = {key for arg in job.args for key in slot.findall(arg)}
    args = [slot.sub(lambda match: params[match[1]], arg) for arg in job.args]
    args += [word for key, value in params.items() if key not in placed for word in (f"--{key}", value)]
    return replace(job, args=tuple(args), sweep=())


def _sweep_axes(sweep: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for axis in sweep:
        key, _, listed = axis.partition("=")
        values = [value.strip() for value in listed.split(",")]
        if not re.fullmatch(r"\w[\w.-]*", key) or not all(values):
            raise SettingError("sweep", f"{axis!r} is not of the form lr=0.1,0.01.")
        if key in axes or len(set(values)) < len(values):
            raise SettingError("sweep", f"{key} repeats itself. List each key and each value once.")
        axes[key] = values
    if (total := math.prod(map(len, axes.values()))) > MAX_SWEEP_RUNS:
        raise SettingError("sweep", f"that is {total:,} runs, and the limit is {MAX_SWEEP_RUNS}. Split it.")
    return axes
