"""A fetched run's folder on this machine, with its run.json and its code."""

import contextlib
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from ec2ddp import state
from ec2ddp.core.files.copying import copy_file, inside, stamp
from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.files.listing import PARTIAL
from ec2ddp.core.files.trees import blob_listing
from ec2ddp.core.rpc.streaming import make_parent
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.core.store.pool import read_tree, tree_path
from ec2ddp.core.store.protocol import POOL, Store, copy_key, read_document
from ec2ddp.errors import DamagedError, HostError
from ec2ddp.model.cluster import node_name
from ec2ddp.model.runs import is_of, running_nodes
from ec2ddp.node.saves.stored_copy import stored_code
from ec2ddp.remote.session import Session
from ec2ddp.runs.spreading import ROOT

RECORD, CODE = "run.json", "code"
# Apart from the outputs, which only `fetch` writes. The record's key says of which state of the run they are.
METRICS, METRICS_OF = "saved-metrics", "metrics_of"
FETCHED = Format(Document, "Fetch the run again.")


def begin(to: Path, run: RunInfo) -> Path:
    folder = to / run.id
    folder.mkdir(parents=True, exist_ok=True)
    if to.name == state.RESULTS_FOLDER:
        (to / ".gitignore").write_text("*\n")
    update(folder, run.document())
    return folder


def update(folder: Path, more: Document) -> None:
    known = FETCHED.read_cache(folder / RECORD) or {}
    (folder / RECORD).write_text(json.dumps({"format": FETCHED.version, **known, **more}, indent=2))


def drop_metrics(folder: Path) -> None:
    if (FETCHED.read_cache(folder / RECORD) or {}).get(METRICS_OF):
        update(folder, {METRICS_OF: None})
        shutil.rmtree(folder / METRICS, ignore_errors=True)


def complete(session: Session, run: RunInfo, folder: Path, with_code: bool = True) -> None:
    """Add what it takes to repeat a run: its job and its kind of cluster in run.json, and its code."""
    nodes = (
        running_nodes(session.cluster, run)
        if not session.cluster.store or is_of(run, session.cluster)
        else []
    )
    on_nodes = [(session.disk_of(node), ROOT.run(run.id).folder) for node in nodes]
    elsewhere = session.store or (session.disk_of(session.cluster.door) if session.cluster.running else None)
    for store, place in [*on_nodes, *([(elsewhere, copy_key(node_name(0), run.id))] if elsewhere else [])]:
        with contextlib.suppress(HostError, DamagedError):  # The copies of its outputs say what is wrong.
            if plan := read_document(store, f"{place}/plan.json", PLAN):
                update(folder, {"job": asdict(plan.job), "cluster_settings": plan.cluster})
                if not with_code or (folder / CODE).exists() or _fetch_code(store, plan, folder):
                    return


def _fetch_code(store: Store, plan: Plan, folder: Path) -> bool:
    tree = read_tree(store, tree_path(plan.job.code)) if plan.job.code else stored_code(store, plan.about.id)
    draft, blobs = str(folder / f".{CODE}{PARTIAL}"), str(folder / f".blobs{PARTIAL}")
    try:
        if tree is None or len(store.get(POOL, blob_listing(tree), blobs)) < len(blob_listing(tree)):
            return False
        shutil.rmtree(draft, ignore_errors=True)
        os.mkdir(draft)
        for name, file in tree.items():
            make_parent(draft, path := inside(draft, name))
            os.symlink(file.link, path) if file.link else copy_file(f"{blobs}/{file.blob}", path)
            stamp(path, file.entry)
        os.rename(draft, folder / CODE)
    finally:
        shutil.rmtree(blobs, ignore_errors=True)
    return True


def names_in(root: Path) -> dict[Path, tuple[str, None, str | None]]:
    """Each fetched run's id and label, oldest first."""
    records = {folder: FETCHED.read_cache(folder / RECORD) or {} for folder in root.glob("*/")}
    oldest_first = sorted(records, key=lambda folder: str(records[folder].get("created")))
    return {folder: (folder.name, None, records[folder].get("label")) for folder in oldest_first}
