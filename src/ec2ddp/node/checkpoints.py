"""Keeping the last complete checkpoint, and giving every node the newest one before a start."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import re
import shutil
import stat
import threading
import time
from typing import Any, Dict

from . import files, workspace
from .logbook import Logbook
from .paths import RunPaths
from .wire import NodeError, Wire

POLL_S = 1.0
# A file's entry, its age in nanoseconds by its own node's clock, and its checksum.
Survey = Dict[str, Dict[str, Any]]

_DRAFT = re.compile(r"(^|/)\.?tmp[-_.][^/]*(/|$)|[._](tmp|temp|part|partial|incomplete)([._-][^/]*)?(/|$)")
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".npz", ".tar")


def list_checkpoint(path: str) -> files.Listing:
    """Without the drafts that atomic writers leave behind."""
    start = len(os.path.basename(path))
    return {name: entry for name, entry in files.list_path(path).items() if not _DRAFT.search(name[start:])}


def is_complete(path: str) -> bool:
    """False for a torch.save or safetensors file that was cut short. Other formats cannot be judged."""
    if os.path.islink(path):
        return True
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = file.read(8)
        if len(start) < 8:
            return not path.endswith(_TORCH_SUFFIXES)
        if start.startswith(b"PK\x03\x04"):
            file.seek(max(0, size - 22))
            return file.read(4) == b"PK\x05\x06"  # A zip's directory is written last.
        if path.endswith(".safetensors"):
            header_size = int.from_bytes(start, "little")
            try:
                tensors = json.loads(file.read(min(header_size, 100_000_000)))
                ends = [entry["data_offsets"][1] for entry in tensors.values() if "data_offsets" in entry]
            except ValueError:
                return False
            return bool(size >= 8 + header_size + max(ends, default=0))
    return True


def reconcile(surveys: dict[str, Survey], per_node: list[str]) -> dict[str, dict[str, files.Listing]]:
    """For each node, the files to pull from each other node.

    Files are matched by name, so shards with names of their own never replace one another.
    Ages are compared, not times, so the nodes' clocks need not agree.
    """
    pulls: dict[str, dict[str, files.Listing]] = {}
    for name in {name for survey in surveys.values() for name in survey}:
        if any(fnmatch.fnmatchcase(f"/{name}", f"*/{pattern}") for pattern in per_node):
            continue
        copies = {node: survey[name] for node, survey in sorted(surveys.items()) if name in survey}
        source = min(copies, key=lambda node: copies[node]["age_ns"])
        for node in surveys:
            if node not in copies or copies[node]["checksum"] != copies[source]["checksum"]:
                pulls.setdefault(node, {}).setdefault(source, {})[name] = copies[source]["entry"]
    return pulls


def inherit(earlier: RunPaths, paths: RunPaths, checkpoint: str) -> None:
    """Start from an earlier run's checkpoint. The earlier run keeps its own."""
    source, live = earlier.checkpoint(checkpoint), paths.checkpoint(checkpoint)
    if source == live:
        return
    folder, listing = os.path.dirname(source), list_checkpoint(source)
    if not listing or not all(is_complete(os.path.join(folder, name)) for name in listing):
        folder, listing = earlier.kept, files.list_files(earlier.kept)
    files.require_space(paths.folder, files.total_size(listing))
    files.copy_files(folder, listing, os.path.dirname(live))
    workspace.mark_inputs(paths, files.read_json(earlier.inputs, {}))


def commit(paths: RunPaths, names: list[str]) -> None:
    """Make `names` the kept checkpoint, with those in staging replacing their older versions."""
    for name in set(files.list_files(paths.staging)) & set(names):
        os.makedirs(os.path.dirname(os.path.join(paths.kept, name)), exist_ok=True)
        os.replace(os.path.join(paths.staging, name), os.path.join(paths.kept, name))
    files.remove_files(paths.kept, set(files.list_files(paths.kept)) - set(names))
    shutil.rmtree(paths.staging, ignore_errors=True)


