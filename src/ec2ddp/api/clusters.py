"""Making, finding and removing clusters."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ec2ddp import state
from ec2ddp.api.live import LiveCluster
from ec2ddp.clusters import lookup, up as making
from ec2ddp.clusters.down import Removal, down as down
from ec2ddp.clusters.listing import ls as ls
from ec2ddp.clusters.providers.ec2.credentials import has_aws_credentials
from ec2ddp.console import UNATTENDED, Console, for_clean_up
from ec2ddp.core.rpc import openssh
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import PLAN
from ec2ddp.core.store.protocol import copy_key, read_document
from ec2ddp.errors import Ec2ddpError, NoClusterError, OutOfReachError, UsageError
from ec2ddp.model import presets
from ec2ddp.model.cluster import Cluster, node_name, require_running
from ec2ddp.model.cost import Choice
from ec2ddp.model.runs import unfinished_runs
from ec2ddp.node.agent.samples import Sample as Sample
from ec2ddp.remote import keys
from ec2ddp.runs import fetching, origins, starting
from ec2ddp.runs.deploying import HeadStart
from ec2ddp.runs.project import Project
from ec2ddp.runs.resolving import check_for_cluster, check_runnable, files_of, secret_values
from ec2ddp.runs.watch import Snapshot as Snapshot, snapshots as snapshots
from ec2ddp.settings.cluster import DEFAULT_TARGET, ClusterSpec, Target
from ec2ddp.settings.job import Job
from ec2ddp.state import RESULTS_FOLDER


def up(spec: ClusterSpec, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED) -> LiveCluster:
    """Make the cluster match `spec`. In a `with`, it is fetched from and removed at the end."""
    return LiveCluster(making.up(target, spec, console), target, console, temporary=True)


def connect(target: Target = DEFAULT_TARGET, console: Console = UNATTENDED) -> LiveCluster:
    """An existing cluster. In a `with`, only the connection is closed at the end."""
    if not (cached := lookup.remembered(target)):
        try:
            provider = lookup.for_existing(target, console)
            cached = provider.find()
        except Ec2ddpError as error:
            if state.cluster_folder(target.name).exists() or has_aws_credentials(target.profile):
                raise
            absent = f"This machine has no cluster {target.name!r}; `ec2ddp up` makes one."
            raise Ec2ddpError(f"{absent}\nAWS could not be asked: {error}") from None
        if not cached:
            raise NoClusterError(
                f"There is no cluster {target.name!r}{provider.whereabouts()} `ec2ddp up` makes one."
            )
    return LiveCluster(cached, target, console)


def open_runs(target: Target = DEFAULT_TARGET, console: Console = UNATTENDED) -> LiveCluster:
    """For `runs`, `logs` and `fetch`: the cluster, or where there is none, just its store in S3."""
    store, cached = lookup.only_the_store(target), lookup.remembered(target)
    # A store that is named needs no cluster, and not even the right to ask about one.
    if store and target.store and not (cached and cached.store == target.store):
        return LiveCluster(store, target, console)
    try:
        live = connect(target, console)
        if live.info.store:
            live.session.open()
        return live
    except NoClusterError:
        if not store:
            raise
    return LiveCluster(store, target, console)


def cluster_for(
    run_id: str | None, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> LiveCluster:
    """The cluster on which to resume a run. For one that has outlasted its own, a new one like it is made."""
    try:
        live = connect(target, console)
        live.refresh()
        return live
    except NoClusterError:
        if not (store := lookup.only_the_store(target)):
            raise
    archive = LiveCluster(store, target, console)
    run = unfinished_runs(archive.runs(), run_id, False)[0]
    if not (
        plan := read_document(archive.session.bucket, f"{copy_key(node_name(0), run.id)}/plan.json", PLAN)
    ):
        raise Ec2ddpError(f"The store has no plan of run {run.id}. Make a cluster, and use `train --from`.")
    secret_values(plan.job.secret)
    like = {key: value for key, value in plan.cluster.items() if value is not None}
    made = making.up(target, ClusterSpec(nodes=run.nodes, store=store.store, **like), console)
    return LiveCluster(made, target, console)


def run(
    spec: ClusterSpec,
    job: Job,
    target: Target = DEFAULT_TARGET,
    console: Console = UNATTENDED,
    to: str | os.PathLike[str] = RESULTS_FOLDER,
) -> tuple[list[RunInfo], Removal]:
    """Up, train, fetch and down. The last two happen after a failure or Ctrl-C too."""
    project = _checked(spec, job, target, console)
    is_queued = starting.goes_to_queue(job, bool(spec.unattended))
    spec = replace(spec, when_done=spec.when_done and "nothing")  # This command does that itself.
    fetching.check_destination_folder(Path(to))
    Path(to).mkdir(parents=True, exist_ok=True)
    with contextlib.closing(HeadStart(project, console)) as head_start:
        made = making.up(
            target, spec, console, expect="new", on_door=(lambda _: None) if is_queued else head_start.begin
        )
        cluster = LiveCluster(made, target, console)
        is_out_of_reach = False
        try:
            ids = starting.start(cluster.session, job, console, head_start, lookup.store_session(target))
            results = [cluster.wait(run_id) for run_id in ids]
        except KeyboardInterrupt:
            for_clean_up(console).say(
                "Interrupted: stopping the run, fetching what there is, and removing the cluster"
            )
            raise
        except (
            OutOfReachError
        ) as error:  # A job that is healthy must not end because this machine is cut off.
            is_out_of_reach = True
            raise OutOfReachError(
                f"{error} The cluster bills until its limits end, or `ec2ddp down`."
            ) from None
        finally:
            head_start.close()
            if not is_out_of_reach:
                removal = cluster.finish(to)
    return results, removal


def run_detached(
    spec: ClusterSpec, job: Job, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> list[str]:
    """Make an unattended cluster and queue the job. It removes itself afterwards, or with no store stops."""
    _checked(spec, job, target, console)
    spec = for_detached(spec, target)
    known = lookup.remembered(target)
    left = lookup.for_existing(target, console).find() if known and known.when_done == "down" else None
    if left and left.state == "empty":  # Its record would carry the last night's spending over.
        down(target, for_clean_up(console))
    cluster = LiveCluster(making.up(target, spec, console, expect="new"), target, console)
    with contextlib.closing(cluster):
        try:
            return cluster.enqueue(job)
        except BaseException:
            cluster.close()
            down(target, for_clean_up(console))
            raise


def for_detached(spec: ClusterSpec, target: Target) -> ClusterSpec:
    how = spec.when_done or ("down" if spec.store or target.store else "stop")
    return spec if spec.local or spec.hosts else replace(spec, unattended=True, when_done=how)


def _checked(spec: ClusterSpec, job: Job, target: Target, console: Console) -> Project:
    """A mistake in the job is found before anything bills."""
    project = files_of(job)
    project.warn(console, job.data)
    check_for_cluster(job, Console(quiet=True))
    _check_conda(spec, job, console)
    if job.from_run:
        origins.locate(
            job.from_run, (), lookup.store_session(replace(target, store=target.store or spec.store))
        )
    return project


def _check_conda(spec: ClusterSpec, job: Job, console: Console) -> None:
    file = job.requirements_file or ""
    may_bring_it = spec.local or spec.hosts or spec.ami or job.setup or job.docker_image
    if may_bring_it or not file.endswith((".yml", ".yaml")):
        return
    # Only the image of the retired g3 has conda, and --gpus does not lead to that.
    types = spec.instance_type or ([] if spec.gpus else presets.preset(spec.preset).instance_types)
    have_it = [presets.node_image(name).has_conda for name in types]
    problem = (
        f"{file} needs conda, which current Deep Learning AMIs lack. "
        "Use --requirements requirements.txt, --no-setup, --image, or an --ami that has it."
    )
    if not any(have_it):
        raise UsageError(problem)
    if not all(have_it):
        console.warn(problem)


def status(target: Target, console: Console) -> tuple[Cluster | None, list[RunInfo]]:
    """The cluster of a name with its runs, and the runs submitted under that name."""
    from ec2ddp.schedulers import records, runs

    submitted, cluster, own = records.recorded(target.name, console.warn), None, []
    try:
        if not submitted or state.cluster_folder(target.name).exists():
            with connect(target, console) as live:
                cluster = live.refresh()
                own = live.runs() if cluster.running or cluster.store else []
    except Ec2ddpError as error:
        if cluster:
            console.warn(f"the runs cannot be listed. {error}")
        elif not isinstance(error, NoClusterError):
            raise
        elif not submitted:
            console.say(str(error))
        if not cluster and (store := lookup.only_the_store(target)):
            try:
                own = LiveCluster(store, target, console).runs()
            except Ec2ddpError as refusal:
                console.warn(f"the runs of the last cluster cannot be listed. {refusal}")
    return cluster, [*own, *runs.statuses(submitted, console)]


def planned_calls(spec: ClusterSpec, job: Job | None, target: Target, console: Console) -> dict[str, Any]:
    """The calls with which `up` or `run` would change something, and what it has chosen from."""
    if job:
        _check_conda(spec, job, console)
        starting.announce_deploy(job, console)
    change = making.propose(target, spec, console)[1]
    return {"requests": change.requests(), "choices": list(map(asdict, change.choices))}


def choices(
    spec: ClusterSpec, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> list[Choice]:
    """The types and regions that `up` would try, in its order, and then those that it has dropped."""
    return list(making.propose(target, spec, console)[1].choices)


def plans(live: LiveCluster, job: Job, console: Console) -> list[tuple[dict[str, Any], str]]:
    """What each node would run, as a JSON document and as shell text."""
    planned = starting.dry_run(live.session, job, console)
    return [({"format": PLAN.version, **asdict(plan)}, text) for plan, text in planned]


def login_command(live: LiveCluster, host: str, ssh_options: list[str], command: Sequence[str]) -> list[str]:
    """What to run for a shell on a host, or a command there. One word alone is shell text."""
    session = live.session.open()  # Lets this machine in again, if its address has changed.
    require_running(chosen := session.cluster.host(host))
    keys.learn_host_keys(session.cluster, [session.cluster.door, chosen], session.agent)
    remote = [openssh.for_any_shell(command)] if len(command) > 1 else list(command)
    return session.transport.login_command(chosen, ssh_options, remote)


def ssh_config(live: LiveCluster, host: str) -> tuple[Path, str]:
    """What ~/.ssh/config must include, and the host's name in it."""
    if not (cluster := live.session.open().cluster).ssh_config:
        raise UsageError("Only a cluster on EC2 has an SSH config of its own.")
    keys.learn_host_keys(cluster, cluster.running, live.session.agent)
    return state.ssh_config("*"), keys.alias(cluster, cluster.host(host))


def saved_logs(target: Target) -> Path | None:
    return folder if (folder := state.saved_logs(target.name)).exists() else None


def train_in_allocation(
    job: Job, target: Target, console: Console, detach: bool, dry_run: bool
) -> int | None:
    """Inside salloc or qsub -I, and with no cluster of the name, the job runs there. Returns its status."""
    check_runnable(job)
    if state.cluster_folder(target.name).exists():
        return None
    from ec2ddp.schedulers import allocation

    if (held := allocation.current()) and detach:
        raise UsageError("A run inside an allocation cannot be detached. Use `ec2ddp submit`.")
    return allocation.train(held, job, console, dry_run, target.name) if held else None
