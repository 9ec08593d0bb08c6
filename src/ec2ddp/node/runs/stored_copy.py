"""A node's copy of a run in the store: its record, log, code and outputs."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ec2ddp.core.codec import decode, encode
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import SMALL_BYTES, require_space, those_that_fit
from ec2ddp.core.files.documents import Format, read_listing, write_text
from ec2ddp.core.files.listing import Entry, Listing, changed, list_files, list_path, total_size
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.core.run.roster import Endpoint, StoreAt
from ec2ddp.core.store.connect import open_store
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.pool import get_from_pool, missing_from_pool, put_in_pool
from ec2ddp.core.store.protocol import Store, copy_key, read_document
from ec2ddp.errors import DamagedError, NodeError
from ec2ddp.node.runs import records
from ec2ddp.node.runs.outputs import output_parts
from ec2ddp.node.runs.records import STATE

# The record of a run counts the copies of its first two nodes: one of them outlives the other.
_WITNESSES = ("node0", "node1")
_RECORDS = ("state.json", "plan.json")


@dataclass(frozen=True)
class _Index:
    """The files of a copy, with the times and modes that a bucket does not keep."""

    files: Listing


_INDEX = Format(_Index, "The node writes it anew.")


def stored_files(store: Store, node: str, run_id: str) -> Listing:
    """The files of a node's copy, by its index if it has one."""
    key = copy_key(node, run_id)
    index = read_document(store, f"{key}/index.json", _INDEX)
    return index.files if index else store.listing(key)


def stored_run(store: Store, node: str, run_id: str) -> RunInfo | None:
    """The run as it was last copied. That moment is its `ended`, if it was going then."""
    key = copy_key(node, run_id)
    try:
        plan = read_document(store, f"{key}/plan.json", PLAN)
        state = read_document(store, f"{key}/state.json", STATE)
    except DamagedError as damage:
        return RunInfo(run_id, run_id, "", "interrupted", 0, 0, 0, exit_code=1, reason=str(damage))
    if not (plan and state):
        return None
    return decode(RunInfo, {**vars(plan.about), "ended": state.get("stored", state.get("started")), **state})


def stored_runs(store: Store) -> list[RunInfo]:
    places = [(node, run_id) for node in _WITNESSES for run_id in store.children(f"mirror/{node}/runs")]
    with ThreadPoolExecutor(8) as pool:
        return [run for run in pool.map(lambda place: stored_run(store, *place), places) if run]


def list_stored_runs(caller: Caller) -> list[RunInfo]:
    return stored_runs(LocalFolder(caller.root.path))


def copy_run(store: Store, paths: RunPaths, plan: Plan, room_for_saves: int) -> None:
    """Bring the copy up to date. What can be stored is, and then this raises for the rest."""
    key = copy_key(plan.part, paths.id)
    index = None
    with contextlib.suppress(DamagedError):
        index = read_document(store, f"{key}/index.json", _INDEX)
    sent = dict(index.files) if index else {}
    is_over = store_record(store, paths, plan)  # First, so that a copy which is cut short says so.
    sources = _sources(paths, is_over)
    present = {name: entry for name, (_, entry) in sources.items()}
    wanted = changed(present, sent)
    fitting = those_that_fit(wanted, max(store.room() - room_for_saves, SMALL_BYTES))
    paths_of = {name: path for name, (path, _) in sources.items()}
    for batch in (those_that_fit(fitting, SMALL_BYTES), fitting):
        if left := changed(batch, sent):
            sent.update(store.put(key, left, paths_of))
            store.write(f"{key}/index.json", _INDEX.dumps(_Index(sent)))
    if gone := list(sent.keys() - present.keys()):
        store.write(f"{key}/index.json", _INDEX.dumps(_Index({n: sent[n] for n in sent if n in present})))
        store.remove(key, gone)
    if plan.node_rank == 0:
        store_code(store, paths, plan)
    if large := wanted.keys() - fitting.keys():
        name = max(large, key=lambda name: wanted[name].size)
        raise NodeError(
            f"it has no room for {name.partition('/')[2] or name} ({wanted[name].size / 1e6:,.0f} MB)."
        )
    if is_over and (unread := [name for name in fitting if name not in sent]):
        raise NodeError(f"{unread[0].partition('/')[2]} cannot be read.")
    if is_over:
        store_record(store, paths, plan, is_complete=True)


