"""Bringing outputs, logs and the newest save back, and knowing which have not been."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import Console, Progress
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import copy_file, inside, room_in, those_that_fit
from ec2ddp.core.files.listing import Entry, is_same, list_files, signature, total_size
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, HostError, UsageError
from ec2ddp.model.cluster import node_name
from ec2ddp.model.runs import RunFile, is_chosen
from ec2ddp.model.units import count, format_size
from ec2ddp.node.saves.outputs import Part
from ec2ddp.node.saves.places import fetched_name
from ec2ddp.remote.session import Session
from ec2ddp.runs import results, saves
from ec2ddp.runs.copies import Copy, OnNode, copies_of, on_each_copy, outputs_of
from ec2ddp.runs.receipts import make_way, read_receipt, write_receipt

OTHER_FETCH_WAIT_S = 6 * 3600


def check_destination_folder(to: Path) -> None:
    if re.match(r"\w+:/", str(to)):
        raise UsageError("--to takes a folder on this machine. `up --store` keeps runs in S3.")


def fetch_each(runs: Sequence[RunInfo], fetch_one: Callable[[RunInfo], Path]) -> list[Path]:
    """Fetch runs in turn. One that is broken keeps no other from being fetched."""
    folders, problems = [], []
    for run in runs:
        try:
            folders.append(fetch_one(run))
        except (Ec2ddpError, OSError) as error:
            if len(runs) == 1 or isinstance(error, UsageError):
                raise
            problems.append(f"Run {run.id}: {explain(error)}")
    if problems:
        raise Ec2ddpError("\n".join([*problems, f"{len(folders)} of {len(runs)} runs were fetched whole."]))
    return folders


def fetch(session: Session, run: RunInfo, to: Path, console: Console, only: Sequence[str] = ()) -> Path:
    """Copy one run into `to/RUN`, or `only` some of its outputs. What is there is not copied again."""
    check_destination_folder(to)
    folder = results.begin(to, run)
    key = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    waiting = functools.partial(console.say, f"Waiting for another fetch into {folder}")
    if not (
        lock := locks.acquire(str(state.home() / "locks" / f"fetch-{key}.lock"), OTHER_FETCH_WAIT_S, waiting)
    ):
        raise Ec2ddpError(f"Another fetch into {folder} has not ended in 6 hours. End it.")
    with lock:
        copies, problems = copies_of(session, run, console, as_they_are=bool(only))
        fetcher = _Fetcher(run, folder, only, console)
        try:
            for what, work in () if only else (("The newest save", fetcher.save), ("The code", fetcher.code)):
                try:
                    work(session)
                except Ec2ddpError as error:
                    problems.append(f"{what}: {error}")
            problems += on_each_copy(copies, fetcher.outputs)
            if not (problems or only):  # The outputs now hold all that a report had copied.
                results.drop_metrics(folder)
            problems += [f"{copy.gap} {_where_the_rest_is(session, copy)}" for copy in copies if copy.gap]
            if run.over and not (problems or only):
                fetcher.receipt.whole = run.attempts
        finally:
            write_receipt(run.id, fetcher.receipt)
    if problems:
        raise Ec2ddpError(
            "\n".join([*problems, f"The rest is in {folder}. `ec2ddp fetch {run.id}` goes on."])
        )
    sizes = [entry.size for copy in copies for name, entry in outputs_of(copy).items() if fetcher.wants(name)]
    if only and not sizes:
        console.warn(f"no output of {run.id} fits {' or '.join(only)}. `ec2ddp files {run.id}` lists them.")
    also = (
        ""
        if only
        else ", the newest save and the logs"
        if (folder / saves.FOLDER).exists()
        else " and the logs"
    )
    console.say(f"Fetched {count(len(sizes), 'output')} ({format_size(sum(sizes))}){also} to {folder}")
    return folder


def _where_the_rest_is(session: Session, copy: Copy) -> str:
    is_stopped = any(
        node.name == copy.host and node.state.startswith("stop") for node in session.cluster.nodes
    )
    return "Its node is stopped, and `ec2ddp up` starts it." if is_stopped else "Its node is out of reach."


def _may_have_checkpoint(run: RunInfo) -> bool:
    return bool(run.attempts and (run.lineage or run.saves))


class _Fetcher:
    def __init__(self, run: RunInfo, folder: Path, only: Sequence[str], console: Console) -> None:
        self._run, self._folder, self._only, self._console = run, folder, only, console
        self.receipt, key = read_receipt(run.id), str(folder.resolve())
        # A folder of an earlier release or of another machine has no receipt. It is brought up to date.
        self._is_known = key in self.receipt.folders or not any(folder.glob("node*/"))
        self._written = self.receipt.folders.setdefault(key, {})

    def wants(self, name: str) -> bool:
        node, _, path = name.partition("/")
        return is_chosen(node, path, self._only)

    def _make_way(self, name: str) -> bool:
        def is_ours(name: str, here: Entry) -> bool:
            return is_same(here, self._written[name]) if name in self._written else not self._is_known

        if theirs := make_way(str(self._folder), name, is_ours):
            self._console.warn(
                f"{self._folder / theirs} is your own, and stays. Move it to get the run's {name}."
            )
        return not theirs

    def save(self, session: Session) -> None:
        """Fetch the newest save, and link its files into each writer's outputs."""
        run, folder = self._run, self._folder
        if not (
            _may_have_checkpoint(run) and (save := saves.fetch_save(session, run, folder, self._console))
        ):
            return
        for file in save.checkpoint if save.count else ():
            name = f"{node_name(file.writer)}/{fetched_name(file.name, save.path)}"
            source = folder / saves.FOLDER / saves.place_of(save, file)
            is_due = self._written.get(name) != file.entry or not os.path.lexists(folder / name)
            if is_due and is_same(signature(source.lstat()), file.entry) and self._make_way(name):
                copy_file(str(source), inside(str(folder), name), link=True)
                self._written[name] = file.entry
        self.receipt.save = save.count

    def code(self, session: Session) -> None:
        results.complete(session, self._run, self._folder)

    def outputs(self, copy: Copy) -> None:
        if not self._only:
            copy.save_log(self._folder / f"{copy.node}.log")
        problems = [problem for part in copy.parts for problem in self._part(copy, part)]
        if problems:
            raise HostError(copy.node, " ".join(problems))

    def _part(self, copy: Copy, part: Part) -> Iterator[str]:
        top, wanted = os.path.join(copy.node, part.to, ""), {}
        target = str(self._folder / top)
        here = list_files(target) if part.listing else {}
        for name, entry in part.listing.items():
            if is_same(here.get(name), entry) and self._written.get(top + name, entry) == entry:
                self._written[top + name] = entry
            elif self.wants(top + name) and self._make_way(top + name):
                wanted[name] = entry
        fitting = those_that_fit(wanted, room_in(os.path.abspath(target)))
        progress = Progress(self._console, f"Fetching from {copy.node}", total_size(fitting))
        arrived = copy.download(part, fitting, target, progress.advance) if fitting else {}
        self._written.update({top + name: entry for name, entry in arrived.items()})
        for name in sorted(wanted.keys() - fitting.keys())[:3]:
            yield f"{name} ({format_size(wanted[name].size)}) does not fit here. --to chooses another folder."
        if missing := fitting.keys() - arrived.keys():
            problem = f"{min(missing)} cannot be read, or changed while it was being copied."
            if self._run.over:
                yield problem
            else:
                self._console.warn(f"{copy.node}: {problem}")


