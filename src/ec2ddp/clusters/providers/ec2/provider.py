"""One named cluster on EC2, as the workflows see it."""

import contextlib
import functools
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ec2ddp import state
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.ec2 import (
    catalog,
    guards,
    guests,
    instances,
    keys,
    logins,
    meter,
    network,
    origin,
    pricing,
    search,
    start_bastion,
    teardown,
)
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.clusters.providers.ec2.inventory import Inventory, take_inventory
from ec2ddp.clusters.providers.ec2.limits import describe_limits, extended
from ec2ddp.clusters.providers.ec2.listing import as_cluster, in_region
from ec2ddp.clusters.providers.ec2.record import NO_RECORD, Label, Record
from ec2ddp.clusters.providers.ec2.replacing import Ec2Replacer
from ec2ddp.clusters.providers.protocol import Change, Replacer
from ec2ddp.console import Console, for_clean_up
from ec2ddp.core import parallel
from ec2ddp.core.files.documents import write_text
from ec2ddp.errors import DamagedError, Ec2ddpError, NoClusterError, SettingError, UsageError
from ec2ddp.model import cost, presets
from ec2ddp.model.cluster import BASTION, Cluster
from ec2ddp.model.guests import Guest
from ec2ddp.remote import keys as local_keys
from ec2ddp.remote.session import Session
from ec2ddp.settings.cluster import ClusterSpec, Target


