"""Submitted runs: their state, from their folders and their scheduler, and following and ending them."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.rpc.client import begin_call
from ec2ddp.core.rpc.transfer import list_folder, remove as remove_there
from ec2ddp.core.run.forecast import Bounds, with_forecasts
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.lifecycle import BatchSigns, under_scheduler, with_chains
from ec2ddp.errors import Ec2ddpError, HostError, UnreachableError, UsageError
from ec2ddp.model.runs import RunFile
from ec2ddp.model.units import count
from ec2ddp.node.attempts import AttemptChanges
from ec2ddp.node.batch import login_calls
from ec2ddp.node.batch.login_calls import FolderStatus
from ec2ddp.node.batch.run_folder import RunFolder
from ec2ddp.node.output.logbook import of_rank
from ec2ddp.node.output.progress_bars import Bars, thinned_log
from ec2ddp.remote.session import Session
from ec2ddp.runs import fetching, format1, metric_copies, removing
from ec2ddp.runs.inputs import still_awaited, warn_of_edits
from ec2ddp.runs.resolving import secrets_of
from ec2ddp.schedulers import records, submitting
from ec2ddp.schedulers.discovery import named
from ec2ddp.schedulers.disk import session_of
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.records import batch
from ec2ddp.schedulers.scheduler import QueuedJob

POLL_S = 0.5
# Schedulers are shared, and slow to list their jobs.
ASK_SCHEDULER_EVERY_S = 10
STOP_WAIT_S = 60
# Some sites answer qstat from a cache, which does not know a new job yet.
UNLISTED_FOR_S = 90


def _by_cluster(runs: Sequence[RunInfo]) -> list[list[RunInfo]]:
    groups: dict[object, list[RunInfo]] = {}
    for run in runs:
        groups.setdefault((batch(run).login, batch(run).scheduler, batch(run).slurm_cluster), []).append(run)
    return list(groups.values())


def statuses(runs: Sequence[RunInfo], console: Console | None = None) -> list[RunInfo]:
    """How runs stand. With a console, ended ones are not asked about, and a site may be down."""
    found = {run.id: run for run in runs}
    for group in _by_cluster([run for run in runs if run.active or not console]):
        try:
            with session_of(group[0]) as session:
                found |= {run.id: run for run in _look(session, group)}
        except HostError as error:
            if not console:
                raise
            console.warn(f"the state of {count(len(group), 'submitted run')} may be out of date. {error}")
    # A scheduler drops a job whose dependency has failed, and does not say so afterwards.
    awaited = {one for run in found.values() if not run.attempts for one in run.after} - found.keys()
    earlier = [run for run in records.recorded(runs[0].cluster, str) if run.id in awaited] if awaited else []
    chained = with_chains([*(statuses(earlier, console) if earlier else ()), *found.values()])
    return with_forecasts([run for run in chained if run.id in found], [], Bounds(), time.time())


def _reports(session: Session, runs: Sequence[RunInfo]) -> list[FolderStatus]:
    return session.call(session.cluster.door, login_calls.report, list(runs))


def _current(run: RunInfo, report: FolderStatus) -> RunInfo:
    """The run, with the id of the job that has taken the place of the first, if one has."""
    job_id = not batch(run).in_allocation and report.notes.job_id
    return replace(run, batch=replace(batch(run), job_id=job_id)) if job_id else run


def _listed(runs: Sequence[RunInfo]) -> dict[str, QueuedJob]:
    """The jobs that the scheduler still has, by run. The name counts too, as old ids are given out again."""
    if not runs:
        return {}
    job = batch(runs[0])
    jobs = named(job.scheduler, job.slurm_cluster).own_jobs(
        Login(job.login), [str(run.job_id) for run in runs]
    )
    by_number = {one.id.partition(".")[0]: one for one in jobs}
    found = {run.id: by_number.get(str(run.job_id).partition(".")[0]) for run in runs}
    return {
        run.id: one for run in runs if (one := found[run.id]) and (job.in_allocation or one.name == run.id)
    }


def _look(session: Session, runs: Sequence[RunInfo]) -> list[RunInfo]:
    reports = _reports(session, runs)
    runs = [_current(run, report) for run, report in zip(runs, reports, strict=True)]
    open_ = [
        run for run, one in zip(runs, reports, strict=True) if not (one.run and one.run.state == "succeeded")
    ]
    jobs = _listed(open_)
    # Read again, for a job may have started, ended or queued its successor meanwhile.
    reports = _reports(session, runs) if open_ else reports
    is_due = {run.id: _is_due(run, report) for run, report in zip(runs, reports, strict=True)}
    # An allocation outlasts its runs, so that it is listed proves nothing.
    going = {report.run.id for report in reports if report.run and report.run.active}
    doubted = {run.id for run in open_ if batch(run).in_allocation} & going
    if gone := [
        str(run.folder) for run in open_ if run.id in doubted or not (run.id in jobs or is_due[run.id])
    ]:
        session.call(session.cluster.door, login_calls.settle, gone)
        reports = _reports(session, runs)
    found = [
        under_scheduler(_current(run, report), report.run, _signs(report, jobs.get(run.id), is_due[run.id]))
        for run, report in zip(runs, reports, strict=True)
    ]
    for run, now in zip(runs, found, strict=True):
        if now.state != run.state:
            records.save(now)
    return found


def _is_due(run: RunInfo, report: FolderStatus) -> bool:
    """Whether a job that is not listed may yet come."""
    is_new = report.awaited_s < UNLISTED_FOR_S and batch(run).scheduler != "slurm"
    return not report.is_stopped and (is_new or _current(run, report).job_id != run.job_id)


def _signs(report: FolderStatus, job: QueuedJob | None, is_due: bool) -> BatchSigns:
    signs = BatchSigns(None, None, bool(report.notes.job_id), report.is_stopped, report.notes.problem)
    if not job:
        return signs._replace(listed="queued" if is_due else None)
    if job.state in ("queued", "held"):
        return signs._replace(listed="queued", why=job.reason)
    return signs._replace(listed="suspended" if job.state == "suspended" else "running")


def following(session: Session, run: RunInfo) -> Iterator[RunInfo]:
    """How it stands, now and at each later turn. The scheduler is asked when that may have changed."""
    asked, seen = 0.0, None
    while True:
        [report] = _reports(session, [run])
        state = report.run and report.run.state
        is_ending = run.state == "running" and (state not in (None, "running") or report.notes.problem)
        if state != seen or is_ending or not asked or time.monotonic() - asked > ASK_SCHEDULER_EVERY_S:
            [run], asked, seen = _look(session, [run]), time.monotonic(), state
        yield run


def show_logs(
    run: RunInfo, console: Console, follow: bool, node: int | None, rank: int | None, tail: int | None
) -> RunInfo:
    for kind, number, size in (("node", node, run.nodes), ("rank", rank, run.nodes * run.nproc)):
        if number is not None and not 0 <= number < size:
            raise UsageError(f"{run.id} has no {kind} {number}. It has {count(size, kind)}, counted from 0.")
    node = node if rank is None else rank // run.nproc
    nodes, folder, told = list(range(run.nodes)) if node is None else [node], str(run.folder), None
    bars: dict[bytes, Bars] = {}
    with session_of(run) as session:
        door, offsets = session.cluster.door, [0] * len(nodes)
        if rank is not None and format1.has_one_log_for_a_node(session, run):
            rank = None
        if tail is not None:
            offsets = session.call(door, login_calls.find_tails, folder, nodes, tail, rank)

        def show(lines: bytes) -> None:
            console.output(thinned_log(lines if rank is None else of_rank(lines, rank), bars))

        for run in following(session, run):  # noqa: B020
            with session.agent(door).talking() as wire:
                offsets = begin_call(wire, login_calls.read_logs, folder, nodes, offsets, run.over).result(
                    show
                )
            if run.over or not follow:
                break
            line = f"Run {run.id} is queued: {run.reason or 'waiting'}"
            if run.state == "queued" and line != told:
                console.say(told := line)
            time.sleep(POLL_S)
        is_unexplained = run.over and run.state != "succeeded" and not run.tail
        if is_unexplained and (said := session.call(door, login_calls.remarks, folder)):
            console.say(said)
    return statuses([run])[0] if run.after and run.over and not run.attempts else run


def stop(runs: Sequence[RunInfo], console: Console) -> None:
    for group in _by_cluster(runs):
        with session_of(group[0]) as session:
            live = left = [run for run in _look(session, group) if run.active]
            session.call(session.cluster.door, login_calls.stop, [str(run.folder) for run in live], True)
            # A cancel signals the ranks, so those that train first get the time to save at a step.
            training = [run for run in live if run.state == "running" and run.step]
            if saving_s := max((STOP_WAIT_S + 2 * (run.save_seconds or 0) for run in training), default=0):
                wait_until(lambda: not any(run.active for run in _look(session, training)), saving_s, POLL_S)  # noqa: B023
            cancel(
                [
                    run
                    for run in (_look(session, live) if training else live)
                    if run.active and not batch(run).in_allocation
                ]
            )
            give_up_at = time.monotonic() + STOP_WAIT_S
            while (
                left := [run for run in _look(session, left) if run.active]
            ) and time.monotonic() < give_up_at:
                time.sleep(POLL_S)
        if left:
            raise Ec2ddpError(
                f"The scheduler has not ended {left[0].id} in {STOP_WAIT_S} s. See `ec2ddp queue`."
            )
        for run in group:
            is_stopped = run.id in {one.id for one in live}
            console.say(f"Stopped {run.id}." if is_stopped else f"{run.id} had already ended.")


def mark_stopped(runs: Sequence[RunInfo]) -> None:
    """Note that runs are about to be cancelled, to tell that from a time limit."""
    for group in _by_cluster(runs):
        with session_of(group[0]) as session:
            session.call(session.cluster.door, login_calls.stop, [str(run.folder) for run in group], False)


def cancel(runs: Sequence[RunInfo]) -> None:
    """Cancel the runs' jobs. One that has ended by itself meanwhile is no failure."""
    for run in runs[:1]:
        scheduler, login = named(batch(run).scheduler, batch(run).slurm_cluster), Login(batch(run).login)
        try:
            scheduler.cancel(login, [str(run.job_id) for run in runs])
        except HostError as error:
            if isinstance(error, UnreachableError) or any(
                job.state != "ending" for job in _listed(runs).values()
            ):
                raise


