"""Watches one node's files: how they differ from the last save, and when the job wrote each."""

from __future__ import annotations

import contextlib
import os
import stat
import time
import zlib
from dataclasses import dataclass, field
from typing import Callable, Container, NamedTuple

from ec2ddp.core.files.listing import Entry, Listing, signature
from ec2ddp.node.saves.checkpoint_formats import is_complete, is_text

SAMPLE_BYTES = 1024
# Small text that changes this often, at most this far apart, is a status file.
RESTLESS_CHANGES, RESTLESS_GAP_S, STATUS_BYTES = 4, 1.2, 1 << 20
# A file that has been open for this long is held by a logger or a database, and is no write under way.
HELD_S = 60
# A write to a mapped file may leave its time alone, so open files up to this size are always read again.
MAPPED_BYTES = 256 << 20
MAX_WRITES = 3


class Changed(NamedTuple):
    name: str
    entry: Entry
    # Since its last change, by this node's clock alone, and the step that had begun by then.
    age_s: float
    step: int
    # The ages at which it was written anew since the last save, the newest first.
    writes: list[float]
    is_text: bool = False
    # Whether it passes its format's check. None for a format that cannot be judged.
    is_complete: bool | None = None
    # Whether it has yet to be seen closed while every rank was alive. A kill closes files too.
    is_open: bool = False
    # Whether it only grows, or is held open for good.
    is_log: bool = False
    is_restless: bool = False
    is_gone: bool = False
    node: int = 0


@dataclass
class _History:
    entry: Entry
    sample: int | None = None
    changed: float = 0
    step: int = 0
    writes: list[float] = field(default_factory=list)
    # Since when it has been changed and not seen closed, and whether it was written anew in that time.
    opened: float | None = None
    is_anew: bool = False
    was_closed: bool = False
    is_log: bool = False
    is_text: bool = False
    is_complete: bool | None = None
    streak: int = 0


class Watcher:
    def __init__(self, path: Callable[[str], str], saved: Listing, logs: Container[str]) -> None:
        """`saved` is what the node has of the last save and of the project. `logs` may gain names later."""
        self.saved, self._path, self._logs = saved, path, logs
        self._files: dict[str, _History] = {}
        self._looked = time.monotonic()

    def look(
        self,
        listing: Listing,
        open_files: Callable[[], Container[str] | None],
        step_of: Callable[[str, float], int],
        is_at_step: bool = False,
    ) -> list[Changed]:
        """The files that the next save must take. `open_files` gives None once a rank has failed."""
        now, gap_s = time.monotonic(), time.monotonic() - self._looked
        names = [name for name, entry in listing.items() if self.saved.get(name) != entry]
        held_open = [
            name for name, file in self._files.items() if file.opened and file.entry.size < MAPPED_BYTES
        ]
        names += [name for name in held_open if name in listing and self.saved.get(name) == listing[name]]
        for name in names:
            with contextlib.suppress(OSError):  # Gone again.
                self._notice(name, listing[name], gap_s, step_of)
        files = {name: self._files[name] for name in names if name in self._files}
        if any(file.opened for file in files.values()) and (held := open_files()) is not None:
            for name, file in files.items():
                is_held = bool(file.opened) and os.path.realpath(self._path(name)) in held
                # One that has changed again may have been open when it was listed.
                if is_held or (file.opened and _entry_of(self._path(name)) == file.entry):
                    _settle(name, file, is_held, now, is_at_step)
        self._looked = now
        # What has been deleted again still shows which nodes have been through a checkpoint.
        files.update({n: file for n, file in self._files.items() if file.writes and n not in listing})
        return [_report(name, file, now, name not in listing) for name, file in files.items()]

    def _notice(self, name: str, entry: Entry, gap_s: float, step_of: Callable[[str, float], int]) -> None:
        before = self.saved.get(name)
        file = self._files.get(name) or _History(before or Entry(0, 0, 0), was_closed=bool(before))
        if file.entry == entry:
            return
        has_grown, file.is_complete = False, True
        if stat.S_ISREG(entry.mode) and os.access(self._path(name), os.R_OK):
            with open(path := self._path(name), "rb") as source:
                start = source.read(SAMPLE_BYTES)
                samples = [_sample(source.fileno(), size) for size in (file.entry.size, entry.size)]
            is_appended = name in self._logs and file.sample is None
            has_grown = entry.size > file.entry.size > 0 and (samples[0] == file.sample or is_appended)
            file.is_log |= is_appended or (has_grown and not file.opened)
            file.sample, file.is_text, file.is_complete = samples[1], is_text(start), is_complete(path)
            file.is_anew |= not (has_grown or is_appended)
        else:
            file.is_text, file.is_anew = True, stat.S_ISLNK(entry.mode)
        # The file's time says when since the last look. A clock that steps cannot move it further.
        age_s = min(max(0, time.time() - entry.modified_ns / 1e9), gap_s)
        changed = time.monotonic() - age_s
        file.streak = file.streak + 1 if changed - file.changed < max(RESTLESS_GAP_S, 1.5 * gap_s) else 1
        file.entry, file.changed, file.step = entry, changed, step_of(name, time.time() - age_s)
        file.opened = None if name.endswith("/") else file.opened or changed
        self._files[name] = file

    def agree(self, taken: Listing, deleted: list[str], writes_before: float) -> None:
        """Note that a save has these versions, and the writes up to that time."""
        self.saved.update(taken)
        for name in deleted:
            self.saved.pop(name, None)
        for name, file in list(self._files.items()):
            file.writes = [at for at in file.writes if at > writes_before]
            if name not in self.saved and not file.writes and not file.opened:
                del self._files[name]


def _entry_of(path: str) -> Entry | None:
    with contextlib.suppress(OSError):
        return signature(os.lstat(path))
    return None


def _sample(descriptor: int, size: int) -> int:
    """A checksum of both ends of a file's first `size` bytes, which tells growth from rewriting."""
    length = min(size, SAMPLE_BYTES)
    return zlib.crc32(os.pread(descriptor, length, 0) + os.pread(descriptor, length, size - length))


def _settle(name: str, file: _History, is_held: bool, now: float, is_at_step: bool) -> None:
    if is_held:
        # Only a thread of the job's own could be writing a checkpoint at a step.
        is_under_way = file.is_complete is False or (file.was_closed and file.is_anew)
        is_text = file.is_text and (file.entry.size > 0 or name.endswith(".json"))
        is_logged_to = (is_text or not is_under_way) if is_at_step else (is_text and not is_under_way)
        file.is_log |= is_logged_to or now - (file.opened or now) > HELD_S
        return
    if file.is_anew and not (file.is_log and file.is_text and not file.was_closed):
        file.writes, file.is_log = [file.changed, *file.writes][:MAX_WRITES], False
    file.opened, file.is_anew, file.was_closed = None, False, True


def _report(name: str, file: _History, now: float, is_gone: bool) -> Changed:
    is_unsettled = bool(file.opened) and file.is_anew and not is_gone
    writes = [now - at for at in ([file.changed, *file.writes] if is_unsettled else file.writes)]
    is_blank = bool(file.opened) and not (file.entry.size or file.was_closed) and file.is_complete is None
    is_restless = file.is_text and file.streak >= RESTLESS_CHANGES and file.entry.size < STATUS_BYTES
    facts = (file.is_text, file.is_complete, bool(file.opened), file.is_log or is_blank, is_restless, is_gone)
    return Changed(name, file.entry, now - file.changed, file.step, writes, *facts)