class Ec2Provider:
    def __init__(
        self, target: Target, console: Console, preset: str | None = None, patient: bool = True
    ) -> None:
        self._target, self._console = target, console
        # Later commands find a cluster without being told its region and profile again.
        self._origin, self._damage = origin.recall(target.name)
        self._key_pair_id: str | None = None
        fixed_region = presets.preset(preset).region
        if fixed_region and fixed_region not in (target.regions or [fixed_region]):
            raise SettingError("region", f"the {preset} preset is in {fixed_region}. Drop one of the two.")
        self._regions = [fixed_region] if fixed_region else target.regions
        is_known = not self._regions or self._origin.region in self._regions
        region = self._origin.region if is_known else self._regions[0]
        if self._damage and not region:
            raise self._damage
        self.aws = Aws(region, target.profile or self._origin.profile, patient=patient)
        if self._regions[1:] and not is_known:
            with explained():
                label = self._label
                self.aws = search.locate(self._places(), label)
        self._is_guest = local_keys.guest_key(target.name).exists()
        # A guest's `down` only forgets the cluster, unless it names the owner.
        self.removes_disks = not self._is_guest or bool(target.owner)

    def _places(self) -> list[Aws]:
        return [self.aws, *(self.aws.in_region(one) for one in self._regions if one != self.aws.region)]

    @functools.cached_property
    def _label(self) -> Label:
        loading = parallel.background(lambda: self.aws.ec2)  # Loading EC2's model takes as long as a call.
        account, caller = self.aws.caller
        # A teammate with a copy of the state folder means the cluster that the copy belongs to.
        is_here = self._origin.account in (None, account) and self._origin.region == self.aws.region
        owner = self._target.owner or (is_here and self._origin.owner) or caller
        loading.result()
        return Label(self._target.name, owner)

    @property
    def owns_state(self) -> bool:
        """Whether this machine's keys and cache for the name belong to this cluster."""
        is_whole = state.origin_file(self._target.name).exists() and not self._damage
        return is_whole and not origin.elsewhere(self.aws, self._label)

    def _inventory(self) -> Inventory:
        inventory = take_inventory(self.aws, self._label)
        self._key_pair_id = self._key_pair_id or inventory.key_pair_id
        if self._damage and not (inventory.key_pairs or inventory.alive):
            raise self._damage  # The cluster may be billing somewhere else.
        with contextlib.suppress(DamagedError):
            if self._damage and any(keys.is_ours(self._label, pair) for pair in inventory.key_pairs):
                origin.save(self.aws, self._label)
                self._damage = None
        return inventory

    @explained()
    def find(self) -> Cluster | None:
        return self._cluster(self._inventory())

    def _cluster(self, inventory: Inventory) -> Cluster | None:
        if not (inventory.alive or inventory.key_pairs or inventory.groups):
            if where := origin.elsewhere(self.aws, self._label):
                self._console.warn(f"this machine's cluster {self._label.name!r} is in {where}.")
            elif self._is_guest:
                state.forget(self._target.name)
            return None
        cluster = as_cluster(self._label, self.aws.region, inventory.record, inventory.instances)
        if inventory.key_pairs:
            cluster = replace(cluster, created=inventory.key_pairs[0]["CreateTime"].timestamp())
        if self._target.owner and not self.owns_state:
            self._join(inventory)
        if self.owns_state:
            cluster_file.save(cluster)
        return cluster

    def _door(self, inventory: Inventory) -> Any:
        return inventory.group(network.door_group_name(self._label))

    def _join(self, inventory: Inventory) -> None:
        """Become a guest, if the cluster is shared with one of this user's keys."""
        from ec2ddp.remote.over_fabric import keys_in_agent

        name, shared = self._target.name, guests.listed(self._door(inventory))
        own = {*local_keys.own_key_files(), *keys_in_agent()} if shared else set()
        if not (guest := next((one for one in shared if one.key in own), None)):
            return
        if state.cluster_folder(name).exists():
            raise UsageError(
                f"This machine has a cluster {name!r} of its own. For this one, set another EC2DDP_HOME."
            )
        write_text(local_keys.guest_key(name), guest.key + "\n")
        origin.save(self.aws, self._label)
        self._is_guest = True

    def _as_guest(self, inventory: Inventory) -> Guest:
        key = local_keys.guest_key(self._target.name).read_text().strip()
        if guest := next((one for one in guests.listed(self._door(inventory)) if one.key == key), None):
            return guest
        state.forget(self._target.name)
        raise NoClusterError(f"{self._label.owner} no longer shares cluster {self._label.name!r} with you.")

    def _require_owner(self) -> None:
        if self._is_guest:
            raise UsageError(
                f"Cluster {self._label.name!r} is {self._label.owner}'s, who alone can do that. "
                "Choose another --name, or forget that cluster here with `ec2ddp down`."
            )

    @explained()
    def admit(self) -> Cluster | None:
        inventory = self._inventory()
        cluster, record, door = self._cluster(inventory), inventory.record, self._door(inventory)
        if not (cluster and record and door and self.owns_state):
            return cluster
        mark = guests.rule_mark(self._as_guest(inventory)) if self._is_guest else network.OWN_RULE
        if cluster.running and not (record.ssh_cidr or record.private):
            try:
                cidr = network.caller_cidr(self._label.name)
            except Ec2ddpError as error:
                self._console.warn(str(error))
                return cluster
            if stale := network.admit(self.aws, door, [cidr], mark):
                self._console.say(f"Your address has changed: SSH is now open to {cidr}, not {stale[0]}")
        return cluster

    @explained()
    def guests(self) -> list[Guest]:
        return guests.listed(self._door(self._existing()[0]))

    @explained()
    def share(self, session: Session, guest: Guest, cidr: str | None) -> None:
        self._require_owner()
        session.refresh()
        inventory, record = self._existing()
        keys.require_ours(self._label, inventory.key_pairs[0])
        door = self._door(inventory)
        guests.add(self.aws, door, guest)
        if cidr:
            network.admit(self.aws, door, [cidr], guests.rule_mark(guest))
        elif record.ssh_cidr:
            self._console.warn(f"SSH stays open to {record.ssh_cidr} alone. --from CIDR lets your guest in.")
        logins.tell_guests(session, [*(one for one in guests.listed(door) if one.key != guest.key), guest])

    @explained()
    def unshare(self, session: Session, guest: Guest) -> None:
        """Shut a guest out. The tag goes last, so one whom some host lets in stays listed."""
        self._require_owner()
        session.refresh()
        door = self._door(self._existing()[0])
        logins.tell_guests(session, [one for one in guests.listed(door) if one != guest])
        network.admit(self.aws, door, [], guests.rule_mark(guest))
        guests.remove(self.aws, door, guest)

    @explained()
    def propose(self, spec: ClusterSpec) -> Change:
        self._require_owner()
        if where := origin.elsewhere(self.aws, self._label):
            raise UsageError(
                f"This machine already has a cluster {self._label.name!r}, in {where}. "
                "Choose another --name, or run `ec2ddp down` on that one first."
            )
        looking = parallel.background(self._inventory)
        searching = search.Search(self._places(), self._label, spec, self._console)
        for key_pair in looking.result().key_pairs:
            keys.require_ours(self._label, key_pair)
        return searching.change(looking.result(), self.admit)

    @explained()
    def replacer(self) -> Replacer:
        self._require_owner()
        keys.require_ours(self._label, self._existing()[0].key_pairs[0])
        lock = functools.partial(cluster_file.changing, self._label.name)
        return Ec2Replacer(
            self.aws, self._label, str(self._key_pair_id), self._console, lock, Session, cluster_file.save
        )

    @explained()
    def whereabouts(self) -> str:
        others = {c.owner for c in in_region(self.aws, self.aws.region) if c.name == self._label.name}
        hint = "".join(
            f" Owner {owner} has one, which --owner {owner} selects." for owner in sorted(map(str, others))
        )
        return f" of {self._label.owner} in {', '.join(self._regions) or self.aws.region}.{hint}"

    @explained()
    def leftovers(self) -> list[str]:
        return teardown.leftovers(self.aws, self._label) if self.removes_disks else []

    @explained()
    def remove(self) -> None:
        if self.removes_disks:
            teardown.remove(self.aws, self._label, for_clean_up(self._console))
        if self.owns_state:
            state.forget(self._target.name)

    def woken(self, session: Session) -> AbstractContextManager[None]:
        return start_bastion.woken(self.aws, *self._existing(), session, self._console)

    @explained()
    def pause(self) -> str:
        inventory, record = self._existing()
        running = [i for i in inventory.alive if i.host.state in ("pending", "running")]
        instances.stop(self.aws, [i.id for i in running if not record.spot or i.host.name == BASTION])
        spot = (
            " Spot nodes cannot stop: they run until the idle limit or the deadline." if record.spot else ""
        )
        return f"the machines are stopped, with their disks.{spot} Run `ec2ddp up`, `fetch`, `down`"

    @explained()
    def extend(self, session: Session, seconds: int, budget: float | None) -> None:
        session.refresh()
        # Every host must be within reach before the record promises anything.
        session.open().each(session.cluster.running, session.agent)
        inventory, before = self._existing()
        current = before
        if before.block_ends:  # The block may have been extended.
            reserved = catalog.get_reservation(self.aws, str(before.capacity_reservation))
            current = replace(before, block_ends=catalog.block_end(reserved))
        record, key_pair_id = extended(current, inventory.instances, seconds, budget), str(self._key_pair_id)
        for line in describe_limits(record, time.time()):
            self._console.say(line)
        self._console.confirm("Extend it?")
        earlier = session.cluster
        try:
            keys.write_record(self.aws, key_pair_id, record)
            session.cluster = as_cluster(self._label, self.aws.region, record, inventory.instances)
            guards.tell_limits(session, session.cluster.running)
        except BaseException:
            session.close()
            session.cluster = earlier
            keys.write_record(self.aws, key_pair_id, before)
            guards.retell_limits(self.admit)
            raise

    @explained()
    def cost_lines(self, cluster: Cluster) -> list[cost.Line]:
        record = self._existing()[1]
        if record.spot:
            zones = [
                subnet.zone for subnet in network.usable_subnets(self.aws, record.subnet, record.private)
            ]
            record = replace(
                record, node_price=pricing.spot(self.aws, record.instance_type, zones) or record.node_price
            )
        return meter.lines(record, cluster.hosts)

    @explained()
    def _existing(self) -> tuple[Inventory, Record]:
        """The cluster that this provider first saw, and not a later one of the same name."""
        inventory = self._inventory()
        if inventory.key_pair_id not in (None, self._key_pair_id) or not (
            inventory.key_pairs or inventory.alive
        ):
            raise NoClusterError(
                f"Cluster {self._label.name!r} has been removed. `ec2ddp up` makes a new one."
            )
        if not (record := inventory.record):
            raise DamagedError(NO_RECORD)
        return inventory, record
