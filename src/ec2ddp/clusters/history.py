"""Keeps each cluster's bill, on this machine and in the cluster's bucket, and lists them."""

import contextlib
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ec2ddp import state
from ec2ddp.clusters import lookup, stopped
from ec2ddp.console import Console
from ec2ddp.core.files.documents import Format, read_cache, write_json
from ec2ddp.core.run import lifecycle
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import Store, read_document
from ec2ddp.errors import DamagedError, Ec2ddpError, HostError, NewerFormatError
from ec2ddp.model.bills import Bill, Month, bill_of, by_month
from ec2ddp.model.cluster import Cluster
from ec2ddp.node.saves.run_index import stored_runs
from ec2ddp.remote.session import Session
from ec2ddp.settings.cluster import Target

_FOLDER = "bills"
_BILL = Format(Bill, "It is left out. Delete it to be rid of this warning.")


@dataclass(frozen=True)
class History:
    clusters: list[Bill]
    months: list[Month]


def note_boot(cluster: Cluster, since: float) -> None:
    """Remember what the wait for hosts has cost, of which no run knows."""
    launched = [host.launched for host in cluster.nodes if host.launched and host.launched >= int(since)]
    if launched and cluster.hourly_usd:
        usd = _boot_usd(cluster) + cluster.hourly_usd * (time.time() - min(launched)) / 3600
        with contextlib.suppress(OSError):
            write_json(cluster.folder / "boots.json", usd)


def _boot_usd(cluster: Cluster) -> float:
    return read_cache(cluster.folder / "boots.json", float) or 0


def _read(store: Store, console: Console) -> list[Bill]:
    def read(name: str) -> Bill | None:
        try:
            return read_document(store, f"{_FOLDER}/{name}", _BILL)
        except (DamagedError, NewerFormatError) as error:
            console.warn(str(error))
            return None

    with ThreadPoolExecutor(8) as threads:
        names = [name for name in store.children(_FOLDER) if name.endswith(".json")]
        return [bill for bill in threads.map(read, names) if bill]


def _write(store: Store, bill: Bill) -> None:
    digest = hashlib.sha256(repr(bill.key).encode()).hexdigest()[:8]
    began = time.strftime("%Y%m%d-%H%M%S", time.gmtime(bill.created))
    store.write(f"{_FOLDER}/{began}-{bill.name}-{digest}.json", _BILL.dumps(bill))


class Billing:
    """Makes one cluster's bill. It reads the cluster's state folder at once, because `down` deletes that."""

    def __init__(self, cluster: Cluster, profile: str | None, console: Console, is_own: bool = True) -> None:
        self._cluster, self._console, self._now = cluster, console, time.time()
        self._here, self._session = LocalFolder(str(state.home())), Session(cluster, None, profile)
        self._boot_usd = _boot_usd(cluster) if is_own else 0
        self._runs = stopped.remembered(cluster, even_if_old=True) if is_own else None

    def bill(self, with_bucket: bool = True) -> Bill:
        runs, earlier = self._runs, _read(self._here, self._console)
        if self._cluster.store and with_bucket:
            runs = lifecycle.reconcile_all(stored_runs(self._session.bucket))
            earlier += _read(self._session.bucket, self._console)
        return bill_of(
            self._cluster, runs, self._boot_usd, sorted(earlier, key=lambda one: one.key), self._now
        )

    def record(self, with_bucket: bool) -> None:
        """Write the bill. Nothing that goes wrong here may keep a cluster from being removed."""
        try:
            bill = replace(self.bill(with_bucket), is_final=True)
            _write(self._here, bill)
            if self._cluster.store and with_bucket:
                _write(self._session.bucket, bill)
        except (Ec2ddpError, OSError) as error:
            where = " in the store" if with_bucket else ""
            self._console.warn(f"the bill was not recorded{where}. {error}")


def read_all(target: Target, console: Console, offline: bool) -> History:
    bills = _read(LocalFolder(str(state.home())), console)
    if target.store and not offline and (session := lookup.store_session(target)):
        bills += _read(session.bucket, console)
    for name in () if offline else state.cluster_names():
        own = Target(name, profile=target.profile)
        try:
            provider = lookup.for_existing(own, console) if state.origin_file(name).exists() else None
            if provider and provider.removes_disks and (cluster := provider.find()) and cluster.created:
                if cluster.running and not cluster.store:
                    with (
                        lookup.session_and_provider(cluster, own, console)[0] as session,
                        contextlib.suppress(HostError),
                    ):
                        stopped.survey(session)
                bill = Billing(cluster, lookup.profile_of(own), console).bill()
                bills.append(replace(bill, is_final=cluster.state == "empty"))
        except Ec2ddpError as error:
            console.warn(f"cluster {name!r} is left out. {error}")
    listed = sorted({bill.key: bill for bill in bills}.values(), key=lambda bill: bill.key)
    return History(listed, by_month(listed))
