"""Giving the hosts' guards their limits: at launch through the user data, and later over SSH."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from ec2ddp import bundled
from ec2ddp.clusters.providers.ec2.record import Record
from ec2ddp.core.paths import Root
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Cluster, Host, metadata_url
from ec2ddp.node.agent.limits import set_limits
from ec2ddp.node.machine import guard
from ec2ddp.remote.session import Session


def user_data(record: Record, inner_key: str | None = None) -> str:
    root = "/root/ec2ddp" if record.ssh_user == "root" else f"/home/{record.ssh_user}/ec2ddp"
    settings = {
        "root": root,
        "limits": {"deadline": record.deadline, "idle_s": record.idle_s},
        "spot": record.spot,
        "metadata_url": metadata_url(),
    }
    program = Path(guard.__file__).read_text()
    # bootcmd runs at every boot, and before sshd: the deadline holds even if nobody ever logs in.
    script = bundled.infra("boot.sh").read_text()
    command = ["sh", "-c", script, "ec2ddp-boot", program, json.dumps(settings), Root(root).limits]
    access = {"ssh_authorized_keys": [inner_key]} if inner_key else {}
    return "#cloud-config\n" + yaml.safe_dump({"bootcmd": [command], **access}, default_style="|")


def tell_limits(session: Session, hosts: Sequence[Host]) -> None:
    cluster = session.cluster
    limits = (cluster.deadline, cluster.idle_s, [host.address for host in cluster.running])
    session.each(hosts, lambda host: session.call(host, set_limits, *limits))


def retell_limits(admit: Callable[[], Cluster | None], deadline: int | None = None) -> None:
    """Tell the running hosts that answer the record's limits, or this deadline in place of the record's."""
    with contextlib.suppress(Ec2ddpError):
        if cluster := admit():
            with Session(replace(cluster, deadline=deadline or cluster.deadline)) as session:
                tell_limits(session.open(), cluster.running)
