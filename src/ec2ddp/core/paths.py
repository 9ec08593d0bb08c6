"""The one owner of a host's folder layout. docs/formats.md describes it."""

from __future__ import annotations

import os
from typing import NamedTuple

# The folders of a root that make up a store. Under a scheduler, a project's runs share the first ones.
POOL_FOLDERS = ("pool", "trees", "uses", "listings")
STORE_FOLDERS = (*POOL_FOLDERS, "mirror", "saves", "claims", "index")


class Root(NamedTuple):  # Not a dataclass: that import is a fifth of the agent's start-up.
    """Everything that ec2ddp keeps on one host."""

    path: str

    @property
    def common(self) -> str:
        """Where environments and data lie. Under a scheduler, a link says so for all runs of a project."""
        link = f"{self.path}/common"
        return os.path.normpath(f"{self.path}/{os.readlink(link)}") if os.path.islink(link) else self.path

    def code(self, project: str) -> str:
        return f"{self.path}/code/{project}"

    def code_version(self, project: str) -> str:
        return f"{self.path}/code/{project}.version"

    def code_tree(self, project: str) -> str:
        return f"{self.path}/code/{project}.json"

    def variables(self, group: str) -> str:
        """On local nodes, the variables of the command that started a run or a sweep."""
        return f"{self.path}/variables/{group}.json"

    @property
    def replaced(self) -> str:
        """It exists on a node whose replacement is ready."""
        return f"{self.path}/replaced.json"

    def next_copy(self, project: str) -> str:
        return f"{self.path}/code/{project}.spare"

    def environment(self, key: str) -> str:
        return f"{self.common}/envs/{key}"

    def storing_lock(self, run_id: str) -> str:
        """The lock of a run that has ended and is not all stored. The guard counts it as busy."""
        return f"{self.path}/active/{run_id}.storing.lock"

    def run(self, run_id: str) -> RunPaths:
        return RunPaths(self, run_id)

    def data_path(self, destination: str) -> str:
        """Where pushed data lies. Relative destinations are linked into every run."""
        return os.path.normpath(os.path.join(self.data, os.path.expanduser(destination)))

    @property
    def runs(self) -> str:
        return f"{self.path}/runs"

    @property
    def data(self) -> str:
        return f"{self.common}/data"

    @property
    def scratch(self) -> str:
        """A link to a folder on the instance's NVMe disks, if it has any. A stop empties them."""
        return f"{self.path}/scratch"

    @property
    def data_index(self) -> str:
        return f"{self.common}/data.json"

    @property
    def ballast(self) -> str:
        """A file that is deleted when the disk is full, so that a run's state can be written."""
        return f"{self.path}/ballast"

    @property
    def warmed(self) -> str:
        """A file that a node on EC2 gets when it first answers."""
        return f"{self.path}/warmed"

    @property
    def visited(self) -> str:
        """A file that every command changes, which tells the guard that the cluster is in use."""
        return f"{self.path}/visited.json"

    @property
    def queue(self) -> str:
        return f"{self.path}/queue"

    @property
    def limits(self) -> str:
        return f"{self.path}/limits.json"


class RunPaths:
    def __init__(self, root: Root, run_id: str) -> None:
        self.root = root
        self.id = run_id
        self.folder = f"{root.runs}/{run_id}"
        self.plan = f"{self.folder}/plan.json"
        self.state = f"{self.folder}/state.json"
        self.log = f"{self.folder}/log"
        self.runner_log = f"{self.folder}/runner.log"
        work = f"{self.folder}/work"
        # Under a scheduler it is a link to the folder that the nodes share.
        self.work = os.path.realpath(work) if os.path.islink(work) else work
        # Listings of what in `work` is not an output: the code, links put there for the job, and copies
        # of what other nodes or runs wrote.
        self.deployed = f"{self.folder}/deployed.json"
        self.inputs = f"{self.folder}/inputs.json"
        self.copies = f"{self.folder}/copies.json"
        # The key of the code's tree, and the folders that hold the run's --data.
        self.code = f"{self.folder}/code.key"
        self.views = f"{self.folder}/views.json"
        # What setup had left in `work`, and where else the probe has seen a checkpoint go.
        self.prepared = f"{self.folder}/prepared.json"
        self.elsewhere = f"{self.folder}/elsewhere.json"
        # Its time is when the last runner let go of `work`.
        self.left = f"{self.folder}/left"
        # This node's own store of the run's saves.
        self.saves = f"{root.path}/saves/{run_id}"
        self.blobs = f"{self.saves}/blobs"
        # Files that were set aside: of a checkpoint that was cut short, in favour of another node's, or
        # because an attempt had written them after its last save.
        self.incomplete = f"{self.folder}/incomplete"
        self.replaced = f"{self.folder}/replaced"
        self.undone = f"{self.folder}/undone"
        # Outputs that were written on NVMe disks, which a stop wipes.
        self.rescued = f"{self.folder}/rescued"
        self.hooks = f"{self.folder}/hooks"
        # On the job's PYTHONPATH, and where a rank writes its stack when it is asked.
        self.site = f"{self.hooks}/site"
        self.library = f"{self.hooks}/library"
        self.pages = f"{self.site}/pages"
        self.stacks = f"{self.site}/stacks"
        # The runner holds `lock` while it lives. The guard relies on these two names as well.
        self.lock = f"{root.path}/active/{run_id}.lock"
        self.stop = f"{root.path}/active/{run_id}.stop"

    def checkpoint(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.work, os.path.expanduser(path)))
