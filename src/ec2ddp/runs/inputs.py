"""Fixes a run's inputs: its code and data by their contents, its variables, and the runs that it follows."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import Console
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import FROM_RUN, ResolvedJob
from ec2ddp.core.run.variables import is_fixed
from ec2ddp.core.store import pool
from ec2ddp.errors import Ec2ddpError, SettingError
from ec2ddp.model.runs import own_first, runs_named, select_runs
from ec2ddp.runs.deploying import project_key
from ec2ddp.runs.hashing import LocalTree, hash_data
from ec2ddp.runs.project import Project, scan
from ec2ddp.settings.job import Job

# How a run is looked after, and where its files came from, change nothing of what it computes.
_NO_INPUTS = (
    "restarts",
    "hang_timeout_s",
    "mirror_every_s",
    "save_every_s",
    "notify",
    "debug",
    "steps",
    "resume_args",
    "fresh",
    "project_key",
)


@dataclass(frozen=True)
class Chain:
    """The earlier runs that a job names."""

    # Those that must succeed first, and of them the ones that have yet to.
    after: list[RunInfo]
    pending: list[str]
    # Each `run:` of its data with the run's whole id, and the ids of the runs whose files it reads.
    sources: dict[str, str]
    needs: list[str]


def chain_of(job: Job, known: Sequence[RunInfo], owner: str | None, origin: RunInfo | Path | None) -> Chain:
    """Find the runs of --after and `run:`. The `origin` of --from is waited for only if it has not ended."""

    def named(key: str, wanted: str) -> list[RunInfo]:
        if not runs_named(among := own_first(known, wanted, owner), wanted):
            raise SettingError(
                key, f"{wanted!r} names no run here or in this store. `ec2ddp status` lists them."
            )
        found = select_runs(among, wanted)
        if ended := next((run for run in found if run.over and run.state != "succeeded"), None):
            raise SettingError(
                key, f"run {ended.id} is {ended.state}. `ec2ddp resume {ended.id}` goes on with it."
            )
        return found

    after, sources = [run for wanted in job.after for run in named("after", wanted)], {}
    needs = [origin.id] if isinstance(origin, RunInfo) else []
    for destination, source in job.data.items():
        if source.startswith(FROM_RUN):
            wanted, _, path = source.removeprefix(FROM_RUN).partition("/")
            if len(found := named("data", wanted)) > 1:
                raise SettingError(
                    "data", f"{wanted} is a sweep. Name one of its runs, such as {found[0].id}."
                )
            sources[destination], after, needs = (
                f"{FROM_RUN}{found[0].id}/{path}",
                after + found,
                [*needs, found[0].id],
            )
    after += [origin] if isinstance(origin, RunInfo) and origin.active else []
    after = list({run.id: run for run in after}.values())
    return Chain(after, [run.id for run in after if run.active], sources, list(dict.fromkeys(needs)))


def names_runs(job: Job) -> bool:
    return bool(job.after or job.from_run or any(source.startswith(FROM_RUN) for source in job.data.values()))


def still_awaited(run: RunInfo, known: Sequence[RunInfo]) -> list[str]:
    """The runs that one which is resumed must wait for. If one of them has ended short, this raises."""
    earlier = [one for one in known if one.id in run.after and one.state != "succeeded"]
    if ended := next((one for one in earlier if one.over), None):
        raise Ec2ddpError(f"Run {run.id} follows {ended.id}, which is {ended.state}. Resume that one first.")
    return [one.id for one in earlier]


@dataclass(frozen=True)
class Inputs:
    project: Project
    data: dict[str, LocalTree]
    chain: Chain
    owner: str | None
    # On local nodes, what the run takes from this command's own environment.
    variables: dict[str, str] | None

    def fix(self, run: RunInfo, job: ResolvedJob) -> tuple[RunInfo, ResolvedJob]:
        """Put them in one run's description and job."""
        stored = {
            destination: pool.IN_STORE + pool.tree_path(tree.key) for destination, tree in self.data.items()
        }
        sources = {
            os.path.normpath(name): one for name, one in (job.downloads | self.chain.sources | stored).items()
        }
        digest = job.setup_digest
        if digest and job.setup and sources:  # Its commands may read the data.
            digest = _hash([digest, sorted(sources.items())])
        folder = project_key(self.project.folder)
        job = replace(
            job, downloads=sources, setup_digest=digest, code=self.project.tree.key, project_key=folder
        )
        identity = [
            {key: value for key, value in vars(job).items() if key not in _NO_INPUTS},
            self.chain.needs,
        ]
        return replace(
            run,
            owner=self.owner,
            inputs=_hash([identity, self.owner, sorted((self.variables or {}).items())])[:16],
            data={os.path.normpath(destination): tree.key for destination, tree in self.data.items()},
            after=[one.id for one in self.chain.after],
            needs=self.chain.needs,
        ), job


def gather(
    job: Job, project: Project, chain: Chain, owner: str | None, is_local: bool, console: Console
) -> Inputs:
    data = {destination: hash_data(source, console) for destination, source in job.local_data.items()}
    own = {name: value for name, value in os.environ.items() if is_fixed(name) and name not in job.secret}
    if not (note := state.project_folder(project_key(project.folder))).exists():
        write_json(note, str(project.folder))
    return Inputs(project, data, chain, owner, own if is_local else None)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def warn_of_edits(run: RunInfo, job: ResolvedJob, command: str, console: Console) -> None:
    """Say so if the project on this machine is no longer the code that a resumed run has."""
    folder = read_cache(state.project_folder(str(job.project_key)), str)
    with contextlib.suppress(Ec2ddpError, OSError):
        if folder and not job.is_built_in and scan(Path(folder)).tree.key != job.code:
            how = (
                f"repeat its `ec2ddp {command}` with `--from {run.id}`"
                if run.saves
                else f"`ec2ddp {command}` anew"
            )
            console.warn(
                f"the project in {folder} has changed since run {run.id} began, which keeps its own code. "
                f"To go on with the new code, {how}."
            )
