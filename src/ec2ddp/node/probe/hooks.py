"""Attaches the probe to PyTorch and to the frameworks, each as the job imports it."""

from __future__ import annotations

import os
import sys

from . import page as at
from .rank import probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    # Given a call's arguments by name, these run before and after it. What `before` returns goes to `after`.
    Before = Callable[[dict[str, Any]], Any]
    After = Callable[[Any, Any], Any]

_AUDITED = frozenset(("open", "os.mkdir", "os.rename", "shutil.rmtree"))
# Stands for the result of a call that raised.
_FAILED = object()
# Each fit of this process: its trainer's id, and what tells it from the others in a later attempt.
_fits: list[tuple[int, str]] = []
# The kind and step of each checkpoint that Lightning's trainer has asked for, by its path.
_lightning_calls: dict[str, tuple[str, int]] = {}


def _path(given: Any) -> str:
    if not isinstance(given, (str, bytes, os.PathLike)):
        return ""
    path = os.fsdecode(given)
    return "" if "://" in path or not path else os.path.abspath(path)


def audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _AUDITED:
        try:  # noqa: SIM105
            _audit(event, args)
        except Exception:  # As when the job has deleted its own folder.
            pass


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
        return
    path = _path(args[0])
    if not path or path.startswith((probe.folder, "/proc/", "/dev/")) or "/__pycache__/" in path:
        return
    if event == "os.rename":
        is_folder = os.path.isdir(path)
        probe.tell("moved" if is_folder else "renamed", path, _path(args[1]))
        if is_folder and probe.steps:
            probe.safely(probe.before_move)
    elif event == "os.mkdir":
        if not os.path.exists(path):
            probe.tell_opened("opened", path)
    elif event == "shutil.rmtree":
        probe.tell("removed", path)
    else:
        probe.tell_opened("appends" if args[2] & os.O_APPEND else "opened", path)


def _wrap(owner: Any, name: str, before: Before, after: After | None = None) -> None:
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
        prepared, result = probe.safely(prepare, args, kwargs), _FAILED
        if prepared:
            args, kwargs = prepared[0].args, prepared[0].kwargs
        try:
            result = function(*args, **kwargs)
            return result
        finally:
            if prepared and after:
                probe.safely(after, prepared[1], result)

    setattr(owner, name, wrapper)


def _writer(owner: Any, name: str, target: Callable[[dict[str, Any]], tuple[Any, ...]]) -> None:
    """Report a function that writes a checkpoint. `target` gives its path, its kind, and any earlier step."""

    def before(arguments: dict[str, Any]) -> list[Any] | None:
        given, kind, *step = target(arguments)
        # A stream within another writer's call is one of its many parts.
        path = _path(given) or ("" if probe.writers else _path(getattr(given, "name", None)))
        if not path:
            return None
        write = [path, kind, *(step or [probe.steps])]
        probe.writers.add(id(write))
        probe.count_writers()
        probe.tell("writing", path)
        return write

    def after(write: list[Any] | None, result: Any) -> None:
        future = getattr(result, "upload_completion", result)
        if write and hasattr(future, "add_done_callback"):
            future.add_done_callback(lambda _: probe.safely(after, write, future.exception() and _FAILED))
        elif write:
            if result is _FAILED:
                probe.writers.add("failed")
            else:
                probe.tell("wrote", *write)
            probe.writers.discard(id(write))
            probe.count_writers()

    _wrap(owner, name, before, after)


def _torch_save(module: Any) -> None:
    def is_optimizer(state: Any) -> bool:
        return isinstance(state, dict) and "param_groups" in state

    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        state = arguments["obj"]
        is_whole = isinstance(state, dict) and any(map(is_optimizer, state.values()))
        return arguments["f"], "whole" if is_whole else "part" if is_optimizer(state) else ""

    probe.tell("torch", "", str(os.getpid()))
    _writer(module, "save", target)


def _safetensors(module: Any) -> None:
    _writer(module, "save_file", lambda arguments: (arguments["filename"], ""))


def _distributed_checkpoint(module: Any) -> None:
    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        writer = arguments.get("storage_writer")
        return arguments.get("checkpoint_id") or getattr(writer, "path", None), "part"

    for name in ("save", "async_save", "save_state_dict"):
        _writer(module, name, target)


def _state_dict(module: Any) -> None:
    """torch.distributed.checkpoint steps an optimizer once to make its state, which is no step."""

    def pause(is_paused: bool) -> None:
        probe.is_paused = is_paused

    _wrap(module, "_init_optim_state", lambda _: pause(True), lambda *_: pause(False))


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
    _wrap(module.Optimizer, "__init__", lambda arguments: arguments["self"], count)


def _barrier(module: Any) -> None:
    def after(arguments: dict[str, Any], result: Any) -> None:
        if result is not _FAILED and not arguments.get("async_op") and not probe.steps:
            size = module.get_world_size()
            if module.get_world_size(arguments.get("group")) == size:
                probe.after_barrier(size)

    _wrap(module, "barrier", lambda arguments: arguments, after)


