"""Attaches the probe to PyTorch and to the frameworks, each as the job imports it."""

from __future__ import annotations

import os
import sys

from . import debugger, frameworks, page as at
from .rank import probe
from .wrapping import FAILED, path_of, report_writer, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


_AUDITED = frozenset(
    ("open", "os.mkdir", "os.rename", "shutil.rmtree", "os.remove", "os.listdir", "os.scandir")
)


def audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _AUDITED:
        try:  # noqa: SIM105
            _audit(event, args)
        except Exception:  # As when the job has deleted its own folder.
            pass
    elif event == "sys.excepthook" and debugger.IS_WANTED:  # It comes whichever hook the script has set.
        debugger.after_exception(args[2])


def _audit(event: str, args: tuple[Any, ...]) -> None:
    is_reading = event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
    is_quiet = is_reading or event in ("os.remove", "os.listdir", "os.scandir")
    if is_quiet and not probe.may_await:
        return
    path = path_of(args[0])
    if not path or path.startswith((probe.folder, "/proc/", "/dev/")) or "/__pycache__/" in path:
        return
    if probe.may_await:
        probe.await_older(path)
    if is_quiet:
        return
    if event == "os.rename":
        is_folder = os.path.isdir(path)
        probe.tell("moved" if is_folder else "renamed", path, path_of(args[1]))
        if is_folder and probe.steps:
            probe.safely(probe.before_move)
    elif event == "os.mkdir":
        if not os.path.exists(path):
            probe.tell_opened("opened", path)
    elif event == "shutil.rmtree":
        probe.tell("removed", path)
    else:
        probe.tell_opened("appends" if args[2] & os.O_APPEND else "opened", path)


def _torch_save(module: Any) -> None:
    def is_optimizer(state: Any) -> bool:
        return isinstance(state, dict) and "param_groups" in state

    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        state = arguments["obj"]
        is_whole = isinstance(state, dict) and any(map(is_optimizer, state.values()))
        return arguments["f"], "whole" if is_whole else "part" if is_optimizer(state) else ""

    probe.tell("torch", "", str(os.getpid()))
    report_writer(module, "save", target)


def _safetensors(module: Any) -> None:
    report_writer(module, "save_file", lambda arguments: (arguments["filename"], ""))


def _distributed_checkpoint(module: Any) -> None:
    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        writer = arguments.get("storage_writer")
        return arguments.get("checkpoint_id") or getattr(writer, "path", None), "part"

    for name in ("save", "async_save", "save_state_dict"):
        report_writer(module, name, target)


def _state_dict(module: Any) -> None:
    """torch.distributed.checkpoint steps an optimizer once to make its state, which is no step."""

    def pause(is_paused: bool) -> None:
        probe.is_paused = is_paused

    wrap(module, "_init_optim_state", lambda _: pause(True), lambda *_: pause(False))


def _optimizer(module: Any) -> None:
    def count(optimizer: Any, result: Any) -> None:
        groups = getattr(optimizer, "param_groups", ())
        size = sum(one.numel() for group in groups for one in group["params"])
        probe.page[at.PARAMETERS] = max(1, size, probe.page[at.PARAMETERS])

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        probe.safely(probe.before_optimizer, id(optimizer))

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        probe.after_optimizer()

    # torch.compile must call the hooks as they are, and not trace them.
    untraced = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)
    module.register_optimizer_step_pre_hook(untraced(before))
    module.register_optimizer_step_post_hook(untraced(after))
    wrap(module.Optimizer, "__init__", lambda arguments: arguments["self"], count)


def _collectives(module: Any) -> None:
    def after(arguments: dict[str, Any], result: Any) -> None:
        if result is not FAILED and not arguments.get("async_op") and not probe.steps:
            size = module.get_world_size()
            if module.get_world_size(arguments.get("group")) == size:
                probe.after_barrier(size)

    wrap(module, "barrier", lambda arguments: arguments, after)
    debugger.lengthen_timeouts(module)


# Each is the module that defines the function, so that every `from ... import` gets the wrapped one.
_ATTACH: dict[str, Callable[[Any], None]] = {
    "pdb": debugger.attach_pdb,
    "torch.multiprocessing.spawn": debugger.attach_spawn,
    "torch.serialization": _torch_save,
    "torch.optim.optimizer": _optimizer,
    "torch.distributed.distributed_c10d": _collectives,
    "torch.distributed.checkpoint.state_dict": _state_dict,
    "torch.distributed.checkpoint.state_dict_saver": _distributed_checkpoint,
    "safetensors.torch": _safetensors,
    "safetensors.numpy": _safetensors,
    "safetensors.flax": _safetensors,
    "transformers.trainer": frameworks.attach_transformers,
    "lightning.pytorch.trainer.trainer": frameworks.attach_lightning,
    "pytorch_lightning.trainer.trainer": frameworks.attach_lightning,
    "lightning.pytorch.loops.fit_loop": frameworks.attach_lightning_loops,
    "pytorch_lightning.loops.fit_loop": frameworks.attach_lightning_loops,
    "lightning.fabric.plugins.io.torch_io": frameworks.attach_lightning_io,
    "lightning_fabric.plugins.io.torch_io": frameworks.attach_lightning_io,
    "deepspeed.runtime.engine": frameworks.attach_deepspeed,
    "accelerate.accelerator": frameworks.attach_accelerate,
}


class Finder:
    """Lets the other finders find a module, and attaches to it once it has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name == "torch.distributed.run":  # That a launcher has PyTorch says nothing of the job.
            probe.tell("launcher", "", str(os.getpid()))
        if name not in _ATTACH:
            return None
        others = [one for one in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(one, "find_spec")]
        spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        run = getattr(spec and spec.loader, "exec_module", None)

        def run_and_attach(module: Any) -> None:
            run(module)  # type: ignore[misc]
            try:
                if module.__name__ == name:
                    _ATTACH[name](module)
            except Exception as error:
                probe.tell("unattached", "", f"{name}: {error!r}"[:300])

        if run:
            probe.safely(setattr, spec.loader, "exec_module", run_and_attach)
        return spec
