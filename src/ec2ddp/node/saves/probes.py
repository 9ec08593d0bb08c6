"""The runner's side of the probe: it reads one node's pages and events, and holds its ranks at the bar."""

from __future__ import annotations

import bisect
import contextlib
import glob
import math
import os
import select
import shutil
import threading
import time
from typing import Callable, NamedTuple

from ec2ddp.core.files.documents import write_json, write_text
from ec2ddp.core.paths import RunPaths
from ec2ddp.node.probe import page as at

TICK_S = 1
# A bar that the head does not renew lifts by itself. Files for a barrier may take long to arrive.
BAR_S, BARRIER_S = 10, 3600
# A rank that has died may have left a checkpoint half written, and its job fails within this time.
REMEMBER_S = 5
MEAN_OF_STEPS = 200
# The events whose detail is a path: a file has been renamed, or a folder.
MOVES = ("renamed", "moved")
MAX_EVENTS = 100_000


class Event(NamedTuple):
    kind: str
    name: str
    step: int
    detail: str
    node: int = 0


class Pace(NamedTuple):
    steps: int
    # What a framework's own step is ahead of `steps`, and its total.
    offset: int | None
    total: int | None
    step_seconds: float | None
    # When the last of its steps began, and whether it asks if a checkpoint is wanted.
    began: float
    can_save: bool


class Ranks(NamedTuple):
    """How a node's processes stand."""

    # For each that trains, how many steps it has begun, and before which it waits at the bar or else 0.
    steps: list[int]
    standing: list[int]
    is_writing: bool
    is_at_barrier: bool
    has_lost_one: bool
    parameters: int
    # Whether all that train ask if a checkpoint is wanted, and the lowest step in which one was told so.
    can_save: bool = True
    answered: float = 1 << 53
    is_in_debugger: bool = False


