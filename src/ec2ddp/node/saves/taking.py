"""Builds the next save from what the nodes' looks have found."""

from __future__ import annotations

import fnmatch
from dataclasses import replace
from typing import Container, Sequence

from ec2ddp.node.saves import checkpoints, plain_rule
from ec2ddp.node.saves.checkpoints import Checkpoint
from ec2ddp.node.saves.ledger import Ledger
from ec2ddp.node.saves.manifests import File, Role, Save
from ec2ddp.node.saves.places import ASIDE, is_within
from ec2ddp.node.saves.watcher import Changed


def stage(
    ledger: Ledger,
    files: Sequence[Changed],
    last: Save,
    state: Container[str],
    is_last: bool,
    is_sure: bool = True,
) -> list[File]:
    """Have the nodes keep their files, of which these are `state`. The node that wrote last comes last."""
    roles = {file.name: file.role for file in last.files}

    def role_of(name: str) -> Role:
        return (
            "state"
            if name in state
            else "beside"
            if is_within(name, last.path)
            else roles.get(name, "output")
        )

    def work(node: int) -> tuple[list[str], list[str]]:
        names = [file.name for file in files if file.node == node]
        return names, [name for name in names if is_sure and role_of(name) != "output"]

    taken = ledger.each(lambda node, keeper: keeper.stage(*work(node), is_last))
    # One node wins every name, so that two nodes' states are never mixed.
    finished = {
        f.node: (f.name in state, -f.age_s) for f in sorted(files, key=lambda f: (f.name in state, -f.age_s))
    }
    staged = []
    for file in sorted(files, key=lambda file: finished[file.node]):
        if found := taken[file.node].get(file.name):
            is_own = file.name.startswith(ASIDE) or any(
                fnmatch.fnmatchcase(f"/{file.name}", f"*/{pattern}") for pattern in ledger.plan.job.per_node
            )
            facts = (file.node, is_own, found.link, role_of(file.name), file.is_log)
            staged.append(File(file.name, found.entry, found.chunks, *facts))
    return staged


def with_checkpoint(last: Save, new: Checkpoint, fresh: Sequence[File], is_more_of_last: bool) -> Save:
    """A save's account of its checkpoint, once it has a new one."""
    calls = sorted((-file.age_s, call) for file, call in new.weights if call)
    fits = {call.detail.split()[1]: call.name for _, call in calls if call.detail.startswith("fit ")}
    return replace(
        last,
        count=last.count + (not is_more_of_last),
        latest=checkpoints.latest_of(new, last, fresh),
        fits={**last.fits, **fits},
        groups=plain_rule.learn(last.groups, new.files, is_more_of_last),
        known_by="writer" if calls else last.known_by,
        has_weights=any(not file.is_text for file, _ in new.weights),
    )
