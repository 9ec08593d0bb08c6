"""Gives pdb the user's terminal, in a rank that has none."""

from __future__ import annotations

import os
import sys

from . import page as at
from .rank import probe
from .wrapping import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

IS_WANTED = at.DEBUGGING in os.environ
# A collective that has begun cannot be given more time, so it gets this much from the start.
PATIENCE_DAYS = 14
# These only pass on a child's failure, or the user's wish to end.
_SECOND_HAND = ("ProcessRaisedException", "ProcessExitedException", "BdbQuit", "KeyboardInterrupt")
_LAUNCHERS = (
    "/torchrun",
    "/accelerate",
    "/distributed/run.py",
    "/distributed/launch.py",
    "/commands/launch.py",
)


class _Terminal:
    """pdb's input and output. Only an open one has files, in memory, which the user's command looks for."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.rank = os.environ.get("RANK", "0")
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.rank = str(distributed.get_rank())
        self._path, self._unshown = "", b""
        print(f"ec2ddp: rank {self.rank} {at.IN_DEBUGGER}", file=sys.__stderr__, flush=True)

    def __enter__(self) -> None:
        probe.page[at.STOPPED] = 1
        self._path = f"{probe.folder}/pages/{self.rank}-{os.getpid()}-{os.urandom(4).hex()}"
        os.mkfifo(self._path + at.PIPE, 0o600)
        # For writing too, so that a command which goes away is not the end of the input.
        self._input = open(os.open(self._path + at.PIPE, os.O_RDWR), encoding="utf-8", errors="replace")
        self._output = open(self._path + at.TRANSCRIPT, "ab", 0)

    def __exit__(self, *error: object) -> None:
        probe.page[at.STOPPED] = 0
        for suffix, file in ((at.TRANSCRIPT, self._output), (at.PIPE, self._input)):
            os.unlink(self._path + suffix)
            file.close()
        self._path = ""

    def write(self, text: str) -> int:
        self._unshown += text.replace(at.PROMPTING, "").encode(errors="backslashreplace")
        self.flush()
        return len(text)

    def flush(self) -> None:
        if self._path:
            self._output.write(self._unshown)
            self._unshown = b""

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        self._output.write(at.PROMPTING.encode())
        line = self._input.readline()
        return "" if line.startswith(at.PROMPTING) else line


def attach_pdb(module: Any) -> None:
    """Every way into the debugger ends in `interaction`: breakpoint(), PyTorch's, and pdb's own functions."""
    interaction = module.Pdb.interaction

    def in_terminal(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.use_rawinput and not IS_WANTED:
            raise RuntimeError("the job has reached a breakpoint. `ec2ddp train --debug` opens pdb there.")
        if self.use_rawinput:
            _connect(self)
        if not isinstance(terminal := self.stdin, _Terminal) or terminal._path:
            return interaction(self, *args, **kwargs)
        with terminal:
            return interaction(self, *args, **kwargs)

    module.Pdb.interaction = in_terminal


def _connect(debugger: Any) -> None:
    debugger.stdin = debugger.stdout = terminal = _Terminal()
    debugger.use_rawinput, debugger.nosigint, debugger.prompt = False, True, f"(Pdb rank{terminal.rank}) "


def after_exception(error: BaseException) -> None:
    program = sys.argv[0] if getattr(sys, "argv", None) else ""
    if type(error).__name__ in _SECOND_HAND or f"/{program}".endswith(_LAUNCHERS) or not error.__traceback__:
        return
    import pdb
    import traceback

    _connect(debugger := pdb.Pdb())
    traceback.print_exception(type(error), error, error.__traceback__, file=debugger.stdout)
    debugger.reset()
    debugger.interaction(None, error.__traceback__)


def attach_spawn(module: Any) -> None:
    """A rank of `mp.spawn` hands its exception to its parent, so Python never sees it as uncaught."""

    def watch(arguments: dict[str, Any]) -> None:
        function: Callable[..., object] = arguments["fn"]

        def watched(*args: Any) -> None:
            try:
                function(*args)
            except Exception as error:
                after_exception(error)
                raise

        arguments["fn"] = watched

    if IS_WANTED:
        wrap(module, "_wrap", watch)


def lengthen_timeouts(module: Any) -> None:
    if IS_WANTED:
        from datetime import timedelta

        for name in (
            "init_process_group",
            "_new_process_group_helper",
            "_set_pg_timeout",
            "monitored_barrier",
        ):
            wrap(module, name, lambda arguments: arguments.update(timeout=timedelta(PATIENCE_DAYS)))
