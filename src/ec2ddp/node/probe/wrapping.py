"""Runs the probe's code around a library's functions."""

from __future__ import annotations

import os

from .rank import probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    # Given a call's arguments by name, these run before and after it. What `before` returns goes to `after`.
    Before = Callable[[dict[str, Any]], Any]
    After = Callable[[Any, Any], Any]

# Stands for the result of a call that raised.
FAILED = object()


def path_of(given: Any) -> str:
    if not isinstance(given, (str, bytes, os.PathLike)):
        return ""
    path = os.fsdecode(given)
    return "" if "://" in path or not path else os.path.abspath(path)


def wrap(owner: Any, name: str, before: Before, after: After | None = None) -> None:
    """Have `before` and `after` run around a function. `before` may add to or change the arguments."""
    import functools
    import inspect

    function = getattr(owner, name, None)
    if function is None:
        return
    signature = inspect.signature(function)

    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:  # The function will say so itself.
            return None
        return call, before(call.arguments)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        prepared, result = probe.safely(prepare, args, kwargs), FAILED
        if prepared:
            args, kwargs = prepared[0].args, prepared[0].kwargs
        try:
            result = function(*args, **kwargs)
            return result
        finally:
            if prepared and after:
                probe.safely(after, prepared[1], result)

    setattr(owner, name, wrapper)


def report_writer(owner: Any, name: str, target: Callable[[dict[str, Any]], tuple[Any, ...]]) -> None:
    """Report a function that writes a checkpoint. `target` gives its path, its kind, and any earlier step."""

    def before(arguments: dict[str, Any]) -> list[Any] | None:
        given, kind, *step = target(arguments)
        # A stream within another writer's call is one of its many parts.
        path = path_of(given) or ("" if probe.writers else path_of(getattr(given, "name", None)))
        if not path:
            return None
        if not probe.is_on_demand:  # The script may go on to rotate its checkpoints.
            probe.await_older()
        write = [path, kind, *(step or [probe.steps])]
        probe.writers.add(id(write))
        probe.count_writers()
        probe.tell("writing", path)
        return write

    def after(write: list[Any] | None, result: Any) -> None:
        future = getattr(result, "upload_completion", result)
        if write and hasattr(future, "add_done_callback"):
            future.add_done_callback(lambda _: probe.safely(after, write, future.exception() and FAILED))
        elif write:
            if result is FAILED:
                probe.writers.add("failed")
            else:
                probe.tell("wrote", *write)
            probe.writers.discard(id(write))
            probe.count_writers()

    wrap(owner, name, before, after)
