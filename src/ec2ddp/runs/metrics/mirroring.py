"""Keeping a copy of some runs' event files up to date, in the background."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.rpc.server import explain
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, HostKeyError, NoClusterError
from ec2ddp.remote.session import Session
from ec2ddp.runs import querying
from ec2ddp.runs.metrics.copying import copy_events

EVERY_S = 3
# Each look at a bucket is billed, and each try after a failure may ask AWS.
SLOWLY_EVERY_S = 20
CLOSE_WAIT_S = 3

Choose = Callable[[Sequence[RunInfo]], Sequence[RunInfo]]


class Mirror:
    """It has the session to itself. `choose` is asked again and again, so later runs can join."""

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
