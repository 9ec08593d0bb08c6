"""Bringing a run's newest save to this machine, and giving one to a new run."""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

from ec2ddp.console import Console, Progress
from ec2ddp.core.files.copying import inside, remove_files, require_space, stamp
from ec2ddp.core.files.listing import (
    PARTIAL,
    Listing,
    checksum,
    is_same,
    list_files,
    list_path,
    total_size,
)
from ec2ddp.core.rpc.streaming import make_parent
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.store.protocol import Store, blobs_key
from ec2ddp.errors import DamagedError, Ec2ddpError, SettingError
from ec2ddp.model.cluster import node_name
from ec2ddp.model.runs import running_nodes
from ec2ddp.node.saves.blobs import get_files
from ec2ddp.node.saves.manifests import (
    SAVE,
    Chunk,
    File,
    Save,
    as_listing,
    blobs_of,
    commit,
    read_saves,
    to_start_from,
)
from ec2ddp.node.saves.places import fetched_name, is_within, name_of_setting
from ec2ddp.remote.session import Session
from ec2ddp.runs import format1
from ec2ddp.settings.job import Job

FOLDER, RECORD = "checkpoint", "checkpoint.json"


def fetch_save(
    session: Session, run: RunInfo, folder: Path, console: Console, any_files: bool = False
) -> Save | None:
    """Write the best checkpoint that can be had to `folder/checkpoint`, whole or not at all.

    Files that nothing but their coming to rest calls a checkpoint count only with `any_files`.
    """
    nodes = running_nodes(session.open().cluster, run)
    for tries_left in reversed(range(3)):  # A job that goes on may replace the save meanwhile.

        def holdings(store: Store) -> tuple[Store, list[Save], Listing]:
            return store, read_saves(store, run.id, console.warn), store.listing(blobs_key(run.id))

        held = list(
            session.each_that_answers(nodes, lambda node: holdings(session.disk_of(node)))[0].values()
        )
        held += [holdings(store)] if (store := session.store) else []
        available = {blob for _, _, present in held for blob in present}
        saves = to_start_from(save for _, saves, _ in held for save in saves)
        if saves and not (saves[0].checkpoint and (any_files or saves[0].known_by != "guess")):
            return None
        if not (save := next((one for one in saves if blobs_of(one.checkpoint).keys() <= available), None)):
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
    """Replace the files of the save that was fetched before. What the user has put beside them stays."""
    target, draft = str(folder / FOLDER), folder / f".{FOLDER}{PARTIAL}"
    before, present, files = SAVE.read_cache(folder / RECORD), list_files(target), _placed(save)
    old = _placed(before) if before else {}
    ours = {place for place, file in old.items() if is_same(present.get(place), file.entry)}
    kept = {
        place
        for place in present.keys() & old.keys() & files.keys()
        if old[place].content == files[place].content
    }
    wanted = {place: file for place, file in files.items() if place not in kept}
    size = sum(blobs_of(wanted.values()).values())
    if theirs := sorted(wanted.keys() & present.keys() - ours) if before else None:
        raise Ec2ddpError(
            f"{target}/{theirs[0]} is your own, and save {save.count} has another. Move it away."
        )
    require_space(os.path.abspath(folder), size)
    draft.mkdir(exist_ok=True)
    remove_files(str(draft), list_files(str(draft)))  # Blobs that an earlier fetch got partway through stay.
    progress = Progress(console, "Fetching the newest save", size)
    if missing := wanted.keys() - get_files(sources, save.run, wanted, str(draft), progress.advance):
        raise DamagedError(f"{min(missing)} of save {save.count} could not be read. Fetch again.")
    remove_files(target, ours - kept)
    (folder / RECORD).unlink(missing_ok=True)
    for place in wanted:
        make_parent(target, path := inside(target, place))
        os.replace(draft / place, path)
    for place in ours & kept:
        if old[place].entry != files[place].entry:
            stamp(inside(target, place), files[place].entry)
    shutil.rmtree(draft)
    SAVE.write(folder / RECORD, save)


def _placed(save: Save) -> dict[str, File]:
    return {place_of(save, file): file for file in save.checkpoint}


def place_of(save: Save, file: File) -> str:
    """Where in `checkpoint/` a file is fetched to. Those that later nodes have of their own get a folder."""
    if is_within(file.name, save.path):
        name = file.name[len(save.path) + 1 :] or os.path.basename(file.name)
    else:
        name = fetched_name(file.name, "")
    return f".{node_name(file.writer)}/{name}" if file.own and file.writer else name


def give_save(head: Store, folder: Path, job: Job, run_id: str, console: Console) -> None:
    """Put a fetched run's checkpoint where the head finds it, as the save that a new run starts from."""
    record, checkpoint = SAVE.read(folder / RECORD), job.checkpoint_path
    source = format1.fetched_checkpoint(folder, checkpoint) if checkpoint and not record else folder / FOLDER
    listing = list_path(str(source)) if source.is_file() else list_files(str(source))
    if not (listing and (record or checkpoint)):
        raise SettingError(
            "from_run", f"{folder} has no checkpoint. Fetch the run again, or check --checkpoint."
        )
    record = record or Save(
        run_id, path=(top := name_of_setting(str(checkpoint))), latest=top, known_by="job"
    )
    recorded, files = _placed(record), []
    paths: dict[str, str] = {}
    for name, entry in listing.items():
        path = source if source.is_file() else source / name
        link = os.readlink(path) if path.is_symlink() else None
        chunks = [] if link else [Chunk(checksum(str(path)), entry.size)]
        whole = record.path if source.is_file() else os.path.join(record.path, name)
        file = recorded.get(name) or File(whole, entry, [], 0, role="state")
        files.append(file._replace(entry=entry, chunks=chunks, link=link))
        paths |= {chunk.hash: str(path) for chunk in chunks}
    save = replace(
        record, run=run_id, number=0, count=0, step=0, saved_at=time.time(), files=files, kind="whole"
    )
    wanted = as_listing(blobs_of(files))
    head.put(
        blobs_key(run_id), wanted, paths, Progress(console, "Uploading the save", total_size(wanted)).advance
    )
    if not commit(head, save):
        raise Ec2ddpError(f"{source} changed while it was being sent. Try again.")
