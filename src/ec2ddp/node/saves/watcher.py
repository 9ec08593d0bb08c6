"""Watching one node's checkpoint: what the job has written, deleted and closed, and how long ago."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Callable, Container, Iterable, NamedTuple

from ec2ddp.core.files.listing import Entry, Listing, list_files, list_path
from ec2ddp.node.saves.checkpoint_formats import is_complete, is_draft, is_named_as_side_file, is_text

POLL_S = 0.25
# Small text that changes this often, at most this far apart, is a status file.
BUSY_CHANGES, BUSY_GAP_S, STATUS_BYTES = 4, 1.2, 1 << 20
# A file that has grown by more than this is still being written, and has not been written again.
SAME_SIZE_BYTES = 4096
# A file that is back within this time was deleted to be written again.
REMEMBER_S = 60


class Written(NamedTuple):
    name: str
    entry: Entry
    # Since its last change, and since the end of the write before that. This node's clock alone counts.
    age_s: float
    before_s: float | None = None
    is_text: bool = False
    # Whether it passes its format's check. None for a format that cannot be judged.
    is_complete: bool | None = None
    # Whether it was seen closed while every rank was alive. A kill closes files too.
    is_closed: bool = True
    rider: bool = False
    is_busy: bool = False


class Look(NamedTuple):
    """How a node's checkpoint differs from the last save."""

    written: list[Written]
    # Files, and folders with a slash at their end.
    deleted: list[str]
    is_file: bool = False
    # Whether every process on the node has ended with status 0.
    ended_well: bool = False
    # Since a draft, which will get its real name later, last changed.
    draft_age_s: float | None = None


@dataclass
class _History:
    entry: Entry
    changed: float
    before: float | None = None
    streak: int = 1
    polls_closed: int = 0
    judged: tuple[bool, bool | None] | None = None


class Watcher:
    def __init__(self, live: str, open_files: Callable[[], Container[str] | None]) -> None:
        """`open_files` gives the paths that the job holds open for writing, or None once a rank has ended."""
        self._live, self._open_files = live, open_files
        self._files: dict[str, _History] = {}
        self._folders: set[str] = set()
        # For a file that has gone: when it was last written, and when it went.
        self._gone: dict[str, tuple[float, float]] = {}
        self._polled: float | None = None

    def path(self, name: str) -> str:
        return self._live if os.path.isfile(self._live) else f"{self._live}/{name}"

    def listing(self) -> Listing:
        return list_path(self._live) if os.path.isfile(self._live) else list_files(self._live)

    def reset(self) -> None:
        """Start anew from a checkpoint that ec2ddp, and not the job, has put in place."""
        self._polled, self._files, self._folders, self._gone = None, {}, set(), {}
        self.poll()

    def poll(self) -> None:
        listing, now, unsettled = self.listing(), time.monotonic(), []
        self._gone = {name: times for name, times in self._gone.items() if now - times[1] < REMEMBER_S}
        for name in self._files.keys() - listing.keys():
            self._gone[name] = (self._files.pop(name).changed, now)
        for name, entry in listing.items():
            if (old := self._files.get(name)) and old.entry == entry:
                unsettled += [name] if old.polls_closed < 2 and not self._is_side_file(name) else []
                continue
            # The file's time says when within this poll. A clock that steps cannot move it further.
            age_s = time.time() - entry.modified_ns / 1e9
            age_s = age_s if self._polled is None else min(max(0, age_s), now - self._polled)
            new = self._files[name] = _History(entry, now - age_s, polls_closed=2 * (self._polled is None))
            if old:
                is_rewritten = old.entry.size > 0 and entry.size < old.entry.size + SAME_SIZE_BYTES
                new.before = old.changed if is_rewritten or old.polls_closed > 1 else old.before
                new.streak = old.streak + 1 if new.changed - old.changed < BUSY_GAP_S else 1
            elif name in self._gone:
                new.before = self._gone.pop(name)[0]
            self._folders.update(folders_of(name))
        self._polled = now
        if unsettled and (held := self._open_files()) is not None:
            for name in unsettled:
                self._files[name].polls_closed += os.path.realpath(self.path(name)) not in held

    def look(self, known: Listing, ended_well: bool) -> Look:
        self.poll()
        now, written = time.monotonic(), []
        for name, file in self._files.items():
            if known.get(name) == file.entry or is_draft(name):
                continue
            with contextlib.suppress(OSError):  # Gone again, or not readable.
                file.judged = file.judged or _judge(self.path(name))
                text, complete = file.judged
                rider = self._is_side_file(name)
                busy = text and file.streak >= BUSY_CHANGES and file.entry.size < STATUS_BYTES
                ages = (now - file.changed, file.before and now - file.before)
                written.append(
                    Written(name, file.entry, *ages, text, complete, file.polls_closed > 1, rider, busy)
                )
        gone = [folder for folder in self._folders if not os.path.isdir(f"{self._live}/{folder}")]
        deleted = [*(known.keys() - self._files.keys()), *(name for name in gone if not is_draft(name))]
        drafts = [now - file.changed for name, file in self._files.items() if is_draft(name)]
        return Look(written, deleted, os.path.isfile(self._live), ended_well, min(drafts, default=None))

    def _is_side_file(self, name: str) -> bool:
        return is_named_as_side_file(name) and not os.path.isfile(self._live)

    def forget(self, deleted: Iterable[str]) -> None:
        self._folders -= set(deleted)


def _judge(path: str) -> tuple[bool, bool | None]:
    return (True, True) if os.path.islink(path) else (is_text(path), is_complete(path))


def folders_of(name: str) -> list[str]:
    return [name[: index + 1] for index, letter in enumerate(name) if letter == "/"]
