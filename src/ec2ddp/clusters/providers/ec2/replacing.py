"""New nodes for lost ones. Nobody is asked, so no cluster is made or started, and no limit is moved."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from ec2ddp.clusters.providers.ec2 import addresses, catalog, guests, instances, keys, logins, meter, network
from ec2ddp.clusters.providers.ec2.aws import Aws, eventually, explained, tolerating
from ec2ddp.clusters.providers.ec2.instances import Launch, NoRoomError, OverQuotaError
from ec2ddp.clusters.providers.ec2.inventory import Instance, Inventory, take_inventory
from ec2ddp.clusters.providers.ec2.limits import OVERLAP_S, is_within_budget, once_begun
from ec2ddp.clusters.providers.ec2.listing import as_cluster
from ec2ddp.clusters.providers.ec2.record import NO_RECORD, Label, Record
from ec2ddp.clusters.providers.ec2.retire import RetiringNodes
from ec2ddp.clusters.providers.ec2.roles import DOOR_TAG
from ec2ddp.clusters.providers.protocol import Replaced
from ec2ddp.console import Console
from ec2ddp.errors import DamagedError, Ec2ddpError, NoClusterError, TryLaterError
from ec2ddp.model.cluster import BASTION, Cluster, node_name
from ec2ddp.model.units import count, format_duration
from ec2ddp.remote.session import Session
from ec2ddp.runs.pushing import restore_new_nodes

MAX_REPLACEMENTS = 30
# With no capacity for this long, other zones are tried, and after that long the survivors are let go.
MOVE_AFTER_S, RELEASE_AFTER_S = 30, 180
# A node that is launched later than this before the deadline would get nothing done.
LAST_LAUNCH_S = 120


@dataclass(frozen=True)
class Ec2Replacer:
    """Replaces nodes. Each try starts from what AWS lists, so a cut one is completed."""

    aws: Aws
    label: Label
    key_pair_id: str
    console: Console
    lock: Callable[[], AbstractContextManager[object]]
    connect: Callable[[Cluster], Session]
    remember: Callable[[Cluster], None]
    # For the supervisor: see `Launch`.
    door: str | None = None
    inner_key: str | None = None
    # The markets to try in turn, of those that the record allows. By default all, the cheapest first.
    markets: Sequence[str] = ()

    @explained()
    def replace(self, doomed: Collection[str], waited_s: float) -> Replaced:
        with self.lock():
            inventory, record = self._existing()
            if is_first := bool(record.wait_until):
                record = once_begun(record, inventory.instances)
            bastions = [instance for instance in inventory.alive if instance.host.name == BASTION]
            kept, old = sorted_out(inventory.alive, doomed, record.nodes)
            require_replaceable(record, inventory, [*bastions, *kept])
            with contextlib.closing(self._retiring(record, bastions, old)) as retiring:
                if len(kept) < record.nodes:
                    kept = self._complete(inventory, record, bastions, kept, retiring, waited_s)
                if is_first:
                    keys.write_begun(self.aws, self.key_pair_id, record)
                return self._set_up(inventory, record, [*bastions, *kept], retiring)

    @explained()
    def try_launch(self) -> None:
        """Ask AWS whether a node could be launched, without launching one."""
        inventory, record = self._existing()
        reserved = record.capacity_reservation and catalog.get_reservation(
            self.aws, record.capacity_reservation
        )
        launch = Launch(
            record, catalog.get_image(self.aws, record.ami), [0], reserved, self.door, self.inner_key
        )
        groups = [inventory.group(self.label.resource_name)["GroupId"]]
        request = instances.run_request(self.label, launch, groups, os.urandom(16).hex())
        with tolerating("DryRunOperation"):
            eventually(lambda: self.aws.ec2.run_instances(**request, DryRun=True))
        if record.wait_until:
            keys.write_begun(self.aws, self.key_pair_id, record, dry_run=True)

    def _existing(self) -> tuple[Inventory, Record]:
        inventory = take_inventory(self.aws, self.label)
        if inventory.key_pair_id != self.key_pair_id:
            raise NoClusterError(
                f"Cluster {self.label.name!r} has been removed. `ec2ddp up` makes a new one."
            )
        if not (record := inventory.record):
            raise DamagedError(NO_RECORD)
        return inventory, record

    def _retiring(self, record: Record, bastions: list[Instance], old: list[Instance]) -> RetiringNodes:
        cluster = as_cluster(self.label, self.aws.region, record, [*bastions, *old])
        return RetiringNodes(self.aws, self.connect(cluster), old, self.console)

    def _complete(
        self,
        inventory: Inventory,
        record: Record,
        bastions: list[Instance],
        kept: list[Instance],
        retiring: RetiringNodes,
        waited_s: float,
    ) -> list[Instance]:
        """Launch the missing nodes in the survivors' zone, or else all nodes anew in another."""
        if record.replacements >= MAX_REPLACEMENTS:
            raise Ec2ddpError(
                f"Nodes have been replaced {MAX_REPLACEMENTS} times. `ec2ddp resume` allows as many more."
            )
        home = kept[0].subnet if kept else record.subnet
        retiring.look()
        # With no node to stay beside, spot in another zone comes before on-demand in this one.
        is_free = not kept and len(self._markets(record)) > 1
        try:
            subnets = [home, *(self._other_subnets(record, home) if is_free else [])]
            return [*kept, *self._launch(inventory, record, kept, retiring, subnets)]
        except TryLaterError:
            retiring.retire()  # They only bill, and count against the quota.
            survivors = self._retiring(record, bastions, kept)
            with contextlib.closing(survivors):
                if is_free or (kept and (waited_s < MOVE_AFTER_S or not survivors.look().are_idle)):
                    raise
                with contextlib.suppress(TryLaterError):
                    moved = self._launch(inventory, record, [], survivors, self._other_subnets(record, home))
                    self.console.say("The nodes have moved to another zone, with no placement group")
                    retiring.adopt(survivors)
                    return moved
                if kept and waited_s >= RELEASE_AFTER_S:
                    self.console.say(
                        "Letting the other nodes go, so that they do not bill while there is no capacity"
                    )
                    survivors.release(can_stop=not record.spot)
                    self._bank()
            raise

    def _markets(self, record: Record) -> Sequence[str]:
        if record.replacements >= MAX_REPLACEMENTS - 2:  # Spot nodes would soon need another.
            return record.markets[::-1]
        return [market for market in self.markets if market in record.markets] or record.markets

    def _other_subnets(self, record: Record, home: str) -> list[str]:
        if record.chosen_subnet or record.capacity_reservation:
            return []
        usable = network.usable_subnets(self.aws, None, record.private)
        return [subnet.id for subnet in usable if subnet.id != home]

    def _launch(
        self,
        inventory: Inventory,
        record: Record,
        kept: list[Instance],
        retiring: RetiringNodes,
        subnets: Sequence[str],
        overlap_s: float | None = None,
    ) -> list[Instance]:
        """Launch all nodes but the `kept`. With `overlap_s`, even busy old ones stay for so long."""
        names, staying = {i.host.name for i in kept}, [str(i.host.instance_type) for i in kept]
        ranks = [rank for rank in range(record.nodes) if node_name(rank) not in names]
        image, tried = catalog.get_image(self.aws, record.ami), []
        reserved = record.capacity_reservation and catalog.get_reservation(
            self.aws, record.capacity_reservation
        )
        if starts := catalog.block_start(reserved):
            raise TryLaterError(f"The Capacity Block starts in {format_duration(starts - time.time())}.")
        group = inventory.group(self.label.resource_name)["GroupId"]
        kinds = [record.instance_type, *(spare.instance_type for spare in record.spares)]
        for market, subnet, kind in itertools.product(self._markets(record), subnets, kinds):
            types, title = [*staying, *[kind] * len(ranks)], instances.titled(record, kind, market)
            can_overlap = is_within_budget(
                record, inventory.instances, types, retiring.types, overlap_s or OVERLAP_S
            )
            if not (can_overlap if overlap_s else is_within_budget(record, inventory.instances, types, [])):
                tried.append(f"{title}: over the budget")
                continue
            if not (overlap_s or (can_overlap and retiring.may_overlap)):
                retiring.retire()
            if not overlap_s:  # A try for spot comes every minute.
                self.console.say(f"Launching {len(ranks)} x {title} in {subnet}")
            # A placement group lies in one zone, from its first instance on.
            is_grouped = subnet == record.subnet or bool(inventory.record and inventory.record.wait_until)
            there = replace(record, subnet=subnet, placement_group=record.placement_group and is_grouped)
            launch = Launch(there.as_type(kind), image, ranks, reserved, self.door, self.inner_key, market)
            try:
                launched = instances.run(self.aws, self.label, launch, [group], self.key_pair_id)
            except (NoRoomError, OverQuotaError) as error:
                tried.append(f"{title}: {error if isinstance(error, NoRoomError) else 'no quota'}")
                continue
            retiring.note_successors(launched, overlap_s or OVERLAP_S)
            counted = replace(there, replacements=record.replacements + 1)
            metered = meter.metered(counted, [*inventory.instances, *launched], time.time())
            keys.write_record(self.aws, self.key_pair_id, metered, record)
            return launched
        raise TryLaterError(
            f"No capacity for {count(len(ranks), 'node')} ({'; '.join(dict.fromkeys(tried))})."
        )

    def _set_up(
        self, inventory: Inventory, record: Record, members: list[Instance], retiring: RetiringNodes
    ) -> Replaced:
        aws, ids = self.aws, [instance.id for instance in members]
        door = BASTION if members[0].host.name == BASTION else node_name(0)
        door_group = inventory.group(network.door_group_name(self.label))
        instances.wait_for_door(aws, ids, door, door_group["GroupId"], self.console, record.cards)
        running = instances.wait_for_state(aws, ids, "running", self.console)
        if record.lacks_address:
            tags = record.user_tags | ({DOOR_TAG: self.door} if self.door else {})
            try:
                running = addresses.give_addresses(aws, self.label, tags, running, self.console)
            except addresses.NoAddressError:
                if not retiring.types:
                    raise
                retiring.retire()
                raise TryLaterError("The new nodes need the old ones' Elastic IPs.") from None
        cluster = as_cluster(self.label, aws.region, record, running)
        with self.connect(cluster) as session:
            logins.wait_for_ssh(session, aws, self.console)
            ready = time.time()
            logins.connect_hosts(session, guests.listed(door_group), self.inner_key)
            restore_new_nodes(session, self.console, retiring.with_data)
        retiring.retire(is_replaced=True)
        cluster = self._bank(running)
        self.remember(cluster)
        return Replaced(cluster, ready)

    def _bank(self, members: Sequence[Instance] = ()) -> Cluster:
        """Record what the instances have cost, for AWS soon stops listing one that has ended."""
        inventory, before = self._existing()
        record = replace(
            meter.metered(before, inventory.instances, time.time()), launches=before.launches + 1
        )
        if nodes := [instance for instance in members if instance.host.name != BASTION]:
            placement_group = record.placement_group and nodes[0].subnet == record.subnet
            record = replace(record, subnet=nodes[0].subnet, placement_group=placement_group)
        keys.write_record(self.aws, self.key_pair_id, record, before)
        return as_cluster(self.label, self.aws.region, record, members)


