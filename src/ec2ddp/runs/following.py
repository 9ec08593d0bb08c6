"""Printing a run's output as it comes, each line once, across dropped connections."""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.files.listing import CHUNK_BYTES
from ec2ddp.core.rpc.client import begin_call
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import (
    DamagedError,
    Ec2ddpError,
    HostKeyError,
    NoClusterError,
    OutOfReachError,
    UnreachableError,
)
from ec2ddp.model.cluster import Host
from ec2ddp.model.runs import node_names, running_nodes
from ec2ddp.node.agent import run_calls
from ec2ddp.node.output.logbook import of_rank, start_of_tail
from ec2ddp.remote.session import Session
from ec2ddp.runs.copies import InStore

RECONNECT_FOR_S = 600
# After the run has ended, how long a node may stay silent before its last lines are given up.
STRAGGLER_S = 10
# A watched node speaks every second. After this much silence its provider is asked about it, and as often.
SUSPECT_AFTER_S = 1.3


class NodeGone(Exception):
    """A node of the run is gone for good, which the others may not have noticed yet."""


class LogReader:
    def __init__(
        self,
        session: Session,
        run_id: str,
        console: Console,
        nodes: Sequence[str],
        rank: int | None = None,
        offsets: Mapping[str, int] | None = None,
        find_gone: Callable[[], list[str]] | None = None,
        on_lines: Callable[[bytes], object] = len,
    ) -> None:
        """`find_gone` names the nodes that no longer exist. With it, `follow` raises `NodeGone`."""
        self._find_gone, self._asked = find_gone, 0.0
        self._question: Future[list[str]] | None = None
        self._wires: dict[str, Wire] = {}
        self._session, self._run_id, self._console = session, run_id, console
        self.offsets = {name: (offsets or {}).get(name, 0) for name in nodes}
        self._rank, self._on_lines = rank, on_lines
        self._printing = threading.Lock()
        self._round = 0
        self._heard = time.monotonic()

    def follow(self) -> RunInfo | None:
        """Print the output until the run ends, and return it, or None if all of its nodes are gone."""
        cut_off_since, told = None, ""
        while True:
            try:
                if cut_off_since:
                    self._session.refresh()
                nodes = [node for node in self._session.cluster.nodes if node.name in self.offsets]
                if not any(node.state == "running" for node in nodes):
                    return None
                self._session.open()
                return self._follow_connected([node for node in nodes if node.state == "running"])
            except (DamagedError, HostKeyError, NoClusterError):
                raise
            except Ec2ddpError as error:
                if not cut_off_since and not isinstance(error, UnreachableError):
                    raise
                if not cut_off_since or self._heard > cut_off_since:
                    self._console.say(f"Connection lost ({getattr(error, 'host', 'AWS')}); reconnecting")
                    cut_off_since, told = time.monotonic(), str(error)
                elif str(error) != told:
                    self._console.say(f"Still reconnecting, while the run goes on. {(told := str(error))}")
                if time.monotonic() - cut_off_since > RECONNECT_FOR_S:
                    raise OutOfReachError(
                        f"{error}\nThe run goes on without this command. "
                        f"`ec2ddp logs {self._run_id} --follow` attaches again."
                    ) from None
                self._session.close()
                time.sleep(min(15, 0.5 + (time.monotonic() - cut_off_since) / 4))

    def _follow_connected(self, nodes: list[Host]) -> RunInfo | None:
        self._wires.clear()
        readers = {parallel.background(self._read, node): node for node in nodes}
        pending: set[Future[RunInfo | None]] = set(readers)
        ended: dict[Host, RunInfo] = {}
        failure, give_up_at = None, float("inf")
        try:
            while pending and time.monotonic() < give_up_at:
                done, pending = wait(
                    pending, 0.1 if ended or failure or self._find_gone else 5, FIRST_COMPLETED
                )
                for reader in done:
                    if isinstance(reader.exception(), UnreachableError):
                        # If that node is gone, the others are about to say so.
                        failure, give_up_at = reader.exception(), min(give_up_at, time.monotonic() + 3)
                    elif run := reader.result():
                        ended[readers[reader]], self._heard = run, time.monotonic()
                if ended:
                    lost = {run.lost for run in ended.values() if run.vanished}
                    waiting = {readers[reader].name for reader in pending} - lost
                    give_up_at = self._heard + STRAGGLER_S if waiting else 0
                elif self._find_gone:
                    self._check_silence(self._find_gone)
        finally:
            self._round += 1
            for reader in pending:
                self._session.drop(readers[reader])
        if failure and not any(run.lost for run in ended.values()) and (not ended or self._round < 5):
            raise failure
        return lifecycle.reconcile([ended[node] for node in nodes if node in ended]) if ended else None

    def _check_silence(self, find_gone: Callable[[], list[str]]) -> None:
        heard = min((wire.heard for wire in list(self._wires.values())), default=math.inf)
        if self._question and self._question.done():
            answer, self._question = self._question, None
            if not answer.exception() and (gone := set(answer.result()) & self._wires.keys()):
                raise NodeGone(min(gone))
        elif not self._question and time.monotonic() - max(heard, self._asked) > SUSPECT_AFTER_S:
            self._question, self._asked = parallel.background(find_gone), time.monotonic()

    def _read(self, host: Host) -> RunInfo | None:
        this_round, name = self._round, host.name

        def show(lines: bytes) -> None:
            with self._printing:
                if this_round == self._round:
                    self._console.output(lines if self._rank is None else of_rank(lines, self._rank))
                    self.offsets[name] += len(lines)
                    self._on_lines(lines)
                    self._heard = time.monotonic()

        with self._session.agent(host).talking() as wire:
            self._wires[name], offset = wire, self.offsets[name]
            reading = begin_call(wire, run_calls.read_log, self._run_id, offset, True, bool(self._find_gone))
            run = reading.result(show)
        self._wires.pop(name, None)  # Its silence means nothing now. It may never have had the run.
        return run


