"""Opens a TensorBoard over fetched runs and those of a cluster."""

import contextlib
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ec2ddp import state
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError
from ec2ddp.metrics.find import files_in
from ec2ddp.model.runs import RunInfo, select_runs
from ec2ddp.node.agent.metric_files import EVENTS, kind_of
from ec2ddp.remote.session import Session
from ec2ddp.report import board_server, folders
from ec2ddp.runs.live_metrics import EventCopier

START_WAIT_S = 90
FIRST_COPY_WAIT_S = 10


@dataclass
class Board:
    """A TensorBoard that is open. `close`, the end of a `with` or the end of the program ends it."""

    url: str
    # The ids of the runs that it began with.
    runs: list[str]
    _server: subprocess.Popen[str] = field(repr=False)
    _errors: IO[str] = field(repr=False)
    _parts: contextlib.ExitStack = field(repr=False)

    def __enter__(self) -> "Board":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._parts.close()

    def wait(self) -> None:
        """Waits for Ctrl-C, or until another thread closes it."""
        while self._server.poll() is None:
            time.sleep(0.2)
        if not self._errors.closed:
            raise Ec2ddpError(f"TensorBoard has ended: {_last_error(self._errors)} Start it again.")


def _last_error(errors: IO[str]) -> str:
    errors.seek(0)
    return (errors.read().strip().splitlines() or ["it gave no reason"])[-1].rstrip(".") + "."


@contextlib.contextmanager
def _serving(folder: Path, port: int | None, errors: IO[str]) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", board_server.__name__, str(folder)]
    if port is not None:
        command.append(str(port))
    pipe = subprocess.PIPE
    # Away from the project, whose files could shadow its modules, and from the terminal's Ctrl-C.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=errors, text=True, cwd=folder, start_new_session=True
    ) as server:
        try:
            yield server
        finally:
            errors.close()
            server.kill()


def _address(server: subprocess.Popen[str], port: int | None, errors: IO[str]) -> str:
    assert server.stdout
    if not select.select([server.stdout], [], [], START_WAIT_S)[0]:
        raise Ec2ddpError(f"TensorBoard has not started in {START_WAIT_S} seconds. Try again.")
    if url := str(server.stdout.readline()).strip():
        return url
    with contextlib.suppress(subprocess.TimeoutExpired):
        if server.wait(5) == board_server.NO_PORT_STATUS:
            raise Ec2ddpError(f"Port {port} is in use, or not allowed. Give another --port, or none.")
    raise Ec2ddpError(f"TensorBoard did not start: {_last_error(errors)} Install ec2ddp again.")


def _link_events(run: Path, to: Path) -> None:
    """Links a run's event files one by one, or TensorBoard would search all outputs again and again."""
    files = [file for file in files_in(run) if kind_of(file.name) == EVENTS]
    of_nodes = {Path(file.name).name for file in files if file.name.startswith("node")}
    for file in files:
        if file.name.startswith("node") or Path(file.name).name not in of_nodes:  # The save repeats them.
            (to / file.name).parent.mkdir(parents=True, exist_ok=True)
            (to / file.name).symlink_to(Path(file.path).resolve())


def _by_name(fetched: Sequence[Path], live: Sequence[RunInfo]) -> Mapping[str, Path]:
    """Names the fetched folders, but for those of which the cluster has more than was fetched."""
    named: dict[str, Path] = {}
    runs = {run.id: run for run in live}
    for folder in fetched:
        run = runs.get(name := folder.resolve().name)
        if not run or (run.over and folders.ended_at(folder) == run.ended):
            named[f"{name}-{len(named)}" if name in named else name] = folder
    return named


def open_board(
    wanted: str | None,
    fetched: Sequence[Path],
    session: Session | None,
    live: Sequence[RunInfo],
    port: int | None,
    console: Console,
) -> Board:
    """Starts TensorBoard, which takes `session` over. `live` are the cluster's runs that `wanted` names."""
    linked = _by_name(fetched, live)

    def choose(known: Sequence[RunInfo]) -> list[RunInfo]:
        ids = {run.id for run in live}
        with contextlib.suppress(Ec2ddpError):  # A later run may make a short id ambiguous.
            ids |= {run.id for run in (select_runs(known, wanted) if wanted else known)}
        return [run for run in known if run.id in ids and run.id not in linked]

    (home := state.home() / "tensorboard").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as parts:
        folder = Path(parts.enter_context(tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True)))
        for name, run_folder in linked.items():
            _link_events(run_folder, folder / name)
        copier = EventCopier(session, live, choose, folder, console) if session else None
        if copier:
            parts.callback(copier.close)
        errors = parts.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        server = parts.enter_context(_serving(folder, port, errors))
        url = _address(server, port, errors)
        if (not copier or copier.has_copied.wait(FIRST_COPY_WAIT_S)) and not any(folder.iterdir()):
            console.warn("there are no event files yet. `ec2ddp report --html` draws other metrics too.")
        ids = list(dict.fromkeys([*linked, *(run.id for run in live)]))
        return Board(url, ids, server, errors, parts.pop_all())
