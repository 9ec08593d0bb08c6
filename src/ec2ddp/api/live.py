"""The handle on an existing cluster."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ec2ddp.clusters import lookup, stopped, up as making
from ec2ddp.clusters.attach import AttachedRun
from ec2ddp.clusters.down import Removal, finish
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.console import Console
from ec2ddp.core.run.info import RunInfo
from ec2ddp.core.run.plan import PLAN
from ec2ddp.errors import Ec2ddpError, UnreachableError, UsageError
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.guests import Guest, choose_guest, read_guest
from ec2ddp.model.runs import RunFile, base_id, is_of, node_names, own_first, select_runs, unfinished_runs
from ec2ddp.model.units import count, parse_duration
from ec2ddp.node.attempts import AttemptChanges
from ec2ddp.node.output.stacks import StackGroup
from ec2ddp.remote import keys
from ec2ddp.remote.session import Session
from ec2ddp.runs import (
    fetching,
    host_commands,
    metric_copies,
    pushing,
    querying,
    queueing,
    removing,
    starting,
)
from ec2ddp.runs.following import print_so_far, tail_offsets
from ec2ddp.runs.watch import Snapshot, snapshots
from ec2ddp.settings.cluster import ClusterSpec, Target
from ec2ddp.settings.fields import between, words
from ec2ddp.settings.job import Job
from ec2ddp.state import RESULTS_FOLDER, ssh_config

if TYPE_CHECKING:
    from ec2ddp.clusters.doctor import Report


class LiveCluster:
    """A cluster, and the connection to it. Made by `up` and `connect`. Use it from one thread."""

    def __init__(self, cluster: Cluster, target: Target, console: Console, temporary: bool = False) -> None:
        self._target, self._console, self._temporary = target, console, temporary
        self._session, self._provider = lookup.session_and_provider(cluster, target, console)
        self._log_offsets: dict[str, Mapping[str, int]] = {}

    def __repr__(self) -> str:
        return f"<LiveCluster {self.info.name!r}: {count(len(self.info.nodes), 'node')}, {self.info.state}>"

    def __enter__(self) -> "LiveCluster":
        return self

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        if self._temporary:
            self.finish()
        self.close()
        if isinstance(error, UnreachableError) and not self._temporary:
            self._session.explain_silence(error.host)

    @property
    def session(self) -> Session:
        """The connections to the hosts. It is not part of the stable API."""
        return self._session

    @property
    def info(self) -> Cluster:
        """The hosts, limits and costs as last seen."""
        return self._session.cluster

    def refresh(self) -> Cluster:
        self._session.refresh()
        return self.info

    def close(self) -> None:
        """Drop the connection. Runs go on, and the next call connects again."""
        self._session.close()

    def start(self, job: Job) -> list[str]:
        """Deploy and start a job, and return its run's id, or the ids of a sweep's runs."""
        return starting.start(self._session, job, self._console, other=lookup.store_session(self._target))

    def enqueue(self, job: Job) -> list[str]:
        """Store a job and its code, to start when its turn comes and its GPUs are free."""
        return starting.enqueue(self._session, job, self._console, lookup.store_session(self._target))

    def train(self, job: Job) -> list[RunInfo]:
        """Start a job, and wait for each of its runs."""
        return [self.wait(run_id) for run_id in self.start(job)]

    def wait(self, run_id: str) -> RunInfo:
        """Print a run's output until it ends. A lost spot node is replaced, and the run goes on."""
        attached = AttachedRun(self._session, run_id, self._console, self._log_offsets.pop(run_id, None))
        return attached.see_through(self._provider)

    def logs(
        self,
        run_id: str | None = None,
        follow: bool = False,
        node: str | None = None,
        rank: int | None = None,
        tail: int | None = None,
    ) -> list[RunInfo]:
        """Print the log of a run or a sweep, by default the latest, and return how its runs stand.

        With `tail`, it begins that many lines before the end of each node's part.
        """
        if tail is not None:
            between(0, 10**9)(tail, "tail")
        with self._readable():
            selected = self._select(run_id)
            return [self._print_log(run, follow, node, rank, tail) for run in selected]

    def _print_log(
        self, run: RunInfo, follow: bool, node: str | None, rank: int | None, tail: int | None
    ) -> RunInfo:
        names = node_names(self.info, run)
        if rank is not None:
            if not 0 <= rank < run.nodes * run.nproc:
                raise UsageError(f"Run {run.id} has ranks 0 to {run.nodes * run.nproc - 1}.")
            names = [names[rank // run.nproc]]
        if node:
            names = [name for name in names if node.lower() in (name, name[4:])]
            names = names or [self.info.host(node).name]
        if follow and run.active and is_of(run, self.info):
            chosen = names if node or (rank is not None and run.attempts) else ()
            offsets = tail_offsets(self._session, run, tail, rank)
            # The end of a script's input would make the debugger quit, and so end the run.
            attached = AttachedRun(self._session, run.id, self._console, offsets, chosen, rank, os.isatty(0))
            if offsets:
                attached.look_for_stops(run)
            return attached.follow()
        print_so_far(self._session, run, names, rank, self._console, tail)
        return run

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        """Open the store for reading. A stopped bastion that holds it is woken, without any node."""
        with contextlib.ExitStack() as stack:
            try:
                self._session.open()
            except Ec2ddpError:
                if not stopped.can_wake(self.info):
                    raise
                stack.enter_context(cluster_file.changing(self._target.name))
                stack.enter_context(self._provider().woken(self._session))
            yield

    def runs(self, run_id: str | None = None) -> list[RunInfo]:
        """List all runs, oldest first, or those that an id of a run or a sweep names."""
        known = None
        if stopped.is_asleep(self.info) and stopped.is_asleep(self.refresh()):
            known = stopped.remembered(self.info, even_if_old=not stopped.can_wake(self.info))
            if known and not stopped.can_wake(self.info):
                self._console.warn(
                    "the runs are listed as this machine last saw them. `ec2ddp up` shows their end."
                )
        if known is None:
            with self._readable():
                return self._select(run_id) if run_id else stopped.survey(self._session)
        return select_runs(known, run_id) if run_id else known

    def _select(self, run_id: str | None, prefer: Callable[[RunInfo], bool] = bool) -> list[RunInfo]:
        """Find a run or a sweep. By default it is this person's latest, among those they `prefer` if any."""
        if run_id and base_id(run_id) and (found := querying.survey_runs(self._session, only=run_id)[0]):
            return found
        known = own_first(stopped.survey(self._session), run_id, self._session.owner())
        return select_runs(known if run_id else list(filter(prefer, known)) or known, run_id)

    def stop(self, run_id: str | None = None) -> list[RunInfo]:
        """End every process of a run or a sweep. By default your latest that is going."""
        ids = {run.id: run for run in self._select(run_id, lambda run: run.active and is_of(run, self.info))}
        if away := next((run for run in ids.values() if run.active and not is_of(run, self.info)), None):
            raise Ec2ddpError(f"Run {away.id} is {away.state} on cluster {away.cluster_id}. Stop it there.")
        querying.stop(self._session, list(ids), self._console)
        return [run for run in self.runs() if run.id in ids]

    def resume(self, run_id: str | None = None, args: str | Sequence[str] | None = None) -> list[str]:
        """Bring back stopped or lost hosts, and start an unfinished run again from its newest save.

        `args` take the place of the script's arguments.
        """
        if self.refresh().state != "running":
            self.close()
            self._session.cluster = making.up(
                self._target, ClusterSpec(), self._console, "existing", wakes_queue=False
            )
        known, session = self.runs(), self._session
        queued = {run.id for run in known if run.state == "queued"}
        try:
            unfinished = unfinished_runs(
                own_first(known, run_id, session.owner()), run_id, args is not None, queued
            )
        except Ec2ddpError:
            queueing.wake(session, self._console)
            raise
        changes = AttemptChanges(None if args is None else list(words("args", args, "shell")))
        self._log_offsets |= starting.resume(session, unfinished, changes, self._console)
        return [run.id for run in unfinished]

    def stacks(self, run_id: str | None = None) -> list[StackGroup]:
        """Return where each rank of a run stands, by default of the latest that is running."""
        selected = self._select(run_id, lambda run: run.state == "running")
        chosen = next((run for run in selected if run.state == "running"), selected[-1])
        return querying.stacks(self._session, chosen, self._console)

    def fetch(
        self,
        run_id: str | None = None,
        to: str | os.PathLike[str] = RESULTS_FOLDER,
        every: bool = False,
        only: str | Sequence[str] = (),
    ) -> list[Path]:
        """Copy the outputs, logs and code of a run, a sweep or every run, by default your latest.

        With `only`, it copies just the outputs that fit these patterns. Returns the runs' folders.
        """
        fetching.check_destination_folder(Path(to))
        session, patterns = self._session, words("only", only)
        with self._readable():
            selected = stopped.survey(session) if every else self._select(run_id)
            return fetching.fetch_each(
                selected, lambda run: fetching.fetch(session, run, Path(to), self._console, patterns)
            )

    def files(self, run_id: str | None = None, patterns: str | Sequence[str] = ()) -> list[RunFile]:
        """List the outputs of a run or a sweep with their sizes, wherever they are."""
        chosen = words("patterns", patterns)
        with self._readable():
            runs = self._select(run_id)
            return [
                file
                for run in runs
                for file in fetching.list_run_files(self._session, run, chosen, self._console)
            ]

    def metrics(self, run_id: str | None = None) -> dict[str, list[tuple[float, float]]]:
        """Return every scalar that a run has logged so far, by its tag, as pairs of a step and a value."""
        from ec2ddp.metrics.find import all_metrics, files_in

        with self._readable():
            run = self._one_run(run_id)
            folder = Path(self._metric_copies.name, run.id)
            metric_copies.mirror(self._session, run, folder, self._console)
        return all_metrics(list(files_in(folder)), len).values()

    @functools.cached_property
    def _metric_copies(self) -> "tempfile.TemporaryDirectory[str]":
        """Kept between calls, so that only files which have changed are copied."""
        return tempfile.TemporaryDirectory(prefix="ec2ddp-")

    def remove(
        self, run_ids: str | Sequence[str] = (), older_than: str | None = None, dry_run: bool = False
    ) -> list[RunInfo]:
        """Delete ended runs from the nodes and the store: those named, or your own of some age."""
        with self._readable():
            stopped.forget(self.info)
            return removing.remove(
                self._session, words("run_ids", run_ids), older_than, self._console, dry_run
            )

    def push(self, source: str | os.PathLike[str], destination: str | None = None) -> str:
        """Copy data to every node. A relative destination appears in the working folder of each run."""
        return pushing.push(self._session.open(), Path(source), destination, self._console)

    def execute(
        self, argv: str | Sequence[str], hosts: str | Sequence[str] = (), run_id: str | None = None
    ) -> dict[str, int]:
        """Run a command, or shell text, on every node or the named hosts. Returns each one's exit status.

        With `run_id` it runs in that run's folder and environment, by default on the run's nodes.
        """
        if not argv and not isinstance(argv, str):
            raise UsageError("Give a command to run.")
        session, run = self._session.open(), None if run_id is None else self._one_run(run_id)
        command = argv if isinstance(argv, str) else words("argv", argv)
        return host_commands.execute(session, command, words("hosts", hosts), run, self._console)

    def _one_run(self, run_id: str | None) -> RunInfo:
        if len(found := self._select(run_id)) > 1:
            raise UsageError(f"{found[0].sweep} is a sweep. Name one of its runs, such as {found[0].id}.")
        return found[0]

    def doctor(
        self,
        python: str | None = None,
        activate: str | None = None,
        model_mb: float | None = None,
        step_ms: float | None = None,
    ) -> "Report":
        """Check the nodes and the links between them. For a model and a step time, say how DDP would fare."""
        from ec2ddp.clusters import doctor

        workload = None
        if model_mb is not None or step_ms is not None:
            between(0.001, 10**7, "it together with --step-ms, as a number")(model_mb or 0, "model_mb")
            between(0.001, 10**7, "it together with --model-mb, as a number")(step_ms or 0, "step_ms")
            workload = (model_mb or 0, step_ms or 0)
        return doctor.examine(self._session.open(), python, activate, workload, self._console)

    def extend(self, duration: str, budget: float | None = None) -> Cluster:
        """Move the deadline later by a duration such as `2h`."""
        seconds = parse_duration(duration, "duration")
        ClusterSpec(budget=budget)
        with making.changing(self._target, self._console):
            self._provider().extend(self._session, seconds, budget)
        queueing.wake(self._session, self._console)
        return self.info

    def guests(self) -> list[Guest]:
        """List the teammates with whom the cluster is shared."""
        return self._provider().guests()

    def share(self, public_key: str | os.PathLike[str], cidr: str | None = None) -> Guest:
        """Let the holder of a public key, or of the one in a file, use the cluster.

        ec2ddp opens SSH to their address when they use it. With `cidr`, it is open from now on.
        """
        ClusterSpec(ssh_cidr=cidr)
        guest = read_guest(public_key)
        with making.changing(self._target, self._console):
            self._provider().share(self._session, guest, cidr)
        return guest

    def unshare(self, which: str | os.PathLike[str]) -> Guest:
        """End a guest's access. `which` is the key, its file, its fingerprint or its comment."""
        with making.changing(self._target, self._console):
            guest = choose_guest(self.guests(), which)
            self._provider().unshare(self._session, guest)
        return guest

    def finish(self, to: str | os.PathLike[str] = RESULTS_FOLDER) -> Removal:
        """Stop what is running, fetch every run, then remove the cluster.

        If a fetch fails nothing is removed: the machines are stopped, with their disks, and this raises.
        """
        return finish(self._session, self._provider(), self._target, Path(to), self._console)

    # The methods below serve the commands, and are not part of the stable API.

    def watch(self) -> Iterator[Snapshot]:
        self.refresh()
        return snapshots(self._session)

    def copy_metrics(self, runs: Sequence[RunInfo], root: Path) -> None:
        with self._readable():
            metric_copies.copy_metrics(self._session, runs, root, self._console)

    def plans(self, job: Job) -> list[tuple[dict[str, Any], str]]:
        """Return what each node would run, as a JSON document and as shell text."""
        planned = starting.dry_run(self._session, job, self._console)
        return [({"format": PLAN.version, **asdict(plan)}, text) for plan, text in planned]

    def login_command(
        self, host: str | None, ssh_options: list[str], command: Sequence[str], run_id: str | None = None
    ) -> list[str]:
        """Return what to run for a shell on a host, or a command there. One word alone is shell text."""
        session = self._session.open()  # Lets this machine in again, if its address has changed.
        run = None if run_id is None else self._one_run(run_id)
        return host_commands.login_command(session, host, ssh_options, command, run)

    def ssh_config(self, host: str) -> tuple[Path, str]:
        """Return the file that ~/.ssh/config must include, and the host's name in it."""
        if not (cluster := self._session.open().cluster).ssh_config:
            raise UsageError("Only a cluster on EC2 has an SSH config of its own.")
        keys.learn_host_keys(cluster, cluster.running, self._session.agent)
        return ssh_config("*"), keys.alias(cluster, cluster.host(host))
