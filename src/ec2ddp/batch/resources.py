"""What a job asks of a scheduler, and the software that it runs in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ec2ddp import settings
from ec2ddp.errors import SettingError
from ec2ddp.spec import MAX_NODES
from ec2ddp.units import parse_duration

SCHEDULERS = ("slurm", "pbs", "torque")

_NAME = (r"\w[\w.,@:+/-]{0,199}", "a name of letters, digits and . , @ : + / - _")
_FORMS = {
    "scheduler": ("|".join(SCHEDULERS), f"one of {', '.join(SCHEDULERS)}"),
    "login": (r"\w[\w.@%-]*", "HOST, USER@HOST or a name from ~/.ssh/config, where a port can be set"),
    # It reaches rsync, sbatch and qsub, each of which gives other characters a meaning of its own.
    "workdir": (r"(~/|/)[\w./+-]*\w/?", "a path of letters, digits and . + - _ that starts with / or ~/"),
    "memory": (r"(?i)[1-9][0-9]{0,8} ?[mgt](i?b)?", "a size with a unit, such as 500M or 64G"),
    "queue": _NAME,
    "partition": _NAME,
    "account": _NAME,
    "remote_shell": ("ssh|pbsdsh", "ssh or pbsdsh"),
}


@dataclass(frozen=True)
class Resources:
    """Each field is the flag, and the config key, of the same name."""

    scheduler: str | None = None
    login: str | None = None
    workdir: str = "~/ec2ddp-jobs"
    nodes: int = 1
    gpus_per_node: int = 0
    cpus_per_node: int | None = None
    memory: str | None = None
    walltime: str | None = None
    queue: str | None = None
    partition: str | None = None
    account: str | None = None
    directive: Sequence[str] = ()
    remote_shell: str = "ssh"
    modules: Sequence[str] = ()
    conda: str | None = None
    conda_dir: str = "~/miniforge3"
    venv: str | None = None
    image: str | None = None

    def __post_init__(self) -> None:
        settings.normalise(self)
        for key, (pattern, meaning) in _FORMS.items():
            if (text := getattr(self, key)) is not None and not re.fullmatch(pattern, text, re.ASCII):
                raise SettingError(key, f"{text!r} is not {meaning}.")
        for key, low, high in (
            ("nodes", 1, MAX_NODES),
            ("gpus_per_node", 0, 256),
            ("cpus_per_node", 1, 4096),
        ):
            if (number := getattr(self, key)) is not None and not low <= number <= high:
                raise SettingError(key, f"give a number from {low} to {high}.")
        if self.walltime is not None:
            parse_duration(self.walltime, "walltime")
        if self.queue and self.partition and self.queue != self.partition:
            raise SettingError("partition", "it is another word for --queue. Give one of the two.")
        if not all(line.strip().startswith("-") and line.strip().isprintable() for line in self.directive):
            raise SettingError("directive", "give one option on one line, such as --directive=--qos=high.")
        if len(chosen := [key for key in ("conda", "venv", "image") if getattr(self, key)]) > 1:
            raise SettingError(chosen[1], f"--{chosen[0]} already picks the environment. Keep one.")
        for key in ("conda", "conda_dir", "venv", "image"):
            if (text := getattr(self, key)) is not None and not re.fullmatch(r"[^-\0][^\0]*", text):
                raise SettingError(key, f"{text!r} is not a name or a path.")

    @property
    def destination(self) -> str | None:
        return self.queue or self.partition

    @property
    def memory_mb(self) -> int | None:
        size = re.match(r"(\d+) ?(\w)", self.memory or "")
        return int(size[1]) << 10 * "mgt".index(size[2].lower()) if size else None

    @property
    def clock(self) -> str | None:
        """The walltime as HH:MM:SS, the one form that PBS and Slurm read alike."""
        if self.walltime is None:
            return None
        minutes, seconds = divmod(parse_duration(self.walltime, "walltime"), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