class Probes:
    def __init__(self, paths: RunPaths, work: str, on_tick: Callable[[], object]) -> None:
        """Install the probe in the site folder. It reports only some writes in `work`, which is watched."""
        # Set when a rank waits or has written a checkpoint, and when one has done anything worth a look.
        self.woken, self.stirred = threading.Event(), threading.Event()
        self._site, self._on_tick, self._lock = paths.site, on_tick, threading.RLock()
        self._pages: dict[int, memoryview[float]] = {}
        self._ended: dict[int, float] = {}
        self._events: list[Event] = []
        self._unread, self._bar, self._held_until = b"", 0, 0.0
        self._asked, self._hold, self._hold_until = 0, 0, 0.0
        self._barrier_since: float | None = None
        # Set once the attempt is ending, when the pages of dead ranks still have something to say.
        self.is_frozen = False
        for path in glob.glob(f"{glob.escape(os.path.dirname(at.__file__))}/*.py"):
            name = os.path.basename(path)
            with open(path, encoding="utf-8") as file:
                write_text(
                    f"{paths.site}/{'' if name == 'sitecustomize.py' else 'ec2ddp_probe/'}{name}", file.read()
                )
        os.symlink(work, f"{paths.site}/work")
        # In memory where there is some: a run's folder may be on a network disk.
        is_in_memory = os.access("/dev/shm", os.W_OK)
        self._folder = f"{'/dev/shm' if is_in_memory else paths.hooks}/ec2ddp-{os.urandom(8).hex()}"
        os.symlink(self._folder, paths.pages)
        os.mkfifo(f"{paths.site}/events", 0o600)
        self._pipe = os.open(f"{paths.site}/events", os.O_RDWR | os.O_NONBLOCK)
        threading.Thread(target=self._attend, daemon=True).start()

    def begin(self, attempt: dict[str, object]) -> None:
        with self._lock:
            self.close()
            os.mkdir(self._folder, 0o700)
            write_json(f"{self._site}/attempt.json", attempt)
            self.take_events()
            self._pages, self._ended, self._bar, self.is_frozen = {}, {}, 0, False
            self._asked = self._hold = 0

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _attend(self) -> None:
        ticked = time.monotonic()
        while True:
            select.select([self._pipe], [], [], TICK_S)
            with contextlib.suppress(OSError, ValueError):
                self._read_events()
                if time.monotonic() - ticked >= TICK_S / 2:
                    ticked = time.monotonic()
                    self._renew_leases()
                    self._on_tick()

    def _read_events(self) -> None:
        with self._lock:
            with contextlib.suppress(BlockingIOError):
                self._unread += os.read(self._pipe, 1 << 20)
            *lines, self._unread = self._unread.split(b"\0\1")
            for fields in (os.fsdecode(line).split("\0") for line in lines):
                is_event = len(fields) == 4 and fields[2].isdecimal() and fields[0] != "waiting"
                if is_event and len(self._events) < MAX_EVENTS:
                    self._events.append(Event(fields[0], fields[1], int(fields[2]), fields[3]))
                self.stir(is_urgent=fields[0] in ("waiting", "wrote"))

    def stir(self, is_urgent: bool) -> None:
        if is_urgent:
            self.woken.set()
        self.stirred.set()

    def take_events(self) -> list[Event]:
        with self._lock:
            self._read_events()
            events, self._events = self._events, []
            return events

    def _refresh(self) -> list[memoryview[float]]:
        with self._lock:
            with contextlib.suppress(OSError):
                for pid in {
                    int(name) for name in os.listdir(self._folder) if name.isdecimal()
                } - self._pages.keys():
                    with contextlib.suppress(OSError, ValueError):  # Its process has yet to fill it.
                        self._pages[pid] = at.mapped(f"{self._folder}/{pid}")
            for pid in self._pages.keys() - self._ended.keys():
                try:
                    os.kill(pid, 0)
                except OSError:
                    self._ended[pid] = time.monotonic()
            for pid, ended in list(self._ended.items()):
                if time.monotonic() - ended > REMEMBER_S and not self.is_frozen:
                    del self._ended[pid], self._pages[pid]
                    with contextlib.suppress(OSError):
                        os.unlink(f"{self._folder}/{pid}")
            return list(self._pages.values())

    def ranks(self) -> Ranks:
        with self._lock:
            pages = self._refresh()
            training = [page for page in pages if page[at.STEPS] or page[at.PARAMETERS]]
            return Ranks(
                [int(page[at.STEPS]) for page in training],
                [int(page[at.STANDING]) for page in training],
                any(page[at.WRITERS] for page in pages),
                any(
                    page[at.BARRIER] > page[at.SHARED]
                    for pid, page in self._pages.items()
                    if pid not in self._ended
                ),
                any(self._pages[pid][at.STEPS] for pid in self._ended),
                int(max((page[at.PARAMETERS] for page in pages), default=0)),
                all(page[at.CAN_SAVE] for page in training),
                min((page[at.ANSWERED] for page in training), default=1 << 53),
                any(page[at.STOPPED] for page in pages),
            )

    def set_bar(self, step: int) -> None:
        """Keep every rank from beginning this step or a later one. 0 lifts the bar."""
        with self._lock:
            self._bar, self._held_until = 0 if self.is_frozen else step, time.monotonic() + BAR_S
            self._renew_leases()

    def ask(self, step: int, hold: int, for_s: float) -> None:
        """Want a checkpoint from this step on, or none with 0. Then `hold` the ranks for so long."""
        with self._lock:
            if self._hold != at.EXIT:
                self._asked, self._hold, self._hold_until = step, hold, time.monotonic() + for_s
            self._renew_leases()

    def hold(self, for_s: float) -> None:
        """Leave the bar where it is for this long."""
        with self._lock:
            self._held_until = time.monotonic() + for_s

    def pass_barrier(self) -> None:
        with self._lock:
            pages, self._barrier_since = self._refresh(), None
            number = max((page[at.BARRIER] for page in pages), default=0)
            # Also for a rank that is a moment late.
            for page in (page for pid, page in self._pages.items() if pid not in self._ended):
                page[at.SHARED] = max(number, page[at.SHARED])

    def _renew_leases(self) -> None:
        with self._lock:
            now, pages = time.monotonic(), self._refresh()
            is_at_barrier = any(page[at.BARRIER] for page in pages) and not self.is_frozen
            self._barrier_since = (self._barrier_since or now) if is_at_barrier else None
            self._bar = self._bar if now < self._held_until else 0
            self._hold = self._hold if now < self._hold_until else 0
            for page in pages:
                if self._bar or self._hold or now - (self._barrier_since or -math.inf) < BARRIER_S:
                    page[at.LEASE] = now + at.LEASE_S
                page[at.ASKED], page[at.HOLD], page[at.BAR] = self._asked, self._hold, self._bar

    def _furthest(self) -> memoryview[float] | None:
        """The page with the most steps, of a live process if one has any. A job may run in stages."""
        with self._lock:
            self._refresh()
            ranked = {
                pid: (bool(page[at.STEPS]) and pid not in self._ended, page[at.STEPS])
                for pid, page in self._pages.items()
            }
            return self._pages[max(ranked, key=ranked.__getitem__)] if ranked else None

    def step_finder(self) -> Callable[[float], int]:
        """A function that says how many steps had begun at a time."""
        page = self._furthest()
        steps = int(page[at.STEPS]) if page else 0

        def step_at(when: float) -> int:
            if not (page and steps) or when < page[at.FIRST_STEP_AT]:
                return 0
            first = max(1, steps - at.RING + MEAN_OF_STEPS)
            return max(first, first - 1 + bisect.bisect(_Times(page, first), when))

        return step_at

    def progress(self) -> Pace | None:
        page = self._furthest()
        if not page or not (steps := int(page[at.STEPS])):
            return None
        # It waits before that step, and may never take it.
        if page[at.HOLD] and (
            page[at.ANSWERED] == steps - 1 if page[at.ANSWERED] else page[at.HOLD] == at.EXIT
        ):
            steps -= 1
        # The first step holds the compiling and the warm-up.
        times = _Times(page, max(min(2, steps - 1), steps - MEAN_OF_STEPS, 1))
        each_s = round((times[len(times) - 1] - times[0]) / (len(times) - 1), 6) if len(times) > 1 else None
        began = page[at.TIMES + steps % at.RING]
        offset = None if math.isnan(page[at.OFFSET]) else int(page[at.OFFSET])
        return Pace(steps, offset, int(page[at.TOTAL]) or None, each_s, began, bool(page[at.CAN_SAVE]))


class _Times:
    """When each step from `first` on began, as a sequence."""

    def __init__(self, page: memoryview[float], first: int) -> None:
        self._page, self._first, self._size = page, first, int(page[at.STEPS]) - first + 1

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> float:
        return self._page[at.TIMES + (self._first + index) % at.RING]
