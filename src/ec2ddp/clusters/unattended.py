"""The supervisor of an unattended cluster. It runs on the bastion, with that host's role."""

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from ec2ddp.clusters import recovery
from ec2ddp.clusters.providers.ec2 import addresses, instances, keys, meter, teardown
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.clusters.providers.ec2.equip_bastion import BASTION_CONFIG, HOME
from ec2ddp.clusters.providers.ec2.inventory import find_instances, take_inventory
from ec2ddp.clusters.providers.ec2.record import Label
from ec2ddp.clusters.providers.ec2.switching import Ec2Switcher
from ec2ddp.console import Console
from ec2ddp.core import parallel
from ec2ddp.core.files import locks
from ec2ddp.core.paths import Root
from ec2ddp.errors import Ec2ddpError, TryLaterError
from ec2ddp.model.cluster import BASTION, Cluster
from ec2ddp.node.supervisor import main as supervisor
from ec2ddp.node.supervisor.config import SUPERVISOR_CONFIG, QueuePaths
from ec2ddp.node.supervisor.replacement import Replenish, Switch, Switched
from ec2ddp.remote.session import Session
from ec2ddp.remote.transports import FromBastion
from ec2ddp.runs.storing import equip

TURN_WAIT_S = 5


@dataclass(frozen=True)
class _Relay(Console):
    to: Callable[[str], None] = print

    def say(self, message: str) -> None:
        self.to(message)

    def warn(self, message: str) -> None:
        self.to(f"warning: {message}")


class BastionCloud:
    def __init__(self, root: Root) -> None:
        config = BASTION_CONFIG.read(f"{HOME}/commission.json")
        assert config
        self._config, self._paths = config, QueuePaths(root)
        os.environ |= {
            "EC2DDP_HOME": os.path.abspath(HOME),
            "EC2DDP_METADATA_URL": config.metadata_url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": config.metadata_url,
            "AWS_METADATA_SERVICE_NUM_ATTEMPTS": "5",
            **({"AWS_ENDPOINT_URL": config.endpoint} if config.endpoint else {}),
        }
        self._aws, self._label = Aws(config.region, None), Label(config.name, config.owner)
        parallel.background(self.alive)  # Loads EC2's model now, while nobody waits for it.

    @explained()
    def alive(self) -> list[str]:
        return [instance.id for instance in find_instances(self._aws, self._label) if instance.alive]

    def replace(self, order: Replenish, say: Callable[[str], None], unwanted: threading.Event) -> float:
        console = _Relay(yes=True, to=say)

        def tell(cluster: Cluster) -> None:
            config = SUPERVISOR_CONFIG.read(self._paths.config)
            assert config
            with _connect(cluster) as session:
                equip(session, config.roster.store, cluster.nodes, console)
                roster = session.node_client(config.roster.store).roster
            SUPERVISOR_CONFIG.write(
                self._paths.config, dataclasses.replace(config, roster=roster, wait_until=None)
            )

        replacer = dataclasses.replace(self.replacer(console, tell), markets=order.markets)
        return recovery.recover(replacer, order.doomed, order.patience_s, say, unwanted).ready

    def switch(self, order: Switch, doomed: list[str], say: Callable[[str], None]) -> Switched:
        return self.replacer(_Relay(yes=True, to=say), print).switch(order, doomed)

    def replacer(self, console: Console, tell: Callable[[Cluster], None]) -> Ec2Switcher:
        config = self._config
        own = (config.door, config.inner_key)
        return Ec2Switcher(
            self._aws, self._label, config.key_pair_id, console, self._turn, _connect, tell, *own
        )

    @explained()
    def wind_up(self, how: str) -> None:
        """End the nodes, settle the meter and end this host, through AWS so that it has the times."""
        aws = self._aws
        with self._turn():
            inventory = take_inventory(aws, self._label)
            if not (record := inventory.record):
                raise Ec2ddpError("The cluster's record is gone.")
            nodes = [instance.id for instance in inventory.alive if instance.host.name != BASTION]
            door = [instance.id for instance in inventory.alive if instance.host.name == BASTION]
            teardown.terminate(aws, nodes) if how == "down" or record.spot else instances.stop(aws, nodes)
            if record.lacks_address and (how == "down" or record.spot):
                addresses.release_those_of(
                    aws, self._label, [one for one in inventory.alive if one.id in nodes]
                )
            banked = meter.metered(record, find_instances(aws, self._label), time.time())
            # The bastion is counted as ended too, or its bill would seem to run on once AWS has forgotten it.
            keys.write_record(
                aws, self._config.key_pair_id, dataclasses.replace(banked, metered_bastions=0), record
            )
            teardown.terminate(aws, door) if how == "down" else instances.stop(aws, door)

    def _turn(self) -> IO[str]:
        if not (lock := locks.acquire(self._paths.changing, TURN_WAIT_S)):
            raise TryLaterError("A command is changing the cluster.")
        return lock


def _connect(cluster: Cluster) -> Session:
    return Session(cluster, transport=FromBastion(cluster))


def main() -> None:
    supervisor.main(BastionCloud)


def prove_role() -> None:
    try:
        BastionCloud(Root(os.getcwd())).replacer(_Relay(), print).try_launch()
    except Ec2ddpError as error:
        sys.exit(str(error))
