"""What is asked of a login node about runs on its shared disk."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from typing import NamedTuple

from ec2ddp.errors import NodeError
from ec2ddp.node.batch import first_release
from ec2ddp.node.batch.order import FOLDER_FORMAT, ORDER, Folder, Notes, Order
from ec2ddp.node.files import locks
from ec2ddp.node.files.copying import discard
from ec2ddp.node.files.documents import read_cache, write_json
from ec2ddp.node.output.logbook import start_of_tail
from ec2ddp.node.rpc.server import Caller
from ec2ddp.node.runner.asking import dial_runner
from ec2ddp.node.runs import records
from ec2ddp.node.runs.attempts import Wishes
from ec2ddp.node.runs.info import RunInfo

# After this, the scheduler is left to end the run.
STOP_WAIT_S = 15
LOG_CHUNK_BYTES = 1 << 21


class Report(NamedTuple):
    # None until an attempt that is due has begun.
    run: RunInfo | None
    notes: Notes
    is_stopped: bool
    # For how long a job has been expected that has given no sign yet.
    awaited_s: float


def is_of_first_release(caller: Caller, path: str) -> bool:
    version = read_cache(Folder(path).format, int) or 1
    FOLDER_FORMAT.parse({"format": version}, path)
    return version == 1


def report(caller: Caller, runs: list[RunInfo]) -> list[Report]:
    return [_report(caller, Folder(str(run.folder)), run) for run in runs]


def _report(caller: Caller, folder: Folder, filed: RunInfo) -> Report:
    names = set()
    with contextlib.suppress(FileNotFoundError):  # Listing also makes NFS look for files that it missed.
        names = {f"{folder.path}/{name}" for name in os.listdir(folder.path)}
    if is_of_first_release(caller, folder.path):
        run = first_release.describe(folder, filed)
    else:
        run = None if folder.wishes in names else records.describe(folder.node(0))
    notes = read_cache(folder.notes, Notes) or Notes()
    is_unheard_of = not (run or notes.job_id or folder.output in names)
    papers = names & {folder.script, folder.wishes, folder.notes} if is_unheard_of or notes.is_next else ()
    awaited_s = time.time() - max(map(os.path.getmtime, papers), default=0)
    return Report(run, notes, folder.stopped in names, awaited_s)


def settle(caller: Caller, paths: list[str]) -> None:
    """The scheduler vouches for none of these runs. Unless a runner still answers, they are over."""
    for folder in map(Folder, paths):
        try:
            dial_runner(folder.node(0), "files").close()
        except NodeError:
            discard(*glob.glob(f"{glob.escape(folder.path)}/node*/active/*.lock"), *_secrets(folder))


def stop(caller: Caller, paths: list[str], waits: bool) -> None:
    folders = [Folder(path) for path in paths if os.path.isdir(path)]
    for folder in folders:
        open(folder.stopped, "w").close()
        discard(*_secrets(folder))
        if locks.is_held(folder.node(0).lock):
            records.ask_to_stop(folder.node(0), "user")
    give_up_at = time.monotonic() + STOP_WAIT_S * waits
    while any(locks.is_held(folder.node(0).lock) for folder in folders) and time.monotonic() < give_up_at:
        time.sleep(0.1)


def read_order(caller: Caller, path: str) -> Order:
    with open(script := Folder(path).script, errors="replace") as file:
        return ORDER.loads(file.read().rpartition("<<'JOB'\n")[2].partition("\nJOB\n")[0], script)


def ask_again(caller: Caller, path: str, wishes: Wishes, secrets: dict[str, str]) -> None:
    """Before its script is submitted anew."""
    folder = Folder(path)
    write_json(folder.wishes, wishes)
    if secrets:
        write_json(folder.secrets, secrets)
    discard(folder.stopped, folder.notes, folder.output)


def _secrets(folder: Folder) -> list[str]:
    return glob.glob(f"{glob.escape(folder.secrets)}*")


def find_tails(caller: Caller, path: str, nodes: list[int], count: int, rank: int | None) -> list[int]:
    return [start_of_tail(Folder(path).log(node), count, rank) for node in nodes]


def read_logs(caller: Caller, path: str, nodes: list[int], offsets: list[int], is_over: bool) -> list[int]:
    """Send the whole lines that have been added, and return the new offsets."""
    for index, node in enumerate(nodes):
        with contextlib.suppress(FileNotFoundError), open(Folder(path).log(node), "rb") as log:
            log.seek(offsets[index])
            while chunk := log.read(LOG_CHUNK_BYTES):
                is_cut_here = is_over or len(chunk) == LOG_CHUNK_BYTES
                if not (lines := chunk[: chunk.rfind(b"\n") + 1] or chunk * is_cut_here):
                    break
                caller.wire.send_data(lines if lines.endswith(b"\n") else lines + b"\n")
                offsets[index] = log.seek(offsets[index] + len(lines))
    return offsets


def remarks(caller: Caller, path: str) -> str:
    """The last of what the scheduler, srun and the script itself have said."""
    lines = first_release.end_of(Folder(path).output).splitlines()
    return "\n".join([line for line in lines if not line.startswith("[node")][-20:])
