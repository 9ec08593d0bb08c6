"""Nodes on their way out of a cluster. None is ended while it says that it holds the only copy of work."""

import contextlib
import time
from collections.abc import Collection
from concurrent.futures import wait
from dataclasses import replace

from ec2ddp.clusters.providers.ec2 import instances, teardown
from ec2ddp.clusters.providers.ec2.aws import Aws
from ec2ddp.clusters.providers.ec2.guards import tell_limits
from ec2ddp.clusters.providers.ec2.inventory import Instance
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.errors import Ec2ddpError, TryLaterError
from ec2ddp.model.cluster import Host
from ec2ddp.node.agent.run_calls import note_replaced
from ec2ddp.node.agent.runner_calls import stop_for_switch
from ec2ddp.node.runs.pushed_data import note_pushed
from ec2ddp.node.supervisor.node_poll import NodeStatus, node_status
from ec2ddp.node.supervisor.replacement import Switch
from ec2ddp.remote.session import Session

ANSWER_WAIT_S = 20
SAVING_WAIT_S = 150


class RetiringNodes:
    def __init__(self, aws: Aws, session: Session, old: list[Instance], console: Console) -> None:
        self._aws, self._session, self._old, self._console = aws, session, old, console
        self._statuses: dict[str, NodeStatus] = {}
        self._with_data: set[str] = set()
        self.successors: list[Instance] = []

    @property
    def types(self) -> list[str]:
        return [str(instance.host.instance_type) for instance in self._old]

    @property
    def are_idle(self) -> bool:
        return not any(one.is_busy for one in self._statuses.values())

    @property
    def all_answer(self) -> bool:
        return all(instance.id in self._statuses for instance in self._old)

    @property
    def may_overlap(self) -> bool:
        """Whether they may run beside new nodes: each must answer, and be idle or have a notice."""
        statuses = [self._statuses.get(instance.id) for instance in self._old]
        return all(one and (one.has_notice or not one.is_busy) for one in statuses)

    @property
    def with_data(self) -> list[Host]:
        """Those that hold pushed data, under names that no node has."""
        return [replace(i.host, name=f"old-{i.host.name}") for i in self._old if i.id in self._with_data]

    def look(self) -> "RetiringNodes":
        session = self._session

        def ask(instance: Instance) -> NodeStatus:
            if None in session.call(instance.host, note_pushed, []).values():
                self._with_data.add(instance.id)
            return session.call(instance.host, node_status)

        self._statuses, give_up_at = {}, time.monotonic() + ANSWER_WAIT_S
        with contextlib.suppress(Ec2ddpError):
            asked = {i.id: parallel.background(ask, i) for i in self._old if session.open()}
            while time.monotonic() < give_up_at and wait([asked[i.id] for i in self._old], 1).not_done:
                # AWS may have taken one meanwhile, which would never answer.
                self._old = [i for i in instances.refreshed(self._aws, [i.id for i in self._old]) if i.alive]
            self._statuses = {
                key: one.result() for key, one in asked.items() if one.done() and not one.exception()
            }
        if len(self._statuses) < len(self._old):
            session.close()
        return self

    def adopt(self, others: "RetiringNodes") -> None:
        self._old, self._with_data = others._old, others._with_data
        self._session.close()
        self._session.cluster = others._session.cluster

    def note_successors(self, launched: list[Instance], overlap_s: float) -> None:
        """Have the old nodes' own guards end the overlap, whatever becomes of this process."""
        self.successors = launched
        if self._old:
            cluster = self._session.cluster
            ends = min(int(time.time() + overlap_s), cluster.deadline or 1 << 62)
            self._session.cluster = replace(cluster, deadline=ends)
            unnoticed = [
                i.host for i in self._old if (one := self._statuses.get(i.id)) and not one.has_notice
            ]
            with contextlib.suppress(Ec2ddpError):
                tell_limits(self._session.open(), unnoticed)

    def retire(self, is_replaced: bool = False) -> None:
        """End them once they are idle. A job trains on after a notice until its node `is_replaced`."""
        give_up_at, told, session = time.monotonic() + SAVING_WAIT_S, False, self._session
        while self._old and not self.look().are_idle:
            if is_replaced and not told:
                answering = [i.host for i in self._old if i.id in self._statuses]
                session.each_that_answers(answering, lambda host: session.call(host, note_replaced))
            names = ", ".join(instance.host.name for instance in self._old)
            if time.monotonic() > give_up_at:
                raise TryLaterError(f"The old {names} has not stored all of its work yet.")
            if not told:
                self._console.say(f"Waiting for the old {names} to store its work")
            told = True
            time.sleep(0.2)
        if refused := teardown.terminate(self._aws, [instance.id for instance in self._old]):
            raise Ec2ddpError("\n".join(f"{name}: {why}" for name, why in refused.items()))
        self._old, self._statuses = [], {}

    def release(self, can_stop: bool) -> None:
        """End healthy nodes, or where pushed data would go with them, stop them if possible."""
        if can_stop and self._with_data:
            instances.stop(self._aws, [instance.id for instance in self._old])
        else:
            self.retire()

    def close(self) -> None:
        self._session.close()


def stop_runs_on(session: Session, order: Switch, doomed: Collection[str]) -> bool:
    """End the runs on nodes that are to leave, each at a step that is saved. False if one trains on.

    One of those nodes that does not answer has lost its runs either way.
    """
    nodes = [node for node in session.open().cluster.nodes if node.state == "running"]
    leaving = [node for node in nodes if node.id in order.leaving]
    statuses, silent = session.each_that_answers(leaving, lambda node: session.call(node, node_status))
    runs = sorted({run for status in statuses.values() for run in status.going})
    stopped, errors = session.each_that_answers(
        [node for node in nodes if runs and node not in silent],
        lambda node: session.call(node, stop_for_switch, runs, order.patience_s),
    )
    return all(stopped.values()) and all(node.id in (*doomed, *order.leaving) for node in errors)