def list_run_files(
    session: Session, run: RunInfo, patterns: Sequence[str], console: Console
) -> list[RunFile]:
    copies, problems = copies_of(session, run, console, as_they_are=True)
    for problem in [*problems, *filter(None, (copy.gap for copy in copies))]:
        console.warn(problem)
    found = (
        RunFile(run.id, copy.node, name.partition("/")[2], entry.size)
        for copy in copies
        for name, entry in outputs_of(copy).items()
    )
    return sorted(file for file in found if is_chosen(file.node, file.path, patterns))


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


def unfetched(run: RunInfo, copies: list[Copy], nodes: Container[str] | None) -> list[str]:
    """What this machine has not fetched of these nodes' parts, or of all of a run: a line for each node."""
    receipt, lines = read_receipt(run.id), []
    for copy in copies:
        left = {name.partition("/")[2]: entry for name, entry in receipt.lacks(outputs_of(copy)).items()}
        if left and (nodes is None or copy.host in nodes):
            names = ", ".join(sorted(left)[:5]) + (f" and {len(left) - 5:,} more" if len(left) > 5 else "")
            lines.append(f"{run.id} on {copy.node}: {names} ({format_size(total_size(left))})")
    is_in_outputs = run.over and len(copies) == run.nodes and all(isinstance(copy, OnNode) for copy in copies)
    if run.lineage and nodes is None and not is_in_outputs and run.saves > receipt.save:
        lines.append(f"{run.id}: save {run.saves}")
    return lines
