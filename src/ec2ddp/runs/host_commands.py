"""Runs a person's own command or shell on a host, as it is or inside a run."""

import os
from collections.abc import Sequence

from ec2ddp.console import Console
from ec2ddp.core.rpc import openssh
from ec2ddp.core.rpc.client import begin_call
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Host, require_running
from ec2ddp.node.agent import commands
from ec2ddp.remote import keys
from ec2ddp.remote.session import Session


def _require_started(run: RunInfo | None) -> None:
    if run and not run.attempts:
        raise Ec2ddpError(f"Run {run.id} has not started, so no node has a folder for it yet.")


def _words_on(session: Session, host: Host, run: RunInfo | None, command: str | Sequence[str]) -> list[str]:
    """The words that carry out a command or shell text there. An image need not have bash."""
    own = ["sh" if run and run.image else "bash", "-c", command] if isinstance(command, str) else command
    if not run:
        return list(own)
    from ec2ddp.node.agent.enter import entering  # It is slow to load, and `train` has no need of it.

    return [*session.call(host, entering, run.id, session.preferred_python), *own]


def execute(
    session: Session,
    command: str | Sequence[str],
    hosts: Sequence[str],
    run: RunInfo | None,
    console: Console,
) -> dict[str, int]:
    _require_started(run)
    cluster, names = session.cluster, hosts or (run.node_names if run else ())

    def on(host: Host) -> int:
        argv = _words_on(session, host, run, command)
        with session.agent(host).talking() as wire:
            running = begin_call(wire, commands.execute, argv, host.name, session.preferred_python)
            return running.result(console.output)

    chosen = list(dict.fromkeys(map(cluster.host, names))) or cluster.nodes
    return {host.name: status for host, status in session.each(chosen, on).items()}


def login_command(
    session: Session, host: str | None, ssh_options: list[str], command: Sequence[str], run: RunInfo | None
) -> list[str]:
    _require_started(run)
    cluster = session.cluster
    require_running(chosen := cluster.host(host or (run.node_names[0] if run else "node0")))
    keys.learn_host_keys(cluster, [cluster.door, chosen], session.agent)
    if run:
        command = _words_on(session, chosen, run, command[0] if len(command) == 1 else command)
        ssh_options = [*ssh_options, *(["-t"] if os.isatty(0) and os.isatty(1) else [])]
    remote = [openssh.for_any_shell(command)] if len(command) > 1 else list(command)
    return session.transport.login_command(chosen, ssh_options, remote)
