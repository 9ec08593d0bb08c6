"""A run's code on a node: kept in the node's pool as it was, whatever the job does to its own copy."""

from __future__ import annotations

import contextlib
import os
import stat

from ec2ddp.core.files.copying import copy_file, discard, draft_of, inside, require_space, stamp
from ec2ddp.core.files.documents import read_cache, read_listing, write_json, write_text
from ec2ddp.core.files.listing import Entry, Listing, checksum, list_files
from ec2ddp.core.files.trees import Content, Tree, key_of
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.rpc.streaming import make_parent
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import POOL
from ec2ddp.errors import NodeError
from ec2ddp.node.runs import code_cache


def keep_deployed(paths: RunPaths, source: Root, project: str, user: str) -> None:
    """Link the deployed files into the pool. A deploy replaces files, and never writes to one."""
    key, own = str(read_cache(source.code_version(project), str)), LocalFolder(source.common)
    pool.pin(own, user, key)
    if not os.path.exists(listed := f"{source.common}/{pool.tree_path(key)}"):
        copy_file(source.code_tree(project), listed, link=True)
    if not os.path.exists(kept := f"{source.common}/{pool.TREES}/{key}.linked"):
        os.makedirs(folder := f"{source.common}/{POOL}", exist_ok=True)
        present = set(os.listdir(folder))
        for name, file in code_cache.deployed_tree(source, project).items():
            if file.blob and file.blob not in present:
                copy_file(f"{source.code(project)}/{name}", f"{folder}/{file.blob}", link=True)
        write_text(kept, "")
    write_json(paths.code, key)


def tree_of(paths: RunPaths) -> tuple[str, Tree]:
    """The run's code in this node's pool. For a run of an earlier release, that is what is left of it."""
    own, key = LocalFolder(paths.root.common), read_cache(paths.code, str)
    if key and (tree := pool.read_tree(own, pool.tree_path(key))) is not None:
        return key, tree
    deployed, tree = read_listing(paths.deployed), {}
    for name, entry in list_files(paths.work).items():
        if deployed.get(name) == entry and stat.S_ISLNK(entry.mode):
            tree[name] = Content(*entry, link=os.readlink(f"{paths.work}/{name}"))
        elif deployed.get(name) == entry:
            tree[name] = Content(*entry, blob=checksum(f"{paths.work}/{name}"))
    pool.pin(own, paths.id, key := key_of(tree))
    sources = {file.blob: f"{paths.work}/{name}" for name, file in tree.items()}
    own.put(POOL, pool.begin_tree(own, key, tree), sources)
    write_json(paths.code, key)
    return key, tree


def put_back(paths: RunPaths, name: str, file: Content, entry: Entry) -> bool:
    """Write one file of the code into the working folder. False if the pool does not have it."""
    make_parent(paths.work, path := inside(paths.work, name))
    discard(draft := draft_of(path))
    with contextlib.suppress(FileNotFoundError):
        if file.link:
            os.symlink(file.link, draft)
        else:
            copy_file(f"{paths.root.common}/{POOL}/{file.blob}", draft)
        if len(file.blob) < 64 or checksum(draft) == file.blob:  # The releases' blobs had other names.
            stamp(draft, entry)
            os.replace(draft, path)
            return True
    discard(draft)
    return False


def lay_out(paths: RunPaths, tree: Tree) -> None:
    """Make a working folder from a tree whose blobs this node has been given."""
    require_space(paths.folder, sum(file.size for file in tree.values()))
    os.makedirs(paths.work, exist_ok=True)
    for name, file in tree.items():
        is_there = os.path.lexists(f"{paths.work}/{name}") or put_back(paths, name, file, file.entry)
        if not is_there and len(file.blob) == 64:
            raise NodeError(f"no host has {name} of the run's code any more. Use `ec2ddp train --from`.")
    if all(len(file.blob) in (0, 64) for file in tree.values()):
        write_json(paths.code, key_of(tree))
    write_json(paths.deployed, {name: file.entry for name, file in tree.items()})


def expect(paths: RunPaths, user: str, tree: Tree) -> Listing:
    """Pin a tree in this node's pool, and return the blobs that it has to be given."""
    pool.pin(own := LocalFolder(paths.root.common), user, key := key_of(tree))
    return pool.begin_tree(own, key, tree)


def offer_code(caller: Caller, run: str) -> Tree:
    return tree_of(caller.root.run(run))[1]


def expect_code(caller: Caller, run: str, tree: Tree) -> Listing:
    return expect(caller.root.run(run), run, tree)


def take_code(caller: Caller, run: str, tree: Tree) -> None:
    lay_out(caller.root.run(run), tree)
