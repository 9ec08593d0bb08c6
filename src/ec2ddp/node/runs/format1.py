"""Reads what the first release left in a run's folder. In place of saves, it kept one spare checkpoint."""

from __future__ import annotations

import os
from typing import Callable

from ec2ddp.core.files.listing import Listing, list_files
from ec2ddp.core.paths import RunPaths


def has_no_saves(paths: RunPaths) -> bool:
    """Whether no attempt that takes saves has begun here. The second release's left known.json."""
    return not any(map(os.path.exists, (paths.prepared, f"{paths.folder}/known.json")))


def kept_checkpoint(paths: RunPaths) -> tuple[str, Listing]:
    """The spare's folder and files, unless the run has had a save since."""
    folder = f"{paths.folder}/kept"
    return folder, list_files(folder) if has_no_saves(paths) else {}


def whole_checkpoint(
    paths: RunPaths, folder: str, listing: Listing, is_complete: Callable[[str], bool | None]
) -> tuple[str, Listing]:
    """The checkpoint that the job wrote, or the spare if that is missing or torn."""
    spare = kept_checkpoint(paths)
    if spare[1] and (not listing or any(is_complete(f"{folder}/{name}") is False for name in listing)):
        return spare
    return folder, listing
