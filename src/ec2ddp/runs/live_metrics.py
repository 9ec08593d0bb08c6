"""Copies a run's metrics files here without its other outputs, from its nodes or the store."""

import contextlib
import os
import stat
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.files.copying import inside
from ec2ddp.core.files.listing import Entry
from ec2ddp.core.rpc.client import begin_call
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, HostKeyError, NoClusterError
from ec2ddp.model.cluster import Host, node_name
from ec2ddp.model.runs import node_names, running_nodes
from ec2ddp.node.agent.metric_files import EVENTS, MetricFile, kind_of, list_metric_files, send_part
from ec2ddp.remote.session import Session
from ec2ddp.runs import querying
from ec2ddp.runs.copies import Copy, InStore

# A run that is over is searched once, so that search gets time to end.
SEARCH_S, LAST_SEARCH_S = 0.2, 120
EVERY_S = 3
# Each look at a bucket is billed, and each try after a failure may ask AWS.
SLOWLY_EVERY_S = 20
CLOSE_WAIT_S = 3

Choose = Callable[[Sequence[RunInfo]], Sequence[RunInfo]]


def read_part(
    session: Session, node: Host, file: MetricFile, offset: int, size: int, on_data: Callable[[bytes], object]
) -> None:
    with session.agent(node).talking() as wire:
        begin_call(wire, send_part, file.path, offset, size).result(on_data)


def _is_wanted(path: str, entry: Entry) -> bool:
    if kind_of(path) != EVENTS or stat.S_ISLNK(entry.mode):
        return False
    # An event file only grows, so a shorter one is an older copy.
    return not os.path.exists(path) or os.path.getsize(path) < entry.size


def _from_store(copy: Copy, folder: Path) -> None:
    for part in copy.parts:
        to = str(folder / copy.node / part.to)
        if wanted := {
            name: entry for name, entry in part.listing.items() if _is_wanted(f"{to}/{name}", entry)
        }:
            copy.download(part, wanted, to, int)


def _from_node(session: Session, node: Host, run: RunInfo, folder: Path) -> bool:
    """Appends what is new in a node's event files. Returns whether the node has the run."""
    files = session.call(node, list_metric_files, run.id, run.over, LAST_SEARCH_S if run.over else SEARCH_S)
    for file in files or ():
        path = Path(inside(str(folder), file.name))
        size = path.stat().st_size if path.exists() else 0
        if kind_of(file.name) == EVENTS and file.size > size:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as copy:
                read_part(session, node, file, size, file.size - size, copy.write)
    return files is not None


def copy_events(session: Session, run: RunInfo, folder: Path) -> None:
    """Copies event files into a folder for each rank. What can be had is copied before this raises."""
    ranks = {name: rank for rank, name in enumerate(node_names(session.cluster, run))}
    answers, errors = session.each_that_answers(
        running_nodes(session.cluster, run),
        lambda node: _from_node(session, node, run, folder / node_name(ranks[node.name])),
    )
    absent = ranks.keys() - {node.name for node, has_run in answers.items() if has_run}
    if absent and (store := session.store):
        for name in absent:
            _from_store(InStore(store, name, ranks[name], run.id), folder)
    for error in errors.values():
        raise error


class EventCopier:
    """Keeps a copy of some runs' event files up to date, in the background.

    It has the session to itself. `choose` is asked again and again, so later runs can join.
    """

    def __init__(
        self, session: Session, known: Sequence[RunInfo], choose: Choose, folder: Path, console: Console
    ) -> None:
        self._session, self._choose, self._folder, self._console = session, choose, folder, console
        self._known, self._rounds = known, 0
        self._complete: set[tuple[str, float | None]] = set()
        self._closing = threading.Event()
        self.has_copied = threading.Event()
        self._loop = parallel.background(self._keep_up)

    def close(self) -> None:
        self._closing.set()
        self._session.close()  # That ends a call which is under way.
        parallel.is_done_within(self._loop, CLOSE_WAIT_S)

    def _keep_up(self) -> None:
        pause_s, last_problem = 0, None
        with self._session:
            while not self._closing.wait(pause_s):
                problem = self._try_round()
                self.has_copied.set()
                if problem and str(problem) != last_problem and not self._closing.is_set():
                    self._console.warn(f"TensorBoard shows what has been copied so far. {explain(problem)}")
                if isinstance(problem, NoClusterError | HostKeyError):
                    return
                last_problem = str(problem)
                pause_s = SLOWLY_EVERY_S if problem or not self._session.cluster.running else EVERY_S

    def _try_round(self) -> Exception | None:
        try:
            if self._rounds:
                self._survey()
            self._rounds += 1
            runs = reversed(self._choose(self._known))
            return next(iter([problem for run in runs if (problem := self._copy(run))]), None)
        except Exception as error:  # Nobody waits for this thread, so even a bug has to be told.
            with contextlib.suppress(Ec2ddpError):
                self._session.close()
            return error

    def _survey(self) -> None:
        is_due = not self._session.cluster.running or self._rounds % SLOWLY_EVERY_S == 0
        fresh = querying.survey_runs(self._session, with_bucket=is_due)[0]
        self._known = list({run.id: run for run in (*self._known, *fresh)}.values())

    def _copy(self, run: RunInfo) -> Ec2ddpError | None:
        if not run.attempts or (run.id, run.ended) in self._complete or self._closing.is_set():
            return None
        try:
            copy_events(self._session, run, self._folder / run.id)
        except Ec2ddpError as error:
            return error
        if run.over and not run.store_problem:
            self._complete.add((run.id, run.ended))
        return None
