"""One process's side of the probe: it counts steps, reports events, and waits where the runner says."""

from __future__ import annotations

import os
import time

from . import page as at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

POLL_S = 0.002
# A job that never steps would otherwise pay for every barrier of its life.
MAX_SHARED_BARRIERS = 100
MAX_OPENED_IN_A_STEP = 100


class Probe:
    def __init__(self) -> None:
        self.folder = self.work = ""
        self._is_off = True
        # The older checkpoints that had yet to arrive when this process began.
        self._older: tuple[str, ...] = ()
        self.may_await = False
        self.forget()

    def begin(self, folder: str) -> None:
        self.folder, self.work, self._is_off = folder, os.path.realpath(f"{folder}/work") + "/", False
        if os.path.exists(f"{folder}/arriving"):
            with open(f"{folder}/arriving", "rb") as file:
                self._older, self.may_await = tuple(os.fsdecode(file.read()).split("\0")), True

    def forget(self) -> None:
        """Start anew, as a forked child must."""
        self._page: memoryview[float] | None = None
        self._attempt: dict[str, Any] | None = None
        self.steps = self._barriers = self._opened = 0
        self._appended: set[str] = set()
        self._stepped: set[int] = set()
        self.writers: set[object] = set()
        self._has_own_steps = self.is_paused = False
        self._inside: int | None = None
        # Set while a framework writes a checkpoint that the runner has asked for.
        self.is_on_demand = self.has_failed_to_save = False
        # Gives a framework's step, or NaN, and its total. It is asked once, at the next step.
        self.framework: Callable[[], tuple[float, int]] | None = None

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do the probe's own work. An error ends the probe, and never reaches the job."""
        if self._is_off:
            return None
        try:
            return work(*args)
        except Exception as error:
            self.tell("broken", "", repr(error)[:300])
            self._is_off = True
            return None

    @property
    def page(self) -> memoryview[float]:
        if self._page is None:
            path = f"{self.folder}/pages/{os.getpid()}"
            with open(path, "wb") as file:  # Written out, for a hole on a full disk would be a SIGBUS.
                file.write(bytes(at.BYTES))
            self._page = at.mapped(path)
            self._page[at.OFFSET] = float("nan")
        return self._page

    @property
    def attempt(self) -> dict[str, Any]:
        """What the runner has to say about this attempt."""
        if self._attempt is None:
            import json

            with open(f"{self.folder}/attempt.json") as file:
                self._attempt = dict(json.load(file))
        return self._attempt

    def tell(self, kind: str, path: str = "", detail: str = "", step: int | None = None) -> None:
        """Send the runner an event, unless that would take a wait."""
        line = "\0".join((kind, path, str(self.steps if step is None else step), detail, "\1"))
        try:
            # Opened each time, as the job may close what it has not opened. Reading rules SIGPIPE out.
            pipe = os.open(f"{self.folder}/events", os.O_RDWR | os.O_NONBLOCK)
            try:
                os.write(pipe, os.fsencode(line))
            finally:
                os.close(pipe)
        except (OSError, ValueError):
            pass

    def tell_opened(self, kind: str, path: str) -> None:
        """Report a file that is opened for writing, within limits that keep a flood of them cheap."""
        is_seen = path.startswith(self.work)  # The runner finds those by itself, but not their exact steps.
        if (kind == "appends" and path in self._appended) or (
            is_seen and self._opened >= MAX_OPENED_IN_A_STEP
        ):
            return
        self._opened += is_seen
        if kind == "appends" and is_seen:
            self._appended.add(path)
        self.tell(kind, path)

    def own_step(self) -> None:
        """Count a step that the job names itself. From then on its optimizers count for nothing."""
        if not self._has_own_steps and self.steps:
            self._has_own_steps = True  # An optimizer has counted this one.
            return
        self._has_own_steps = True
        self.safely(self._step)

    def before_optimizer(self, optimizer: int) -> None:
        """A step begins when an optimizer runs again, however many others run beside or within it."""
        if self._has_own_steps or self.is_paused or optimizer == self._inside:
            return
        if optimizer in self._stepped or not self.steps:
            self._stepped.clear()
            self._step()
        self._stepped.add(optimizer)
        self._inside = optimizer

    def after_optimizer(self) -> None:
        self._inside = None

    def _step(self) -> None:
        page, number = self.page, self.steps + 1
        page[at.TIMES + number % at.RING] = time.time()
        if number <= 2:
            page[at.FIRST_STEP_AT] = page[at.TIMES + 1]
            self._check_reading()
        if self.framework:
            ask, self.framework = self.framework, None
            done, page[at.TOTAL] = ask()
            page[at.OFFSET] = done - self.steps
        page[at.STEPS] = self.steps = number
        self._opened = 0
        if page[at.WRITERS]:
            self.writers.discard("failed")
            self.count_writers()
        if page[at.BAR] or page[at.HOLD]:
            self._stand(number)

    def _stand(self, number: int) -> None:
        page = self.page

        def is_held() -> bool:
            has_answered = page[at.HOLD] == at.STAND and page[at.ANSWERED] >= page[at.ASKED]
            return has_answered or 0 < page[at.BAR] <= number

        if is_held():
            self._wait(at.STANDING, number, is_held)
        if page[at.HOLD] == at.EXIT:  # Its work is saved, and it has outlived SIGTERM.
            raise SystemExit(128 + 15)

    def should_save(self) -> bool:
        """Whether a checkpoint is wanted. The runner asks while all ranks stand before one step."""
        page = self.page
        page[at.CAN_SAVE] = 1
        if not (page[at.PARAMETERS] or self._has_own_steps):
            self._step()
        if is_wanted := page[at.ANSWERED] < page[at.ASKED] <= self.steps:
            page[at.ANSWERED] = self.steps
        return is_wanted

    def give_up_saving(self, why: str) -> None:
        self.page[at.CAN_SAVE], self.has_failed_to_save = 0, True
        self.tell("unsaved", "", why)

    def await_older(self, path: str | None = None) -> None:
        """Wait for the older checkpoints that are still arriving, or only if this path is of one."""
        if self.may_await and (path is None or f"{os.path.realpath(path)}/".startswith(self._older)):
            import fcntl

            with open(f"{self.folder}/arriving") as file:  # The runner holds it until then, or until it dies.
                fcntl.flock(file, fcntl.LOCK_SH)
            self.may_await = False

    def _check_reading(self) -> None:
        """Tell whether the restored checkpoint has been read. Some scripts load after a warm-up step."""
        for path, inode, accessed_ns in self.attempt["unread"]:
            try:
                status = os.stat(path)
            except OSError:
                continue
            if status.st_ino == inode and status.st_atime_ns != accessed_ns:
                return self.tell("read")
        return self.tell("unread") if self.attempt["unread"] else None

    def count_writers(self) -> None:
        self.page[at.WRITERS] = len(self.writers)

    def after_barrier(self, world_size: int) -> None:
        """Wait for what other nodes have written, if training has yet to begin."""
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or self.attempt["nproc"])
        if self.steps or not self.attempt["shares"] or world_size <= local_size:
            return
        self._barriers = number = self._barriers + 1
        if number <= MAX_SHARED_BARRIERS:
            self._await_runner(number)

    def before_move(self) -> None:
        """Let the runner bar the next step, so that other nodes rename the folder before it is used again."""
        if self.attempt["shares"]:
            self._await_runner(int(self.page[at.SHARED]) + 1)

    def _await_runner(self, number: int) -> None:
        page = self.page
        page[at.LEASE] = time.monotonic() + at.LEASE_S
        self._wait(at.BARRIER, number, lambda: page[at.SHARED] < number)

    def _wait(self, place: int, number: int, is_held: Callable[[], bool]) -> None:
        page = self.page
        try:
            page[place] = number
            self.tell("waiting")
            while is_held() and 0 < page[at.LEASE] - time.monotonic() <= at.LEASE_S:
                time.sleep(POLL_S)
        finally:
            page[place] = 0


probe = Probe()