def print_so_far(
    session: Session,
    run: RunInfo,
    names: Sequence[str],
    rank: int | None,
    console: Console,
    tail: int | None = None,
) -> None:
    def show(lines: bytes) -> None:
        console.output(lines if rank is None else of_rank(lines, rank))

    running = {node.name: node for node in session.open().cluster.nodes if node.state == "running"}
    ranks = {name: rank for rank, name in enumerate(node_names(session.cluster, run))}
    for name in names if run.attempts else ():
        try:
            if name in running:
                if tail is None:
                    start = 0
                else:
                    start = session.call(running[name], run_calls.find_tail, run.id, tail, rank)
                with session.agent(running[name]).talking() as wire:
                    if begin_call(wire, run_calls.read_log, run.id, start, False).result(show):
                        continue
            if not (
                (store := session.store) and (copy := InStore(store, name, ranks.get(name, -1), run.id)).run
            ):
                raise Ec2ddpError(
                    f"{name} does not have run {run.id}, and neither has the store. Its log is left out."
                )
            with tempfile.TemporaryDirectory() as folder:
                copy.save_log(path := Path(folder, "log"))
                with path.open("a+b") as log:
                    log.seek(0 if tail is None else start_of_tail(str(path), tail, rank))
                    while lines := log.readlines(CHUNK_BYTES):
                        show(b"".join(lines))
        except Ec2ddpError as error:
            if len(names) == 1:
                raise
            console.warn(str(error))


def tail_offsets(session: Session, run: RunInfo, tail: int | None, rank: int | None) -> dict[str, int]:
    if tail is None:
        return {}
    nodes = running_nodes(session.cluster, run)
    found = session.each_that_answers(
        nodes, lambda node: session.call(node, run_calls.find_tail, run.id, tail, rank)
    )
    return {node.name: offset for node, offset in found[0].items()}
