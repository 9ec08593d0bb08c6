"""Telling a job's ranks from its shells, launchers and data loaders, where no hook has announced them."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from ec2ddp.node.machine import processes

_LAUNCHER = re.compile(
    r"(^|/)(torchrun|accelerate|deepspeed)$|^(torch\.distributed|deepspeed\.launcher|accelerate\.)"
)


class _Process(NamedTuple):
    argv: list[str]
    name: str
    env: dict[str, str]

    @property
    def runs_a_script(self) -> bool:
        program = next((word for word in self.argv[1:] if not word.startswith("-")), "")
        return os.path.basename(self.argv[0]).startswith("python") and not _LAUNCHER.search(program)

    def is_rank_below(self, parent: _Process) -> bool:
        """Whether its parent started it as a rank, as Lightning and `mp.spawn` do."""
        is_spawned = "--multiprocessing-fork" in self.argv and "--multiprocessing-fork" not in parent.argv
        is_numbered = self.env.get("LOCAL_RANK", "0") != parent.env.get("LOCAL_RANK", "0")
        return self.runs_a_script and self.name != "pt_data_worker" and (is_spawned or is_numbered)


def find_ranks(run_folder: str) -> list[tuple[int | None, int]]:
    """The processes that are ranks, each with its number where its variables tell it."""
    parents = processes.parents_of(processes.of_run(run_folder, os.getpid()))
    known = {pid: found for pid in sorted(parents) if (found := _read(pid))}

    def is_rank(pid: int) -> bool:
        above = parents[pid]
        while above in known and not known[above].runs_a_script:
            above = parents[above]
        return known[pid].is_rank_below(known[above]) if above in known else known[pid].runs_a_script

    ranks = {pid: known[pid].env.get("RANK", "") for pid in known if is_rank(pid)}
    return [(int(rank) if rank.isdecimal() else None, pid) for pid, rank in ranks.items()]


def _read(pid: int) -> _Process | None:
    def fields(name: str) -> list[str]:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read()).split("\0")

    with contextlib.suppress(OSError):
        env = dict(pair.split("=", 1) for pair in fields("environ") if "=" in pair)
        return _Process(fields("cmdline"), fields("comm")[0].strip(), env)
    return None
