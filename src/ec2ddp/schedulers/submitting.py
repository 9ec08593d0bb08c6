"""Submitting: send the project and set it up on the login node, give each run a folder, and queue it."""

import contextlib
import posixpath
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import ec2ddp
from ec2ddp import state
from ec2ddp.console import Console
from ec2ddp.core.rpc.bootstrap import code_folder
from ec2ddp.core.run.info import BatchJob, RunInfo
from ec2ddp.core.run.job import FROM_RUN, WEBHOOK
from ec2ddp.errors import HostError, SettingError, UnreachableError, UsageError
from ec2ddp.model.units import count
from ec2ddp.node.batch import layout
from ec2ddp.node.batch.login_calls import read_spec
from ec2ddp.node.batch.run_folder import COMMON, BatchSpec, RunFolder
from ec2ddp.node.planning import shell
from ec2ddp.remote.session import Session
from ec2ddp.runs import deploying, origins, saves
from ec2ddp.runs.inputs import chain_of, gather, names_runs
from ec2ddp.runs.resolving import announce_choices, check_runnable, files_of, secrets_of, with_fixed_finish
from ec2ddp.runs.shell_jobs import warn_if_alone
from ec2ddp.runs.starting import run_setup_only
from ec2ddp.runs.storing import store_data
from ec2ddp.runs.sweep import variants
from ec2ddp.schedulers import records, script, software
from ec2ddp.schedulers.discovery import NoSchedulerError, discover, named
from ec2ddp.schedulers.disk import Disk, session_of
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.scheduler import Scheduler
from ec2ddp.schedulers.software import Software
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources

CONFIRM_ABOVE_RUNS = 20
# Says how submitted runs stand now.
AskStates = Callable[[Sequence[RunInfo], Console], list[RunInfo]]


@dataclass(frozen=True)
class Planned:
    job: Job
    resources: Resources
    scheduler: Scheduler
    software: Software
    orders: Sequence[BatchSpec]

    def script(self, order: BatchSpec, is_filed: bool = True) -> str:
        """A run's batch script. One that is not filed uses ec2ddp's own installation for its code."""
        resources, job = self.resources, records.batch(order.about)
        directives = [] if job.in_allocation else self.scheduler.directives(order.about, resources)
        filed = code_folder(f"{resources.workdir.rstrip('/')}/{COMMON}")
        code = filed if is_filed or resources.login else str(Path(ec2ddp.__file__).parents[1])
        return script.build(order, directives, resources.workdir, code, None if job.login else sys.executable)

    @property
    def setup(self) -> list[str]:
        """What is first done on the login node, for a person to read."""
        file, commands = self.software.environment.requirements_file, self.orders[0].job.setup
        steps = [
            self.software.conda_update,
            file and f"install {file}",
            *(() if self.job.no_setup else commands),
        ]
        return list(filter(None, steps))


def plan(
    job: Job, resources: Resources, scheduler: Scheduler, name: str, console: Console, held: str | None = None
) -> Planned:
    """Work out a job's runs and scripts. `held` is the id of the user's allocation, if any."""
    if job.debug:
        raise SettingError(
            "debug", "no terminal reaches a scheduler's job. Try `ec2ddp run --local --debug`."
        )
    check_runnable(job)
    resources = replace(
        resources if held else scheduler.as_directed(resources), image=resources.image or job.image
    )
    script.check(job, resources, scheduler)
    job = with_fixed_finish(replace(job, image=None), console)
    chosen = software.choose(job, resources)
    announce_choices(job, chosen.environment, console)
    warn_if_alone(job, resources.nodes, console)
    batch = BatchJob(
        scheduler.name, held or "", resources.login, "", job.launch_with, bool(held), None, chosen.activation
    )
    orders = [script.order_of(variant, name, resources, chosen, batch) for variant in variants(job)]
    asked = " ".join([] if held else scheduler.directives(orders[0].about, resources))
    if scheduler.name == "pbs" and re.search(r"\bnodes=", asked) and re.search(r"\bngpus=", asked):
        console.warn(
            "beside `-l nodes=`, OpenPBS gives a job no GPUs unless the site has arranged it. "
            "Use --memory and --cpus-per-node in place of sums for the whole job, or give `-l select=`."
        )
    if job.sweep:
        console.say(f"The sweep has {count(len(orders), 'run')}, each on {count(resources.nodes, 'node')}.")
    return Planned(job, resources, scheduler, chosen, orders)


