"""PBS Pro and OpenPBS, and Torque."""

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import HostError, UnreachableError
from ec2ddp.node.planning import shell
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.scheduler import Node, Queue, QueuedJob
from ec2ddp.settings.resources import Resources

# Each job's, queue's or node's attributes, with keys such as Resource_List.walltime.
Records = dict[str, dict[str, str]]

# Any other state is the end: C in Torque; F, M and X in PBS Pro.
_STATES = {
    **dict.fromkeys("QTW", "queued"),
    **dict.fromkeys("RB", "running"),
    **dict.fromkeys("SU", "suspended"),
    "H": "held",
    "E": "ending",
}
_NO_ANSWER = "PBS did not answer."
# The exit statuses of qstat for its errors 15001 and 15139.
_UNKNOWN_JOB, _FINISHED_JOB = 153, 35


@dataclass(frozen=True)
class Pbs:
    name: str

    def as_directed(self, resources: Resources) -> Resources:
        raw = _raw_limits(resources)
        chunks = (raw.get("select") or raw.get("nodes") or "").split("+")
        sizes = [re.match(r"\d+(?=:|$)", chunk) for chunk in chunks if chunk]
        nodes = sum(int(size[0]) if size else 1 for size in sizes) or resources.nodes
        each = re.search(r"\bn?gpus=(\d+)", chunks[0])
        gpus = int(each[1]) if each else _number(raw, "ngpus") // nodes or resources.gpus_per_node
        return replace(resources, nodes=nodes, gpus_per_node=gpus)

    def directives(self, run: RunInfo, resources: Resources) -> list[str]:
        raw, nodes, gpus = _raw_limits(resources), resources.nodes, resources.gpus_per_node
        cpus, memory = resources.cpus_per_node or run.nproc, resources.memory_mb
        in_all = memory and f"mem={memory * nodes}mb"
        limits: list[object]
        if self.name == "torque":
            limits = [_spec(nodes=nodes, ppn=cpus, gpus=gpus), in_all]
        elif raw.keys() & {"nodes", "ncpus", "ngpus", "mem"} and "select" not in raw:
            # Sites that forbid select want sums for the whole job, beside which PBS takes no select or place.
            shape = _spec(nodes=nodes, ppn="ncpus" not in raw and cpus) if nodes > 1 else f"ncpus={cpus}"
            has_gpus = gpus and "gpus=" not in raw.get("nodes", "")
            limits = ["nodes" not in raw and shape, has_gpus and f"ngpus={gpus * nodes}", in_all]
        else:
            size = memory and f"{memory}mb"
            limits = [_spec(select=nodes, ncpus=cpus, ngpus=gpus, mem=size, mpiprocs=run.nproc)]
            # Left alone, PBS may pack several chunks on one host. Of two directives it keeps the first.
            if nodes > 1 and not re.search(r"\b(free|pack|v?scatter)\b", raw.get("place", "")):
                limits.append(":".join(filter(None, ["place=scatter", raw.pop("place", "")])))
        limits.append(resources.clock and f"walltime={resources.clock}")
        options = [
            ("N", run.id),
            *(("l", limit) for limit in limits if str(limit).partition("=")[0] not in raw),
            ("q", resources.destination),
            ("A", resources.account),
        ]
        lines = [f"-{letter} {value}" for letter, value in options if value]
        is_rerun = resources.requeue or re.search(r"(^|\s)-r ?y", " ".join(resources.directive))
        # No -V: every user can read a job's variables with qstat.
        lines.append(f"-S /bin/bash -j oe -r {'y' if is_rerun else 'n'}")
        return [f"#PBS {line.strip()}" for line in (*lines, *resources.directive)]

    def submit(self, login: Login, folder: str, after: Sequence[str] = ()) -> tuple[str, str | None]:
        waits = ["-W", f"depend=afterok:{':'.join(after)}"] if after else []
        script = f"cd {shell.quote(folder)} && {shell.join(['qsub', *waits, '-o', 'job.out', 'job.sh'])}"
        answer = login.run(script, "qsub rejected the job. See `ec2ddp queue queues` and `queue nodes`.")
        if not (job_id := re.search(r"^\d+(\[\])?(\.\S+)?$", answer, re.MULTILINE)):
            raise HostError(login.label, f"qsub named no job. Check `ec2ddp queue`. It said: {answer}")
        return job_id[0], None

    def own_jobs(self, login: Login, job_ids: Sequence[str]) -> list[QueuedJob]:
        """List jobs by their whole ids, which lead qstat to each one's own server."""
        ask = f"qstat -f {shell.join(job_ids)}; [[ $? =~ ^(0|{_UNKNOWN_JOB}|{_FINISHED_JOB})$ ]]"
        return to_jobs(parse_text(login.run(ask, _NO_ANSWER)))

    def cancel(self, login: Login, job_ids: Sequence[str]) -> None:
        login.run(shell.join(["qdel", *job_ids]), "qdel failed.")

    def jobs(self, login: Login, user: str | None) -> list[QueuedJob]:
        # With -u, qstat prints a table whatever format was asked for.
        return [job for job in to_jobs(self._records(login, "qstat -f")) if user in (None, job.user)]

    def details(self, login: Login, job_id: str) -> dict[str, str]:
        records = self._records(login, "qstat -f", job_id, f"PBS knows no job {job_id}.")
        attributes = next(iter(records.values()), {})
        # Under -V the variables hold tokens, which do not belong on a screen.
        return {key: value for key, value in attributes.items() if not key.startswith("Variable_List")}

    def queues(self, login: Login) -> list[Queue]:
        return to_queues(self._records(login, "qstat -Q -f"))

    def nodes(self, login: Login) -> list[Node]:
        if self.name == "torque":
            return to_torque_nodes(self._records(login, "pbsnodes -a"), self._records(login, "qstat -f"))
        # With -v, hosts that are split into vnodes show what each of them holds.
        return to_nodes(self._records(login, "pbsnodes -a -v"))

    def _records(self, login: Login, command: str, operand: str = "", failure: str = _NO_ANSWER) -> Records:
        """Ask for JSON or XML, and else for text: old servers lack both, and an odd variable breaks them."""
        flag, parse = ("-x", parse_xml) if self.name == "torque" else ("-F json", parse_json)
        operand = operand and shell.quote(operand)
        try:
            with contextlib.suppress(ValueError, ElementTree.ParseError):
                return parse(login.run(f"{command} {flag} {operand}", failure))
        except UnreachableError:
            raise
        except HostError:
            pass
        return parse_text(login.run(f"{command} {operand}", failure))


