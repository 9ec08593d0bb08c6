"""Pure: joins what the nodes have written and deleted into what one shared disk would hold."""

from __future__ import annotations

from typing import Container, Sequence

from ec2ddp.core.files.listing import folders_of
from ec2ddp.node.saves.manifests import File


def is_deleted(name: str, deleted: Container[str]) -> bool:
    return name in deleted or any(folder in deleted for folder in folders_of(name))


def merge(old: Sequence[File], fresh: Sequence[File], deleted: Sequence[Sequence[str]]) -> list[File]:
    """The next save's files. `fresh` has the last writer's last, and `deleted` a list for each node."""
    versions = {(file.name, file.writer): file for file in old}
    for node, names in enumerate(map(set, deleted)):
        if names:
            own = {name for name, writer in versions if writer == node}
            versions = {key: file for key, file in versions.items() if not _is_hit(file, node, names, own)}
            folders = {name for name in names if name.endswith("/")}
            fresh = [file for file in fresh if file.writer == node or not _is_hit(file, node, folders, own)]
    for file in fresh:
        versions.pop((file.name, file.writer), None)
        versions[file.name, file.writer] = file
    return list(versions.values())


def _is_hit(file: File, node: int, deleted: set[str], own: set[str]) -> bool:
    """Whether a node's deletions reach a file. Another node's scratch files of the same names stay."""
    if file.writer == node or file.own:
        return file.writer == node and file.name in deleted
    if file.is_checkpoint or file.name.endswith("/"):
        return is_deleted(file.name, deleted)
    return file.name in deleted and file.name not in own


def contested(files: Sequence[File], at_start: Sequence[File]) -> list[str]:
    """The names in the checkpoint under which nodes have written different contents in this attempt."""
    given = {(file.name, file.writer): file.content for file in at_start}
    shared = [file for file in files if file.is_checkpoint and not (file.own or file.is_log)]
    written = [file for file in shared if given.get((file.name, file.writer)) != file.content]
    contents: dict[str, object] = {}
    return sorted({f.name for f in written if contents.setdefault(f.name, f.content) != f.content})
