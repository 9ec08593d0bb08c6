"""Bringing a run's newest save to this machine, and giving one to a new run."""

import os
import shutil
import time
from pathlib import Path

from ec2ddp.console import Console, Progress
from ec2ddp.core.files.copying import copy_file, inside, require_space, stamp
from ec2ddp.core.files.listing import (
    PARTIAL,
    Listing,
    checksum,
    is_same,
    list_files,
    list_path,
    signature,
    total_size,
)
from ec2ddp.core.rpc.streaming import make_parent
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.store.protocol import Store, blobs_key
from ec2ddp.errors import DamagedError, Ec2ddpError, SettingError
from ec2ddp.model.cluster import node_name
from ec2ddp.model.runs import running_nodes
from ec2ddp.node.saves import blobs
from ec2ddp.node.saves.manifests import SAVE, File, Save, commit, read_saves
from ec2ddp.remote.session import Session
from ec2ddp.runs import format1
from ec2ddp.settings.job import Job

FOLDER, RECORD = "checkpoint", "checkpoint.json"


def fetch_save(session: Session, run: RunInfo, folder: Path, console: Console) -> Save | None:
    """Write the newest save that can be had to `folder/checkpoint`, whole or not at all."""
    nodes = running_nodes(session.open().cluster, run)
    for tries_left in reversed(range(3)):  # A job that goes on may replace the save meanwhile.

        def holdings(store: Store) -> tuple[Store, list[Save], Listing]:
            return store, read_saves(store, run.id, console.warn), store.listing(blobs_key(run.id))

        held = list(
            session.each_that_answers(nodes, lambda node: holdings(session.disk_of(node)))[0].values()
        )
        held += [holdings(store)] if (store := session.store) else []
        available = {blob for _, _, present in held for blob in present}
        saves = sorted((save for _, saves, _ in held for save in saves), key=lambda save: -save.number)
        if not (save := next((save for save in saves if save.blobs.keys() <= available), None)):
            break
        try:
            _write(save, [(store, present) for store, _, present in held], folder, console)
            return save
        except DamagedError:
            if not tries_left:
                raise
    if run.saves:
        console.warn(f"no host or store that can be reached holds a whole save of {run.id}.")
    return None


def _write(save: Save, sources: list[tuple[Store, Listing]], folder: Path, console: Console) -> None:
    target, arriving, draft = folder / FOLDER, folder / f".blobs{PARTIAL}", folder / f".{FOLDER}{PARTIAL}"
    before, present = SAVE.read_cache(folder / RECORD), list_files(str(target))
    unchanged = {
        file.hash: str(target / place_of(file))
        for file in (before.files if before else ())
        if is_same(present.get(place_of(file)), file.entry)
    }
    wanted = {blob: file.entry for blob, file in save.blobs.items() if blob not in unchanged}
    require_space(os.path.abspath(folder), total_size(wanted))
    progress = Progress(console, "Fetching the newest save", total_size(wanted))
    for store, held in sources:
        if part := {blob: entry for blob, entry in wanted.items() if blob in held}:
            arrived = store.get(blobs_key(save.run), part, str(arriving), progress.advance)
            wanted = {blob: entry for blob, entry in wanted.items() if blob not in arrived}
    if wanted:
        raise DamagedError(
            f"{save.blobs[min(wanted)].name} of save {save.count} could not be read. Fetch again."
        )
    shutil.rmtree(draft, ignore_errors=True)
    for file in save.files:
        make_parent(str(draft), path := inside(str(draft), place_of(file)))
        if file.hash and file.hash in unchanged:
            copy_file(
                unchanged[file.hash], path, link=is_same(signature(os.stat(unchanged[file.hash])), file.entry)
            )
            stamp(path, file.entry)
        else:
            blobs.place(f"{arriving}/{file.hash}", file, path, is_moved=True)
            unchanged[file.hash] = path
    (folder / RECORD).unlink(missing_ok=True)
    for old in (target, arriving):
        shutil.rmtree(old, ignore_errors=True)
    draft.rename(target)
    SAVE.write(folder / RECORD, save)


def place_of(file: File) -> str:
    """Where a save's file is fetched to. Those that later nodes have of their own get a folder."""
    return f".{node_name(file.writer)}/{file.name}" if file.own and file.writer else file.name


def give_save(head: Store, folder: Path, job: Job, run_id: str, console: Console) -> None:
    """Put a fetched run's checkpoint where the head finds it, as the save that a new run starts from."""
    record, checkpoint = SAVE.read(folder / RECORD), str(job.checkpoint_path)
    source = folder / FOLDER if record else format1.fetched_checkpoint(folder, checkpoint)
    is_file = record.is_file if record else source.is_file()
    listing = list_path(str(source)) if source.is_file() else list_files(str(source))
    if not listing:
        raise SettingError(
            "from_run", f"{folder} has no checkpoint. Fetch the run again, or check --checkpoint."
        )
    recorded = {place_of(file): file for file in (record.files if record else ())}
    files, paths = [], {}
    for name, entry in listing.items():
        path = source if source.is_file() else source / name
        link = os.readlink(path) if path.is_symlink() else None
        file = recorded.get(name) or File(name, entry, "", 0)
        files.append(file._replace(entry=entry, hash="" if link else checksum(str(path)), link=link))
        paths[files[-1].hash] = str(path)
    save = Save(run_id, 0, 0, time.time(), checkpoint, is_file, files, record.latest if record else "")
    wanted = {blob: file.entry for blob, file in save.blobs.items()}
    head.put(blobs_key(run_id), wanted, paths, Progress(console, "Uploading the save", save.size).advance)
    if not commit(head, save):
        raise Ec2ddpError(f"{source} changed while it was being sent. Try again.")