def dry_run(job: Job, resources: Resources, name: str, console: Console) -> Planned:
    """Plan without submitting, which needs no scheduler once --scheduler is given."""
    scheduler, login = named(resources.scheduler) if resources.scheduler else None, Login(resources.login)
    if not (scheduler and resources.login):
        with contextlib.suppress(NoSchedulerError):
            scheduler = discover(login, resources.scheduler)
    if not scheduler:
        raise SettingError("scheduler", "there is none to detect. Name slurm, pbs or torque.")
    planned = plan(job, resources, scheduler, name, console)
    if job.local_data or job.after or any(source.startswith(FROM_RUN) for source in job.data.values()):
        console.warn("a script that is submitted by hand gets no local --data, and follows no other run.")
    if resources.login:
        disk = Disk(login, resources.workdir, planned.software.activation)
        try:
            with disk.session(name, []), disk.talking():  # An agent brings the code that the script starts.
                pass
        except HostError as error:
            console.warn(f"the script cannot be submitted by hand until ec2ddp has reached {error}")
    return planned


def submit(job: Job, resources: Resources, name: str, console: Console, statuses: AskStates) -> list[RunInfo]:
    check_runnable(job)
    login = Login(resources.login, hidden={*job.secret, WEBHOOK})
    planned = plan(job, resources, discover(login, resources.scheduler), name, console)
    if len(planned.orders) > CONFIRM_ABOVE_RUNS:
        console.confirm(f"Submit {len(planned.orders)} jobs?")
    submitted: list[RunInfo] = []
    try:
        for run, awaited in filed_runs(planned, login, console, statuses):
            submitted.append(run := queue(run, planned.scheduler, login, True, awaited))
            params = "".join(f" {key}={value}" for key, value in run.params.items())
            console.say(f"Submitted {run.id} as job {run.job_id}{params and ':'}{params}")
    finally:
        if 0 < len(submitted) < len(planned.orders):
            stop = f"`ec2ddp stop {submitted[0].sweep}` cancels them"
            console.warn(f"only {len(submitted)} of {len(planned.orders)} runs were submitted. {stop}.")
    return submitted


def queue(
    run: RunInfo, scheduler: Scheduler, login: Login, is_new: bool, awaited: Sequence[RunInfo]
) -> RunInfo:
    try:
        job_id, cluster = scheduler.submit(login, str(run.folder), [str(one.job_id) for one in awaited])
    except HostError as error:
        # If the connection broke, the job may have been queued, and then needs its folder.
        if is_new and not isinstance(error, UnreachableError):
            login.run(shell.join(["rm", "-rf", str(run.folder)]), "Clean-up failed.")
        raise
    job = replace(records.batch(run), job_id=job_id, slurm_cluster=cluster)
    records.save(run := replace(run, batch=job, state="queued", exit_code=None, reason=None, ended=None))
    return run


