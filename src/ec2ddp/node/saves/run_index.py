"""Lists a store's runs without reading each one's record, and says which cluster has claimed a run."""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import dataclass

from ec2ddp.core.files.documents import Format
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import Store, read_document
from ec2ddp.errors import DamagedError, Ec2ddpError, NewerFormatError
from ec2ddp.node.saves.stored_copy import stored_run

# Of a run's first two nodes, one outlives the other.
_WITNESSES = ("node0", "node1")
_KEY, CLAIMS = "index/runs.json", "claims"
# A cluster that has claimed a run has started it by then, or never will.
CLAIM_S = 300


@dataclass(frozen=True)
class _Index:
    """The runs that have ended for good. Only `resume` changes one, and that leaves a claim."""

    runs: list[RunInfo]


_INDEX = Format(_Index, "")


def stored_runs(store: Store, only: str | None = None) -> list[RunInfo]:
    """The records of all runs in a store, or `only` of the run with that id."""
    from concurrent.futures import ThreadPoolExecutor  # It is slow to import, and runners do not need it.

    if only:
        return [run for node in _WITNESSES if (run := stored_run(store, node, only))]
    with ThreadPoolExecutor(8) as threads:
        listings = threads.map(lambda node: store.children(f"mirror/{node}/runs"), _WITNESSES)
        claims, index = threads.submit(store.listing, CLAIMS), _Index([])
        with contextlib.suppress(DamagedError, NewerFormatError):
            index = read_document(store, _KEY, _INDEX) or index
        places = [(node, run_id) for node, ids in zip(_WITNESSES, listings) for run_id in ids]
        present, claimed = {run_id for _, run_id in places}, claims.result()
        settled = {
            r.id: r for r in index.runs if r.id in present and f"{r.id}/{r.attempts + 1}" not in claimed
        }
        unread = [place for place in places if place[1] not in settled]
        reports = [run for run in threads.map(lambda place: stored_run(store, *place), unread) if run]
    ended = [
        run
        for run in lifecycle.reconcile_all(reports)
        if run.stored and lifecycle.is_final(run) and f"{run.id}/{run.attempts + 1}" not in claimed
    ]
    if ended or len(settled) < len(index.runs):
        with contextlib.suppress(Ec2ddpError, OSError):  # The store may be full, or only to be read.
            store.write(_KEY, _INDEX.dumps(_Index([*settled.values(), *ended])))
    return [*settled.values(), *reports]


def list_stored_runs(caller: Caller, only: str | None) -> list[RunInfo]:
    return stored_runs(LocalFolder(caller.root.path), only)


def claim(store: Store, run: RunInfo, cluster_id: str) -> None:
    """Take a run's next attempt for one cluster. Only a bucket can have rivals, and there one wins."""
    key, text = f"{CLAIMS}/{run.id}/{run.attempts + 1}", json.dumps([cluster_id, time.time()])
    if not getattr(store, "create", lambda *_: False)(key, text):
        holder, since = json.loads(store.read(key) or text)
        if holder != cluster_id and time.time() - since < CLAIM_S:
            raise Ec2ddpError(
                f"Cluster {holder} has just resumed run {run.id}. `ec2ddp logs {run.id}` shows it."
            )
        store.write(key, text)


def rival(store: Store, plan: Plan) -> str | None:
    """The other cluster that has taken this run over, if any."""
    folder = f"{CLAIMS}/{plan.about.id}"
    if not (plan.store and plan.store.url and (claims := store.children(folder))):
        return None
    holder: str = json.loads(store.read(f"{folder}/{max(claims, key=int)}") or "[null]")[0]
    return holder if plan.about.cluster_id not in (None, holder) else None
