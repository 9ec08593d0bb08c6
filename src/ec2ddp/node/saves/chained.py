"""One run's outputs as another's data."""

from __future__ import annotations

import os
from typing import Sequence

from ec2ddp.core.files.copying import require_space
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import NodeError
from ec2ddp.node.saves.blobs import get_files
from ec2ddp.node.saves.manifests import read_saves
from ec2ddp.node.saves.places import fetched_name, is_within

MAX_LINKS = 40


def copy_outputs(stores: Sequence[Store], run_id: str, path: str, target: str) -> None:
    """Write a file or a folder of a run's last save to `target`."""
    saves = [save for store in stores for save in read_saves(store, run_id)]
    if not (save := max(saves, key=lambda save: save.number, default=None)):
        raise NodeError(f"the store has no outputs of run {run_id}. Fetch it, and give --data that folder.")
    files = {fetched_name(n, save.path): f for n, f in save.seen_by(0).items() if not n.endswith("/")}
    top = os.path.normpath(path or ".")
    for _ in range(MAX_LINKS):  # As in `best -> epoch-7`.
        if top in files and (link := files[top].link):
            top = os.path.normpath(os.path.join(os.path.dirname(top), link))
    folder, base = os.path.split(target)
    wanted = {
        os.path.normpath(f"{base}/{os.path.relpath(name, top)}"): file
        for name, file in files.items()
        if top == "." or is_within(name, top)
    }
    if not wanted:
        raise NodeError(f"run {run_id} has no output {path}. `ec2ddp files {run_id}` lists what it has.")
    require_space(folder, sum(file.entry.size for file in wanted.values()))
    if missing := wanted.keys() - set(get_files([(store, None) for store in stores], run_id, wanted, folder)):
        raise NodeError(f"the store lacks {wanted[min(missing)].name} of run {run_id}.")