def filed_runs(
    planned: Planned, login: Login, console: Console, statuses: AskStates, with_secrets: bool = True
) -> Iterator[tuple[RunInfo, list[RunInfo]]]:
    """Make each run's folder. Once that is ready, yield the run and those that it must wait for."""
    job, first, project = planned.job, planned.orders[0], files_of(planned.job)
    project.warn(console, job.data)
    filed = records.recorded(first.about.cluster, console.warn)
    known = [run for run in filed if records.batch(run).login == login.host]
    known = statuses(known, console) if names_runs(job) else known
    origin = origins.locate(job.from_run, known, None) if job.from_run else None
    inputs = gather(
        job, project, chain := chain_of(job, known, None, origin), state.login_name(), False, console
    )
    orders = [
        replace(order, about=run, job=one)
        for order in planned.orders
        for run, one in [inputs.fix(order.about, order.job)]
    ]
    disk = Disk(login, planned.resources.workdir, planned.software.activation)
    secrets = secrets_of(first.job, None) if with_secrets else {}
    with disk.session(first.about.cluster, [""]) as session:
        workdir = session.call(session.cluster.door, layout.claim_workdir, planned.resources.workdir)
        for earlier in chain.after:
            _check_earlier(
                session, earlier, workdir if earlier.id in chain.needs else None, bool(first.about.job_id)
            )
        root = RunFolder(f"{workdir}/-").common(first.project)
        session = disk.session(first.about.cluster, [root.path])
        with deploying.deploy_lock(session, project, console), _origin(origin, workdir, console) as origin:
            deploying.deploy(session, session.cluster.nodes, project, console, login.label)
            for destination, data in inputs.data.items():
                store_data(session, first.about.group, destination, data, console)
            _set_up(replace(planned, orders=orders), session, login, root.code(first.project), console)
            for order in orders:
                folder = RunFolder(f"{workdir}/{order.about.id}")
                order = replace(order, origin=origin.id if isinstance(origin, RunInfo) else None)
                text = planned.script(order)
                session.call(session.cluster.door, layout.file_run, folder.path, first.project, text, secrets)
                if isinstance(origin, Path):
                    head = disk.session(order.about.cluster, [folder.node(0).root.path])
                    saves.give_save(head.disk_of(head.cluster.door), origin, job, folder.id, console)
                elif not (origin or job.fresh):
                    other = [
                        run for run in known if run.inputs != order.about.inputs or run.state == "succeeded"
                    ]
                    origins.suggest_from(order.about, other, console)
                awaited = [run for run in chain.after if run.active]
                yield (
                    replace(order.about, batch=replace(records.batch(order.about), folder=folder.path)),
                    awaited,
                )


def _check_earlier(session: Session, earlier: RunInfo, workdir: str | None, is_in_allocation: bool) -> None:
    """Refuse a run to follow that the scheduler cannot wait for, or whose files lie in another workdir."""
    job = records.batch(earlier)
    if workdir not in (None, posixpath.dirname(job.folder)):
        raise SettingError(
            "workdir", f"run {earlier.id} is in {posixpath.dirname(job.folder)}. Use that one."
        )
    if earlier.active and (is_in_allocation or job.in_allocation):
        raise UsageError(
            f"Run {earlier.id} has not ended, and a run in an allocation has no job of its own to wait."
        )
    if (
        earlier.active
        and job.scheduler != "slurm"
        and session.call(session.cluster.door, read_spec, job.folder).requeue
    ):
        raise UsageError(
            f"Run {earlier.id} may go on as another job, for which PBS cannot wait. Submit this later."
        )


def _set_up(planned: Planned, session: Session, login: Login, code: str, console: Console) -> None:
    """Do the setup on the login node, since the others often have no way to the internet."""
    first, chosen, enter = planned.orders[0], planned.software, shell.join(["cd", code])
    if chosen.conda_update:
        steps = f"exec 2>&1; {enter} && {{ {chosen.conda_update}; }}"
        login.run(steps, "conda failed. The cause is above.", b"", console.say, software.INSTALL_WAIT_S)
    job = replace(first.job, activate=chosen.activation and f"{enter} && {chosen.activation}")
    run_setup_only(session, first.about, job, first.project, console)


@contextlib.contextmanager
def _origin(found: RunInfo | Path | None, workdir: str, console: Console) -> Iterator[RunInfo | Path | None]:
    """Find the run of --from. One in another workdir gives its save by way of this machine."""
    if isinstance(found, RunInfo) and posixpath.dirname(str(found.folder)) != workdir:
        with session_of(found) as other, origins.fetched(other, found, console) as folder:
            yield folder
    else:
        yield found
