"""Attaches the probe to the frameworks: it resumes their fits, and has them save on demand."""

from __future__ import annotations

import os
import sys

from . import page as at
from .rank import probe
from .wrapping import FAILED, path_of, report_writer, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# Each fit of this process: its trainer's id, and what tells it from the others in a later attempt.
_fits: list[tuple[int, str]] = []
# By fit, the checkpoint from which it has resumed, if that was written on demand.
_resumed_from: dict[str, str] = {}
# The kind and step of each checkpoint that Lightning's trainer has asked for, by its path.
_lightning_calls: dict[str, tuple[str, int]] = {}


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
    _resumed_from[_fits[-1][1]] = path if path and at.ON_DEMAND in path else ""
    if has_chosen or not (path and os.path.exists(path)):
        return False
    if arguments.get(key) and not (at.ON_DEMAND in path and _means_newest(arguments[key], outputs[0])):
        return False
    arguments[key] = path
    probe.tell("resumed", path)
    return True


def _means_newest(choice: Any, output: Any) -> bool:
    """Whether a script has only asked for the last checkpoint of its own, as most do."""
    if choice in (True, "last"):
        return True
    path = path_of(choice)
    if not path.startswith(f"{path_of(output)}/"):
        return False
    folder, name = os.path.split(path)
    if name.startswith("checkpoint-") and name[11:].isdecimal():
        steps = (one[11:] for one in os.listdir(folder) if one.startswith("checkpoint-"))
        return all(int(step) <= int(name[11:]) for step in steps if step.isdecimal())
    times = (one.stat().st_mtime for one in os.scandir(folder) if one.name.endswith(".ckpt"))
    return name == "last.ckpt" or os.stat(path).st_mtime >= max(times, default=0)


def _save_on_demand(trainer: Any, ranks: int, output: Any, name: str, write: Callable[[str], object]) -> None:
    """If a checkpoint is wanted, `write` it under this name, in a folder of its own."""
    if probe.has_failed_to_save or not (_kind_of_fit(trainer, True) and probe.should_save()):
        return None
    # Scripts refuse an output folder that holds something strange. One elsewhere may be the only large disk.
    work, problems = probe.attempt["work"], [""] * ranks
    is_elsewhere = path_of(output) and not f"{os.path.realpath(output)}/".startswith(f"{work}/")
    folder = f"{path_of(output) if is_elsewhere else work}/{at.ON_DEMAND}{_fits[-1][1].split()[0]}"
    probe.is_on_demand = True
    try:
        write(f"{folder}/{name}")
    except Exception as error:  # The script has not asked for it, and must not suffer.
        problems[0] = repr(error)[:300]
    finally:
        probe.is_on_demand = False
    if ranks > 1:
        sys.modules["torch.distributed"].all_gather_object(problems, problems[0])
    if any(problems):
        probe.give_up_saving(max(problems))
        return _delete(f"{folder}/{name}")
    # An earlier attempt's may lie in another folder.
    earlier = {_resumed_from.get(_fits[-1][1], ""), *(os.path.join(folder, one) for one in _listed(folder))}
    for path in earlier - {f"{folder}/{name}"}:
        _delete(path)
    return None


