"""Commands that work on the hosts: ssh, exec, push and doctor."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ec2ddp import api
from ec2ddp.cli.views import print_json
from ec2ddp.console import Console
from ec2ddp.errors import Ec2ddpError, UsageError
from ec2ddp.settings.cluster import Target
from ec2ddp.settings.job import Job

InRun = Annotated[
    str | None, typer.Option("--run", metavar="RUN", help="In that run's folder, environment and container.")
]


def execute(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="One word alone is shell text.")],
    target: Target,
    console: Console,
    host: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Default: every node.")] = None,
    run_id: InRun = None,
) -> None:
    """Run a command on every node, in its PyTorch environment."""
    with api.clusters.connect(target, console) as live:
        statuses = live.execute(command[0] if len(command) == 1 else command, host or (), run_id)
    if console.json:
        print_json({"exit_codes": statuses})
    for name, status in statuses.items():
        if status:
            console.say(f"{name}: exit status {status}")
    raise typer.Exit(next(filter(None, statuses.values()), 0))


def ssh(
    context: typer.Context,
    target: Target,
    host: Annotated[
        str | None, typer.Argument(help="A node, or bastion. Default: node0, or the run's head.")
    ] = None,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND]", show_default=False)] = None,
    forward: Annotated[
        list[str] | None, typer.Option("--forward", "-L", metavar="PORT", help="Or LOCAL:REMOTE. Repeatable.")
    ] = None,
    show_config: Annotated[
        bool, typer.Option("--config", help="Print the line that gives ssh and VS Code these hosts.")
    ] = False,
    run_id: InRun = None,
) -> None:
    """Log in to a host, and forward ports from it."""
    options = [word for ports in forward or () for word in ("-L", _forwarding(ports))]
    with api.clusters.connect(target, Console()) as live:
        if show_config:
            included, alias = live.ssh_config(host or "node0")
            Console().say(f"Put this at the top of ~/.ssh/config, then connect to {alias}:")
            print(f'Include "{included}"')
            return
        argv = live.login_command(host, options, [*(command or ()), *context.meta.get("args", ())], run_id)
    try:
        os.execvp(argv[0], argv)
    except FileNotFoundError:
        raise Ec2ddpError(f"{argv[0]} is not installed on this machine. Install it.") from None


def _forwarding(ports: str) -> str:
    parts = ports.split(":")
    if (
        not all(port.isdecimal() and 0 < int(port) < 65536 for port in (parts[0], parts[-1]))
        or len(parts) > 3
    ):
        raise UsageError(f"--forward {ports!r} is not PORT, LOCAL:REMOTE or LOCAL:HOST:REMOTE.")
    return ports if len(parts) == 3 else f"{parts[0]}:localhost:{parts[-1]}"


def push(
    source: Path,
    target: Target,
    console: Console,
    destination: Annotated[
        str | None,
        typer.Argument(metavar="[DEST]", help="As the script sees it. Default: as it is here."),
    ] = None,
) -> None:
    """Copy data to every node. Only what has changed is sent."""
    with api.clusters.connect(target, console) as live:
        placed = live.push(source, destination)
    where = placed if placed.startswith(("/", "~")) else f"./{placed} in each run's working folder"
    print_json({"destination": placed}) if console.json else print(f"It is at {where}")


def doctor(
    job: Annotated[Job, {"python", "activate"}],
    target: Target,
    console: Console,
    model_mb: Annotated[
        float | None, typer.Option(metavar="MB", help="Your model's trained parameters, in fp32.")
    ] = None,
    step_ms: Annotated[
        float | None, typer.Option(metavar="MS", help="Its step on one node. Says how long DDP would wait.")
    ] = None,
) -> None:
    """Check the nodes and their network. Each fault comes with its fix."""
    with api.clusters.connect(target, console) as live:
        report = live.doctor(job.python, job.activate, model_mb, step_ms)
    if console.json:
        print_json({"ok": report.ok, **asdict(report)})
    else:
        for text in dict.fromkeys(report.topology.values()):
            print(", ".join(name for name, own in report.topology.items() if own == text), text, sep=":\n")
        for check in report.checks:
            print(f"{check.status:<8} {check.name:<16} {check.detail}")
            if check.fix:
                print(f"{'':<25} {check.fix}")
    raise typer.Exit(0 if report.ok else 1)
