"""Commands about whole clusters: up, down, status, ls, extend, init and share."""

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

from ec2ddp import api
from ec2ddp.cli import views
from ec2ddp.cli.options import DryRun
from ec2ddp.cli.views import print_json, print_table
from ec2ddp.console import Console
from ec2ddp.errors import UsageError
from ec2ddp.settings import config
from ec2ddp.settings.cluster import ClusterSpec, Target


def up(spec: ClusterSpec, target: Target, console: Console, dry_run: DryRun = False) -> None:
    """Create a cluster, or bring one back to what is asked."""
    if dry_run:
        return print_json(api.clusters.planned_calls(spec, None, target, console))
    cluster = api.clusters.up(spec, target, console).info
    if console.json:
        return print_json(views.status_document(cluster, []))
    return print(views.hosts_table(cluster))


def down(target: Target, console: Console, dry_run: DryRun = False) -> None:
    """Remove a cluster and everything that was made for it."""
    removal = api.clusters.down(target, console, dry_run)
    if console.json:
        print_json({**asdict(removal), "logs": removal.logs and str(removal.logs), "dry_run": dry_run})
    elif removal.removed and not dry_run:
        print(removal)


def status(
    target: Target,
    console: Console,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep showing GPUs, network, loss and cost.")
    ] = False,
) -> None:
    """Show a cluster's hosts, runs, cost and time left."""
    if watch and console.json:
        raise UsageError("--watch has no JSON form. Call `status --json` in a loop.")
    if watch:
        from ec2ddp.cli.watch import show

        return show(target, console)
    cluster, runs = api.runs.status(target, console)
    if console.json:
        return print_json(views.status_document(cluster, runs, target.name))
    return print(views.status_text(cluster, runs), end="")


def ls(
    target: Target,
    console: Console,
    all_regions: Annotated[bool, typer.Option("--all-regions", help="Search every region.")] = False,
) -> None:
    """List the account's clusters, and this machine's."""
    found = api.clusters.ls(target, console, all_regions)
    if console.json:
        print_json({"clusters": [views.status_document(cluster, None) for cluster in found]})
    elif found:
        print_table(views.LIST_HEADER, map(views.list_row, found))
    else:
        console.say(
            "No clusters." + ("" if all_regions else " `ec2ddp ls --all-regions` searches everywhere.")
        )


def extend(
    duration: Annotated[str, typer.Argument(help="How much later, such as 2h.")],
    target: Target,
    console: Console,
    budget: Annotated[float | None, typer.Option(metavar="USD", help="A new total budget.")] = None,
) -> None:
    """Move a cluster's deadline later."""
    with api.clusters.connect(target, console) as live:
        cluster = live.extend(duration, budget)
    print_json(views.status_document(cluster, None)) if console.json else print(views.limits_text(cluster))


def init(target: Target) -> None:
    """Write an ec2ddp.yaml to start from."""
    config.write_example(target)
    print(f"Wrote {config.FILE_NAME}")


def share(
    target: Target,
    console: Console,
    key: Annotated[
        str | None, typer.Argument(metavar="[PUBLIC_KEY]", help="A .pub file, or its line. Default: list.")
    ] = None,
    revoke: Annotated[
        str | None, typer.Option(metavar="KEY", help="Take it back, by key, fingerprint or comment.")
    ] = None,
    cidr: Annotated[
        str | None,
        typer.Option("--from", "--ssh-cidr", metavar="CIDR", help="Open SSH to this range for them."),
    ] = None,
    only_list: Annotated[bool, typer.Option("--list", help="List the guests.")] = False,
) -> None:
    """Let a teammate use the cluster with their own SSH key."""
    if sum(map(bool, (key, revoke, only_list))) > 1 or (cidr and not key):
        raise UsageError("Give one of a public key, --revoke and --list. --from goes with a key.")
    with api.clusters.connect(target, console) as live:
        if key:
            console.say(f"Shared with {live.share(key, cidr).fingerprint}")
        if revoke:
            console.say(f"{live.unshare(revoke).fingerprint} can no longer log in")
        guests, cluster = live.guests(), live.info
    words = ["ec2ddp", "status", "--name", cluster.name, "--owner", str(cluster.owner)]
    joining = shlex.join([*words, "--region", str(cluster.region)])
    if console.json:
        listed = [{"fingerprint": one.fingerprint, "comment": one.comment, "key": one.key} for one in guests]
        return print_json({"guests": listed, "join": joining})
    if not guests:
        return print("The cluster is shared with nobody.")
    print_table(("fingerprint", "comment"), [(one.fingerprint, one.comment) for one in guests])
    return print(f"\nA guest begins with: {joining}")
