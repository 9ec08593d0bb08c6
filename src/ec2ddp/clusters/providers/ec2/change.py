"""Carrying a proposal out, and undoing it when that fails."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ec2ddp import state
from ec2ddp.clusters.providers import cluster_file
from ec2ddp.clusters.providers.ec2 import (
    addresses,
    equip_bastion,
    guards,
    guests,
    instances,
    keys,
    logins,
    meter,
    network,
    origin,
    teardown,
)
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.clusters.providers.ec2.instances import Launch, NoRoomError, OverQuotaError, titled
from ec2ddp.clusters.providers.ec2.inventory import Instance, find_instances, find_key_pairs
from ec2ddp.clusters.providers.ec2.limits import with_deadline
from ec2ddp.clusters.providers.ec2.listing import as_cluster
from ec2ddp.clusters.providers.ec2.proposal import Proposal
from ec2ddp.clusters.providers.ec2.record import Label, Record
from ec2ddp.clusters.providers.protocol import OnDoor
from ec2ddp.console import Console, for_clean_up
from ec2ddp.errors import Ec2ddpError, NoCapacityError
from ec2ddp.model.cluster import BASTION, Cluster, node_name
from ec2ddp.model.units import count, format_time
from ec2ddp.node.agent.limits import last_power_off
from ec2ddp.node.runner.uploader import copy_again
from ec2ddp.remote.session import Session
from ec2ddp.runs import queueing
from ec2ddp.runs.pushing import restore_new_nodes
from ec2ddp.runs.storing import equip, store_at


class Ec2Change:
    def __init__(
        self, aws: Aws, label: Label, proposal: Proposal, markets: Sequence[str], console: Console
    ) -> None:
        self._markets = markets
        self._aws, self._label, self._proposal, self._console = aws, label, proposal, console
        self._before = proposal.inventory.record
        self._record = proposal.options[0].record
        self._key_pair_id = proposal.inventory.key_pair_id
        self._written = self._before
        self._launched: list[Instance] = []

    def apply(self, on_door: OnDoor, admit: Callable[[], Cluster | None]) -> Cluster:
        p, deadline = self._proposal, self._record.deadline
        origin.save(self._aws, self._label)
        try:
            if (
                self._before
                and p.inventory.alive
                and deadline
                and deadline < (self._before.deadline or math.inf)
            ):
                guards.retell_limits(admit, deadline)  # First, so that a budget holds even after a kill.
            with explained():
                running = self._make(on_door)
            return self._settle(running)
        except BaseException as error:
            try:
                self._undo(error)
            finally:
                if p.inventory.alive and p.changes_anything:
                    guards.retell_limits(admit)
            raise

    def _settle(self, running: list[Instance]) -> Cluster:
        p = self._proposal
        with Session(self._remember(running)) as session:
            logins.wait_for_ssh(session, self._aws, self._console)
            if p.to_start:
                restarted = [session.cluster.host(instance.host.name) for instance in p.to_start]
                self._correct_spending({host.name: session.call(host, last_power_off) for host in restarted})
                session.cluster = self._remember(running)
                guards.tell_limits(session, session.cluster.hosts)
            logins.connect_hosts(
                session, guests.listed(p.inventory.group(network.door_group_name(self._label)))
            )
            if session.cluster.store:  # Now, while an image that cannot use it can still be undone.
                equip(
                    session,
                    store_at(session),
                    [] if self._record.wait_until else session.cluster.nodes,
                    self._console,
                )
            if self._record.unattended:
                equip_bastion.equip_door(session, self._aws, str(self._key_pair_id), self._console)
            if p.inventory.alive:
                restore_new_nodes(session, self._console)
                if p.bastion_image:
                    session.each(session.cluster.nodes, lambda node: session.call(node, copy_again))
                    queueing.take_back(session, self._console)
        return session.cluster

    def _remember(self, running: list[Instance]) -> Cluster:
        cluster_file.save(cluster := as_cluster(self._label, self._aws.region, self._record, running))
        return cluster

    def _make(self, on_door: OnDoor) -> list[Instance]:
        aws, p = self._aws, self._proposal
        if not self._key_pair_id:
            self._key_pair_id, self._written = keys.claim(aws, self._label, self._record), self._record
        elif p.changes_anything:
            self._write(self._record)
        groups = self._ensure_groups()
        if refused := teardown.terminate(aws, [instance.id for instance in p.to_remove]):
            raise Ec2ddpError("\n".join(f"{name}: {why}" for name, why in refused.items()))
        if p.to_remove and self._record.lacks_address:
            addresses.release_those_of(aws, self._label, p.to_remove)
        if p.to_start:  # First, so that the store on a bastion can be fetched even if no node is to be had.
            self._console.say(f"Starting {count(len(p.to_start), 'host')}")
            instances.start(aws, [instance.id for instance in p.to_start], self._console)
        if p.missing_ranks:
            self._launch_nodes(groups)
        elif p.bastion_image:
            if self._record.wait_until and self._record.placement_group:  # The supervisor may not make one.
                network.ensure_placement_group(aws, self._label, self._record.user_tags)
            self._launch_bastion(groups)
        kept = [instance for instance in p.inventory.alive if instance not in p.to_remove]
        found = self._wait_for_hosts(
            {instance.id for instance in [*kept, *self._launched]}, groups[1], on_door
        )
        if p.changes_hosts:
            counted = replace(
                self._record, metered_nodes=0, metered_bastions=0, launches=self._record.launches + 1
            )
            self._write(meter.metered(counted, found, time.time()))
        if self._record.unattended:
            equip_bastion.tag_for_door(
                aws, self._label, self._record, found, [str(self._key_pair_id), *groups]
            )
        return found

    def _wait_for_hosts(self, ids: set[str], door_group: str, on_door: OnDoor) -> list[Instance]:
        aws, door_name = self._aws, BASTION if self._record.bastion_type else node_name(0)
        found = instances.wait_for_door(aws, ids, door_name, door_group, self._console, self._record.cards)
        if self._record.lacks_address:
            found = instances.wait_for_state(aws, ids, "running", self._console)
            found = addresses.give_addresses(aws, self._label, self._record.user_tags, found, self._console)
        cluster = as_cluster(self._label, aws.region, self._record, found)
        on_door(cluster)
        if cluster.state == "running":
            return found
        return instances.wait_for_state(aws, ids, "running", self._console)

    @explained()
    def _correct_spending(self, stopped_at: Mapping[str, float | None]) -> None:
        """Take the restarted hosts' own word for when they had stopped."""
        assert self._before
        seen, then = self._proposal.inventory.instances, self._proposal.options[0].record.metered_at
        assumed, true = (
            meter.spent(self._before, known, then)
            for known in (seen, meter.with_stop_times(seen, stopped_at))
        )
        if assumed is not None and true is not None and self._record.spent is not None:
            self._write(replace(self._record, spent=self._record.spent - max(0, assumed - true)))
            self._write(with_deadline(self._record, self._record.metered_at))

    def _write(self, record: Record) -> None:
        self._record = record
        if record != self._written:
            keys.write_record(self._aws, str(self._key_pair_id), record)
            self._written = record

    def _ensure_groups(self) -> list[str]:
        aws, label, p = self._aws, self._label, self._proposal

        def ensure(name: str) -> str:
            group = network.ensure_group(
                aws, label, name, p.options[0].subnets[0].vpc, self._record.user_tags, p.inventory.group(name)
            )
            if name == label.resource_name:
                network.open_within(aws, group, self._record.efa)
            else:
                network.admit(aws, group, p.ssh_cidrs)
            return str(group["GroupId"])

        # One after the other: a call still under way could outlast the clean-up after Ctrl-C.
        return [ensure(label.resource_name), ensure(network.door_group_name(label))]

    def _launch_nodes(self, groups: list[str]) -> None:
        """Try each type in each zone, market by market, until one takes all of the nodes."""
        p, tried = self._proposal, []
        # A command that was killed may have launched where the record says, so that place comes first.
        last = (self._before.instance_type, self._before.subnet) if self._before else None
        places = [(option, subnet) for option in p.options for subnet in option.subnets]
        places.sort(key=lambda place: (place[0].record.instance_type, place[1].id) != last)
        over_quota: dict[str, OverQuotaError] = {}
        has_group = False
        for market, (option, subnet) in itertools.product(self._markets, places):
            name = titled(option.record, option.record.instance_type, market)
            if name in over_quota:
                continue
            self._write(replace(option.record, subnet=subnet.id))
            if self._record.placement_group and not has_group:
                network.ensure_placement_group(self._aws, self._label, self._record.user_tags)
                has_group = True
            self._console.say(f"Launching {len(p.missing_ranks)} x {name} in {subnet.zone}")
            try:
                assert option.image
                self._run(
                    Launch(self._record, option.image, p.missing_ranks, p.reservation, market=market),
                    groups[:1],
                )
            except OverQuotaError as error:
                over_quota[name] = error
            except NoRoomError as error:
                tried.append(f"  {name} in {subnet.zone}: {error}")
            else:
                return self._launch_bastion(groups) if p.bastion_image else None
        if not tried:
            raise next(iter(over_quota.values()))
        lines = [f"No capacity for {count(len(p.missing_ranks), 'node')} in one zone:", *tried]
        raise NoCapacityError("\n".join([*lines, *map(str, over_quota.values())]))

    def _launch_bastion(self, groups: list[str]) -> None:
        assert self._proposal.bastion_image
        try:
            self._run(Launch(self._record, self._proposal.bastion_image, None), groups)
        except NoRoomError as error:
            raise Ec2ddpError(
                f"The bastion, a {self._record.bastion_type}, cannot start in the nodes' zone: {error}. "
                "Choose another --bastion-type, or --no-bastion."
            ) from None

    def _run(self, launch: Launch, groups: list[str]) -> None:
        self._launched += instances.run(self._aws, self._label, launch, groups, str(self._key_pair_id))

    def _undo(self, cause: BaseException) -> None:
        self._console = for_clean_up(self._console)
        try:
            with explained():
                if self._proposal.inventory.is_established:
                    self._undo_additions()
                else:
                    self._undo_everything()
        except Ec2ddpError as error:
            deadline = self._record.deadline
            limit = f" Machines stop by themselves at {format_time(deadline)}." if deadline else ""
            raise Ec2ddpError(
                f"{str(cause) or 'Interrupted.'}\nCleaning up failed too: {error}\n"
                f"Run `ec2ddp down --name {self._label.name}` to remove what is left.{limit}"
            ) from None

    def _undo_everything(self) -> None:
        # Another machine may have claimed the name first, and then the cluster is not ours to remove.
        pairs = [] if self._key_pair_id else find_key_pairs(self._aws, self._label)
        if self._key_pair_id or any(keys.is_ours(self._label, pair) for pair in pairs):
            self._console.say("Removing what was created")
            teardown.remove(
                self._aws, self._label, self._console, [instance.id for instance in self._launched]
            )
        state.forget(self._label.name)

    def _undo_additions(self) -> None:
        """Undo what this change has added or started. What was there before stays, with its disks."""
        if not (p := self._proposal).changes_anything:
            return
        self._console.say("Undoing what was changed")
        found = find_instances(self._aws, self._label)
        added = {i.id for i in [*self._launched, *found] if i.alive} - {i.id for i in p.inventory.alive}
        teardown.terminate(self._aws, added)
        if self._record.lacks_address:
            addresses.release_those_of(self._aws, self._label, [i for i in found if i.id in added])
        restarted = {instance.id for instance in p.to_start}
        if self._record.spot and restarted:
            self._console.say(
                "The bastion stays up for 15 minutes or more, so `ec2ddp fetch` can read the store on it"
            )
            restarted.clear()
        instances.stop(
            self._aws, [i.id for i in found if i.id in restarted and i.host.state in ("pending", "running")]
        )
        assert self._before
        banked = meter.metered(self._record, found, time.time())
        kept = (
            "nodes",
            "ttl_s",
            "idle_s",
            "budget",
            "expires",
            "deadline",
            "when_done",
            "fallback",
            "wait_until",
        )
        earlier = {name: getattr(self._before, name) for name in kept}
        self._write(replace(banked, **earlier, launches=self._record.launches + 1))
        cluster_file.cluster_file(self._label.name).unlink(missing_ok=True)
