"""Commands about the account: cost and iam-policy."""

import time
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Annotated

import typer

from ec2ddp import api
from ec2ddp.cli.views import print_json, print_table
from ec2ddp.console import Console
from ec2ddp.model.bills import PARTS
from ec2ddp.model.cost import times
from ec2ddp.model.prices import Offer
from ec2ddp.model.units import format_duration, format_spent, format_usd
from ec2ddp.settings.cluster import ClusterSpec, Target
from ec2ddp.settings.fields import between

_SHAPE = (
    "nodes",
    "instance_type",
    "preset",
    "disk",
    "bastion",
    "bastion_type",
    "bastion_disk",
    "spot",
    "price",
    "gpus",
    "private",
)
MAX_HOURS = 100_000


def cost(
    context: typer.Context,
    spec: Annotated[ClusterSpec, _SHAPE],
    target: Target,
    console: Console,
    hours: Annotated[float, typer.Option(metavar="H", help="Total for this many hours.")] = 1,
    compare: Annotated[bool, typer.Option("--compare", help="Rank GPU types by price per GPU.")] = False,
    offline: Annotated[bool, typer.Option("--offline", help="Use the table, and do not ask AWS.")] = False,
    refresh: Annotated[bool, typer.Option("--refresh", help="Update the table for this region.")] = False,
    history: Annotated[
        bool, typer.Option("--history", help="List past clusters, and totals by month.")
    ] = False,
) -> None:
    """Show what a cluster costs. That is the live one, or one that you describe."""
    between(0.0001, MAX_HOURS)(hours, "hours")
    if history:
        return _print_history(target, console, offline)
    for region in api.costs.regions_of(target, spec) if refresh else ():
        found, path = api.costs.refresh_prices(target, region)
        console.say(f"Stored {found} prices in {path}")
    if compare:
        ranked = api.costs.rank_gpus(spec, target, console, offline)
        return _print_ranking(api.costs.regions_of(target, spec), ranked, console)
    # With any of these flags, the question is about a cluster yet to be made.
    is_described = any(context.params[key] not in (None, (), []) for key in _SHAPE)
    live = None if is_described or offline else api.costs.live_cost(target, console)
    cluster, priced = live or (None, api.costs.estimate(spec, target, offline))
    if not (cluster or is_described):
        console.say(
            "This is the price of a cluster that `up` would make, and not of one that you have. "
            "`ec2ddp cost --history` lists what yours have cost."
        )
    hourly = priced.hourly_usd
    total = times(hourly, hours)
    if console.json:
        lines = [{**asdict(line), "total_usd": times(line.hourly_usd, hours)} for line in priced.lines]
        figures = {"hourly_usd": hourly, "total_usd": total, "spent_usd": cluster and cluster.spent_usd}
        return print_json(
            {"region": priced.region, "hours": hours, "is_live": bool(cluster), **figures, "lines": lines}
        )
    rows = [
        (
            line.item,
            f"{line.quantity:g}",
            format_usd(line.unit_usd, 4),
            format_usd(line.hourly_usd, 4),
            format_usd(times(line.hourly_usd, hours)),
            line.source and f"{line.source}, {line.date}",
        )
        for line in priced.lines
    ]
    rows.append((f"total in {priced.region}", "", "", format_usd(hourly, 4), format_usd(total), ""))
    print_table(("item", "count", "each", "per hour", f"{hours:g} h", "source"), rows)
    if cluster:
        print(
            f"\nSo far {cluster.name!r} has cost {format_spent(cluster.spent_usd, cluster.spent_is_bound)}."
        )
    if hourly is None:
        console.say("An unknown price needs AWS credentials that allow pricing:GetProducts, or --price.")
    return None


def _print_history(target: Target, console: Console, offline: bool) -> None:
    found = api.costs.cost_history(target, console, offline)
    if console.json:
        clusters = [bill.document() for bill in found.clusters]
        return print_json({"clusters": clusters, "months": list(map(asdict, found.months))})
    if not found.clusters:
        return console.say("No cluster on EC2 has been recorded here. --store reads those in a bucket.")
    parts, is_shared = ("training", "set-up", "idle"), len({bill.owner for bill in found.clusters}) > 1
    rows = [
        (
            f"{bill.name} ({bill.owner})" if is_shared else bill.name,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(bill.created)),
            format_duration(bill.ended - bill.created) + ("" if bill.is_final else " so far"),
            f"{bill.nodes} x {bill.instance_type} in {bill.region}",
            ("<= " if bill.spent_is_bound else "") + format_usd(bill.spent_usd),
            *(format_usd(getattr(bill, part)) for part in PARTS),
        )
        for bill in found.clusters
    ]
    print_table(("cluster", "made", "lasted", "nodes", "cost", *parts), rows)
    print()
    sums = [(one.month, one.clusters, *map(format_usd, astuple(one)[2:])) for one in found.months]
    return print_table(("month", "clusters", "cost", *parts), sums)


def _print_ranking(regions: Sequence[str], ranked: Sequence[Offer], console: Console) -> None:
    if console.json:
        types = [
            {
                "instance_type": o.instance_type,
                "gpus": o.gpus,
                "gpu": o.gpu_name,
                "usd_per_gpu_hour": o.price.usd / o.gpus,
                "hourly_usd": o.price.usd,
                "source": o.price.source,
                "date": o.price.date,
                "region": o.region,
            }
            for o in ranked
        ]
        return print_json({"region": ",".join(regions), "types": types})
    cells = [
        (
            f"{o.instance_type} in {o.region}" if regions[1:] else o.instance_type,
            f"{o.gpus:g} x {o.gpu_name}",
            format_usd(o.price.usd / o.gpus, 3),
            format_usd(o.price.usd, 3),
            f"{o.price.source}, {o.price.date}",
        )
        for o in ranked
    ]
    title = "type" if regions[1:] else f"type in {regions[0]}"
    return print_table((title, "gpus", "per gpu-hour", "per hour", "source"), cells)


def iam_policy(
    target: Target,
    console: Console,
    role: Annotated[
        str | None,
        typer.Option("--pass-role", metavar="ARN", help="Also allow the role of --instance-profile."),
    ] = None,
    buckets: Annotated[
        list[str] | None,
        typer.Option("--bucket", metavar="NAME", help="Also allow a bucket that is not named ec2ddp-*."),
    ] = None,
    account: Annotated[
        bool, typer.Option("--account", help="Print what only `account init` and `account remove` need.")
    ] = False,
    supervisor: Annotated[
        bool,
        typer.Option(
            "--supervisor", help="Print the policy of the role with which a bastion replaces nodes."
        ),
    ] = False,
) -> None:
    """Print the least-privilege IAM policy that ec2ddp needs."""
    print_json(api.costs.iam_policy(role, buckets or (), account, supervisor))
