"""Makes one node's files those of a save. What the job wrote and the save does not hold is set aside."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections import Counter
from typing import Callable, Container, List

from ec2ddp.core.files.copying import (
    copy_files,
    discard,
    move_file,
    remove_files,
    require_space,
    room_in,
)
from ec2ddp.core.files.documents import read_cache, read_listing, write_json
from ec2ddp.core.files.listing import (
    Listing,
    changed,
    digest_of,
    folders_of,
    list_path,
    signature,
    total_size,
)
from ec2ddp.core.files.trees import Tree
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.runs import format1, run_code, workspace
from ec2ddp.node.saves import blobs, manifests
from ec2ddp.node.saves.checkpoint_formats import is_complete, is_text
from ec2ddp.node.saves.manifests import File, Save, blobs_of, shown
from ec2ddp.node.saves.places import ASIDE, Places, fetched_name, is_within
from ec2ddp.node.saves.scanning import FOLDER

MAX_POINTER_BYTES = 1 << 16


def prepared(places: Places, present: Listing) -> Listing:
    """The files that no attempt wrote: setup's, an earlier release's, and a person's between two attempts."""
    paths, is_first = places.paths, not os.path.exists(places.paths.prepared)
    known, given = read_listing(paths.prepared), workspace.given(paths)
    if is_first or os.path.exists(paths.left):
        since_ns = 0 if is_first else os.stat(paths.left).st_mtime_ns
        for name, entry in changed(present, given).items():
            is_output = not (name.startswith(("/", ASIDE)) or is_within(name, places.checkpoint))
            if is_output and (
                is_first or (entry != FOLDER and os.lstat(places.path(name)).st_ctime_ns > since_ns)
            ):
                known[name] = entry
        write_json(paths.prepared, known)
        discard(paths.left)
    return known


def lay_out(
    places: Places,
    present: Listing,
    save: Save,
    rank: int,
    note: Callable[[str], None],
    attempt: int | None,
    later: Container[str] = (),
) -> None:
    """Put a save's files in place after an `attempt`. With None, only put back this node's own checkpoint.

    The `later` ones stay if they are here, and are not written.
    """
    paths, sources = places.paths, manifests.blob_paths(places.paths, save, rank)
    wanted = {name: file for name, file in save.seen_by(rank).items() if places.is_mine(name)}
    mine = {file.name: file for file in save.files if file.writer == rank}
    if attempt is None:
        wanted = {
            n: file for n, file in wanted.items() if is_within(n, places.checkpoint) and not file.is_log
        }
    not_jobs = {} if attempt is None else prepared(places, present)
    inputs, copies = read_listing(paths.inputs), read_listing(paths.copies)
    # Earlier releases listed their copies of a checkpoint among the inputs.
    copies.update({name: inputs.pop(name) for name in list(inputs) if is_within(name, places.checkpoint)})
    kept = {**read_listing(paths.deployed), **inputs, **not_jobs}
    torn, lost, deleted = [], [], set(save.deleted)
    for name, entry in ((name, entry) for name, entry in present.items() if entry != FOLDER):
        file, path, is_copy = wanted.get(name), places.path(name), copies.get(name) == entry
        own = mine[name] if name in mine and mine[name].entry == entry else None
        is_right = file and (own.content == file.content if own else file.entry == entry)
        is_right = is_right and not (file and file.is_log and name not in not_jobs and _differs(path, file))
        is_output = not (file and file.is_checkpoint)
        if (
            name.startswith(ASIDE)
            or is_right
            or (is_output and not_jobs.get(name) == entry)
            or (attempt is None and (own or is_copy or (name in mine and mine[name].is_log)))
        ):
            wanted.pop(name, None)
        elif file and is_output and not blobs_of([file]).keys() <= sources.keys():
            lost.append(wanted.pop(name).name)
        elif not file and name in kept and name not in deleted:
            lost += [] if kept[name] == entry or _take_from_deploy(paths, name, kept) else [name]
        elif is_copy or kept.get(name) == entry:
            os.unlink(path)
        elif own:
            _set_aside(places, name, paths.replaced)
        elif (is_within(name, places.checkpoint) or not is_output or _is_cut_short(path)) and not (
            file and file.is_log
        ):
            torn.append(shown(name))
            _set_aside(places, name, paths.incomplete)
        else:
            _set_aside(places, name, f"{paths.undone}/{attempt}")
    if attempt is not None and not (places.leaves_work or places.is_users_folder):
        removed = read_listing(paths.deployed).keys() - present.keys() - deleted - save.seen_by(rank).keys()
        removed = {
            n for n in removed if not (is_within(n, places.checkpoint) or os.path.lexists(places.path(n)))
        }
        lost += [name for name in removed if not _take_from_deploy(paths, name, kept)]
    _remove_folders(places, present, {*save.seen_by(rank), *kept})
    if torn:
        note(f"a checkpoint was half written; set aside {', '.join(sorted(torn)[:5])}")
    lost += _place(
        places,
        [f for f in wanted.values() if f.name not in later and (attempt is not None or f.writer == rank)],
        sources,
        save,
        rank,
    )
    if lost and attempt is not None:
        note(f"warning: no host has {', '.join(map(shown, sorted(lost)[:5]))} as the save had it")