def _begin_fit(
    arguments: dict[str, Any],
    key: str,
    outputs: list[Any],
    progress: Callable[[], tuple[float, int]],
    has_chosen: bool = False,
) -> bool:
    """Hand a fit the checkpoint that it wrote in an earlier attempt, unless the script has chosen one.

    A fit is known by where it is told to write, since a script may skip those that it has finished. Its first
    is known until that has ended, even if each attempt has another folder.
    """
    import zlib

    place = zlib.crc32(ascii([one and os.path.relpath(str(one)) for one in outputs]).encode())
    name = f"{place}-{sum(other.startswith(f'{place}-') for _, other in _fits)}"
    names = [name] if _fits else [name, "first"]
    _fits.append((id(arguments["self"]), " ".join(names)))
    probe.framework = progress
    path = next(filter(None, map(probe.attempt["fits"].get, names)), None)
    if has_chosen or arguments.get(key) or not (path and os.path.exists(path)):
        return False
    arguments[key] = path
    probe.tell("resumed", path)
    return True


def _end_fit(_: Any, result: Any) -> None:
    if result is not _FAILED:
        probe.tell("fitted")


def _kind_of_fit(trainer: Any, is_resumable: bool) -> str:
    return f"fit {_fits[-1][1]}" if is_resumable and _fits and _fits[-1][0] == id(trainer) else ""


def _transformers(module: Any) -> None:
    def train(arguments: dict[str, Any]) -> None:
        trainer = arguments["self"]
        _begin_fit(
            arguments,
            "resume_from_checkpoint",
            [trainer.args.output_dir],
            lambda: (trainer.state.global_step, trainer.state.max_steps),
        )

    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        trainer = arguments["self"]
        folder = f"{trainer._get_output_dir(arguments.get('trial'))}/checkpoint-{trainer.state.global_step}"
        return folder, _kind_of_fit(trainer, not getattr(trainer.args, "save_only_model", False)) or "named"

    _wrap(module.Trainer, "train", train, _end_fit)
    _writer(module.Trainer, "_save_checkpoint", target)


def _lightning(module: Any) -> None:
    def fit(arguments: dict[str, Any]) -> None:
        trainer = arguments["self"]

        def progress() -> tuple[float, int]:
            # Not `estimated_stepping_batches`, which may load data and call collectives.
            each = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
            # Lightning counts a step for each optimizer that runs, and the probe one for them all.
            is_alike = len(trainer.optimizers) == 1
            limits = (trainer.max_steps if is_alike else 0, each * (trainer.max_epochs or -1))
            total = min((n for n in limits if 0 < n < 2**53), default=0)
            return trainer.global_step if is_alike else float("nan"), total

        # Set by `trainer.ckpt_path = ...`. An earlier fit leaves that attribute set too, but not this.
        has_chosen = getattr(getattr(trainer, "_checkpoint_connector", None), "_user_managed", False)
        outputs = [trainer.default_root_dir]
        outputs += [
            getattr(one, part, None)
            for one in trainer.checkpoint_callbacks
            for part in ("dirpath", "filename")
        ]
        if _begin_fit(arguments, "ckpt_path", outputs, progress, has_chosen) and not arguments.get(
            "weights_only"
        ):
            handed.add(arguments["ckpt_path"])

    def load(arguments: dict[str, Any]) -> None:
        # The run's own file may hold any hyperparameter. Sharded strategies lose this argument of `fit`.
        if arguments.get("checkpoint_path") in handed:
            arguments["weights_only"] = False

    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        path = _path(arguments["filepath"])
        kind = _kind_of_fit(arguments["self"], not arguments.get("weights_only"))
        _lightning_calls[path] = kind, probe.steps
        return path, kind

    handed: set[str] = set()
    _wrap(module.Trainer, "fit", fit, _end_fit)
    _writer(module.Trainer, "save_checkpoint", target)
    if "weights_only" in module.Trainer.fit.__wrapped__.__code__.co_varnames:
        _wrap(module._CheckpointConnector, "resume_start", load)


def _lightning_io(module: Any) -> None:
    """Under AsyncCheckpointIO, a thread writes the file after the trainer's own call has returned."""

    def target(arguments: dict[str, Any]) -> tuple[Any, ...]:
        return (arguments["path"], *_lightning_calls.pop(_path(arguments["path"]), ("",)))

    _writer(module.TorchCheckpointIO, "save_checkpoint", target)


def _deepspeed(module: Any) -> None:
    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        tag = arguments.get("tag") or f"global_step{arguments['self'].global_steps}"
        return f"{arguments['save_dir']}/{tag}", "named"

    # ZeRO runs its optimizer once for each group of parameters.
    _wrap(module.DeepSpeedEngine, "_take_model_step", lambda _: probe.own_step())
    _writer(module.DeepSpeedEngine, "save_checkpoint", target)


def _accelerate(module: Any) -> None:
    _writer(module.Accelerator, "save_state", lambda arguments: (arguments.get("output_dir"), "named"))


# Each is the module that defines the function, so that every `from ... import` gets the wrapped one.
_ATTACH: dict[str, Callable[[Any], None]] = {
    "torch.serialization": _torch_save,
    "torch.optim.optimizer": _optimizer,
    "torch.distributed.distributed_c10d": _barrier,
    "torch.distributed.checkpoint.state_dict": _state_dict,
    "torch.distributed.checkpoint.state_dict_saver": _distributed_checkpoint,
    "safetensors.torch": _safetensors,
    "safetensors.numpy": _safetensors,
    "safetensors.flax": _safetensors,
    "transformers.trainer": _transformers,
    "lightning.pytorch.trainer.trainer": _lightning,
    "pytorch_lightning.trainer.trainer": _lightning,
    "lightning.fabric.plugins.io.torch_io": _lightning_io,
    "lightning_fabric.plugins.io.torch_io": _lightning_io,
    "deepspeed.runtime.engine": _deepspeed,
    "accelerate.accelerator": _accelerate,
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
