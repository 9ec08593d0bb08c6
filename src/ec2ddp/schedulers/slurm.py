"""Slurm. Listings use format strings: --json needs plugins that many sites lack, and changes by release."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, HostError
from ec2ddp.node.planning import shell
from ec2ddp.schedulers.login import Login
from ec2ddp.schedulers.scheduler import Node, Queue, QueuedJob
from ec2ddp.settings.resources import Resources

_STATES = {
    "PENDING": "queued",
    "REQUEUED": "queued",
    "REQUEUE_FED": "queued",
    "REQUEUE_HOLD": "held",
    "RESV_DEL_HOLD": "held",
    "SPECIAL_EXIT": "held",
    "SUSPENDED": "suspended",
    "STOPPED": "suspended",
    "COMPLETING": "ending",
    "STAGE_OUT": "ending",
}
# A user's defaults for these commands would hide jobs, or change what is cancelled.
_PLAIN = 'unset "${!SQUEUE_@}" "${!SINFO_@}" "${!SCANCEL_@}"; '
_COLUMNS = "--all --noheader '--format=%i|%u|%T|%P|%D|%N|%M|%l|%r|%j'"
_NO_ANSWER = "Slurm did not answer."


# By each directive of ec2ddp's, the raw ones that take its place or that Slurm refuses beside it.
_RIVALS = {
    "nodes": "--nodes|-N",
    "ntasks-per-node": "--ntasks-per-(node|gpu)",
    "cpus-per-task": "--cpus-per-(task|gpu)|-c",
    "gres": "--gres[= ]+(\\S*,)?gpu|--gpus|-G",
    "mem": "--mem([= ]|-per)",
}
# In the environment, these would win over the script's directives.
_OVERRIDING = {
    "job-name": "JOB_NAME",
    "gres": "GRES",
    "mem": "MEM_PER_NODE",
    "time": "TIMELIMIT",
    "partition": "PARTITION",
    "account": "ACCOUNT",
}


def _raw(resources: Resources, pattern: str) -> re.Match[str] | None:
    return re.search(rf"(?:^|\s)(?:{pattern})", " ".join(reversed(resources.directive)))


@dataclass(frozen=True)
class Slurm:
    cluster: str | None = None
    name = "slurm"

    def as_directed(self, resources: Resources) -> Resources:
        def number(pattern: str) -> int | None:
            found = _raw(resources, rf"(?:{pattern})(?:[\w.-]+:)?(\d+)\b")
            return int(found[1]) if found else None

        nodes = number("--nodes[= ]+|-N *") or resources.nodes
        each = number(r"--gpus-per-node[= ]+|--gres[= ]+(?:\S*,)?gpu:")
        each = each or (number("--gpus-per-task[= ]+") or 0) * (number("--ntasks-per-node[= ]+") or 1)
        gpus = each or (number("--gpus[= ]+|-G *") or 0) // nodes or resources.gpus_per_node
        return replace(resources, nodes=nodes, gpus_per_node=gpus)

    def directives(self, run: RunInfo, resources: Resources) -> list[str]:
        options = {
            "job-name": run.id,
            "nodes": resources.nodes,
            "ntasks-per-node": 1,
            # Of a whole node, a task that names its CPUs would get no more than those.
            "cpus-per-task": resources.cpus_per_node or (not _raw(resources, "--exclusive") and run.nproc),
            "gres": resources.gpus_per_node and f"gpu:{resources.gpus_per_node}",
            "mem": resources.memory_mb and f"{resources.memory_mb}M",
            "time": resources.clock,
            "partition": resources.destination,
            "account": resources.account,
        }
        kept = {key: value for key, value in options.items() if not _raw(resources, _RIVALS.get(key, "$^-"))}
        lines = [f"--{key}={value}" for key, value in kept.items() if value]
        lines += ["--requeue", "--open-mode=append"] if resources.requeue else ["--no-requeue"]
        lines += [one.strip() for one in resources.directive if not one.strip().startswith("--container-")]
        return [f"#SBATCH {line}" for line in lines]

    def submit(self, login: Login, folder: str, after: Sequence[str] = ()) -> tuple[str, str | None]:
        script = f"cd {shell.quote(folder)} || exit\n"
        script += "".join(
            f"grep -q '^#SBATCH --{key}=' job.sh && unset SBATCH_{name}\n"
            for key, name in _OVERRIDING.items()
        )
        # Submitted from within another job, the new one would inherit its shape.
        script += (
            'for name in "${!SLURM_@}"; do [[ $name =~ ^SLURM_(CONF|JWT|CLUSTERS) ]] || unset "$name"; done\n'
        )
        waits = [f"--dependency=afterok:{':'.join(after)}", "--kill-on-invalid-dep=yes"] if after else []
        script += shell.join(["sbatch", "--parsable", *waits, "--output=job.out", "job.sh"])
        answer = login.run(script, "sbatch rejected the job. See `ec2ddp queue queues` and `queue nodes`.")
        if not (job_id := re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)):
            raise HostError(login.label, f"sbatch named no job. Check `ec2ddp queue`. It said: {answer}")
        return job_id[1], job_id[2]

    def _ask(self, login: Login, program: str, arguments: str, failure: str) -> str:
        where = f"--clusters={shell.quote(self.cluster)} " if self.cluster else ""
        return login.run(f"{_PLAIN}{program} {where}{arguments}", failure)

    def cancel(self, login: Login, job_ids: Sequence[str]) -> None:
        self._ask(login, "scancel", shell.join(job_ids), "scancel failed.")

    def own_jobs(self, login: Login, job_ids: Sequence[str]) -> list[QueuedJob]:
        # Asked for several ids, squeue would load everyone's jobs.
        return parse_jobs(self._ask(login, "squeue", f'{_COLUMNS} --user "$(id -un)"', _NO_ANSWER))

    def jobs(self, login: Login, user: str | None) -> list[QueuedJob]:
        whose = f" --user {shell.quote(user)}" if user else ""
        return parse_jobs(self._ask(login, "squeue", _COLUMNS + whose, _NO_ANSWER))

    def details(self, login: Login, job_id: str) -> dict[str, str]:
        text = login.run(shell.join(["scontrol", "show", "job", job_id]), f"Slurm knows no job {job_id}.")
        return dict(re.findall(r"(?:^|\s)([A-Z][\w:/]*)=(.*?)(?=\s+[A-Z][\w:/]*=|\s*$)", text, re.MULTILINE))

    def queues(self, login: Login) -> list[Queue]:
        jobs = self.jobs(login, None)

        def number(name: str, state: str) -> int:
            return sum(job.state == state and name in job.queue.split(",") for job in jobs)

        lines = login.run(_PLAIN + "sinfo --noheader '--format=%R|%a|%l'", _NO_ANSWER).splitlines()
        return [
            Queue(name, state == "up", _limit(limit), number(name, "running"), number(name, "queued"))
            for name, state, limit in (
                line.split("|") for line in dict.fromkeys(lines) if line.count("|") == 2
            )
        ]

    def nodes(self, login: Login) -> list[Node]:
        columns = "NodeList:200,StateLong:60,CPUsState:60,Gres:600,GresUsed:600"
        return parse_nodes(login.run(f"{_PLAIN}sinfo --Node --noheader --Format={columns}", _NO_ANSWER))


def fewest_gpus(login: Login, job_id: str) -> int:
    """Return how many GPUs a running job has on every one of its nodes."""
    ask = shell.join(["scontrol", "--details", "show", "job", job_id])
    text = login.run(ask, f"Slurm knows no job {job_id}. Unset SLURM_JOB_ID if it has ended.")
    return min(map(_gpus, re.findall(r"^ +Nodes=.* GRES=(\S*)", text, re.MULTILINE)), default=0)


def parse_jobs(text: str) -> list[QueuedJob]:
    jobs = []
    for line in text.splitlines():
        if len(fields := line.split("|", 9)) == 10 and fields[0][:1].isdigit():
            job_id, user, state, queue, size, hosts, elapsed, limit, reason, name = fields
            held = state == "PENDING" and reason.startswith("JobHeld")
            jobs.append(
                QueuedJob(
                    id=job_id,
                    name=name,
                    user=user,
                    state="held" if held else _STATES.get(state, "running"),
                    queue=queue,
                    node_count=int(size) if size.isdecimal() else None,
                    nodes=expand_hosts(hosts),
                    elapsed=elapsed,
                    walltime=_limit(limit),
                    reason=None if reason == "None" else reason,
                )
            )
    return jobs


def parse_nodes(text: str) -> list[Node]:
    nodes = {}  # sinfo repeats a node for each of its partitions.
    for line in text.splitlines():
        if found := re.match(r"(\S+) +(\S+) +\d+/(\d+)/\d+/(\d+) +(\S+) *(\S*)", line):
            name, state, idle, total, gres, used = found.groups()
            usable = re.fullmatch(r"(idle|mixed|allocated|completing|planned)[~#+-]?", state)
            free_cpus, free_gpus = (int(idle), _gpus(gres) - _gpus(used)) if usable else (0, 0)
            nodes[name] = Node(name, state, int(total), free_cpus, _gpus(gres), free_gpus)
    return list(nodes.values())


def expand_hosts(text: str) -> tuple[str, ...]:
    """Expand a list of nodes: `a,b[08-09]` is a, b08 and b09."""
    if text in ("", "(null)", "n/a"):
        return ()
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    try:
        return tuple(NodeSet(text, resolver=RESOLVER_NOGROUP))
    except (NodeSetException, AssertionError) as error:  # The second is for a range that is too large.
        raise Ec2ddpError(f"Slurm gave {text!r}, which is not a list of nodes: {error}.") from None


def _gpus(gres: str) -> int:
    """Count the GPUs in a text such as `gpu:a100:2(S:0-1),gpu:(null):1(IDX:0)`."""
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^,]*:)?(\d+)(?=,|$)", re.sub(r"\(.*?\)", "", gres))))


def _limit(text: str) -> str | None:
    return text if text[:1].isdigit() else None
