"""A job: what the user asks to run, whatever it runs on."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ec2ddp import bundled
from ec2ddp.core.run.job import FROM_RUN, PLACEHOLDER, WEBHOOK, rank_template
from ec2ddp.errors import SettingError
from ec2ddp.model.units import parse_duration, parse_limit, parse_moment
from ec2ddp.settings.fields import Settings, between, one_of, setting, shaped, unless_empty
from ec2ddp.settings.trainers import TRAINERS, Trainer

LAUNCHERS = ("torchrun", "launch", "mpirun", "direct", "spawn", "single", "accelerate", "deepspeed")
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
MAX_SWEEP_RUNS = 1000


def check_destination(destination: str, key: str) -> None:
    path = PurePosixPath(destination)
    if str(path) in (".", "/", "~") or ".." in path.parts:
        raise SettingError(key, f"{destination!r} must name a file or folder of its own, without '..'.")


def _module(name: str, key: str) -> None:
    if name and not all(part.isidentifier() for part in name.split(".")):
        raise SettingError(key, f"{name!r} is not a module name such as package.train.")


def _variables(given: str | Mapping[str, str], key: str) -> None:
    if not all(
        name.isascii() and name.isidentifier() for name in ([given] if isinstance(given, str) else given)
    ):
        # The text is not repeated: it may be the secret itself.
        raise SettingError(key, "give a variable's name: letters, digits and _ alone.")


def _data(sources: Mapping[str, str], key: str) -> None:
    for destination, source in sources.items():
        check_destination(destination, key)
        if not source or ("://" in source and not source.startswith(("s3://", "https://", "http://"))):
            raise SettingError(key, f"{destination} must come from a path, or an s3:// or http(s):// URL.")
        if source.startswith(FROM_RUN) and (not re.match("run:[^/]", source) or ".." in source.split("/")):
            raise SettingError(key, f"{source!r} is not of the form run:RUN/PATH.")


def _is_for_apptainer(image: str) -> bool:
    return image.lower().endswith((".sif", ".simg")) or "://" in image or image.startswith(("/", "~", "."))


def _image(image: str, key: str) -> None:
    if not image or image.startswith("-") or len(image) > 4096:
        raise SettingError(key, f"{image[:60]!r} is not an image such as pytorch/pytorch:latest.")


def _label(text: str, key: str) -> None:
    if not (text.strip() == text and 0 < len(text) <= 100 and text.isprintable()) or text.startswith("-"):
        raise SettingError(
            key, "give 1 to 100 printable characters, with no - at the start or space at an end."
        )


_PART = shaped(r"[A-Za-z0-9][\w.-]*", "a name as in pyproject.toml")


@dataclass(frozen=True)
class Job(Settings):
    script: str | None = setting(None, replaces=["module", "command"])
    module: str | None = setting(
        None,
        "MODULE",
        "Run a module, not a script.",
        check=_module,
        flags=["--module", "-m"],
        replaces=["script", "command"],
    )
    args: Sequence[str] = setting((), split="shell", of_script=True)
    project: str = setting(".", "DIR", "The folder to deploy.")
    launcher: str | None = setting(
        None,
        "NAME",
        f"One of {', '.join(LAUNCHERS)}.",
        check=unless_empty(one_of(*LAUNCHERS)),
        lower_case=True,
        of_script=True,
    )
    nproc_per_node: int | None = setting(None, "N", "Default: one for each GPU.", check=between(1, 256))
    rank_args: str | None = setting(
        None, "TEMPLATE", "Pass ranks as flags: per-process, per-node or your own.", of_script=True
    )
    env: Mapping[str, str] = setting({}, "K=V", "Set a variable.", check=_variables)
    secret: Sequence[str] = setting(
        (), "K", "Pass a variable of yours without recording it.", check=_variables
    )
    python: str | None = setting(None, "PATH", "The interpreter on the nodes.", replaces=["activate"])
    activate: str | None = setting(None, "COMMAND", "Activates the environment there.", replaces=["python"])
    setup: Sequence[str] = setting((), "COMMAND", "Run on every node first, and again when it changes.")
    requirements: str | None = setting(
        None, "FILE", "What to install: a requirements.txt, environment.yml, uv.lock or pyproject.toml."
    )
    no_setup: bool = setting(False, None, "Install nothing.")
    data: Mapping[str, str] = setting(
        {},
        "DEST=FROM",
        "Give the run a local path, an s3:// or http(s):// URL, or run:RUN/PATH.",
        check=_data,
    )
    checkpoint: str | None = setting(
        None,
        "PATH",
        "The file or folder that the script resumes from. Default: what it is seen to save.",
        check=check_destination,
        of_script=True,
    )
    per_node: Sequence[str] = setting((), "GLOB", "Checkpoint files that are never copied between nodes.")
    fresh: bool = setting(
        False, None, "Start from nothing, whatever is in --checkpoint or was left unfinished."
    )
    restarts: int = setting(0, "N", "Restart a failed job up to N times.", check=between(0, 1000))
    hang_timeout: str | None = setting(
        None,
        "DURATION",
        "Fail the run, showing its stacks, when it does nothing for this long.",
        check=unless_empty(parse_duration),
    )
    nccl_debug: bool = setting(False, None, "Set NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=ALL.")
    mirror_every: str = setting(
        "1m", "DURATION", "How often a save is taken when no checkpoint calls for one.", check=parse_duration
    )
    sweep: Sequence[str] = setting((), "KEY=A,B", "Run every combination of these values.")
    resume_args: Sequence[str] = setting(
        (), "ARGS", "Added once there is a save. {latest} is its path.", split="shell", of_script=True
    )
    from_run: str | None = setting(
        None, "RUN", "Start from that run's newest save: by id, or a fetched folder.", flags=["--from"]
    )
    gpus_per_run: int | None = setting(
        None, "N", "Queue the run for this many GPUs, beside others.", check=between(1, 4096)
    )
    notify: bool = setting(False, None, f"Post its end and its troubles to the webhook in ${WEBHOOK}.")
    command: str | None = setting(
        None,
        "TEXT",
        "Shell text to run once on each node, in place of a script.",
        replaces=["script", "module"],
    )
    accelerate_config: str | None = setting(
        None, "FILE", "For --launcher accelerate. Default: the project's, or your own.", of_script=True
    )
    extra: Sequence[str] = setting(
        (), "NAME", "Also install this extra of the project.", check=_PART, split="commas"
    )
    group: Sequence[str] = setting(
        (), "NAME", "Also install this dependency group.", check=_PART, split="commas"
    )
    image: str | None = setting(None, "REF", "Run the ranks in this Docker image.", check=_image)
    label: str | None = setting(
        None, "TEXT", "A name that commands take in place of the run's id.", check=_label
    )
    after: Sequence[str] = setting((), "RUN", "Start once that run has succeeded, and not if it fails.")
    save_every: str | None = setting(
        None,
        "DURATION",
        "Ask the job for a checkpoint this often, or off. On spot, ec2ddp chooses.",
        check=parse_limit,
    )
    finish_by: str | None = setting(
        None,
        "TIME",
        "When it must be done, as in 08:00, '2027-01-31 08:00' or 12h. Until then it may wait for spot.",
        check=unless_empty(parse_moment),
    )
    steps: int | None = setting(
        None,
        "N",
        "The steps that it takes in all, where no framework says so.",
        check=between(1, 2**53),
        of_script=True,
    )

    debug: bool = setting(False, None, "Open pdb here at a breakpoint or an uncaught exception.")
    keep: bool = setting(False, None, "If it fails, leave up a cluster that would have ended with it.")

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        if self.script and self.module:
            yield "module", "give a script or a module, not both."
        if self.command and (self.script or self.module):
            yield "command", "give shell text or a script, not both. Arguments for it go after `--`."
        if self.is_shell and self.launcher:
            yield "launcher", "shell text starts its own launcher. Drop this one, or name a Python script."
        if self.rank_args and self.launch_with in ("command", "accelerate"):
            yield (
                "rank_args",
                f"it does not go with {self.launch_with}. Use the variables RANK and NODE_RANK.",
            )
        if self.accelerate_config and self.launcher != "accelerate":
            yield "accelerate_config", "it is for --launcher accelerate. Add that."
        if self.python and self.activate:
            yield "activate", "give an activation command or --python, not both."
        if self.from_run and self.fresh:
            yield "from_run", "it cannot go with --fresh. Drop one of them."
        if self.gpus_per_run and "CUDA_VISIBLE_DEVICES" in self.env:
            yield "gpus_per_run", "the queue chooses the run's GPUs. Drop --env CUDA_VISIBLE_DEVICES."
        try:
            names = {name for word in self.rank_template for name in PLACEHOLDER.findall(word)}
        except ValueError as error:
            yield "rank_args", f"{error}. Balance the quotes."
        known = NODE_PLACEHOLDERS if self.launcher == "spawn" else NODE_PLACEHOLDERS + RANK_PLACEHOLDERS
        for unknown in sorted(names - set(known)):
            yield "rank_args", f"{{{unknown}}} is not known here. Use {', '.join(known)}."
        sweep_axes(self.sweep)

    @property
    def trainer(self) -> Trainer | None:
        return TRAINERS.get(self.script or "")

    @property
    def name(self) -> str:
        in_command = re.search(r"[\w-]+\.(?:py|sh)\b", self.command or "")
        name = self.module or PurePosixPath(self.script or (in_command[0] if in_command else "job")).stem
        return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:32] or "job"

    @property
    def is_shell(self) -> bool:
        return bool(self.command) or (self.script or "").lower().endswith((".sh", ".bash"))

    @property
    def docker_image(self) -> str | None:
        """The `image`, unless it names an Apptainer image, which is for a scheduler's jobs."""
        return None if not self.image or _is_for_apptainer(self.image) else self.image

    @property
    def launch_with(self) -> str:
        if self.is_shell:
            return "command"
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
        if self.module or self.command:
            return ("-m", self.module) if self.module else ()
        relative = os.path.relpath(self.folder / (self.script or ""), self.folder)
        return (f"./{relative}" if relative.startswith("-") else relative,)

    @property
    def checkpoint_path(self) -> str | None:
        return self.checkpoint or (self.trainer.checkpoint if self.trainer else None)

    @property
    def local_data(self) -> dict[str, Path]:
        """The part of `data` that comes from this machine."""
        return {
            destination: Path(self.project).expanduser() / os.path.expanduser(source)
            for destination, source in self.data.items()
            if "://" not in source and not source.startswith(FROM_RUN)
        }

    @property
    def rank_template(self) -> list[str]:
        return rank_template(self.rank_args)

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

    def lineage(self, params: Mapping[str, str]) -> str:
        """Returns a key that is equal for runs whose checkpoints may fit each other."""
        args = self.args if self.trainer and self.trainer.args_define_experiment else ()
        project = "" if self.trainer else self.folder.name
        identity = [project, self.command or self.entry, self.checkpoint_path, args, sorted(params.items())]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def sweep_axes(sweep: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for axis in sweep:
        key, _, listed = axis.partition("=")
        values = _sweep_values(listed)
        if not re.fullmatch(r"\w[\w.-]*", key) or not all(values):
            raise SettingError("sweep", f"{axis!r} is not of the form lr=0.1,0.01.")
        if key in axes or len(set(values)) < len(values):
            raise SettingError("sweep", f"{key} repeats itself. List each key and each value once.")
        axes[key] = values
    if (total := math.prod(map(len, axes.values()))) > MAX_SWEEP_RUNS:
        raise SettingError("sweep", f"that is {total:,} runs, and the limit is {MAX_SWEEP_RUNS:,}. Split it.")
    return axes


def _sweep_values(listed: str) -> list[str]:
    """Splits at the commas that are outside brackets, and outside a value in quotes."""
    values, depth = [""], 0
    for piece in re.findall(r"""(?<![^,\s[({:])(?:"[^"]*"|'[^']*')|.""", listed, re.DOTALL):
        depth += (piece in ("[", "(", "{")) - (piece in ("]", ")", "}"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    if depth > 0 and "," in values[-1]:
        raise SettingError("sweep", f"{values[-1]!r} opens a bracket, and does not close it.")
    return [value.strip() for value in values]
