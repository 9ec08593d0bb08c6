"""Finds the files in which a run logs its metrics, and sends parts of them. The laptop parses them."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from typing import Iterator, NamedTuple

from ec2ddp.core.files.listing import CHUNK_BYTES, PARTIAL, signature
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.plan import PLAN
from ec2ddp.node.runs.workspace import given

JSONL, EVENTS, CSV, TRAINER_STATE = KINDS = "metrics.jsonl", "tfevents", "metrics.csv", "trainer_state.json"
LEAST_REST_S = 3
# A search rests this many times as long as it took, so that a large folder costs the job next to nothing.
REST_FACTOR = 100


class MetricFile(NamedTuple):
    # As among the node's fetched outputs.
    name: str
    path: str
    size: int
    modified_ns: int


def kind_of(path: str) -> str | None:
    name = os.path.basename(path)
    if f".{EVENTS}." in name and not name.endswith((PARTIAL, ".profile-empty")):
        return EVENTS
    return name if name in (JSONL, TRAINER_STATE) else CSV if name.lower() == CSV else None


def _walk(paths: RunPaths, found: dict[str, str]) -> Iterator[None]:
    """Adds metrics files to `found`, upper folders first. It yields often, so that it can be paused."""
    pending = collections.deque([(paths.work, "")])
    plan, inputs = PLAN.read_cache(paths.plan), None
    if plan and plan.uses_head_folder:
        return
    if plan and plan.job.checkpoint_path:
        checkpoint = paths.checkpoint(plan.job.checkpoint_path)
        if not f"{checkpoint}/".startswith(f"{paths.work}/"):
            pending.append((checkpoint, f"checkpoint/{os.path.basename(checkpoint)}/"))
    while pending:
        folder, prefix = pending.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                name = prefix + entry.name
                if entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, f"{name}/"))
                elif name not in found and kind_of(name) and entry.is_file(follow_symlinks=False):
                    inputs = given(paths) if inputs is None else inputs
                    if inputs.get(name) != signature(entry.stat()):  # Old logs may have come with the code.
                        found[name] = entry.path
                yield


class _Search:
    def __init__(self, paths: RunPaths) -> None:
        self.found: dict[str, str] = {}
        self._paths, self._walk = paths, _walk(paths, self.found)
        self._took_s = self._rests_until = 0.0

    def go_on(self, patience_s: float) -> None:
        began = time.monotonic()
        if began < self._rests_until:
            return
        is_cut_short = any(time.monotonic() - began > patience_s for _ in self._walk)
        self._took_s += time.monotonic() - began
        if not is_cut_short:
            self._rests_until = time.monotonic() + max(LEAST_REST_S, REST_FACTOR * self._took_s)
            self._walk, self._took_s = _walk(self._paths, self.found), 0


# They last as long as the agent. A run's end starts a new one, which misses nothing that came late.
_searches: dict[tuple[str, bool], _Search] = {}


def list_metric_files(caller: Caller, run: str, is_over: bool, patience_s: float) -> list[MetricFile] | None:
    """Lists the files found so far, with their present sizes. None if this node has no such run."""
    paths = caller.root.run(run)
    if not os.path.exists(paths.plan):
        return None
    search = _searches.setdefault((paths.folder, is_over), _Search(paths))
    search.go_on(patience_s)
    files = []
    for name, path in list(search.found.items()):
        try:
            status = os.stat(path)
            files.append(MetricFile(name, path, status.st_size, status.st_mtime_ns))
        except OSError:
            del search.found[name]
    return files


def send_part(caller: Caller, path: str, offset: int, size: int) -> None:
    # Trainers delete their older checkpoints.
    with contextlib.suppress(FileNotFoundError, PermissionError), open(caller.path(path), "rb") as file:
        file.seek(offset)
        while chunk := file.read(min(size, CHUNK_BYTES)):
            caller.wire.send_data(chunk)
            size -= len(chunk)
