"""The head's choice of the save from which an attempt starts, and its laying out on every node."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Container

from ec2ddp.core.rpc.server import explain
from ec2ddp.core.store.protocol import blobs_key
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.runs import records
from ec2ddp.node.saves import checkpoints, manifests
from ec2ddp.node.saves.holdings import Holdings
from ec2ddp.node.saves.latest import latest_of
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.manifests import File, Save, blobs_of, shown
from ec2ddp.node.saves.merging import merge
from ec2ddp.node.saves.places import ASIDE, Places, is_within
from ec2ddp.node.saves.taking import stage

# Files of a given checkpoint that are this close to its newest were written with it.
TOGETHER_S = 2


def restore(ledger: Ledger) -> Save:
    """Lay out the best save that can be had, and return it. With none, it is an empty one."""
    plan, paths = ledger.plan, ledger.paths
    empty = Save(paths.id, path=Places(paths, plan).checkpoint)
    save = _newest(ledger, paths.id, empty)
    if plan.origin:
        save = save or _newest(ledger, plan.origin, empty)
    save = save or _given(ledger, empty)
    if not (save and save.latest) and plan.job.needs_save and not (save and save.run == paths.id):
        raise NodeError(f"run {plan.origin} has no save to start from. Leave out --from.")
    if not save:
        _lay_out_everywhere(ledger, empty)
    _announce(ledger, save or empty)
    if save and (save.run != paths.id or not save.number):
        save = replace(save, run=paths.id, number=0, count=0, step=0, fits={}, groups=[], kind="whole")
        ledger.agreed, ledger.number = [], 0
        ledger.agree([save])
    ledger.each(lambda _, keeper: keeper.begin(save or empty))
    return save or empty


def _announce(ledger: Ledger, save: Save) -> None:
    plan, paths = ledger.plan, ledger.paths
    name, is_restart = plan.job.checkpoint_path, records.read_state(paths).get("launched") or plan.is_resumed
    if save.count and save.latest:
        whose = "" if save.run == paths.id else f" of run {save.run}"
        at = f", from step {save.step}" if save.step else ""
        ledger.note(f"resuming with save {save.count}{whose} ({shown(save.latest)}{at})")
    elif save.latest:
        ledger.note(f"resuming with the {name or shown(save.latest)} that this run was given")
    elif name and (is_restart or plan.origin):
        ledger.note(f"warning: there is no save of {name}, so the job starts over")
    elif is_restart:
        ledger.note("the job has saved no checkpoint, so it starts over")
    records.update_state(paths, launched=True)


def _given(ledger: Ledger, empty: Save) -> Save | None:
    """Make a save of what is in --checkpoint before the job has run."""
    found = ledger.each(lambda _, keeper: keeper.look_at_given()) if empty.path else []
    files = [file._replace(node=node) for node, part in enumerate(found) for file in part]
    if not (written := [file for file in files if not file.name.endswith("/")]):
        return None
    fresh = stage(ledger, files, empty, {file.name for file in written}, is_last=False)
    weights = [file for file in written if not file.is_text] or written
    newest_ns = max(file.entry.modified_ns for file in weights) - TOGETHER_S * 10**9
    newest = [(file, None) for file in weights if file.entry.modified_ns >= newest_ns]
    latest = latest_of(checkpoints.Checkpoint(list(newest), [], 0), empty, fresh)
    ledger.agreed = []
    ledger.agree(
        [replace(empty, saved_at=time.time(), files=merge([], fresh, []), latest=latest, known_by="job")]
    )
    return _newest(ledger, ledger.paths.id, empty)


def _newest(ledger: Ledger, run_id: str, empty: Save) -> Save | None:
    plan, is_own = ledger.plan, run_id == ledger.paths.id
    held = ledger.each(lambda _, keeper: keeper.holdings(run_id))
    saves = {save.number: save for one in held for save in one.saves}
    stored: list[Save] = []
    in_store: Container[str] = ()
    # A run that has never been launched has nothing there, and need not wait for the store.
    if plan.keeps_saves_in_store and (
        plan.is_resumed or plan.job.needs_save or ledger.committed or not is_own
    ):
        try:
            store = ledger.links.cluster_store()
            stored, in_store = (
                manifests.read_saves(store, run_id, ledger.note),
                store.listing(blobs_key(run_id)),
            )
        except (Ec2ddpError, OSError) as error:
            best, blobs = (
                manifests.to_start_from(saves.values()),
                {blob for one in held for blob in one.blobs},
            )
            if not (best and blobs_of(best[0].checkpoint).keys() <= blobs):
                raise NodeError(f"the store may hold a save, but cannot be read: {explain(error)}") from None
            ledger.note(f"warning: the nodes' own save is used, as the store failed: {explain(error)}")
    saves.update({save.number: save for save in stored})
    if is_own:
        ledger.number, ledger.committed = max([ledger.number, *saves]), ledger.committed or stored
    usable = manifests.to_start_from(saves.values())
    for index, found in enumerate(usable):
        if not (is_own or found.latest):  # That run has deleted its checkpoint, or never wrote one.
            return None
        held = ledger.each(lambda _, keeper: keeper.holdings(run_id)) if index else held
        save = _fitted(ledger, found, saves[max(saves)], empty)
        if not isinstance(problem := _lay_out(ledger, save, held, in_store), str):
            save = problem
            if is_own:
                ledger.agreed = []
                ledger.agree([save, *(one for one in usable[index + 1 :] if one.number < save.number)])
            return save
        ledger.note(f"warning: save {save.count} cannot be used, so an earlier one is tried: {problem}")
    return None


def _fitted(ledger: Ledger, save: Save, newest: Save, empty: Save) -> Save:
    """A save as these nodes get it. Of another run's, that is the checkpoint alone, in this run's place."""
    size = 1 if ledger.keepers[0].guests else len(ledger.keepers)

    def moved(name: str) -> str:
        if not (empty.path and save.path and is_within(name, save.path)):
            return name
        return empty.path + name[len(save.path) :]

    files = [file for file in save.files if file.writer < size or not file.own]
    if save.run != ledger.paths.id or not save.number:
        files = [file._replace(writer=file.writer % size) for file in files if file.is_checkpoint]
        save = replace(save, deleted=[])
    elif newest.kind == "partial":  # What the attempt added after the save is kept for `fetch`.
        folder, known = f"{ASIDE}undone/{_attempt(ledger)}/", set(map(_version, files))
        added = [
            f for f in newest.files if _version(f) not in known and f.chunks and not f.name.startswith("/")
        ]
        files += [
            File(f.name if f.name.startswith(ASIDE) else folder + f.name, f.entry, f.chunks, f.writer, True)
            for f in added
        ]
    files = [file._replace(name=moved(file.name)) for file in files]
    return replace(save, path=empty.path, latest=moved(save.latest), files=files)


def _version(file: File) -> tuple[object, ...]:
    return file.name, file.writer, file.entry


def _attempt(ledger: Ledger) -> int:
    """The number of the attempt that has gone before."""
    return int(records.read_state(ledger.paths).get("attempts") or 1) - 1


def _lay_out(ledger: Ledger, save: Save, held: list[Holdings], in_store: Container[str]) -> Save | str:
    """Lay out one save on all nodes. Returns what of it they have, or why the save cannot be used."""
    shared, size = blobs_of(save.seen_by(None).values()), len(held)
    # A damaged copy is dropped when it is found, and another may be whole.
    for _ in range(3):
        holders = {b: [rank for rank, one in enumerate(held) if b in one.blobs] for b in blobs_of(save.files)}
        lost = {blob for blob, ranks in holders.items() if not ranks and blob not in in_store}
        if gone := [file for file in save.checkpoint if lost & blobs_of([file]).keys()]:
            return f"no host has {shown(gone[0].name)} any more."
        # A node that has left may have handed its own files to another, and not to the store.
        handed = {c.hash for f in save.files for c in f.chunks if f.writer % size not in holders[c.hash]}
        ring = {
            b: holders[b] for b in holders.keys() - lost if b in shared or (b in handed and b not in in_store)
        }
        ledger.each(lambda _, keeper: keeper.collect_blobs(save, ring))  # noqa: B023
        if not (damage := _lay_out_everywhere(ledger, save)):
            break
        held = ledger.each(lambda _, keeper: keeper.holdings(save.run))
    else:
        return str(damage)
    owners = {file.writer for file in save.checkpoint if file.own}
    if owners and (bare := [f"node{rank}" for rank in range(size) if rank not in owners]):
        ledger.note(f"warning: {', '.join(bare)}: no --per-node file is there")
    seen = {_version(file) for rank in range(size) for file in save.seen_by(rank).values()}
    return replace(
        save, files=[f for f in save.files if _version(f) in seen and not lost & blobs_of([f]).keys()]
    )


def _lay_out_everywhere(ledger: Ledger, save: Save) -> str | None:
    attempt = _attempt(ledger)
    # Nodes may share the disk that such files are on, so they take turns.
    if any(file.name.startswith("/") and not is_within(file.name, save.path) for file in save.files):
        damages = [keeper.lay_out(save, attempt) for keeper in ledger.keepers]
    else:
        damages = ledger.each(lambda _, keeper: keeper.lay_out(save, attempt))
    return next(filter(None, damages), None)