def _set_aside(places: Places, name: str, folder: str) -> None:
    above = os.path.dirname(places.checkpoint) or "."
    within = os.path.relpath(name, above) if is_within(name, places.checkpoint) else fetched_name(name, "")
    move_file(places.path(name), f"{folder}/{within}")


def _differs(path: str, file: File) -> bool:
    """Compare contents, since a write to a mapped file may leave its time alone."""
    with contextlib.suppress(OSError), open(path, "rb") as source:
        return any(digest_of(source, chunk.size).hexdigest() != chunk.hash for chunk in file.chunks)
    return False


def _is_cut_short(path: str) -> bool:
    with contextlib.suppress(OSError):
        return is_complete(path) is False
    return False


def _take_from_deploy(paths: RunPaths, name: str, deployed: Listing) -> bool:
    """Put back a file of the project that the job has changed or deleted, if the node still has it."""
    if not (file := _code(paths).get(name)) or file.size != deployed[name].size:
        return False
    if os.path.lexists(f"{paths.work}/{name}"):
        move_file(f"{paths.work}/{name}", f"{paths.incomplete}/{name}")
    return run_code.put_back(paths, name, file, deployed[name])


@functools.lru_cache(maxsize=1)
def _code(paths: RunPaths) -> Tree:
    return run_code.tree_of(paths)[1]


def _remove_folders(places: Places, present: Listing, staying: set[str]) -> None:
    """Remove the empty folders that the job has made since. A script may resume from the newest it finds."""
    staying |= {folder for name in staying for folder in folders_of(name)}
    for name in sorted({name for name in present if name.endswith("/")}, reverse=True):
        is_top = name.startswith("/") and name == f"{places.checkpoint}/"
        if name not in staying and not is_top:
            with contextlib.suppress(OSError):
                os.rmdir(places.path(name))


def _place(places: Places, files: list[File], sources: dict[str, str], save: Save, rank: int) -> list[str]:
    """Write the files that are missing, and return the names of those that cannot be had."""
    paths, lost = places.paths, []
    uses = Counter(chunk.hash for file in files for chunk in set(file.chunks))
    copies: Listing = {}
    try:
        for file in files:
            path, hashes = places.path(file.name), {chunk.hash for chunk in file.chunks}
            uses.subtract(hashes)
            if file.name.endswith("/"):
                os.makedirs(path, exist_ok=True)
            elif os.path.lexists(path) and not file.is_checkpoint:  # Elsewhere, and so never rolled back.
                continue
            elif not hashes <= sources.keys():
                lost += [] if file.name.startswith(ASIDE) else [file.name]
            else:
                is_full = file.entry.size > room_in(path)
                spent = {
                    one
                    for one in hashes
                    if is_full and not uses[one] and sources[one].startswith(paths.blobs)
                }
                blobs.place(file, sources, path, spent)
                if _repoint(path, file, save, paths.id, paths.work) or file.writer != rank or not save.number:
                    copies[file.name] = signature(os.lstat(path))
    finally:
        workspace.mark_copies(paths, copies)
    return lost


def _repoint(path: str, file: File, save: Save, run_id: str, work: str) -> bool:
    """Have a link or a pointer file that names an earlier run's folder name this run's."""
    earlier = [folder for folder in save.work_folders if f"/{run_id}/" not in folder]
    if not (earlier and file.is_checkpoint and file.entry.size < MAX_POINTER_BYTES):
        return False
    with contextlib.nullcontext() if file.link else open(path, "rb") as source:
        old = new = source.read() if source else os.fsencode(str(file.link))
    for folder in earlier if is_text(old) else ():
        new = new.replace(os.fsencode(folder), os.fsencode(work))
    if new != old and file.link:
        os.unlink(path)
        os.symlink(new, os.fsencode(path))
    elif new != old:
        with open(path, "wb") as target:
            target.write(new)
    return new != old


def take_initial_checkpoint(paths: RunPaths, plan: Plan) -> None:
    """Copy in a checkpoint from the run's data, or one that no save holds. `--fresh` removes it."""
    checkpoint = str(plan.job.checkpoint_path)
    live = paths.checkpoint(checkpoint)
    if not os.path.realpath(os.path.dirname(live)).startswith(os.path.realpath(paths.work)):
        return  # `outside.claim` has seen to it.
    folder, name = os.path.split(live)
    if plan.job.fresh:
        shutil.rmtree(live, ignore_errors=True)
        remove_files(folder, [name])
        return
    run = paths.root.run(plan.origin or paths.id)
    source = os.path.dirname(run.checkpoint(checkpoint))
    listing = list_path(run.checkpoint(checkpoint)) if format1.has_no_saves(run) else {}
    source, listing = format1.whole_checkpoint(run, source, listing, is_complete)
    if not listing:
        views = read_cache(paths.views, List[str]) or []
        seeds = [
            *(os.path.normpath(f"{view}/{checkpoint}") for view in views),
            paths.root.data_path(checkpoint),
        ]
        seed = next(filter(os.path.exists, seeds), seeds[-1])
        source, listing = os.path.dirname(seed), list_path(seed)
    if listing and source != folder:
        require_space(folder, total_size(listing))
        copy_files(source, listing, folder)
