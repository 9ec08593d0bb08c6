"""snapshot.pt: what a run needs to carry on. Rank 0 alone writes and reads it."""

from __future__ import annotations

import os
import zipfile
from itertools import accumulate
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from ec2ddp_sync.states import upgraded

from trainkit.errors import TrainingError
from trainkit.world import World, together


def _with_pacing(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew no compression or warm-up, and its schedule of exchanges followed from the step."""
    settings = content.get("settings")
    if not isinstance(settings, dict) or "sync period" not in settings:
        return content
    step, period = content["step"], settings["sync period"]
    pacing = {"period": period, "steps": step, "exchanges": step // period, "first_step": 0}
    for own in content["ranks"]:
        if "arrived" in own["sync"]:
            own["sync"].update(pacing, format=1, known=None)
    return {**content, "settings": {**settings, "sync compress": "none", "sync sync_warmup": 0}}


def _with_outer_step(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had none, and only its settings tell how gossip's and two-step's state is to be read."""
    settings = content.get("settings")
    if not isinstance(settings, dict) or "sync period" not in settings:
        return content
    settings = {**settings, "sync warmup": settings["sync sync_warmup"], "sync outer": "none"}
    given = {name: settings[f"sync {name}"] for name in ("period", "delay", "warmup", "alpha")}
    kind = [settings[f"sync {name}"] for name in ("method", "compress", "blend")]
    ends = list(accumulate(settings["processes per node"]))
    nodes = [list(range(first, end)) for first, end in zip([0, *ends], ends)]
    for rank, own in enumerate(content["ranks"]):
        if "arrived" in own["sync"]:
            own["sync"] = upgraded({**own["sync"], "kind": [*kind, rank, nodes]}, given)
    return {**content, "settings": settings}


# MIGRATIONS[i] turns a snapshot of format i + 1 into one of format i + 2.
MIGRATIONS: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = (_with_pacing, _with_outer_step)
FORMAT = len(MIGRATIONS) + 1
PATH = Path("snapshot.pt")
START_AFRESH = "Move it away to start afresh."
RESTRICTED_LOADING = not torch.__version__.startswith(("1.", "2.0."))  # the early loader refuses floats


def write_atomically(path: Path, content: Mapping[str, Any]) -> None:
    """A crash or a full disk leaves the previous file whole."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        with temporary.open("wb") as file:
            torch.save(dict(content), file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as RuntimeError
        temporary.unlink(missing_ok=True)
        raise TrainingError(f"Cannot write {path.absolute()}: {error}. Check the free disk space.") from None


def save(world: World, settings: Mapping[str, Any], shared: Mapping[str, Any], own: Any = None) -> None:
    """Store rank 0's `shared` state and every rank's `own`. All ranks call this."""
    ranks = [own] * world.size
    if world.size > 1:
        dist.gather_object(own, ranks if world.rank == 0 else None, dst=0, group=world.control)
    content = {"format": FORMAT, "settings": dict(settings), **shared, "ranks": ranks}
    together(world, lambda: write_atomically(PATH, content) if world.rank == 0 else None)


def _migrated(content: Any, path: Path) -> dict[str, Any]:
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise TrainingError(f"{path} was not written by these trainers. {START_AFRESH}")
    if version > FORMAT:
        raise TrainingError(
            f"{path} has format {version}, and these trainers read up to format {FORMAT}. "
            "Upgrade ec2ddp to resume it."
        )
    for migrate in MIGRATIONS[version - 1 :]:
        content = migrate(content)
    return {**content, "format": FORMAT}


def read(settings: Mapping[str, Any], path: Path = PATH) -> dict[str, Any] | None:
    """The snapshot, if there is one. It must have been made with these settings."""
    if not path.exists():
        return None
    try:
        # torch.load skips the archive's checksums, so a flipped bit would pass as a weight.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("wrong checksum")
        content = torch.load(path, map_location="cpu", weights_only=RESTRICTED_LOADING)
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        reason = type(error).__name__
        raise TrainingError(f"{path} is damaged or not a snapshot ({reason}). {START_AFRESH}") from None
    content = _migrated(content, path)
    if not isinstance(content.get("settings"), dict) or "ranks" not in content:
        raise TrainingError(f"{path} was not written by these trainers. {START_AFRESH}")
    for name, value in settings.items():
        if content["settings"].get(name) != value:
            raise TrainingError(
                f"{path} comes from a run with {name} {content['settings'].get(name)}, "
                f"but this run has {value}. {START_AFRESH}"
            )
    return dict(content)


def load(
    world: World,
    settings: Mapping[str, Any],
    shared: Sequence[str],
    keeper: Callable[[int], int] | None = None,
) -> dict[str, Any] | None:
    """Give each rank the `shared` keys of rank 0's snapshot.

    With `keeper`, a rank also gets its part under "own", completed from the part of `keeper(rank)`.
    Going through rank 0 means that nodes with no copy, or an older one, cannot disagree.
    """
    content = together(world, lambda: read(settings) if world.rank == 0 else None)
    parts: list[Any] = [None] * world.size
    if content is not None:
        parts = [{key: content[key] for key in shared} for _ in parts]
        if keeper:
            for rank, part in enumerate(parts):
                part["own"] = {**content["ranks"][keeper(rank)], **content["ranks"][rank]}
    mine: list[dict[str, Any] | None] = parts[:1]
    if world.size > 1:
        dist.scatter_object_list(mine, parts, src=0, group=world.control)
    return mine[0]
