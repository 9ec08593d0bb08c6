"""Which of a node's files are the job's: those in its own folders, and those elsewhere that the probe saw."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from typing import List

from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.files.listing import PARTIAL, Entry, Listing, signature
from ec2ddp.core.run.plan import Plan
from ec2ddp.node.saves.places import ASIDE, HOME, SET_ASIDE, Places, is_within
from ec2ddp.node.saves.probes import MOVES, Event

FOLDER = Entry(0, 0, stat.S_IFDIR | 0o755)
_FILES = (stat.S_IFREG, stat.S_IFLNK)
_CACHES = frozenset(("__pycache__", ".venv", ".pixi"))
# A virtual or conda environment has one of these at its top.
_ENVIRONMENT = frozenset(("pyvenv.cfg", "conda-meta"))
_EVERYBODYS = frozenset(("/", "/tmp", HOME.rstrip("/")))
MAX_OPENED = 10_000


def walk(path: str, name: str, listing: Listing, assumed: Listing | None = None) -> None:
    """Add a file, or a folder with all below it, to a listing. `assumed` files are only seen to be there."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            listing[name] = signature(status)
    pending = [(path, f"{name}/" if name else "")]
    while pending:
        folder, prefix = pending.pop()
        with contextlib.suppress(OSError):  # A running job may delete what is being listed.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                names = os.listdir(descriptor)
                if folder == path or _ENVIRONMENT.isdisjoint(names):
                    listing[prefix] = FOLDER
                    below = _list(descriptor, names, prefix, listing, assumed or {})
                    pending += [(f"{folder}/{base}", f"{prefix}{base}/") for base in below]
            finally:
                os.close(descriptor)
    listing.pop("", None)


def _list(folder: int, names: list[str], prefix: str, listing: Listing, assumed: Listing) -> list[str]:
    """Add one folder's files, and return its folders. Training waits for this, so it spares every call."""
    folders, new = [], tuple.__new__
    for base in names:
        if entry := assumed.get(name := prefix + base):
            listing[name] = entry
            continue
        try:
            status = os.lstat(base, dir_fd=folder)
        except OSError:
            continue
        kind = status.st_mode & 0o170000
        if kind == stat.S_IFDIR:
            folders += [] if base in _CACHES or base.endswith(PARTIAL) else [base]
        elif kind in _FILES and not base.endswith(PARTIAL) and base[:5] != ".nfs0":
            listing[name] = new(Entry, (status.st_size, status.st_mtime_ns, status.st_mode))
    return folders


class Scanner:
    def __init__(self, places: Places, plan: Plan) -> None:
        self._places, self._plan = places, plan
        # Where checkpoints went, outside the folders that are walked.
        self._elsewhere = set(read_cache(places.paths.elsewhere, List[str]) or ())
        self._saved_elsewhere: set[str] = set()
        self._opened: dict[str, int] = {}
        self._last_writer: Event | None = None

    def is_walked(self, name: str) -> bool:
        """Whether it lies in the job's own folders, which this node or the head looks through."""
        places = self._places
        if is_within(name, places.checkpoint) or name.startswith(ASIDE):
            return True
        if name.startswith("/") or places.is_users_folder:
            return False
        return is_within(
            os.path.realpath(os.path.dirname(places.path(name))), os.path.realpath(places.paths.work)
        )

    def include(self, names: set[str]) -> None:
        self._saved_elsewhere = names

    def scan(self, assumed: Listing | None = None) -> Listing:
        places = self._places
        listing: Listing = {}
        if not (places.leaves_work or places.is_users_folder):
            walk(places.paths.work, "", listing, assumed)
        if (top := places.checkpoint) and not places.leaves_checkpoint and f"{top}/" not in listing:
            walk(places.path(top), top, listing)
        for folder in SET_ASIDE:
            aside: Listing = {}
            walk(places.path(ASIDE + folder), ASIDE + folder, aside)
            listing.update({name: entry for name, entry in aside.items() if entry != FOLDER})
        # What was in such a folder before the run is somebody else's.
        began_ns = int((self._plan.about.started or self._plan.about.created) * 1e9) - 10**9
        found: Listing = {}
        for name in self._elsewhere | self._saved_elsewhere:
            walk(places.path(name), name, found)
        listing.update(
            {
                n: e
                for n, e in found.items()
                if e == FOLDER or e.modified_ns > began_ns or n in self._saved_elsewhere
            }
        )
        return listing

    def notice(self, event: Event) -> None:
        """Follow a checkpoint that goes elsewhere, with what the job writes beside it in the same step."""
        is_move = event.kind in MOVES
        name = event.detail if is_move else event.name
        if (
            not (is_move or event.kind in ("writing", "opened", "appends"))
            or not name
            or self.is_walked(name)
        ):
            return
        if is_within(name, f"{HOME}.cache"):
            return
        before = len(self._elsewhere)
        if event.kind == "writing" or (
            is_move and any(is_within(one, event.name) for one in self._elsewhere)
        ):
            self._elsewhere.add(name)
            self._last_writer = event._replace(name=name)
            self._elsewhere.update(one for one, step in self._opened.items() if self._is_beside(one, step))
        else:
            self._opened.pop(name, None)
            # What the job only appends to may be anybody's, and is never rolled back.
            self._opened[name] = -1 if event.kind == "appends" else event.step
            self._elsewhere.update([name] if self._is_beside(name, self._opened[name]) else [])
            if len(self._opened) > MAX_OPENED:
                del self._opened[next(iter(self._opened))]
        if len(self._elsewhere) > before:
            with contextlib.suppress(OSError):
                write_json(self._places.paths.elsewhere, sorted(self._elsewhere))

    def _is_beside(self, name: str, step: int) -> bool:
        writer = self._last_writer
        if not writer or writer.step != step:
            return False
        folder = os.path.dirname(writer.name)
        if folder in _EVERYBODYS:  # Libraries make their caches there.
            return os.path.dirname(name) == folder and os.path.isfile(self._places.path(name))
        return is_within(name, folder)

    def named_outputs(self) -> Listing:
        """What the job has written below a path that its arguments name, as in `--output_dir /tmp/x`."""
        job = self._plan.job
        listing: Listing = {}
        words = [*job.args, *(job.command or "").split(), *job.env.values()]
        paths = [re.sub("^-[^=]*=|^[\\w.]+=", "", word).strip("'\"") for word in words]
        tops = {self._places.name(os.path.expanduser(path).rstrip("/")) for path in paths if path[:1] in "/~"}
        for name in self._opened:
            if os.path.isfile(self._places.path(name)) and any(
                is_within(name, top) for top in tops - _EVERYBODYS
            ):
                walk(self._places.path(name), name, listing)
        return listing
