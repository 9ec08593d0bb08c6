"""Run folders of format 1, whose batch scripts kept their state themselves."""

from __future__ import annotations

import os
from dataclasses import replace

from ec2ddp.core.files.documents import read_cache
from ec2ddp.core.files.listing import Listing, list_files
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.info import RunInfo
from ec2ddp.node.batch.run_folder import FOLDER_FORMAT, RunFolder
from ec2ddp.node.output.first_error import last_real_exception
from ec2ddp.node.output.logbook import end_of

# The script's exit status when it was told to end.
TERMINATED = 143


def is_format1(caller: Caller, path: str) -> bool:
    version = read_cache(RunFolder(path).format, int) or 1
    FOLDER_FORMAT.parse({"format": version}, path)
    return version == 1


def describe(folder: RunFolder, filed: RunInfo) -> RunInfo | None:
    started, ended = ([*map(int, end_of(f"{folder.path}/{name}").split())] for name in ("started", "ended"))
    if not started:
        return None
    run = replace(filed, state="running", started=started[0], attempts=1)
    if len(ended) < 2:
        return run
    run = replace(run, exit_code=ended[0], ended=ended[1])
    if ended[0] in (0, TERMINATED):
        return replace(run, state="interrupted" if ended[0] else "succeeded")
    cause = last_real_exception("".join(end_of(folder.log(rank)) for rank in range(run.nodes)))
    return replace(run, state="failed", reason=f"its exit status was {ended[0]}", tail=cause and cause[:500])


def list_outputs(caller: Caller, path: str) -> Listing:
    with open(f"{path}/deployed", "rb") as file:
        given = [os.fsdecode(entry).split(" ", 2) for entry in file.read().split(b"\0")[:-1]]
    deployed = {name: (int(size), time.partition(".")) for size, time, name in given}
    same = {name: (size, int(s + ns[:9].ljust(9, "0"))) for name, (size, (s, _, ns)) in deployed.items()}
    return {
        name: entry for name, entry in list_files(RunFolder(path).work).items() if same.get(name) != entry[:2]
    }