class Keeper:
    """Copies the checkpoint aside whenever it is at rest, because many scripts overwrite it in place."""

    def __init__(self, paths: RunPaths, checkpoint: str) -> None:
        self.lock = threading.RLock()
        self._paths = paths
        self._live = paths.checkpoint(checkpoint)
        self._folder = os.path.dirname(self._live)
        self._watching = False

    def watch(self) -> None:
        def loop() -> None:
            seen = None
            while True:
                with self.lock, contextlib.suppress(OSError, NodeError):
                    listing = files.list_path(self._live)
                    if not self._watching:
                        return
                    if listing == seen:
                        self._keep()
                    seen = listing
                time.sleep(POLL_S)

        with self.lock:
            if not self._watching:
                self._watching = True
                threading.Thread(target=loop, daemon=True).start()

    def survey(self, logbook: Logbook, with_checksums: bool) -> Survey:
        """Put a complete checkpoint in place, if there ever was one, and describe it."""
        with self.lock:
            if self._repair():
                logbook.note(f"{os.path.basename(self._live)} was half written; using the last complete copy")
            # The job may overwrite this copy before the watcher has seen it at rest.
            with contextlib.suppress(NodeError):
                self._keep()
            return {
                name: {
                    "entry": entry,
                    "age_ns": time.time_ns() - entry[1],
                    "checksum": self._checksum(name, entry) if with_checksums else None,
                }
                for name, entry in list_checkpoint(self._live).items()
            }

    def pull(self, wire: Wire, wanted: files.Listing) -> None:
        source = os.path.relpath(self._folder, self._paths.root.path)
        inside_work = self._live.startswith(self._paths.work + "/")
        files.require_space(self._folder, files.total_size(wanted))
        with self.lock:
            arrived = files.download(
                wire, source if inside_work else self._folder, wanted, self._folder, True
            )
            if len(arrived) < len(wanted):
                raise NodeError(
                    "the checkpoint changed while it was being copied. Does another run write it?"
                )
            prefix = os.path.relpath(self._folder, self._paths.work)
            copies = {name: entry for name, entry in list_checkpoint(self._live).items() if name in arrived}
            workspace.mark_inputs(
                self._paths, {os.path.normpath(f"{prefix}/{name}"): entry for name, entry in copies.items()}
            )

    def finish(self, keep_copy: bool) -> None:
        """Leave a complete checkpoint among the run's outputs."""
        with self.lock, contextlib.suppress(OSError, NodeError):
            self._watching = False
            self._repair()
            if keep_copy or not self._live.startswith(self._paths.work + "/"):
                self._keep()
            else:
                shutil.rmtree(self._paths.kept, ignore_errors=True)

    def _checksum(self, name: str, entry: list[int]) -> str:
        path = os.path.join(self._folder, name)
        return os.readlink(path) if stat.S_ISLNK(entry[2]) else files.checksum(path)

    def _broken(self, listing: files.Listing) -> list[str]:
        return [name for name in listing if not is_complete(os.path.join(self._folder, name))]

    def _keep(self) -> None:
        listing, kept = list_checkpoint(self._live), files.list_files(self._paths.kept)
        if not listing or listing == kept or self._broken(listing):
            return
        fresh = files.changed(listing, kept)
        files.require_space(self._paths.folder, files.total_size(fresh))
        files.copy_files(self._folder, fresh, self._paths.staging)
        if list_checkpoint(self._live) == listing:
            commit(self._paths, list(listing))

    def _repair(self) -> bool:
        """Set aside all of a save that was cut short, and bring back the kept copy. True if one was."""
        listing, kept = list_checkpoint(self._live), files.list_files(self._paths.kept)
        broken = self._broken(listing)
        if broken:
            saves = {os.path.dirname(name) for name in broken}
            unsure = files.changed(listing, kept)
            for name in unsure if kept else [name for name in unsure if os.path.dirname(name) in saves]:
                files.copy_files(self._folder, [name], self._paths.incomplete)
                files.remove_files(self._folder, [name])
        if broken or not listing:
            files.copy_files(self._paths.kept, files.changed(kept, list_checkpoint(self._live)), self._folder)
        return bool(broken)
