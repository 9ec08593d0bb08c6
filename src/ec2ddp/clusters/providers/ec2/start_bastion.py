"""Starting a stopped cluster's bastion alone, for as long as it takes to read the store on its disk."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from ec2ddp.clusters.providers.ec2 import instances, keys, meter
from ec2ddp.clusters.providers.ec2.aws import Aws, explained
from ec2ddp.clusters.providers.ec2.inventory import Inventory
from ec2ddp.clusters.providers.ec2.logins import SSH_WAIT_S
from ec2ddp.clusters.providers.ec2.record import Record
from ec2ddp.console import Console
from ec2ddp.errors import UnreachableError
from ec2ddp.model.cluster import BASTION
from ec2ddp.node.agent.limits import last_power_off
from ec2ddp.remote.session import Session


@contextlib.contextmanager
def woken(
    aws: Aws, inventory: Inventory, before: Record, session: Session, console: Console
) -> Iterator[None]:
    """Run the bastion alone within a `with`. If this command is killed, its guard stops it again."""
    door, now = next(i for i in inventory.alive if i.host.name == BASTION), time.time()

    def bank(stopped_at: float | None) -> None:
        """Record the bastion's cost so far, because a start resets the launch time that it counts from."""
        alone = replace(before, metered_nodes=0)
        spent = meter.spent(alone, meter.with_stop_times([door], {BASTION: stopped_at}), now)
        keys.write_record(aws, str(inventory.key_pair_id), replace(before, spent=spent))

    console.say("Starting the bastion alone, to read the store. It is stopped again afterwards")
    try:
        with explained():
            instances.start(aws, [door.id], console)
            bank(None)
            instances.wait_for_state(aws, [door.id], "running", console)
            give_up_at = time.monotonic() + SSH_WAIT_S
            while not _answers(session, give_up_at):
                time.sleep(1)
            bank(session.call(session.cluster.door, last_power_off))
        yield
    finally:
        session.close()
        with explained():
            instances.stop(aws, [door.id])
        session.refresh()


def _answers(session: Session, give_up_at: float) -> bool:
    try:
        session.open().agent(session.cluster.door)
    except UnreachableError:
        if time.monotonic() > give_up_at:
            raise
        return False
    return True