def _listed(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def _delete(path: str) -> None:
    import shutil

    try:  # noqa: SIM105
        shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
    except OSError:  # Other ranks share the disk.
        pass


def _end_fit(_: Any, result: Any) -> None:
    if result is not FAILED:
        probe.await_older()  # The script may now load its best model.
        probe.tell("fitted")


def _kind_of_fit(trainer: Any, is_resumable: bool) -> str:
    return f"fit {_fits[-1][1]}" if is_resumable and _fits and _fits[-1][0] == id(trainer) else ""


def attach_transformers(module: Any) -> None:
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

    def after_step(arguments: dict[str, Any], result: Any) -> None:
        trainer, trial = arguments["self"], arguments.get("trial")

        def write(path: str) -> None:
            own = {"save_only_model": False, "push_to_hub": False, "save_total_limit": None}
            theirs = {name: getattr(trainer.args, name, None) for name in own}
            best = trainer.state.best_model_checkpoint, getattr(trainer.state, "best_global_step", None)
            vars(trainer.args).update(own)
            trainer._get_output_dir = lambda trial: os.path.dirname(path)
            if best[1] == trainer.state.global_step:  # Or this one would become the best model.
                trainer.state.best_global_step = None
            try:
                trainer._save_checkpoint(arguments["model"], trial)
            finally:
                vars(trainer.args).update(theirs)
                del trainer._get_output_dir
                trainer.state.best_model_checkpoint, trainer.state.best_global_step = best

        if result is not FAILED and not trainer.control.should_training_stop:
            name = f"checkpoint-{trainer.state.global_step}"
            _save_on_demand(trainer, trainer.args.world_size, trainer._get_output_dir(trial), name, write)

    wrap(module.Trainer, "_maybe_log_save_evaluate", lambda arguments: arguments, after_step)
    wrap(module.Trainer, "_load_best_model", lambda _: probe.await_older())
    wrap(module.Trainer, "train", train, _end_fit)
    report_writer(module.Trainer, "_save_checkpoint", target)


def attach_lightning(module: Any) -> None:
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
        path = path_of(arguments["filepath"])
        kind = _kind_of_fit(arguments["self"], not arguments.get("weights_only"))
        _lightning_calls[path] = kind, probe.steps
        return path, kind

    handed: set[str] = set()
    wrap(module.Trainer, "fit", fit, _end_fit)
    report_writer(module.Trainer, "save_checkpoint", target)
    if "weights_only" in module.Trainer.fit.__wrapped__.__code__.co_varnames:
        wrap(module._CheckpointConnector, "resume_start", load)


def attach_lightning_loops(module: Any) -> None:
    def save(loop: Any, result: Any) -> None:
        trainer = loop.trainer

        def write(path: str) -> None:
            try:
                for logger in trainer.loggers:
                    logger.save()
                trainer.save_checkpoint(path, weights_only=False)
            except Exception:
                trainer.strategy.barrier()  # The other ranks wait in the one that ends that call.
                raise

        is_done = 0 <= trainer.max_steps <= trainer.global_step or trainer.current_epoch == trainer.max_epochs
        if result is not FAILED and not (trainer.should_stop or is_done):
            output = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            _save_on_demand(trainer, trainer.world_size, output, f"step={trainer.global_step}.ckpt", write)

    def after_batch(loop: Any, result: Any) -> None:
        if not (loop._num_ready_batches_reached() or loop._should_accumulate()):
            save(loop, result)

    def before_epoch(arguments: dict[str, Any]) -> None:
        """Lightning would begin a plain loader anew, and so repeat the epoch's first batches."""
        loop = arguments["self"]
        if not (loop.restarting and at.ON_DEMAND in str(loop.trainer.ckpt_path)):
            return
        done, combined = loop.batch_progress.current.ready, loop.trainer.fit_loop._combined_loader
        plain = [loader for loader in combined.flattened if not hasattr(loader, "state_dict")]
        if len(combined.flattened) == len(plain) == 1 and _skip_batches(plain[0], done):
            iter(arguments["data_fetcher"])
        elif plain and done:
            probe.tell("repeats", "", str(done))

    epochs = module._TrainingEpochLoop
    wrap(epochs, "on_run_start", before_epoch)
    wrap(epochs, "on_advance_end", lambda arguments: arguments["self"], after_batch)
    wrap(module._FitLoop, "on_advance_end", lambda arguments: arguments["self"], save)


def _skip_batches(loader: Any, count: int) -> bool:
    """Have a DataLoader's next pass leave out its first batches, without loading them."""
    import itertools

    batches: Any = getattr(loader, "batch_sampler", None)
    if not hasattr(getattr(batches, "sampler", None), "__len__"):
        return False
    counts = [count]

    class Rest:
        def __iter__(self) -> Any:
            yield from itertools.islice(batches, counts.pop() if counts else 0, None)

        def __len__(self) -> int:
            return len(batches)

        def __getattr__(self, name: str) -> Any:
            return getattr(batches, name)

    vars(loader)["batch_sampler"] = Rest()
    if getattr(loader, "_iterator", None):  # Its workers are persistent.
        loader._iterator._index_sampler = loader.batch_sampler
    return True


def attach_lightning_io(module: Any) -> None:
    """Under AsyncCheckpointIO, a thread writes the file after the trainer's own call has returned."""

    def target(arguments: dict[str, Any]) -> tuple[Any, ...]:
        return (arguments["path"], *_lightning_calls.pop(path_of(arguments["path"]), ("",)))

    report_writer(module.TorchCheckpointIO, "save_checkpoint", target)


def attach_deepspeed(module: Any) -> None:
    def target(arguments: dict[str, Any]) -> tuple[Any, str]:
        tag = arguments.get("tag") or f"global_step{arguments['self'].global_steps}"
        return f"{arguments['save_dir']}/{tag}", "named"

    # ZeRO runs its optimizer once for each group of parameters.
    wrap(module.DeepSpeedEngine, "_take_model_step", lambda _: probe.own_step())
    report_writer(module.DeepSpeedEngine, "save_checkpoint", target)


def attach_accelerate(module: Any) -> None:
    report_writer(module.Accelerator, "save_state", lambda arguments: (arguments.get("output_dir"), "named"))
