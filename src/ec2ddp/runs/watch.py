"""Gathers what the live view shows, so that a host which has gone silent holds up no other."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from ec2ddp.core import parallel
from ec2ddp.core.run import lifecycle
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError, HostKeyError, NoClusterError
from ec2ddp.metrics.tail import LossTail
from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.node.agent import run_calls
from ec2ddp.node.agent.metric_files import MetricFile, list_metric_files
from ec2ddp.node.agent.samples import Sample, take_sample
from ec2ddp.remote.session import Session
from ec2ddp.runs.live_metrics import SEARCH_S, read_part

EVERY_S = 2
SILENT_AFTER_S = 8
ASK_AWS_EVERY_S = 60
ASK_AWS_IN_TROUBLE_EVERY_S = 10


@dataclass(frozen=True)
class Snapshot:
    cluster: Cluster
    run: RunInfo | None
    # By node, the latest sample and the one before it. A silent node has none.
    now: Mapping[str, Sample]
    before: Mapping[str, Sample]


@dataclass(frozen=True)
class _Answer:
    at: float
    known: Sequence[RunInfo]
    sample: Sample


def snapshots(session: Session) -> Iterator[Snapshot]:
    sampler = _Sampler(session)
    # Logging in takes longer than a sample does.
    patience_s = SILENT_AFTER_S
    while True:
        started = time.monotonic()
        try:
            sampler.ask(patience_s)
        except (NoClusterError, HostKeyError):
            raise
        except Ec2ddpError:
            session.close()
        yield sampler.snapshot()
        patience_s = EVERY_S
        time.sleep(max(0, started + EVERY_S - time.monotonic()))


def _current(known: Sequence[RunInfo]) -> RunInfo | None:
    return next((run for run in known if run.state == "running"), known[-1] if known else None)


class _Sampler:
    def __init__(self, session: Session) -> None:
        self._session, self._refreshed = session, time.monotonic()
        self._pending: dict[str, Future[_Answer]] = {}
        self._latest: dict[str, _Answer] = {}
        self._before: dict[str, Sample] = {}
        self._tails: dict[str, tuple[str, LossTail]] = {}

    def ask(self, patience_s: float) -> None:
        session, fresh = self._session, self._fresh()
        in_trouble = any(n.name not in fresh for n in session.cluster.nodes if n.state == "running")
        if self._refreshed_ago_s > (ASK_AWS_IN_TROUBLE_EVERY_S if in_trouble else ASK_AWS_EVERY_S):
            session.refresh()
            self._refreshed = time.monotonic()
        started = {
            node.name: parallel.background(self._answer, node)
            for node in session.open().cluster.nodes
            if node.state == "running" and node.name not in self._pending
        }
        self._pending |= started
        wait(started.values(), patience_s)
        errors = []
        for name in [name for name, answer in self._pending.items() if answer.done()]:
            try:
                answer = self._pending.pop(name).result()
            except HostKeyError:
                raise
            except Ec2ddpError as error:
                errors.append(error)
                continue
            if name in self._latest:
                self._before[name] = self._latest[name].sample
            self._latest[name] = answer
        if errors and not self._fresh():
            raise errors[0]  # It may be the door that has gone.

    def snapshot(self) -> Snapshot:
        fresh, cluster = self._fresh(), self._session.cluster
        run = _current(lifecycle.reconcile_all([run for answer in fresh.values() for run in answer.known]))
        now = {}
        for name, answer in fresh.items():
            own = _current(answer.known)
            takes_part = run and own and own.id == run.id
            now[name] = answer.sample if takes_part else answer.sample._replace(quiet_s=None, losses=[])
        if cluster.spent_usd is not None and cluster.hourly_usd:
            since_usd = cluster.hourly_usd * self._refreshed_ago_s / 3600
            cluster = replace(cluster, spent_usd=cluster.spent_usd + since_usd)
        return Snapshot(cluster, run, now, dict(self._before))

    @property
    def _refreshed_ago_s(self) -> float:
        return time.monotonic() - self._refreshed

    def _fresh(self) -> dict[str, _Answer]:
        oldest = time.monotonic() - SILENT_AFTER_S
        return {name: answer for name, answer in list(self._latest.items()) if answer.at > oldest}

    def _answer(self, node: Host) -> _Answer:
        try:
            known = lifecycle.reconcile_all(self._session.call(node, run_calls.list_runs))
            run = _current(known)
            sample = self._session.call(node, take_sample, node.address, run.id if run else None)
            if run and self._may_have_loss(node, run):
                sample = sample._replace(losses=self._logged_losses(node, run))
        except Ec2ddpError:
            self._session.drop(node)
            raise
        return _Answer(time.monotonic(), known, sample)

    def _may_have_loss(self, node: Host, run: RunInfo) -> bool:
        """Whether to ask this node. Every rank may log, and the first that has a loss counts."""
        names = run.node_names
        earlier = names[: names.index(node.name)] if node.name in names else []
        answers = [answer for name, answer in self._fresh().items() if name in earlier]
        if earlier and node.name not in self._latest:
            return False
        return not any(
            answer.sample.losses and run.id in (one.id for one in answer.known) for answer in answers
        )

    def _logged_losses(self, node: Host, run: RunInfo) -> list[float]:
        if node.name not in self._tails or self._tails[node.name][0] != run.id:
            self._tails[node.name] = run.id, LossTail(functools.partial(self._read, node))
        files = self._session.call(node, list_metric_files, run.id, run.over, SEARCH_S)
        return self._tails[node.name][1].losses(files or [])

    def _read(self, node: Host, file: MetricFile, offset: int, size: int) -> bytes:
        pieces: list[bytes] = []
        read_part(self._session, node, file, offset, size, pieces.append)
        return b"".join(pieces)