def sorted_out(
    alive: Sequence[Instance], doomed: Collection[str], size: int
) -> tuple[list[Instance], list[Instance]]:
    """The nodes to keep, and the others. During a move, the newest says which zone is the cluster's."""
    names = set(map(node_name, range(size)))
    nodes = sorted((i for i in alive if i.host.name in names), key=lambda instance: instance.launched)
    fit = [instance for instance in nodes if instance.id not in doomed]
    kept = list({i.host.name: i for i in fit if i.subnet == fit[-1].subnet}.values())
    return kept, [instance for instance in nodes if instance not in kept]


def require_replaceable(record: Record, inventory: Inventory, staying: Sequence[Instance]) -> None:
    names = {instance.host.name for instance in staying}
    is_complete = len(names) == record.nodes + bool(record.bastion_type)
    obstacles = {
        "is at its deadline": record.deadline
        and record.deadline <= time.time() + (0 if is_complete else LAST_LAUNCH_S),
        "has been stopped": any(i.host.state in ("stopping", "stopped") for i in inventory.alive),
        "has lost its bastion": record.bastion_type and BASTION not in names,
        "is being removed": len(inventory.groups) < 2,
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise Ec2ddpError(f"The cluster {obstacle}, so no node was replaced. `ec2ddp resume` brings it back.")
