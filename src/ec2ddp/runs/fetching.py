"""Bringing outputs, logs and the newest save back, and knowing which have not been."""

import functools
import hashlib
import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import Console, Progress
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import copy_file, inside, room_in, those_that_fit
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.files.listing import is_same, list_files, total_size
from ec2ddp.core.rpc.streaming import make_parent
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, HostError, UsageError
from ec2ddp.model.cluster import node_name
from ec2ddp.model.runs import matching
from ec2ddp.model.units import count, format_size
from ec2ddp.node.agent.metric_files import KINDS
from ec2ddp.node.saves.places import fetched_name
from ec2ddp.remote.session import Session
from ec2ddp.runs import querying, results, saves
from ec2ddp.runs.copies import Copy, OnNode, copies_of, on_each_copy
from ec2ddp.runs.live_metrics import copy_from_outputs, copy_from_save

OTHER_FETCH_WAIT_S = 6 * 3600
# Apart from the save and the outputs, or `train --from` would take these files for a checkpoint.
SAVED_METRICS = "saved-metrics"


def check_destination_folder(to: Path) -> None:
    if re.match(r"\w+:/", str(to)):
        raise UsageError("--to takes a folder on this machine. `up --store` keeps runs in S3.")


def fetch(session: Session, run: RunInfo, to: Path, console: Console) -> Path:
    """Copy one run into `to/RUN`. What is there already is not copied again."""
    check_destination_folder(to)
    folder = results.begin(to, run)
    key = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    waiting = functools.partial(console.say, f"Waiting for another fetch into {folder}")
    if not (
        lock := locks.acquire(str(state.home() / "locks" / f"fetch-{key}.lock"), OTHER_FETCH_WAIT_S, waiting)
    ):
        raise Ec2ddpError(f"Another fetch into {folder} has not ended in 6 hours. End it.")
    with lock:
        copies, problems = copies_of(session, run, console)
        try:
            placed = _fetch_save(session, run, folder, console) if _may_have_checkpoint(run) else set()
        except Ec2ddpError as error:
            placed, problems = set(), [*problems, f"The newest save: {error}"]
        problems += on_each_copy(copies, lambda copy: _fetch_copy(copy, run, folder, placed, console))
    problems += [f"{copy.gap} Its node is out of reach." for copy in copies if copy.gap]
    if problems:
        raise Ec2ddpError(
            "\n".join([*problems, f"The rest is in {folder}. `ec2ddp fetch {run.id}` goes on."])
        )
    listings = [part.listing for copy in copies for part in copy.parts]
    size = format_size(sum(map(total_size, listings)))
    also = ", the newest save" if (folder / saves.FOLDER).exists() else ""
    console.say(f"Fetched {count(sum(map(len, listings)), 'output')} ({size}){also} and the logs to {folder}")
    return folder


def _may_have_checkpoint(run: RunInfo) -> bool:
    return bool(run.attempts and (run.lineage or run.saves))


def _fetch_save(session: Session, run: RunInfo, folder: Path, console: Console) -> set[str]:
    """Fetch the newest save, and link its files into each writer's outputs. Returns those."""
    if not (save := saves.fetch_save(session, run, folder, console)):
        return set()
    placed = set()
    for file in save.checkpoint if save.count else ():
        make_parent(
            str(folder),
            path := inside(str(folder / node_name(file.writer)), fetched_name(file.name, save.path)),
        )
        copy_file(str(folder / saves.FOLDER / saves.place_of(save, file)), path, link=True)
        placed.add(path)
    if session.cluster.folder.exists():
        write_json(_fetched_save(session, run), save.count)
    return placed


def _fetched_save(session: Session, run: RunInfo) -> Path:
    return session.cluster.folder / "fetched" / f"{run.id}.json"


def _fetch_copy(copy: Copy, run: RunInfo, folder: Path, placed: set[str], console: Console) -> None:
    copy.save_log(folder / f"{copy.node}.log")
    problems = []
    for part in copy.parts:
        target = str(folder / copy.node / part.to)
        here = list_files(target) if part.listing else {}
        wanted = {
            name: entry
            for name, entry in part.listing.items()
            if not is_same(here.get(name), entry)
            or (name in part.unfetched and f"{target}/{name}" not in placed)
        }
        fitting = those_that_fit(wanted, room_in(os.path.abspath(target)))
        progress = Progress(console, f"Fetching from {copy.node}", total_size(fitting))
        arrived = copy.download(part, fitting, target, progress.advance) if fitting else {}
        if done := {
            **{name: part.unfetched[name] for name in part.unfetched.keys() - wanted.keys()},
            **arrived,
        }:
            copy.mark_fetched({os.path.join(part.to, name): entry for name, entry in done.items()})
        for name in sorted(wanted.keys() - fitting.keys())[:3]:
            problems.append(
                f"{name} ({format_size(wanted[name].size)}) does not fit here. --to chooses another folder."
            )
        if missing := fitting.keys() - arrived.keys():
            problem = f"{min(missing)} cannot be read, or changed while it was being copied."
            console.warn(f"{copy.node}: {problem}") if run.active else problems.append(problem)
    if problems:
        raise HostError(copy.node, " ".join(problems))


def fetch_metrics(session: Session, wanted: Sequence[str], to: Path, console: Console) -> None:
    """Fetches only what `report` reads, of the runs named or else of all."""
    known = querying.survey_runs(session)[0]
    ids = {index: run.names for index, run in enumerate(known)}
    for run in [known[index] for name in wanted for index in matching(name, ids)] if wanted else known:
        folder = results.begin(to, run)
        for copy in copies_of(session, replace(run, nodes=1, hosts=run.hosts[:1]), console)[0]:
            copy_from_outputs(copy, KINDS, folder)
        if run.lineage and run.attempts and (store := session.store):
            copy_from_save(store, run, KINDS, folder / SAVED_METRICS)


def look_over(session: Session, known: Sequence[RunInfo], console: Console) -> dict[str, list[Copy]]:
    found = {run.id: copies_of(session, run, console) for run in known if run.attempts}
    for problem in dict.fromkeys(problem for _, problems in found.values() for problem in problems):
        console.warn(f"outputs could not be checked: {problem}")
    return {run_id: copies for run_id, (copies, _) in found.items()}


def save_logs(copies: Mapping[str, list[Copy]], folder: Path, console: Console) -> None:
    for run_id, of_run in copies.items():
        (place := folder / run_id).mkdir(parents=True, exist_ok=True)
        for problem in on_each_copy(of_run, lambda copy: copy.save_log(place / f"{copy.node}.log")):
            console.warn(f"a log was not saved: {problem}")


def unfetched(session: Session, run: RunInfo, copies: list[Copy], nodes: Container[str] | None) -> list[str]:
    """What would be lost with these nodes, or with the whole cluster: one line for each node."""
    if session.cluster.store and run.over and not run.store_problem:
        return []
    lines = []
    for copy in copies:
        left = {name: entry for part in copy.parts for name, entry in part.unfetched.items()}
        if left and (nodes is None or copy.host in nodes):
            names = ", ".join(sorted(left)[:5]) + (f" and {len(left) - 5:,} more" if len(left) > 5 else "")
            lines.append(f"{run.id} on {copy.node}: {names} ({format_size(total_size(left))})")
    is_in_outputs = run.over and len(copies) == run.nodes and all(isinstance(copy, OnNode) for copy in copies)
    if run.lineage and nodes is None and not (is_in_outputs or session.cluster.store):
        lines += [f"{run.id}: save {run.saves}"] * (
            run.saves > (read_cache(_fetched_save(session, run), int) or 0)
        )
    return lines