def resume(run: RunInfo, changes: AttemptChanges, console: Console) -> RunInfo:
    """Submit a run's own script again."""
    job = batch(run)
    with session_of(run) as session:
        door = session.cluster.door
        if job.in_allocation or format1.applies_to(session, run):
            raise UsageError(f"{run.id} has no script to queue again. Use `ec2ddp submit --from {run.id}`.")
        resolved = session.call(door, login_calls.read_spec, job.folder).job
        secrets = secrets_of(resolved, None)
        earlier = statuses(
            [one for one in records.recorded(run.cluster, str) if one.id in run.after and not run.attempts]
        )
        awaited = [one for one in earlier if one.id in still_awaited(run, earlier)]
        warn_of_edits(run, resolved, "submit", console)
        session.call(door, login_calls.ask_again, job.folder, changes, secrets)
        try:
            return submitting.queue(
                run, named(job.scheduler), Login(job.login, hidden=secrets), False, awaited
            )
        except HostError:
            session.call(
                door, remove_there, job.folder, [os.path.basename(RunFolder(job.folder).resume_file)]
            )
            raise


def fetch(run: RunInfo, to: Path, console: Console, only: Sequence[str] = ()) -> Path:
    fetching.check_destination_folder(to)
    folder = str(run.folder)
    if not batch(run).login and (to / run.id).resolve() == Path(folder).resolve():
        raise UsageError(f"{to / run.id} is the run's own folder. Choose another with --to.")
    with session_of(run) as session:
        [run], door = _look(session, [run]), session.cluster.door
        if format1.applies_to(session, run):
            target, logs = format1.fetch_submitted(session, run, to, only)
        else:
            target, logs = fetching.fetch(session, run, to, console, only), []
        for name in () if only else ("job.out", "job.earlier.out", *logs):
            session.disk_of(door).get(folder, session.call(door, list_folder, folder, name), str(target))
    return target