def store_record(store: Store, paths: RunPaths, plan: Plan, is_complete: bool = False) -> bool:
    """Store the plan and the state, and return whether the run is over."""
    key, state = copy_key(plan.part, paths.id), records.read_state(paths)
    is_short = state.get("ended") and not is_complete
    problem = f"{plan.node}: the last copy of its outputs has not been finished." if is_short else None
    store.write(f"{key}/plan.json", PLAN.dumps(plan))
    store.write(f"{key}/state.json", STATE.dumps({**state, "stored": time.time(), "store_problem": problem}))
    return bool(state.get("ended"))


def store_code(store: Store, paths: RunPaths, plan: Plan) -> None:
    """Store all that an attempt needs besides a save, which must not be committed before it."""
    key = copy_key(plan.part, paths.id)
    with locks.acquire(f"{paths.folder}/code.lock", math.inf) or contextlib.nullcontext():
        if store.read(f"{key}/code.json"):
            return
        deployed = read_listing(paths.deployed)
        intact = {
            name: entry for name, entry in list_files(paths.work).items() if deployed.get(name) == entry
        }
        put_in_pool(store, missing_from_pool(store, intact), paths.work)
        store_record(store, paths, plan)
        store.write(f"{key}/code.json", encode(deployed))


def _sources(paths: RunPaths, is_over: bool) -> dict[str, tuple[str, Entry]]:
    """Each file's name in the copy, its path and its entry. The checkpoint travels as saves instead."""
    sources = {}
    for part in output_parts(paths, with_checkpoint=False, through_links=is_over):
        for name, entry in part.listing.items():
            sources[os.path.relpath(f"{part.folder}/{name}", paths.folder)] = (f"{part.folder}/{name}", entry)
    sources.update({name: (paths.log, entry) for name, entry in list_path(paths.log).items()})
    return sources


def store_waiting(store: Store, plan: Plan, code_key: str) -> None:
    """Store a run that has not started. Its code is in the pool, listed under `code_key`."""
    key = copy_key(plan.part, plan.about.id)
    store.write(f"{key}/code.json", encode(code_key))
    store.write(f"{key}/plan.json", PLAN.dumps(plan))
    store.write(f"{key}/state.json", STATE.dumps({"state": "queued", "stored": time.time()}))


def restore_run(caller: Caller, at: StoreAt | None, lent: Endpoint | None, node: str, run_id: str) -> None:
    """Give a node a queued run, or what its predecessor had of one."""
    place = lent or at
    assert place
    store, paths = open_store(place, caller.root), caller.root.run(run_id)
    listing = {
        name: entry
        for name, entry in stored_files(store, node, run_id).items()
        if name not in (*_RECORDS, "code.json")
    }
    require_space(paths.folder, total_size(listing))
    os.makedirs(paths.work, exist_ok=True)
    store.get(copy_key(node, run_id), listing, paths.folder)
    if code := store.read(f"{copy_key(node, run_id)}/code.json"):
        if isinstance(key := json.loads(code), str):  # The runs of a sweep share one listing.
            code = store.read(key) or "{}"
        deployed, present = decode(Listing, json.loads(code)), list_files(paths.work)
        get_from_pool(store, {name: deployed[name] for name in deployed.keys() - present.keys()}, paths.work)
        write_text(paths.deployed, code)
    for name in _RECORDS:  # Last, because a run that has them counts as restored.
        if text := store.read(f"{copy_key(node, run_id)}/{name}"):
            write_text(f"{paths.folder}/{name}", text)
