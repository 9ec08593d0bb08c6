"""Run folders of format 1, whose batch scripts kept their state themselves."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from ec2ddp.core.files.listing import Listing, list_files
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.info import RunInfo
from ec2ddp.node.batch.run_folder import RunFolder
from ec2ddp.node.output.first_error import last_real_exception

# The script's exit status when it was told to end.
TERMINATED = 143
END_BYTES = 32_000


def end_of(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - END_BYTES))
        return file.read().decode(errors="replace")
    return ""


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
