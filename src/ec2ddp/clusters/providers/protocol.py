"""What every provider of clusters does."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from ec2ddp.model.cluster import Cluster, Host
from ec2ddp.model.cost import Choice
from ec2ddp.model.guests import Guest
from ec2ddp.remote.session import Session
from ec2ddp.settings.cluster import ClusterSpec

# Told of a cluster once its door has been started, when the other hosts may still be pending.
OnDoor = Callable[[Cluster], None]


@dataclass(frozen=True)
class Change:
    """What `up` would do, as a value that can be shown before it is applied."""

    summary: list[str]
    # Returns once every host answers. If it raises, it has undone itself.
    apply: Callable[[OnDoor], Cluster]
    had_record: bool
    had_hosts: bool
    # What to ask first. None if nothing is spent or destroyed.
    question: str | None = None
    removed: Sequence[Host] = ()
    requests: Callable[[], list[dict[str, Any]]] = list
    choices: Sequence[Choice] = ()


@dataclass(frozen=True)
class Replaced:
    cluster: Cluster
    # When the last new node answered.
    ready: float


class Replacer(Protocol):
    def replace(self, doomed: Collection[str], waited_s: float) -> Replaced:
        """One try at new nodes for lost and `doomed` ones. Earlier tries have taken `waited_s`."""


class Provider(Protocol):
    """Makes, finds and removes one named cluster."""

    # False where the hosts and their files outlast the cluster.
    removes_disks: bool

    @property
    def owns_state(self) -> bool:
        """Whether this machine's keys for the name are this cluster's."""

    def find(self) -> Cluster | None: ...

    def admit(self) -> Cluster | None:
        """As `find`, and lets this machine in again if its address has changed."""

    def whereabouts(self) -> str:
        """Ends a sentence that says there is no such cluster."""

    def propose(self, spec: ClusterSpec) -> Change: ...

    def replacer(self) -> Replacer: ...

    def extend(self, session: Session, seconds: int, budget: float | None) -> None: ...

    def guests(self) -> list[Guest]: ...

    def share(self, session: Session, guest: Guest, cidr: str | None) -> None: ...

    def unshare(self, session: Session, guest: Guest) -> None: ...

    def woken(self, session: Session) -> AbstractContextManager[None]:
        """Run the stopped bastion, and no node, for the length of a `with`."""

    def pause(self) -> str:
        """Keep the disks, and stop what bills. Returns what became of the cluster, and the next step."""

    def leftovers(self) -> list[str]:
        """What `remove` would remove."""

    def remove(self) -> None: ...
