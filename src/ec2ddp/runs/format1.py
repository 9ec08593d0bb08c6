"""Reads what the first release left in a store, in a fetched run or on a scheduler's disk."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ec2ddp.core.files.listing import Listing
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import PLAN
from ec2ddp.core.store.protocol import Store, read_document
from ec2ddp.model.runs import is_chosen
from ec2ddp.node.batch.format1 import is_format1, list_outputs
from ec2ddp.node.saves.outputs import checkpoint_place
from ec2ddp.remote.session import Session
from ec2ddp.runs import results


def stored_layout(
    store: Store, key: str, files: Listing, read: Callable[[str], Listing]
) -> tuple[dict[str, str], Listing]:
    """Where a copy's spare checkpoint is fetched to, and the code that lies among its outputs."""
    if "deployed.json" not in files or not (plan := read_document(store, f"{key}/plan.json", PLAN)):
        return {}, {}
    places = {"kept": checkpoint_place(plan.job.checkpoint_path or "")}
    return places, read("deployed.json") | read("inputs.json")


def fetched_checkpoint(folder: Path, checkpoint: str) -> Path:
    """A fetched run with no save has its checkpoint among node0's outputs."""
    return folder / "node0" / checkpoint_place(checkpoint) / os.path.basename(checkpoint)


def applies_to(session: Session, run: RunInfo) -> bool:
    return session.call(session.cluster.door, is_format1, str(run.folder))


def has_one_log_for_a_node(session: Session, run: RunInfo) -> bool:
    return bool(run.batch and run.batch.launcher not in ("direct", "mpirun") and applies_to(session, run))


def fetch_submitted(session: Session, run: RunInfo, to: Path, only: Sequence[str]) -> tuple[Path, list[str]]:
    """Fetch a submitted run's outputs. Returns its folder here, and the names of its logs there."""
    door, target = session.cluster.door, results.begin(to, run)
    outputs = submitted_outputs(session, run, only)
    session.disk_of(door).get(f"{run.folder}/work", outputs, str(target / "node0"))
    return target, [f"node{rank}.log" for rank in range(run.nodes)]


def submitted_outputs(session: Session, run: RunInfo, patterns: Sequence[str]) -> Listing:
    outputs = session.call(session.cluster.door, list_outputs, str(run.folder))
    return {name: entry for name, entry in outputs.items() if is_chosen("node0", name, patterns)}
