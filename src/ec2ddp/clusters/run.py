"""Making a cluster for one job: `run`, `run --detach`, and `resume` once the cluster is gone."""

import contextlib
import math
import os
import time
from dataclasses import replace
from pathlib import Path

from ec2ddp.clusters import lookup
from ec2ddp.clusters.attach import AttachedRun
from ec2ddp.clusters.down import Removal, down, finish, keep_up
from ec2ddp.clusters.up import up
from ec2ddp.console import UNATTENDED, Console, for_clean_up
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.markets import ON_DEMAND
from ec2ddp.core.run.plan import PLAN
from ec2ddp.core.store.protocol import copy_key, read_document
from ec2ddp.errors import Ec2ddpError, OutOfReachError, SettingError, UsageError
from ec2ddp.model import presets
from ec2ddp.model.cluster import Cluster, node_name
from ec2ddp.model.runs import own_first, unfinished_runs
from ec2ddp.model.units import MAX_DURATION_S, parse_duration, parse_moment
from ec2ddp.remote.session import Session
from ec2ddp.runs import fetching, origins, querying, starting
from ec2ddp.runs.deploying import HeadStart
from ec2ddp.runs.inputs import chain_of, names_runs
from ec2ddp.runs.project import Project
from ec2ddp.runs.resolving import check_for_cluster, files_of, secret_values, with_fixed_finish
from ec2ddp.settings.cluster import DEFAULT_TARGET, DEFAULT_TTL, ClusterSpec, DetachedSpec, Target
from ec2ddp.settings.job import Job
from ec2ddp.state import RESULTS_FOLDER


def run(
    spec: ClusterSpec,
    job: Job,
    target: Target = DEFAULT_TARGET,
    console: Console = UNATTENDED,
    to: str | os.PathLike[str] = RESULTS_FOLDER,
    fetch: bool = True,
) -> tuple[list[RunInfo], Removal]:
    """Make a cluster, train, fetch and remove it. The last two happen after a failure or Ctrl-C too.

    Without `fetch`, the results are left in the bucket. With `job.keep`, a failure leaves the cluster up.
    """
    if not (fetch or spec.store or target.store):
        raise SettingError(
            "no_fetch", "the results would go with the cluster. Add --store, so that S3 keeps them."
        )
    project = _check_job(spec, job, target, console)
    job = with_fixed_finish(job, console)
    spec = for_finish(spec, job)
    is_queued = starting.goes_to_queue(job, bool(spec.unattended))
    spec = replace(spec, when_done=spec.when_done and "nothing")  # This command does that itself.
    fetching.check_destination_folder(Path(to))
    if fetch:
        Path(to).mkdir(parents=True, exist_ok=True)
    with contextlib.closing(HeadStart(project, console)) as head_start:
        made = up(target, spec, console, "new", on_door=(lambda _: None) if is_queued else head_start.begin)
        session, provider = lookup.session_and_provider(made, target, console)
        is_out_of_reach = has_failed = False
        try:
            ids = starting.start(session, job, console, head_start, lookup.store_session(target))
            results = [AttachedRun(session, run_id, console, None).see_through(provider) for run_id in ids]
            has_failed = any(result.state == "failed" for result in results)
        except KeyboardInterrupt:
            for_clean_up(console).say(
                "Interrupted: stopping the run, fetching what there is, and removing the cluster"
            )
            raise
        except OutOfReachError as error:
            is_out_of_reach = True  # A healthy job must not end because this machine is cut off.
            raise OutOfReachError(
                f"{error} The cluster bills until its limits end, or `ec2ddp down`."
            ) from None
        except Ec2ddpError:
            has_failed = True
            raise
        finally:
            head_start.close()
            if has_failed and job.keep:
                removal = keep_up(session, target, Path(to), console, fetch)
            elif not is_out_of_reach:
                removal = finish(session, provider(), target, Path(to), console, fetch)
    return results, removal


def run_detached(
    spec: ClusterSpec, job: Job, target: Target = DEFAULT_TARGET, console: Console = UNATTENDED
) -> list[str]:
    """Make an unattended cluster and queue the job. It removes itself afterwards, or with no store stops."""
    _check_job(spec, job, target, console)
    job = with_fixed_finish(job, console)
    spec = for_detached(for_finish(spec, job), target)
    known = lookup.remembered(target)
    left = lookup.for_existing(target, console).find() if known and known.when_done == "down" else None
    if left and left.state == "empty":  # Its record would carry the last night's spending over.
        down(target, for_clean_up(console))
    session, _ = lookup.session_and_provider(up(target, spec, console, "new"), target, console)
    with session:
        try:
            return starting.enqueue(session, job, console, lookup.store_session(target))
        except BaseException:
            session.close()
            down(target, for_clean_up(console))
            raise


def rebuild_cluster(store: Session, run_id: str | None, target: Target, console: Console) -> Cluster:
    """Make a cluster like the one that an unfinished run of the store had."""
    last = unfinished_runs(own_first(querying.survey_runs(store)[0], run_id, store.owner()), run_id, False)[0]
    if not (plan := read_document(store.bucket, f"{copy_key(node_name(0), last.id)}/plan.json", PLAN)):
        raise Ec2ddpError(f"The store has no plan of run {last.id}. Make a cluster, and use `train --from`.")
    secret_values(plan.job.secret)  # A missing secret is reported before anything bills.
    like = {key: value for key, value in plan.cluster.items() if value is not None}
    return up(target, ClusterSpec(nodes=last.nodes, store=store.cluster.store, **like), console)


def for_detached(spec: ClusterSpec, target: Target) -> ClusterSpec:
    """Make a cluster on EC2 unattended, and have it end itself when its queue is done."""
    how = spec.when_done or ("down" if spec.store or target.store else "stop")
    if spec.local or spec.hosts:
        return spec
    return DetachedSpec(**{**vars(spec), "unattended": True, "when_done": how})


def for_finish(spec: ClusterSpec, job: Job) -> ClusterSpec:
    """Give a job with a finish time its fallback, and a time to live that does not end first."""
    if not job.finish_by or spec.local or spec.hosts:
        return spec
    hours = math.ceil((parse_moment(job.finish_by, "finish_by") - time.time()) / 3600) + 1
    is_too_short = not (spec.ttl or spec.budget) and hours * 3600 > parse_duration(DEFAULT_TTL, "ttl")
    fallback = spec.fallback or (ON_DEMAND if spec.spot else None)
    return replace(
        spec, fallback=fallback, ttl=f"{min(hours, MAX_DURATION_S // 3600)}h" if is_too_short else spec.ttl
    )


def _check_job(spec: ClusterSpec, job: Job, target: Target, console: Console) -> Project:
    """Find mistakes in the job before anything bills, and return its files."""
    project = files_of(job)
    project.warn(console, job.data)
    check_for_cluster(job, Console(quiet=True))
    check_conda(spec, job, console)
    if names_runs(job):
        store = lookup.store_session(replace(target, store=target.store or spec.store))
        origin = origins.locate(job.from_run, (), store) if job.from_run else None
        known = querying.survey_runs(store)[0] if store and (target.store or spec.store) else []
        if pending := chain_of(job, known, None, origin).pending:
            raise UsageError(
                f"Run {pending[0]} has not ended. Queue this one on its cluster, with `ec2ddp train`."
            )
    return project


def check_conda(spec: ClusterSpec, job: Job, console: Console) -> None:
    """Refuse a conda environment file if no image that the nodes may get has conda."""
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
