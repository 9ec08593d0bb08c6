"""Replacing lost nodes, for an attached command and for the supervisor alike. It can change nothing else."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection

from ec2ddp.clusters.providers.protocol import Replaced, Replacer
from ec2ddp.core import parallel
from ec2ddp.errors import Ec2ddpError, HostError, TryLaterError
from ec2ddp.model.cluster import Cluster
from ec2ddp.model.units import format_duration
from ec2ddp.node.agent.run_calls import describe_run
from ec2ddp.remote.session import Session

MAX_PAUSE_S = 60
# For what goes wrong on a host, which a second try often mends. They count only in a row.
MAX_FAILURES = 5
WATCH_EVERY_S = 2
# Replaces these instances, until the event says that it need not.
Replace = Callable[[list[str], threading.Event], Replaced]


def recover(
    replacer: Replacer,
    doomed: Collection[str],
    patience_s: float,
    say: Callable[[str], None],
    unwanted: threading.Event | None = None,
) -> Replaced:
    """Try until every node is there, and none is one of the `doomed` instances."""
    began, pause_s, failures = time.monotonic(), 5, 0
    while True:
        try:
            return replacer.replace(doomed, time.monotonic() - began)
        except (TryLaterError, HostError) as error:  # Likely just after AWS has reclaimed a node.
            failures = failures + 1 if isinstance(error, HostError) else 0
            if failures == MAX_FAILURES or time.monotonic() - began + pause_s > patience_s:
                raise TryLaterError(f"{error}\n`ec2ddp resume` tries again.") from None
            say(f"{str(error).splitlines()[0]} Trying again in {format_duration(pause_s)}")
        if (unwanted or threading.Event()).wait(pause_s):
            raise Ec2ddpError("No run needs another node any more.")
        pause_s = min(MAX_PAUSE_S, pause_s * 2)


class NoticeWatch:
    """For an attached command: replaces a node from its spot notice on, while the run trains on."""

    def __init__(self, cluster: Cluster, run_id: str, replace: Replace) -> None:
        self._stopped, self._is_replacing = threading.Event(), False
        # Set once the run needs no other node.
        self.unwanted = threading.Event()
        self._work = parallel.background(self._watch, cluster, run_id, replace)

    def _watch(self, cluster: Cluster, run_id: str, replace: Replace) -> tuple[str, float, Replaced] | None:
        with Session(cluster) as own:  # The command's own connections are busy with the log.
            while not self._stopped.wait(WATCH_EVERY_S):
                head = own.cluster.nodes[0]
                run = None
                with contextlib.suppress(Ec2ddpError):
                    run = own.open().call(head, describe_run, run_id)
                if run and run.active and run.leaving and not self._stopped.is_set():
                    self._is_replacing, noticed = True, time.time()
                    doomed = [str(cluster.host(name).id) for name in run.leaving]
                    return run.leaving[0], noticed, replace(doomed, self.unwanted)
        return None

    def stop(self) -> None:
        self._stopped.set()

    def result(self) -> tuple[str, float, Replaced] | None:
        """The node that had a notice, when that was seen, and the cluster with its replacement."""
        try:
            return self._work.result() if self._is_replacing else None
        except Ec2ddpError:
            if self.unwanted.is_set():
                return None
            raise
