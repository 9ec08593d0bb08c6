"""Decides whether a run may have an environment that another has built: if all that setup read is the same.

The laptop's digest covers a setup's commands and options. Each build adds its code's key to that, and leaves
a record of what it has read.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
from typing import Collection, Dict

from ec2ddp.core.files.listing import folders_of
from ec2ddp.core.files.trees import Tree, key_of
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.roster import StoreAt
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.environment.reads import EVERYTHING
from ec2ddp.node.runs import code_cache, run_code

_RECORDS = "index/setups"
# By name, what each file holds and what each folder lists.
Fingerprints = Dict[str, str]


def fingerprints(tree: Tree) -> Fingerprints:
    """The top folder has none, because Python lists that whenever it imports."""
    children = collections.defaultdict(set)
    for name in tree:
        for folder in folders_of(name):
            children[folder].add(name[len(folder) :].partition("/")[0])
    return {
        **{name: file.blob or f"link to {file.link}" for name, file in tree.items()},
        **{
            folder: hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()
            for folder, names in children.items()
        },
    }


def record_of(tree: Tree, read: Collection[str]) -> Fingerprints:
    if EVERYTHING in read:
        return {EVERYTHING: key_of(tree)}
    # The kernel names only what a link leads to.
    links = {name for name, file in tree.items() if file.link}
    return {name: one for name, one in fingerprints(tree).items() if name in read or name in links}


def publish(store: Store, digest: str, record: Fingerprints) -> None:
    store.write(f"{_RECORDS}/{digest.replace('-', '/')}", json.dumps(record))


def _fitting(store: Store, digest: str, tree: Tree) -> str | None:
    own = {**fingerprints(tree), EVERYTHING: key_of(tree)}
    with contextlib.suppress(Ec2ddpError, OSError, ValueError):
        for build in sorted(store.children(f"{_RECORDS}/{digest}")):
            text = store.read(f"{_RECORDS}/{digest}/{build}")
            if text and json.loads(text).items() <= own.items():
                return f"{digest}-{build}"
    return None


def choose_build(caller: Caller, run: str, digest: str, at: StoreAt | None) -> str:
    """Name the build that a new run gets: one that this node or the store has, or else a new one."""
    tree, digest = run_code.tree_of(caller.root.run(run))[1], digest.partition("-")[0]
    found = _fitting(LocalFolder(caller.root.common), digest, tree)
    if at and not found:
        from ec2ddp.core.store.connect import open_store

        with contextlib.suppress(Ec2ddpError):
            found = _fitting(open_store(at, caller.root), digest, tree)
    return found or f"{digest}-{key_of(tree)}"


def deployed_build(caller: Caller, project: str, digest: str) -> str | None:
    """Name the build that fits a project's latest deploy, for a dry run."""
    return _fitting(LocalFolder(caller.root.common), digest, code_cache.deployed_tree(caller.root, project))
