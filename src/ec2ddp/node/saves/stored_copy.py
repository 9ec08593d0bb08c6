"""A node's copy of a run in the store: its record, log and code. Its files travel as saves."""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
import time
from dataclasses import dataclass

from ec2ddp.core.codec import decode, encode
from ec2ddp.core.files import locks
from ec2ddp.core.files.copying import discard, require_space
from ec2ddp.core.files.documents import Format, write_text
from ec2ddp.core.files.listing import PARTIAL, Entry, Listing, total_size
from ec2ddp.core.files.trees import Tree
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.core.run.roster import Endpoint, StoreAt
from ec2ddp.core.store import pool
from ec2ddp.core.store.connect import open_store
from ec2ddp.core.store.protocol import POOL, Store, copy_key, read_document
from ec2ddp.errors import DamagedError
from ec2ddp.node.runs import records, run_code
from ec2ddp.node.runs.records import STATE
from ec2ddp.node.saves import blobs
from ec2ddp.node.saves.manifests import Chunk, File, as_listing

_RECORDS = ("state.json", "plan.json")


@dataclass(frozen=True)
class _Index:
    # The outputs and the log that an earlier release stored here, with the times that a bucket does not keep.
    files: Listing
    # The log's chunks, so that one which has grown sends only its tail.
    log: list[Chunk]


_INDEX = Format(_Index, "The node writes it anew.", lambda index: {**index, "log": []})


def _index(store: Store, key: str) -> _Index:
    if index := read_document(store, f"{key}/index.json", _INDEX):
        return index
    return _Index({n: e for n, e in store.listing(key).items() if not n.startswith("log-blobs/")}, [])


def stored_files(store: Store, node: str, run_id: str) -> Listing:
    """The files that an earlier release put in a node's copy."""
    return _index(store, copy_key(node, run_id)).files


def store_log(store: Store, paths: RunPaths, plan: Plan) -> None:
    key, before = copy_key(plan.part, paths.id), _Index({}, [])
    with contextlib.suppress(DamagedError):
        before = read_document(store, f"{key}/index.json", _INDEX) or before
    if (size := os.path.getsize(paths.log)) == sum(chunk.size for chunk in before.log) and size:
        return
    chunks, spool = [], f"{paths.folder}/log{PARTIAL}"
    with open(paths.log, "rb") as log:
        for chunk, data in blobs.cut(log, size, before.log):
            chunks.append(chunk)
            if chunk not in before.log:
                with open(spool, "wb") as file:
                    file.write(data)
                store.put(f"{key}/log-blobs", as_listing({chunk.hash: chunk.size}), {chunk.hash: spool})
    discard(spool)
    store.write(f"{key}/index.json", _INDEX.dumps(_Index(before.files, chunks)))
    if old := [chunk.hash for chunk in set(before.log) - set(chunks)]:
        store.remove(f"{key}/log-blobs", old)


def get_log(store: Store, node: str, run_id: str, path: str) -> None:
    """Write a node's stored log to a path, if there is one."""
    key = copy_key(node, run_id)
    with tempfile.TemporaryDirectory(PARTIAL, dir=os.path.dirname(path)) as folder:
        for _ in range(3):  # A node that goes on may replace the last chunk meanwhile.
            index = _index(store, key)
            wanted = as_listing({chunk.hash: chunk.size for chunk in index.log})
            if wanted and len(store.get(f"{key}/log-blobs", wanted, folder)) == len(wanted):
                log = File("log", Entry(0, time.time_ns(), 0o100644), index.log, 0)
                return blobs.place(log, {blob: f"{folder}/{blob}" for blob in wanted}, path)
            if not wanted:
                if "log" in index.files and store.get(key, {"log": index.files["log"]}, folder):
                    os.replace(f"{folder}/log", path)
                break
    return None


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
    return decode(
        RunInfo, {**vars(plan.about), "ended": state.get("copied") or state.get("started"), **state}
    )


def store_record(store: Store, paths: RunPaths, plan: Plan, **changes: object) -> None:
    """Store the plan, and the state as it will be with these changes."""
    key, state = copy_key(plan.part, paths.id), {**records.read_state(paths), **changes}
    store.write(f"{key}/plan.json", PLAN.dumps(plan))
    store.write(f"{key}/state.json", STATE.dumps({**state, "copied": time.time()}))


def store_code(store: Store, paths: RunPaths, plan: Plan) -> None:
    """Store all that an attempt needs besides a save, which must not be committed before it."""
    key = copy_key(plan.part, paths.id)
    with locks.acquire(f"{paths.folder}/code.lock", math.inf) or contextlib.nullcontext():
        if store.read(f"{key}/code.json"):
            return
        code = run_code.tree_of(paths)[0]
        pool.send_tree(paths.root.common, store, plan.about.group, code)
        store_record(store, paths, plan)
        store.write(f"{key}/code.json", encode(pool.tree_path(code)))


def store_waiting(store: Store, plan: Plan) -> None:
    """Store a run that has not started. Its code is in the pool."""
    key = copy_key(plan.part, plan.about.id)
    store.write(f"{key}/code.json", encode(pool.tree_path(str(plan.job.code))))
    store.write(f"{key}/plan.json", PLAN.dumps(plan))
    store.write(f"{key}/state.json", STATE.dumps({"state": "queued", "copied": time.time()}))


def stored_code(store: Store, run_id: str) -> Tree | None:
    """A run's code in a store. The record names its tree, or in the releases could be the listing itself."""
    if (text := store.read(key := f"{copy_key('node0', run_id)}/code.json")) is None:
        return None
    return pool.read_tree(store, json.loads(text)) if text.startswith('"') else pool.parse_tree(text, key)


def restore_run(caller: Caller, at: StoreAt | None, lent: Endpoint | None, node: str, run_id: str) -> None:
    """Give a node a queued run, or what its predecessor had of one."""
    place = lent or at
    assert place
    store, paths = open_store(place, caller.root), caller.root.run(run_id)
    listing = {
        name: entry
        for name, entry in stored_files(store, node, run_id).items()
        if name not in (*_RECORDS, "code.json", "log")
    }
    require_space(paths.folder, total_size(listing))
    os.makedirs(paths.work, exist_ok=True)
    store.get(copy_key(node, run_id), listing, paths.folder)
    get_log(store, node, run_id, paths.log)
    if node == "node0" and (tree := stored_code(store, run_id)) is not None:
        lacking = run_code.expect(paths, run_id, tree)
        store.get(POOL, lacking, f"{paths.root.common}/{POOL}")
        run_code.lay_out(paths, tree)
    for name in _RECORDS:  # Last, because a run that has them counts as restored.
        if text := store.read(f"{copy_key(node, run_id)}/{name}"):
            write_text(f"{paths.folder}/{name}", text)
