"""The processes of a run on one node: started, their output gathered rank by rank, and ended."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import select
import selectors
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from typing import Callable

from ec2ddp.core import entry
from ec2ddp.core.files.copying import remove_files
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.files.listing import CHUNK_BYTES
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.outcomes import Exit
from ec2ddp.core.run.plan import Plan, Process
from ec2ddp.errors import NodeError
from ec2ddp.node.environment.container import Container
from ec2ddp.node.machine import processes
from ec2ddp.node.output.logbook import Logbook, Source, batching_s
from ec2ddp.node.runner.ranks import find_ranks

# Each wake-up of the runner costs the job, so output is left to gather in its pipes and read in batches.
# A pause is short enough that a job which writes this fast never has to wait for it.
UNHINDERED_BYTES_PER_S = 1 << 20
DEFAULT_PIPE_BYTES = 1 << 16
# For all ranks together. Past 64 MB, Linux gives the user's further pipes a single page each.
MAX_PIPE_BYTES = 16 << 20
_F_SETPIPE_SZ = 1031

# torchrun and mpirun start this in place of Python (PYTHON_EXEC), which gives each rank a log and an
# exit status of its own. The trap keeps the shell alive to report when its group is signalled.
# A rank gets its launcher's Python, for a shell script may have activated another.
# It may also have set PYTHONPATH, which would leave the probe out.
# During a halt it stays, because a launcher that sees one rank end cuts the others' time to save short.
_RANK_HOOK = """#!/bin/sh
{enter}
rank=${{RANK:-0}}
[ -p {hooks}/"$rank" ] || mkfifo -m 600 {hooks}/"$rank"
trap : TERM INT HUP USR1 USR2
echo "start $rank $$" >{hooks}/events
exec >{hooks}/"$rank" 2>&1
unset PYTHON_EXEC
case :$PYTHONPATH: in
  *:{site}:*) ;;
  *) export PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}}:{library} ;;
esac
python={python}
{wrapper}"${{EC2DDP_LAUNCHER_PYTHON:-$python}}" "$@"
status=$?
echo "exit $rank $status" >{hooks}/events
[ ! -e {hooks}/halting ] || sleep 600
exit $status
"""
# Or Open MPI would ask the scheduler for nodes of its own.
_NO_SCHEDULER = {
    f"{prefix}_MCA_{part}": "^slurm,tm,pbs" for prefix in ("OMPI", "PRTE") for part in ("plm", "ras", "ess")
}
# Or its daemons would take the other nodes' ranks out of the session that PBS knows.
_NO_SCHEDULER.update(OMPI_MCA_orte_leave_session_attached="1", PRTE_MCA_prte_leave_session_attached="1")


def _join_job(is_mpi: bool) -> None:
    """Open MPI would kill its ranks a second after a scheduler's signal. It unblocks signals for them."""
    os.setpgrp()
    if is_mpi:
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))