def _raw_limits(resources: Resources) -> dict[str, str]:
    listed = ",".join(re.findall(r"(?:^|\s)-l\s*(\S+)", " ".join(resources.directive)))
    return dict(re.findall(r"(?:^|,)['\"]?(\w+)=([^,'\"]*)", listed))


def _spec(**parts: object) -> str:
    return ":".join(f"{key}={value}" for key, value in parts.items() if value)


def parse_json(text: str) -> Records:
    def flat(attributes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, value in attributes.items():
            if isinstance(value, dict):
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield prefix + key, ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    # Numbers stay text: some releases write a job that is named 1e5 as a number.
    document = json.loads(text, strict=False, parse_int=str, parse_float=str)
    listed = document.get("Jobs") or document.get("Queue") or document.get("nodes") or {}
    return {name: dict(flat(attributes)) for name, attributes in listed.items()}


def parse_xml(text: str) -> Records:
    records = {}
    for item in ElementTree.fromstring(text):
        attributes = {child.tag: child.text or "" for child in item if not len(child)}
        attributes |= {f"{child.tag}.{inner.tag}": inner.text or "" for child in item for inner in child}
        records[attributes.get("Job_Id") or attributes.get("name", "")] = attributes
    return records


def parse_text(text: str) -> Records:
    """Parse records of a heading and indented `key = value` lines. Long ones continue after a tab."""
    records: Records = {}
    attributes: dict[str, str] = {}
    for line in text.replace("\n\t", "").splitlines():
        if pair := re.fullmatch(r" +(\S+) = ?(.*)", line):
            attributes[pair[1]] = pair[2]
        elif heading := re.fullmatch(r"(?:Job Id: |Queue: )?([\w.@\[\]-]+) *", line):
            attributes = records.setdefault(heading[1], {})
    return records


def to_jobs(records: Records) -> list[QueuedJob]:
    return [
        QueuedJob(
            id=job_id,
            name=job.get("Job_Name", ""),
            user=job.get("Job_Owner", "").rpartition("@")[0] or job.get("Job_Owner", ""),
            state=_STATES[job["job_state"]],
            queue=job.get("queue", ""),
            node_count=_number(job, "Resource_List.nodect") or None,
            nodes=tuple(dict.fromkeys(re.findall(r"([^+/]+)/[^+]*", job.get("exec_host", "")))),
            elapsed=job.get("resources_used.walltime"),
            walltime=job.get("Resource_List.walltime"),
            reason=job.get("comment") if job["job_state"] != "R" else None,
        )
        for job_id, job in records.items()
        if job.get("job_state") in _STATES
    ]


def to_queues(records: Records) -> list[Queue]:
    queues = []
    for name, queue in records.items():
        counts = dict(re.findall(r"(\w+):(\d+)", queue.get("state_count", "")))
        is_open = queue.get("enabled") == queue.get("started") == "True"
        limit = queue.get("resources_max.walltime")
        queues.append(Queue(name, is_open, limit, _number(counts, "Running"), _number(counts, "Queued")))
    return queues


def to_nodes(records: Records) -> list[Node]:
    keys = [f"resources_{kind}.{unit}" for unit in ("ncpus", "ngpus") for kind in ("available", "assigned")]
    return [_node(name, node, *(_number(node, key) for key in keys)) for name, node in records.items()]


def to_torque_nodes(records: Records, jobs: Records) -> list[Node]:
    """Read Torque's nodes. It lists taken CPUs as `0-3,6/JOB`, and a job's GPUs as `HOST-gpu/0+...`."""
    gpus_taken = collections.Counter[str]()
    for job in jobs.values():
        if job.get("job_state") in _STATES:
            for host, slots in re.findall(r"([^+]+)-gpu/([\d,-]+)", job.get("exec_gpus", "")):
                gpus_taken[host] += _slots(slots)
    nodes = []
    for name, node in records.items():
        taken = sum(map(_slots, re.findall(r"(?:^|,) ?([\d,-]+)/[^,]*", node.get("jobs", ""))))
        nodes.append(_node(name, node, _number(node, "np"), taken, _number(node, "gpus"), gpus_taken[name]))
    return nodes


def _node(name: str, node: Mapping[str, str], cpus: int, cpus_taken: int, gpus: int, gpus_taken: int) -> Node:
    state = node.get("state", "unknown")
    if state != "free":
        return Node(name, state, cpus, 0, gpus, 0)
    return Node(name, state, cpus, max(0, cpus - cpus_taken), gpus, max(0, gpus - gpus_taken))


def _slots(ranges: str) -> int:
    return sum(int(high or low) - int(low) + 1 for low, high in re.findall(r"(\d+)-?(\d*)", ranges))


def _number(attributes: Mapping[str, str], key: str) -> int:
    text = attributes.get(key, "")
    return int(text) if text.isdecimal() else 0
