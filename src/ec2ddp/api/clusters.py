"""Making, opening and removing clusters."""

from dataclasses import asdict
from typing import Any

from ec2ddp import state
from ec2ddp.api.live import LiveCluster
from ec2ddp.clusters import lookup, up as making
from ec2ddp.clusters.down import down as down
from ec2ddp.clusters.lookup import ls as ls
from ec2ddp.clusters.run import (
    check_conda,
    for_detached as for_detached,
    for_finish,
    run as run,
    run_detached as run_detached,
)
from ec2ddp.console import UNATTENDED, Console
from ec2ddp.errors import UsageError
from ec2ddp.model.cost import Choice
from ec2ddp.runs import starting
from ec2ddp.runs.resolving import check_runnable, with_fixed_finish
from ec2ddp.settings.cluster import DEFAULT_TARGET, ClusterSpec, Target
from ec2ddp.settings.job import Job


def up(spec: ClusterSpec, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED) -> LiveCluster:
    """Make the cluster match `spec`. In a `with`, it is fetched from and removed at the end."""
    return LiveCluster(making.up(target, spec, console), target, console, temporary=True)


def connect(target: Target = DEFAULT_TARGET, console: Console = UNATTENDED) -> LiveCluster:
    """Open an existing cluster. In a `with`, only the connection is closed at the end."""
    return LiveCluster(lookup.find_cluster(target, console), target, console)


def planned_calls(spec: ClusterSpec, job: Job | None, target: Target, console: Console) -> dict[str, Any]:
    """Return the calls with which `up` or `run` would change something, and what it has chosen from."""
    if job:
        check_conda(spec, job, console)
        starting.announce_deploy(job, console)
        spec = for_finish(spec, with_fixed_finish(job, console))
    change = making.propose(target, spec, console)[1]
    return {"requests": change.requests(), "choices": list(map(asdict, change.choices))}


def choices(
    spec: ClusterSpec, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> list[Choice]:
    """List the types and regions that `up` would try, in its order, and then those that it has dropped."""
    return list(making.propose(target, spec, console)[1].choices)


def train_in_allocation(
    job: Job, target: Target, console: Console, detach: bool, dry_run: bool
) -> int | None:
    """Run the job in the current salloc or qsub -I, unless the name has a cluster. Returns its status."""
    check_runnable(job)
    if state.cluster_folder(target.name).exists():
        return None
    from ec2ddp.schedulers import allocation

    if (held := allocation.current()) and detach:
        raise UsageError("A run inside an allocation cannot be detached. Use `ec2ddp submit`.")
    return allocation.train(held, job, console, dry_run, target.name) if held else None
