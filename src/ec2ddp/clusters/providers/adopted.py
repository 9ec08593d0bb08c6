"""Clusters that cost nothing and need no making: folders on this machine, and hosts that the user has."""

import contextlib
import functools
import re
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from ec2ddp import state
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.protocol import Change, OnDoor, Replacer
from ec2ddp.console import Console
from ec2ddp.core.files.documents import write_text
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.model.cluster import Cluster, Host, node_name
from ec2ddp.model.guests import Guest
from ec2ddp.model.units import count
from ec2ddp.node.machine.facts import own_address
from ec2ddp.remote.session import Session
from ec2ddp.runs.pushing import restore_new_nodes
from ec2ddp.settings.cluster import MAX_NODES, ClusterSpec

MAX_LOCAL_NODES = 64

_NOT_OURS_TO_SHARE = "Only a cluster on EC2 can be shared. On your own hosts, give your teammate a login."
_DESTINATION = re.compile(r"(?:\w[\w.@-]*@)?\w[\w.-]*(?::(\d{1,5}))?", re.ASCII)


def parse_hosts(listed: Sequence[str]) -> list[str]:
    """Parse `user@host:port` entries. A user that is named carries over to the hosts after it."""
    destinations, user = [], ""
    for entry in listed:
        match = _DESTINATION.fullmatch(entry)
        if not match or not 0 < int(match[1] or 22) < 65536:
            raise SettingError("hosts", f"{entry!r} is not of the form host, user@host or user@host:port.")
        named, _, host = entry.rpartition("@")
        user = named or user
        destinations.append(f"{user}@{host}" if user else host)
    if len(set(destinations)) < len(destinations) or len(destinations) > MAX_NODES:
        raise SettingError("hosts", f"list each host once, and at most {MAX_NODES}.")
    return destinations


class AdoptedProvider:
    """A provider of hosts that exist already. Local state is its record, for there is nobody to ask."""

    owns_state = True

    def __init__(self, name: str, console: Console) -> None:
        self._name, self._console = name, console

    def find(self) -> Cluster | None:
        return cluster_file.load(self._name)

    def admit(self) -> Cluster | None:
        return self.find()

    def whereabouts(self) -> str:
        return " on this machine."

    def replacer(self) -> Replacer:
        raise UsageError("Only a node on EC2 can be replaced.")

    def extend(self, session: Session, seconds: int, budget: float | None) -> None:
        raise UsageError("Only a cluster on EC2 has a deadline.")

    def guests(self) -> list[Guest]:
        raise UsageError(_NOT_OURS_TO_SHARE)

    def share(self, session: Session, guest: Guest, cidr: str | None) -> None:
        raise UsageError(_NOT_OURS_TO_SHARE)

    def unshare(self, session: Session, guest: Guest) -> None:
        raise UsageError(_NOT_OURS_TO_SHARE)

    def woken(self, session: Session) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def pause(self) -> str:
        return "the cluster is kept. Run `ec2ddp fetch`, then `ec2ddp down`"

    def remove(self) -> None:
        write_text(state.adopted_mark(self._name), "")
        state.forget(self._name)

    def _adopt(self, cluster: Cluster, removed: Sequence[Host], on_door: OnDoor) -> Cluster:
        with Session(cluster) as session:
            found = session.each(cluster.hosts, lambda host: session.call(host, own_address))
            hosts = tuple(replace(host, address=host.address or found[host]) for host in cluster.hosts)
            session.cluster = replace(cluster, hosts=hosts)
            for host in hosts:
                self._console.say(f"{host.name}: ready at {host.address}")
            restore_new_nodes(session, self._console)
        cluster_file.save(session.cluster)
        for host in removed:
            shutil.rmtree(host.root, ignore_errors=True)
        return session.cluster


class Local(AdoptedProvider):
    removes_disks = True

    def propose(self, spec: ClusterSpec) -> Change:
        before = cluster.hosts if (cluster := self.find()) else ()
        if (size := spec.nodes or len(before) or 1) > MAX_LOCAL_NODES:
            raise SettingError("nodes", f"a local cluster has at most {MAX_LOCAL_NODES} nodes.")
        folder, removed = state.cluster_folder(self._name) / "nodes", before[size:]
        hosts = tuple(Host(name, "127.0.0.1", str(folder / name)) for name in map(node_name, range(size)))
        apply = functools.partial(self._adopt, Cluster(self._name, "local", hosts), removed)
        question = f"Remove {count(len(removed), 'node')}?" if removed else None
        summary = [f"{count(size, 'node')} as folders in {folder}"]
        return Change(summary, apply, bool(before), bool(before), question, removed)

    def leftovers(self) -> list[str]:
        hosts = cluster.hosts if (cluster := self.find()) else ()
        return [f"folder {host.root}" for host in hosts if Path(host.root).exists()]


class Hosts(AdoptedProvider):
    removes_disks = False

    def propose(self, spec: ClusterSpec) -> Change:
        known = [str(host.id) for host in cluster.hosts] if (cluster := self.find()) else []
        destinations = parse_hosts(spec.hosts) or known
        if spec.nodes not in (None, len(destinations)):
            raise SettingError("nodes", "this cluster is adopted hosts. List them with --hosts.")
        # A folder for each node, because the hosts may share a home. Their addresses are asked for later.
        hosts = tuple(
            Host(node_name(rank), "", f"~/ec2ddp/{self._name}/{node_name(rank)}", id=destination)
            for rank, destination in enumerate(destinations)
        )
        apply = functools.partial(self._adopt, Cluster(self._name, "hosts", hosts), ())
        return Change([f"{host.name}: {host.id}" for host in hosts], apply, bool(known), bool(known))

    def leftovers(self) -> list[str]:
        return []
