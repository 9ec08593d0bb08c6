"""`ec2ddp account`: the bucket and the roles that `up --store` and `up --unattended` need."""

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

from ec2ddp import api
from ec2ddp.cli.options import DryRun, with_settings
from ec2ddp.cli.views import print_json
from ec2ddp.console import Console
from ec2ddp.settings.cluster import ClusterSpec, Target

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
Where = Annotated[Target, {"region", "profile"}]
Bucket = Annotated[
    str | None, typer.Option("--bucket", metavar="NAME", help="The bucket. Default: ec2ddp-ACCOUNT-REGION.")
]


@app.command()
@with_settings
def init(
    spec: Annotated[ClusterSpec, {"tags"}],
    target: Where,
    console: Console,
    bucket: Bucket = None,
    dry_run: DryRun = False,
) -> None:
    """Make a private bucket, a role with which nodes reach it, and one for unattended bastions."""
    change = api.account.init_account(bucket, target, console, dry_run, spec.tags)
    if console.json:
        print_json(asdict(change))
    elif dry_run and change.changes:
        print("This was a dry run, and nothing was changed.")
    else:
        profile = f" --profile {shlex.quote(target.profile)}" if target.profile else ""
        print("The account is ready." if change.changes else "The account is ready, and nothing was changed.")
        print(f"Use it with: ec2ddp up --store {change.store} --region {change.region}{profile}")


@app.command()
@with_settings
def remove(target: Where, console: Console, bucket: Bucket = None, dry_run: DryRun = False) -> None:
    """Remove what `account init` made. It never deletes an object."""
    change = api.account.remove_account(bucket, target, console, dry_run)
    if console.json:
        print_json(asdict(change))
    elif not change.changes:
        print(f"There is nothing to remove for the bucket {change.bucket}.")
    elif dry_run:
        print("This was a dry run, and nothing was changed.")
    else:
        print(f"Removed what `account init` made for the bucket {change.bucket}.")
