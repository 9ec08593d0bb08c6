"""Finding out which scheduler a cluster has."""

from ec2ddp.errors import HostError
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.pbs import Pbs
from ec2ddp.schedulers.scheduler import Scheduler
from ec2ddp.schedulers.slurm import Slurm


class NoSchedulerError(HostError):
    """The scheduler's commands are not installed there."""


def named(name: str, slurm_cluster: str | None = None) -> Scheduler:
    return Slurm(slurm_cluster) if name == "slurm" else Pbs(name)


def discover(login: Login, wanted: str | None) -> Scheduler:
    """Find the login node's scheduler.

    Slurm comes first because it ships a qsub of its own. `pbs` on a Torque server means Torque.
    """
    # Where both are installed, Slurm's client may be one that was never set up.
    is_usable = "" if wanted else "{ ! type qsub || sinfo -h; } &>/dev/null && "
    probe = f"{is_usable}type -P sbatch; type -P qsub; "
    probe += "" if wanted == "slurm" else "qstat --version </dev/null 2>&1; "
    lines = login.run(probe + "exit 0", "Its shell does not work.").splitlines()
    programs = {line.rpartition("/")[2] for line in lines}
    if wanted in (None, "slurm") and "sbatch" in programs:
        return named("slurm")
    if wanted != "slurm" and "qsub" in programs:
        # PBS Pro answers with "pbs_version = ...".
        torque = wanted == "torque" or any(line.lower().startswith("version:") for line in lines)
        return named("torque" if torque else "pbs")
    program = {None: "sbatch (Slurm) or qsub (PBS)", "slurm": "sbatch (Slurm)"}.get(wanted, "qsub (PBS)")
    advice = "Check --scheduler." if login.host else "Run this on a login node, or add --login HOST."
    raise NoSchedulerError(login.label, f"there is no {program} on PATH. {advice}")
