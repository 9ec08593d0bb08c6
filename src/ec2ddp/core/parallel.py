"""Doing the same thing on many hosts at once.

The threads are daemons, unlike an executor's, so Ctrl-C never waits for a host that has gone silent.
"""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Iterable, TypeVar

from ec2ddp.errors import Ec2ddpError

if TYPE_CHECKING:  # It loads logging, which would slow the start of every agent.
    from concurrent.futures import Future

Item = TypeVar("Item")
Result = TypeVar("Result")


def background(work: Callable[..., Result], *args: Any) -> Future[Result]:
    from concurrent.futures import Future

    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Do work on all items at once. Raises the first item's error, once all have ended."""
    futures = [background(work, item) for item in items]
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


def attempt_each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result | Ec2ddpError]:
    """As `each`, but an item that fails gives its error in place of a result."""

    def attempt(item: Item) -> Result | Ec2ddpError:
        try:
            return work(item)
        except Ec2ddpError as error:
            return error

    return each(attempt, items)


def is_done_within(future: Future[Any], seconds: float) -> bool:
    from concurrent.futures import wait

    return bool(wait([future], seconds).done)


def wait_until(condition: Callable[[], Result], seconds: float, every_s: float = 0.05) -> Result:
    """Poll until the condition gives a true value or the time is over, and return its last value."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < give_up_at:
        time.sleep(every_s)
    return value
