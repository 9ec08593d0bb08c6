"""An attempt, which all nodes share, and a plan: one node's exact part in it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from ec2ddp.core.codec import encode
from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.job import ResolvedJob
from ec2ddp.core.run.roster import StoreAt


@dataclass(frozen=True)
class Process:
    argv: list[str]
    env: dict[str, str]
    # None for a launcher, which starts the ranks itself.
    rank: int | None
    # By path, small files that it reads.
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Peer:
    name: str
    address: str
    port: int
    # What mpirun calls the node.
    alias: str


@dataclass(frozen=True)
class Setup:
    key: str
    digest: str
    base_python: str
    requirements: str | None
    commands: list[str]


@dataclass(frozen=True)
class Attempt:
    about: RunInfo
    job: ResolvedJob
    peers: list[Peer]
    token: str
    master_port: int
    store: StoreAt | None
    # Whether the nodes' disks end with them.
    ephemeral: bool
    # Whether an attempt has gone before, and the run whose newest save this one starts from.
    is_resumed: bool
    origin: str | None
    # The settings with which `resume` makes a cluster, if there is none.
    cluster: dict[str, Any]
    # Among how many nodes the GPUs are shared out, where nodes are folders on one machine.
    shares: int
    # Which of a node's GPUs are this run's, if not all.
    slots: list[int]
    # How many GPUs the instance type has.
    gpus: int | None


@dataclass(frozen=True)
class Plan(Attempt):
    node_rank: int
    nproc: int
    python: str
    env: dict[str, str]
    setup: Setup | None
    processes: list[Process]
    # If any, they take the place of `processes` where there is a checkpoint.
    resuming: list[Process] = field(default_factory=list)

    @property
    def node(self) -> str:
        return self.peers[self.node_rank].name

    @property
    def part(self) -> str:
        """Its name in the store and in a fetched run, whichever node of the cluster carries it out."""
        return f"node{self.node_rank}"

    @property
    def shares_work(self) -> bool:
        """Whether all nodes have one working folder, as under a scheduler."""
        return bool(self.about.batch) and not self.job.per_node

    @property
    def uses_head_folder(self) -> bool:
        """Whether it leaves that folder, with its outputs and its checkpoint, to the head."""
        return self.shares_work and self.node_rank > 0

    @property
    def keeps_saves_in_store(self) -> bool:
        """Whether saves go to a store apart from the nodes, and not to another node."""
        return bool(self.store and self.store.host != self.peers[0].name)


def _with_resolved_job(plan: Document) -> Document:
    """Migrate format 1, which held the job as it was given, with paths of the laptop."""
    job, setup = plan["job"], plan["setup"] or {}
    trainers = {name: f"{name}.py" for name in ("singlegpu", "multigpu", "multinode", "resnet", "cassava")}
    script = {**trainers, "torchrun": "multigpu_torchrun.py"}.get(job["script"], job["script"] or "")
    parts, commands = os.path.normpath(script).split("/"), encode(plan["processes"])
    # Of an absolute path, the commands hold the part that lies within the project.
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    within = next((tail for tail in tails if re.search(f"[\"' ]{re.escape(tail)}", commands)), script)
    resolved = {
        **job,
        **{key: plan[key] for key in ("hang_timeout_s", "mirror_every_s")},
        "entry": ["-m", job["module"]] if job["module"] else [within if os.path.isabs(script) else script],
        "launch_with": job["launcher"],
        "requirements_file": setup.get("requirements"),
        "setup_digest": setup.get("digest"),
        "downloads": plan["data"],
        "fresh": False,
        "checkpoint_path": plan["checkpoint"],
    }
    about = {**plan["about"], "state": "queued"}
    store = {"store": plan["mirror_to"] and {"host": plan["mirror_to"]}, "ephemeral": bool(plan["mirror_to"])}
    rest: Document = {
        "master_port": 0,
        "is_resumed": False,
        "origin": None,
        "cluster": {},
    }
    return {**plan, "about": about, "job": resolved, **store, **rest}


def _with_all_gpus(plan: Document) -> Document:
    """Migrate format 2, in which a run had its nodes to itself."""
    return {**plan, "shares": 0, "slots": [], "gpus": None}


PLAN = Format(Plan, "The run's outputs can still be fetched.", _with_resolved_job, _with_all_gpus)
