"""What is asked of a login node about runs on its shared disk."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from typing import NamedTuple

from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.parallel import wait_until
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import NodeError
from ec2ddp.node.agent import removal
from ec2ddp.node.agent.runner_calls import dial_runner
from ec2ddp.node.attempts import AttemptChanges
from ec2ddp.node.batch import format1
from ec2ddp.node.batch.run_folder import BATCH_SPEC, COMMON, BatchSpec, Notes, RunFolder
from ec2ddp.node.output.logbook import end_of, start_of_tail
from ec2ddp.node.runs import records

# After this, the scheduler is left to end the run.
STOP_WAIT_S = 15
LOG_CHUNK_BYTES = 1 << 21


class FolderStatus(NamedTuple):
    # None until an attempt that is due has begun.
    run: RunInfo | None
    notes: Notes
    is_stopped: bool
    # For how long a job has been expected that has given no sign yet.
    awaited_s: float


def report(caller: Caller, runs: list[RunInfo]) -> list[FolderStatus]:
    return [_report(caller, RunFolder(str(run.folder)), run) for run in runs]


def _report(caller: Caller, folder: RunFolder, filed: RunInfo) -> FolderStatus:
    names = set()
    with contextlib.suppress(FileNotFoundError):  # Listing also makes NFS look for files that it missed.
        names = {f"{folder.path}/{name}" for name in os.listdir(folder.path)}
    if format1.is_format1(caller, folder.path):
        run = format1.describe(folder, filed)
    else:
        run = None if folder.resume_file in names else records.describe(folder.node(0))
    notes = read_cache(folder.notes, Notes) or Notes()
    is_unheard_of = not (run or notes.job_id or folder.output in names)
    papers = (
        names & {folder.script, folder.resume_file, folder.notes} if is_unheard_of or notes.is_next else ()
    )
    awaited_s = time.time() - max(map(os.path.getmtime, papers), default=0)
    return FolderStatus(run, notes, folder.stopped in names, awaited_s)


def settle(caller: Caller, paths: list[str]) -> None:
    """Clear the locks and secrets of runs that no job backs, unless a runner still answers."""
    for folder in map(RunFolder, paths):
        try:
            dial_runner(folder.node(0), "files").close()
        except NodeError:
            discard(*glob.glob(f"{glob.escape(folder.path)}/node*/active/*.lock"), *_secrets(folder))


def stop(caller: Caller, paths: list[str], waits: bool) -> None:
    folders = [RunFolder(path) for path in paths if os.path.isdir(path)]
    for folder in folders:
        open(folder.stopped, "w").close()
        discard(*_secrets(folder))
        if locks.is_held(folder.node(0).lock):
            records.ask_to_stop(folder.node(0), "user")
    if waits:
        wait_until(lambda: not any(locks.is_held(one.node(0).lock) for one in folders), STOP_WAIT_S, 0.1)


def read_spec(caller: Caller, path: str) -> BatchSpec:
    with open(script := RunFolder(path).script, errors="replace") as file:
        return BATCH_SPEC.loads(file.read().rpartition("<<'JOB'\n")[2].partition("\nJOB\n")[0], script)


def ask_again(caller: Caller, path: str, changes: AttemptChanges, secrets: dict[str, str]) -> None:
    """Prepare a run's folder for its script to be submitted anew."""
    folder = RunFolder(path)
    write_json(folder.resume_file, changes)
    if secrets:
        write_json(folder.secrets, secrets)
    folder.keep_output()
    discard(folder.stopped, folder.notes, folder.output)


def remove_run(caller: Caller, path: str, run: RunInfo) -> None:
    """Delete a run's folder, and the code and data that no other run in its workdir has a use for."""
    folder = RunFolder(path)
    if folder.id != run.id:
        raise NodeError(f"{path} is not the folder of run {run.id}, so it stays.")
    others = set(os.listdir(folder.workdir)) - {run.id}
    kept = [*others, *(name.rpartition("-")[0] for name in others)]  # With the sweeps that they are of.
    for common in glob.glob(f"{glob.escape(folder.workdir)}/{COMMON}/*/uses"):
        project = caller._replace(root=Root(os.path.dirname(common)))
        removal.sweep_pools(project, list({run.id, run.group} - set(kept)), kept, False)
        removal.remove_runs(project, [run])
    removal.delete_folder(path)


def _secrets(folder: RunFolder) -> list[str]:
    return glob.glob(f"{glob.escape(folder.secrets)}*")


def find_tails(caller: Caller, path: str, nodes: list[int], count: int, rank: int | None) -> list[int]:
    return [start_of_tail(RunFolder(path).log(node), count, rank) for node in nodes]


def read_logs(caller: Caller, path: str, nodes: list[int], offsets: list[int], is_over: bool) -> list[int]:
    """Send the whole lines that have been added, and return the new offsets."""
    for index, node in enumerate(nodes):
        with contextlib.suppress(FileNotFoundError), open(RunFolder(path).log(node), "rb") as log:
            log.seek(offsets[index])
            while chunk := log.read(LOG_CHUNK_BYTES):
                is_cut_here = is_over or len(chunk) == LOG_CHUNK_BYTES
                if not (lines := chunk[: chunk.rfind(b"\n") + 1] or (chunk if is_cut_here else b"")):
                    break
                caller.wire.send_data(lines if lines.endswith(b"\n") else lines + b"\n")
                offsets[index] = log.seek(offsets[index] + len(lines))
    return offsets


def remarks(caller: Caller, path: str) -> str:
    """The last of what the scheduler, srun and the script itself have said."""
    lines = end_of(RunFolder(path).output).splitlines()
    return "\n".join([line for line in lines if not line.startswith("[node")][-20:])
