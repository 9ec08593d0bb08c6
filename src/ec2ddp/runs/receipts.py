"""What this machine has fetched of a run. It tells the files that ec2ddp wrote from the user's own."""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

from ec2ddp import state
from ec2ddp.core.files.copying import discard
from ec2ddp.core.files.documents import Format
from ec2ddp.core.files.listing import Entry, Listing, folders_of, list_files, signature


@dataclass
class Receipt:
    # By folder, each output that was written there, as the run had it.
    folders: dict[str, Listing] = field(default_factory=dict)
    # The newest save that was fetched, and the attempt after whose end all of the run was.
    save: int = 0
    whole: int | None = None

    def lacks(self, outputs: Listing) -> Listing:
        return {n: e for n, e in outputs.items() if not any(one.get(n) == e for one in self.folders.values())}


_RECEIPT = Format(Receipt, "")


def read_receipt(run_id: str) -> Receipt:
    return _RECEIPT.read_cache(state.fetched(run_id)) or Receipt()


def write_receipt(run_id: str, receipt: Receipt) -> None:
    with contextlib.suppress(OSError):  # On a full disk, `down` will only warn without need.
        _RECEIPT.write(state.fetched(run_id), receipt)


def make_way(folder: str, name: str, is_ours: Callable[[str, Entry], bool]) -> str | None:
    """Clear a path that has become another kind of thing. Returns a file of the user's that is in the way."""
    for above in (one.rstrip("/") for one in folders_of(name)):
        if os.path.islink(f"{folder}/{above}") or os.path.isfile(f"{folder}/{above}"):
            blocking = {above: signature(os.lstat(f"{folder}/{above}"))}
            break
    else:
        if not os.path.lexists(path := f"{folder}/{name}"):
            return None
        if os.path.islink(path) or not os.path.isdir(path):
            return None if is_ours(name, signature(os.lstat(path))) else name
        blocking = {f"{name}/{inner}": entry for inner, entry in list_files(path, ()).items()}
    if theirs := next((one for one, entry in blocking.items() if not is_ours(one, entry)), None):
        return theirs
    discard(*(f"{folder}/{one}" for one in blocking))
    shutil.rmtree(f"{folder}/{name}", ignore_errors=True)
    return None