class Workload:
    def __init__(self, paths: RunPaths, plan: Plan, logbook: Logbook) -> None:
        self.env: dict[str, str] = {}
        self.container: Container | None = None
        self._paths, self._plan, self._logbook = paths, plan, logbook
        self._selector = selectors.DefaultSelector()
        self._changed = threading.Condition()
        self._halted = False
        self._started: dict[subprocess.Popen[bytes], tuple[int | None, Source]] = {}
        self._hooked_pids: dict[int, int] = {}
        self._exits: list[tuple[int | None, int, Source]] = []
        self._failed_at: float | None = None
        self._rank_sources: dict[int, Source] = {}
        self._event_text = b""
        self._pipe_bytes = min(UNHINDERED_BYTES_PER_S, MAX_PIPE_BYTES // plan.nproc)
        self._make_hooks()
        threading.Thread(target=self._pump, daemon=True).start()

    def run(self, argv: list[str], folder: str, env: dict[str, str], what: str) -> None:
        """Run one command of the setup to its end. Only `halt` cuts it short."""
        source = Source(self._logbook, None)
        returncode = self._spawn(argv, folder, env, source).wait()
        self._drain()
        if returncode:
            tail = "\n".join(source.tail.decode(errors="replace").splitlines()[-15:])
            raise NodeError(
                f"{what} ended with status {processes.shell_status(returncode)}.\n{tail}".rstrip()
            )

    def reset(self) -> None:
        with self._changed:
            self._halted = False
            self._exits.clear()
            self._failed_at = None
            remove_files(self._paths.hooks, ["halting"])
            for source in self._rank_sources.values():
                source.tail = b""

    def launch(self, planned: list[Process]) -> bool:
        """Start the processes. True once all have succeeded, and False as soon as one has not."""
        self._logbook.last_output = time.monotonic()
        for process in planned:
            for path, text in process.files.items():
                write_text(path, text)
            hooks = self._hook_env() if process.rank is None else {}
            self._watch(process.argv, {**hooks, **process.env}, process.rank)
        with self._changed:
            self._changed.wait_for(lambda: self.has_failed or not self._started or self._halted)
            return not self.has_failed

    def start_mpi_daemon(self, command: str) -> None:
        shell = "bash" if self._plan.about.batch else "sh"  # dash would unblock the daemon's signals.
        self._spawn([shell, "-c", command], self._paths.work, {**self.env, **self._hook_env()}, None)

    def halt(
        self,
        grace_s: float,
        was_told: Callable[[int], bool] = lambda _: False,
        on_signal: Callable[[], object] = int,
        is_writing: Callable[[], bool] = bool,
    ) -> list[Exit]:
        """End everything, and report each rank and launcher in the order in which they ended."""
        with self._changed:
            self._halted = True
            on_their_own = len(self._exits)
            hooks, started = list(self._hooked_pids.values()), [process.pid for process in self._started]
            direct = [process.pid for process, (rank, _) in self._started.items() if rank is not None]
        with contextlib.suppress(OSError):
            open(f"{self._paths.hooks}/halting", "w").close()
        # The ranks alone get the signal. A launcher may not wait for them, and data loaders must stay.
        found = [] if hooks or not started else self._unannounced()
        rest = direct if self._has_deaf_launcher else started
        ranks = processes.children_of(hooks) if hooks else [pid for _, pid in found] or rest
        for pid in (pid for pid in ranks if not was_told(pid)):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        on_signal()
        processes.await_end(ranks, grace_s, is_writing)
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._hooked_pids if hooks else self._started), 0.2 if hooks else bool(found)
            )
        if stuck := processes.kill_run(self._paths.folder, os.getpid()):
            self._logbook.note(f"processes {sorted(stuck)} would not die")
        self._drain()
        with self._changed:
            self._changed.wait_for(lambda: not self._started, 1)
            for rank in self._hooked_pids:
                self._note_exit(rank, 137, self._rank_sources[rank])
            self._hooked_pids.clear()
            return [
                Exit(
                    self._plan.node, rank, status, index < on_their_own, source.tail.decode(errors="replace")
                )
                for index, (rank, status, source) in enumerate(self._exits)
            ]

    @property
    def worst_status(self) -> int | None:
        """The highest of the ranks' exit statuses, or None while one runs."""
        ranks = [status for rank, status, _ in self._exits if rank is not None]
        statuses = ranks or [status for _, status, _ in self._exits]
        is_running = self._hooked_pids or any(rank is not None for rank, _ in list(self._started.values()))
        return None if is_running else max(statuses, default=None)

    def rank_processes(self) -> list[tuple[int | None, int]]:
        """Each rank and its process. Those that do not know their number come in order."""
        with self._changed:
            hooks = dict(self._hooked_pids)
            started = [
                (rank, process.pid) for process, (rank, _) in self._started.items() if rank is not None
            ]
        hooked = [(rank, pid) for rank, hook in hooks.items() for pid in processes.children_of([hook])]
        return [*hooked] or self._unannounced() or [*started]

    def _unannounced(self) -> list[tuple[int | None, int]]:
        """Ranks that neither a hook has announced nor the runner has started itself."""
        started, launcher = [process.pid for process in list(self._started)], self._plan.job.launch_with
        if launcher == "spawn" and not self.container:  # Its children are ranks, even if they are forked.
            return [(None, pid) for pid in [*started, *sorted(processes.children_of(started))]]
        is_indirect = self._plan.job.is_contained or launcher in ("command", "accelerate")
        return find_ranks(self._paths.folder) if is_indirect else []

    def open_files(self) -> set[str] | None:
        """What the job holds open for writing. None once a process has failed, which closes files too."""
        held = processes.open_for_writing(processes.of_run(self._paths.folder, os.getpid()))
        return None if self.has_failed else held

    @property
    def has_failed(self) -> bool:
        return self._failed_at is not None

    @property
    def failed_for_s(self) -> float | None:
        return None if (at := self._failed_at) is None else time.monotonic() - at

    def _note_exit(self, rank: int | None, status: int, source: Source) -> None:
        if status and self._failed_at is None:
            self._failed_at = time.monotonic()
        self._exits.append((rank, status, source))

    def _watch(self, argv: list[str], env: dict[str, str], rank: int | None) -> None:
        source = Source(self._logbook, rank)
        with self._changed:
            process = self._spawn(argv, self._paths.work, {**self.env, **env}, source, self.container)
            self._started[process] = (rank, source)

        def wait() -> None:
            status = processes.shell_status(process.wait())
            self._drain()  # A rank's own exit comes before its launcher's.
            with self._changed:
                del self._started[process]
                self._note_exit(rank, status, source)
                self._changed.notify_all()

        threading.Thread(target=wait, daemon=True).start()

    def _spawn(
        self,
        argv: list[str],
        folder: str,
        env: dict[str, str],
        source: Source | None,
        container: Container | None = None,
    ) -> subprocess.Popen[bytes]:
        with self._changed:
            if self._halted:
                raise NodeError("the run is ending.")
            marks = {"PWD": folder, processes.MARKER: self._paths.folder}
            argv, env, given = (
                container.inside(argv, folder, {**env, **marks}) if container else (argv, env, b"")
            )
            reading, writing = os.pipe()
            is_mpi = self._plan.job.launch_with == "mpirun" and "PYTHON_EXEC" in env
            try:
                process = subprocess.Popen(
                    argv,
                    cwd=folder,
                    env={**env, **marks},
                    stdin=subprocess.PIPE if given else subprocess.DEVNULL,
                    stdout=writing,
                    stderr=writing,
                    # PBS knows a job's processes by their session.
                    start_new_session=not self._plan.about.batch,
                    preexec_fn=functools.partial(_join_job, is_mpi) if self._plan.about.batch else None,
                )
            except OSError as error:
                os.close(reading)
                raise NodeError(f"{argv[0]} cannot be started: {error.strerror}. Is it installed?") from None
            finally:
                os.close(writing)
            if process.stdin:
                with contextlib.suppress(OSError), process.stdin:
                    process.stdin.write(given)
            os.set_blocking(reading, False)
            self._listen_to(reading, source or Source(self._logbook, None))
            return process

    def _listen_to(self, pipe: int, source: Source | None) -> None:
        enlarged = False
        with contextlib.suppress(OSError):
            enlarged = sys.platform == "linux" and bool(fcntl.fcntl(pipe, _F_SETPIPE_SZ, self._pipe_bytes))
        if not enlarged:
            self._pipe_bytes = DEFAULT_PIPE_BYTES
        self._selector.register(pipe, selectors.EVENT_READ, source)

    def _make_hooks(self) -> None:
        hooks = self._paths.hooks
        for folder in (os.path.realpath(self._paths.pages), hooks):  # A killed runner has left both.
            shutil.rmtree(folder, ignore_errors=True)
        # mpirun starts a rank wherever its daemon is. A shell script may have changed the folder on purpose.
        is_mpi, job = self._plan.job.launch_with == "mpirun", self._plan.job
        script = _RANK_HOOK.format(
            enter=f"cd {shlex.quote(self._paths.work)} || exit" if is_mpi else "",
            hooks=shlex.quote(hooks),
            site=shlex.quote(self._paths.site),
            library=shlex.quote(self._paths.library),
            python=shlex.quote(self._plan.python),
            wrapper="".join(f"{shlex.quote(word)} " for word in job.wrapper) if is_mpi else "",
        )
        write_text(f"{hooks}/python", script, 0o700)
        remote_shell = shlex.join(entry.command("runner.mpi_shell", self._paths.plan))
        write_text(f"{hooks}/ec2ddp-mpi-shell", f'#!/bin/sh\nexec {remote_shell} "$@"\n', 0o700)
        first = self._plan.node_rank * self._plan.nproc
        for name in ("events", *range(first, first + self._plan.nproc)):
            os.mkfifo(f"{hooks}/{name}", 0o600)
        self._events = self._open_pipe("events", None)

    def _open_pipe(self, name: object, source: Source | None) -> int:
        # For writing too, so that the pipe never reports an end between attempts.
        pipe = os.open(f"{self._paths.hooks}/{name}", os.O_RDWR | os.O_NONBLOCK)
        self._listen_to(pipe, source)
        return pipe

    @property
    def _has_deaf_launcher(self) -> bool:
        """Whether the launcher leaves signals to its ranks, as it must under a scheduler."""
        launcher = self._plan.job.launch_with
        return bool(self._plan.about.batch) and launcher not in ("command", "spawn", "mpirun")

    def _hook_env(self) -> dict[str, str]:
        env = {"PYTHON_EXEC": f"{self._paths.hooks}/python"}
        if self._has_deaf_launcher:
            env["EC2DDP_IS_LAUNCHER"] = "1"
        if self._plan.job.launch_with != "mpirun":
            return env
        # Open MPI reaches the other nodes through their runners, so it needs no SSH between them.
        # It splits this setting at spaces, hence a bare name that is found on PATH.
        return {
            **env,
            "PATH": f"{self.env['PATH']}:{self._paths.hooks}",
            **(_NO_SCHEDULER if self._plan.about.batch else {}),
            "OMPI_MCA_plm_rsh_agent": "ec2ddp-mpi-shell",
            "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
            "PRTE_MCA_plm_ssh_agent": "ec2ddp-mpi-shell",
            "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }

    def _pump(self) -> None:
        began = time.monotonic()
        while True:
            if self._selector.select() and self._read_ready() < self._pipe_bytes / 16:
                longest_s = min(
                    self._pipe_bytes / UNHINDERED_BYTES_PER_S, (self._plan.job.hang_timeout_s or 4) / 4
                )
                # A rank's start or exit ends the pause.
                select.select([self._events], [], [], min(longest_s, batching_s(began)))

    def _drain(self) -> None:
        # Bounded, because an orphan may be writing without pause.
        for _ in range(64):
            if not self._read_ready():
                break
        with self._changed:
            if self._halted:
                for source in self._rank_sources.values():
                    source.finish()

    def _read_ready(self) -> int:
        """Read the pipes that have data, and count the bytes. The end of a pipe counts as one."""
        size = 0
        with self._changed:
            for key, _ in self._selector.select(0):
                with contextlib.suppress(BlockingIOError):
                    data = os.read(key.fd, CHUNK_BYTES)
                    size += len(data) or 1
                    if key.data is None:
                        self._take_events(data)
                    elif data:
                        key.data.feed(data)
                    else:
                        key.data.finish()
                        self._selector.unregister(key.fd)
                        os.close(key.fd)
        return size

    def _take_events(self, data: bytes) -> None:
        *lines, self._event_text = (self._event_text + data).split(b"\n")
        for kind, rank, number in (
            (kind, int(rank), int(number)) for kind, rank, number in map(bytes.split, lines)
        ):
            if kind == b"start":
                self._hooked_pids[rank] = number
                if rank not in self._rank_sources:  # Its hook waits for this.
                    self._rank_sources[rank] = Source(self._logbook, rank)
                    self._open_pipe(rank, self._rank_sources[rank])
            elif self._hooked_pids.pop(rank, None):
                self._note_exit(rank, number, self._rank_sources[rank])
        self._changed.notify_all()