def files(run: RunInfo, patterns: Sequence[str], console: Console) -> list[RunFile]:
    with session_of(run) as session:
        if format1.applies_to(session, run):
            outputs = format1.submitted_outputs(session, run, patterns)
            return sorted(RunFile(run.id, "node0", name, entry.size) for name, entry in outputs.items())
        return fetching.list_run_files(session, _look(session, [run])[0], patterns, console)


def copy_metrics(run: RunInfo, to: Path, console: Console) -> None:
    with session_of(run) as session:
        if (
            not format1.applies_to(session, run)
            and (to / run.id).resolve() != Path(str(run.folder)).resolve()
        ):
            metric_copies.copy_metrics(session, [run], to, console)


def remove(
    known: Sequence[RunInfo], wanted: Sequence[str], older_than: str | None, console: Console, dry_run: bool
) -> list[RunInfo]:
    """Delete ended runs' folders and records."""
    chosen, lines = removing.choose(statuses(known), wanted, older_than, None, console), []
    for run in chosen:
        with session_of(run) as session:
            lines += fetching.unfetched(
                run, fetching.look_over(session, [run], console).get(run.id, []), None
            )
    for run in chosen if removing.confirm(chosen, lines, console, dry_run) else ():
        with session_of(run) as session:
            session.call(session.cluster.door, login_calls.remove_run, str(run.folder), run)
        records.forget(run)
    return chosen
