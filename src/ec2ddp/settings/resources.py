"""What a job asks of a scheduler, and the software that it runs in."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ec2ddp.model.units import parse_duration
from ec2ddp.settings.cluster import MAX_NODES
from ec2ddp.settings.fields import Settings, between, one_of, setting, shaped

SCHEDULERS = ("slurm", "pbs", "torque")

_NAME = shaped(r"\w[\w.,@:+/-]{0,199}", "a name of letters, digits and . , @ : + / - _")
_LOGIN = shaped(r"\w[\w.@%-]*", "HOST, USER@HOST or a name from ~/.ssh/config, where a port can be set")
# It reaches sbatch, qsub and Apptainer, each of which gives other characters a meaning of its own.
_WORKDIR = shaped(r"(~/|/)[\w./+-]*\w/?", "a path of letters, digits and . + - _ that starts with / or ~/")
_MEMORY = shaped(r"(?i)[1-9][0-9]{0,8} ?[mgt](i?b)?", "a size with a unit, such as 500M or 64G")
_DIRECTIVE = shaped(r"\s*-[^\x00-\x1f\x7f\x85\u2028\u2029]*\s*", "one option on one line, such as --qos=high")
_PLACE = shaped(r"(?s)[^-].*", "a name or a path")


class _Unchosen(str):
    """A default that can be told from the same text given by the user."""


_SSH_IF_NEED_BE = _Unchosen("ssh")


@dataclass(frozen=True)
class Resources(Settings):
    scheduler: str | None = setting(
        None, "|".join(SCHEDULERS), "Default: the one installed.", check=one_of(*SCHEDULERS), lower_case=True
    )
    login: str | None = setting(None, "HOST", "Work on this login node, through your ssh.", check=_LOGIN)
    workdir: str = setting("~/ec2ddp-jobs", "DIR", "Run folders go here, on a shared disk.", check=_WORKDIR)
    nodes: int = setting(1, "N", "How many nodes.", check=between(1, MAX_NODES))
    gpus_per_node: int = setting(0, "N", "Default: 0.", check=between(0, 256))
    cpus_per_node: int | None = setting(
        None,
        "N",
        "Default: one for each process.",
        check=between(1, 4096),
        flags=["--cpus-per-node", "--cpus"],
    )
    memory: str | None = setting(
        None, "SIZE", "For each node, as 64G.", check=_MEMORY, flags=["--memory", "--mem"]
    )
    walltime: str | None = setting(None, "DURATION", "Default: the queue's.", check=parse_duration)
    queue: str | None = setting(
        None,
        "NAME",
        "Queue or partition.",
        check=_NAME,
        flags=["--queue", "--partition"],
        replaces=["partition"],
    )
    partition: str | None = setting(None, check=_NAME)
    account: str | None = setting(None, "NAME", "The account to charge.", check=_NAME)
    directive: Sequence[str] = setting((), "OPTION", "Add a raw #SBATCH or #PBS option.", check=_DIRECTIVE)
    remote_shell: str = setting(
        _SSH_IF_NEED_BE,
        "ssh|pbsdsh",
        "How PBS reaches nodes. Default: pbsdsh, or else ssh.",
        check=one_of("ssh", "pbsdsh"),
    )
    modules: Sequence[str] = setting((), "A,B", "Environment modules to load.")
    conda: str | None = setting(None, "ENV", "A conda environment's name or path.", check=_PLACE)
    conda_dir: str = setting("~/miniforge3", "DIR", "Where conda is, if not on PATH.", check=_PLACE)
    venv: str | None = setting(None, "DIR", "A virtual environment's path on the cluster.", check=_PLACE)
    image: str | None = setting(None, "FILE", "An Apptainer or Singularity image to run in.", check=_PLACE)
    requeue: bool = setting(False, None, "After its walltime or a preemption, go on from its newest save.")

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        if self.queue and self.partition and self.queue != self.partition:
            yield "partition", "it is another word for --queue. Give one of the two."
        if len(chosen := [key for key in ("conda", "venv", "image") if getattr(self, key)]) > 1:
            yield chosen[1], f"--{chosen[0]} already picks the environment. Keep one."

    @property
    def chosen_remote_shell(self) -> str | None:
        return None if self.remote_shell is _SSH_IF_NEED_BE else self.remote_shell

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
