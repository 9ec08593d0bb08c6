"""Replacing lost nodes, for an attached command and for the supervisor alike. It can change nothing else."""

import threading
import time
from collections.abc import Callable, Collection

from ec2ddp.clusters.providers.protocol import Replaced, Replacer
from ec2ddp.errors import Ec2ddpError, HostError, TryLaterError
from ec2ddp.model.units import format_duration

MAX_PAUSE_S = 60
# For what goes wrong on a host, which a second try often mends.
MAX_FAILURES = 5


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
            failures += isinstance(error, HostError)
            if failures == MAX_FAILURES or time.monotonic() - began + pause_s > patience_s:
                raise TryLaterError(f"{error}\n`ec2ddp resume` tries again.") from None
            say(f"{str(error).splitlines()[0]} Trying again in {format_duration(pause_s)}")
        if (unwanted or threading.Event()).wait(pause_s):
            raise Ec2ddpError("No run needs another node any more.")
        pause_s = min(MAX_PAUSE_S, pause_s * 2)
