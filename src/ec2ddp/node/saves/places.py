"""Where a save's names lie on a node.

A name is relative to the working folder. One that starts with `/` is outside it, where `/~/` stands for the
home folder. One that starts with `../` is a file that ec2ddp has set aside. A folder's name ends in `/`.
"""

from __future__ import annotations

import os

from ec2ddp.core.paths import RunPaths
from ec2ddp.core.run.plan import Plan

ASIDE, HOME = "../", "/~/"
# The folders of a run that hold what was set aside, and what a fetched run calls each.
SET_ASIDE = {"incomplete": "incomplete-checkpoint", "replaced": "replaced-checkpoint", "undone": "undone"}


def path_of(paths: RunPaths, name: str) -> str:
    if name.startswith(ASIDE):
        return os.path.normpath(f"{paths.folder}/{name[len(ASIDE) :]}")
    return os.path.normpath(
        os.path.expanduser(name[1:]) if name.startswith(HOME) else os.path.join(paths.work, name)
    )


def name_of_setting(checkpoint: str) -> str:
    """The name of a --checkpoint."""
    return os.path.normpath(f"/{checkpoint}" if checkpoint.startswith("~/") else checkpoint)


def is_within(name: str, top: str | None) -> bool:
    return bool(top) and f"{name}/".startswith(f"{str(top).rstrip('/')}/")


def fetched_name(name: str, checkpoint: str) -> str:
    """Where a file lies among its node's fetched outputs."""
    if name.startswith(ASIDE):
        folder, _, rest = name[len(ASIDE) :].partition("/")
        return f"{SET_ASIDE.get(folder, folder)}/{rest}"
    if not name.startswith("/"):
        return name
    if is_within(name, checkpoint):
        return f"checkpoint/{os.path.relpath(name, os.path.dirname(checkpoint))}"
    return f"outside/{name[len(HOME) :] if name.startswith(HOME) else name[1:]}"


class Places:
    """The names of one run on one node, and which of them this node looks after."""

    def __init__(self, paths: RunPaths, plan: Plan) -> None:
        self.paths, self._work = paths, os.path.realpath(paths.work)
        self.checkpoint = name_of_setting(plan.job.checkpoint_path) if plan.job.checkpoint_path else ""
        # A batch script that was submitted by hand runs in the user's own project, which is not rolled back.
        self.is_users_folder = bool(plan.about.batch) and not is_within(
            self._work, os.path.realpath(os.path.dirname(paths.root.path))
        )
        # By the names that they have in a save, files that have yet to be renamed on this node's disk.
        self.aliases: dict[str, str] = {}
        self.container_root = ""
        self.leaves_work = plan.uses_head_folder
        # Set where another node sees the same --checkpoint, and looks after it.
        self.leaves_checkpoint = plan.uses_head_folder

    def path(self, name: str) -> str:
        name = self.aliases.get(name, name)
        is_elsewhere = name.startswith("/") and not is_within(name, self.checkpoint)
        return (self.container_root if is_elsewhere else "") + path_of(self.paths, name)

    def name(self, path: str) -> str:
        home = os.path.expanduser("~")
        tops = [(self._work, "."), (self.paths.work, ".")]
        if self.checkpoint:
            live = self.path(self.checkpoint)
            tops = [(live, self.checkpoint), (os.path.realpath(live), self.checkpoint), *tops]
        for top, name in [*tops, (home, HOME)] if home != "/" else tops:
            if is_within(path, top):
                return os.path.normpath(name + "/" + path[len(top) :])
        return path

    def is_mine(self, name: str) -> bool:
        if is_within(name, self.checkpoint):
            return not self.leaves_checkpoint
        return not self.leaves_work or name.startswith(("/", ASIDE))
