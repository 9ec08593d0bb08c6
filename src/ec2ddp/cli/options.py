"""Groups of flags that several commands share, and the decorator that gives them to a command."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ec2ddp import config, results
from ec2ddp.console import Console
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.job import LAUNCHERS, TRAINERS, Job
from ec2ddp.spec import DEFAULT_IDLE, DEFAULT_TTL, ClusterSpec, Target


def flag(kind: Any, help: str, *names: str, metavar: str | None = None) -> Any:
    """A flag that is None unless given, so that the config file can fill it in."""
    return Annotated[kind | None, typer.Option(*names, help=help, metavar=metavar, show_default=False)]


RESULTS = Path(results.FOLDER)
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would be done, and do nothing.")]
RunId = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run or sweep. Default: the latest.")]


@dataclass(frozen=True)
class Group:
    flags: Mapping[str, Any]
    build: Callable[[dict[str, Any]], Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)


def with_groups(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command by a group's flags, and pass it the built value."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters: dict[str, inspect.Parameter] = {}
        for name, parameter in inspect.signature(command).parameters.items():
            if name not in groups:
                parameters[name] = parameter.replace(kind=keyword)
                continue
            for key, annotation in groups[name].flags.items():
                default = groups[name].defaults.get(key)
                parameters[key] = inspect.Parameter(key, keyword, default=default, annotation=annotation)
        own = set(inspect.signature(command).parameters) - set(groups)

        @functools.wraps(command)
        def call(**values: Any) -> None:
            built = {name: g.build({key: values[key] for key in g.flags}) for name, g in groups.items()}
            command(**built, **{name: values[name] for name in own})

        call.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        call.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return call

    return decorate


class JobCommand(TyperCommand):
    """For commands with the JOB group: what follows `--` belongs to the script, whatever it is."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        script_args = args[cut + 1 :]
        try:
            rest = super().parse_args(ctx, args[:cut])
        except Exception as error:  # typer does not export click's NoSuchOption.
            if type(error).__name__ != "NoSuchOption":
                raise
            name = vars(error)["option_name"]
            hint = "Arguments for the script go after `--`."
            if name[2:].replace("-", "_") in CLUSTER.flags:
                hint = f"{name} belongs to `ec2ddp up`. {hint}"
            raise UsageError(f"{vars(error)['message']}. {hint}") from None
        words = list(ctx.params.get("words") or ())
        # The first word is the script, and an empty one stands for "the config's, or -m".
        ctx.params["words"] = [*(["", *words] if ctx.params.get("module") else words or [""]), *script_args]
        return rest


def name_flag(target: Target) -> str:
    """What a suggested command needs at its end to mean the same cluster."""
    return "" if target.name == Target.name else f" --name {target.name}"


def _pairs(key: str, items: list[str] | None) -> dict[str, str]:
    if any("=" not in item for item in items or ()):
        raise SettingError(key, "write it as NAME=VALUE.")
    return dict(item.split("=", 1) for item in items or ())


def _job(flags: dict[str, Any]) -> Job:
    script, *args = flags.pop("words") or [""]
    pairs: dict[str, Any] = {key: _pairs(key, flags[key]) for key in ("env", "data") if key in flags}
    return config.load(Job, {**flags, **pairs, "script": script or None, "args": args})


TARGET = Group(
    {
        "name": flag(str, "The cluster's name. Default: default.", metavar="NAME"),
        "region": flag(str, "AWS region.", metavar="REGION"),
        "profile": flag(str, "AWS profile.", metavar="PROFILE"),
        "owner": flag(str, "Whose cluster, as `ls` shows it. Default: yours.", metavar="OWNER"),
    },
    lambda flags: config.load(Target, flags),
)

CONSOLE = Group(
    {"yes": flag(bool, "Do not ask for confirmation.", "--yes", "-y"), "as_json": Json},
    lambda flags: Console(yes=bool(flags["yes"]), json=flags["as_json"]),
    {"as_json": False},
)

CLUSTER = Group(
    {
        "nodes": flag(int, "How many nodes. Default: 1, or as many as there are.", metavar="N"),
        "local": flag(bool, "Use folders on this machine as the nodes.", "--local"),
        "hosts": flag(list[str], "Adopt machines that you have.", metavar="USER@A,B:PORT"),
        "preset": flag(str, "A fixed recipe: classic.", metavar="NAME"),
        "instance_type": flag(list[str], "Node type. Repeat it to list fallbacks.", metavar="TYPE"),
        "ami": flag(str, "Node image. Default: the newest PyTorch Deep Learning AMI.", metavar="ID"),
        "disk": flag(int, "Each node's disk. Default: 100, or the image's size.", metavar="GB"),
        "subnet": flag(str, "Launch in this subnet, not in the default VPC.", metavar="ID"),
        "instance_profile": flag(str, "IAM instance profile for the nodes.", metavar="NAME"),
        "ssh_cidr": flag(str, "Who may reach SSH. Default: your address.", metavar="CIDR"),
        "ssh_user": flag(str, "The login user of --ami. Default: ubuntu.", metavar="USER"),
        "bastion": flag(bool, "Without one, node0 is the door.", "--bastion/--no-bastion"),
        "bastion_type": flag(str, "Default: t3.xlarge.", metavar="TYPE"),
        "ttl": flag(str, f"Stop after this long, or off. Default: {DEFAULT_TTL}.", metavar="DURATION"),
        "idle": flag(
            str, f"Stop when unused this long, or off. Default: {DEFAULT_IDLE}.", metavar="DURATION"
        ),
        "budget": flag(float, "Stop before the cluster has cost this much.", metavar="USD"),
        "price": flag(float, "A node's hourly price, where it is not known.", metavar="USD"),
        "on_deadline": flag(str, "Default: stop, which keeps the disks.", metavar="stop|terminate"),
        "spot": flag(bool, "Use spot nodes.", "--spot/--on-demand"),
        "efa": flag(bool, "Give the nodes an Elastic Fabric Adapter.", "--efa"),
        "capacity_reservation": flag(str, "Launch the nodes into this reservation.", metavar="ID"),
    },
    lambda flags: config.load(ClusterSpec, flags),
)

ENVIRONMENT_FLAGS = {
    "python": flag(str, "The interpreter on the nodes.", metavar="PATH"),
    "activate": flag(str, "A shell command that activates the environment.", metavar="COMMAND"),
}

JOB = Group(
    {
        "words": Annotated[
            list[str] | None,
            typer.Argument(metavar="NAME|SCRIPT.py [-- ARGS]", help=f"A script, or {', '.join(TRAINERS)}."),
        ],
        "module": flag(str, "Run a module instead of a script.", "--module", "-m", metavar="MODULE"),
        "project": flag(str, "The folder to deploy. Default: this one.", metavar="DIR"),
        "launcher": flag(str, f"One of {', '.join(LAUNCHERS)}.", metavar="NAME"),
        "nproc_per_node": flag(int, "Default: one for each GPU.", metavar="N"),
        "rank_args": flag(str, "Pass ranks as flags: per-process, per-node or your own.", metavar="TEMPLATE"),
        "env": flag(list[str], "Set a variable.", metavar="K=V"),
        "secret": flag(list[str], "Pass one of your variables without recording it.", metavar="K"),
        **ENVIRONMENT_FLAGS,
        "setup": flag(list[str], "Run on every node first, and again when it changes.", metavar="COMMAND"),
        "requirements": flag(str, "A requirements.txt or environment.yml to install.", metavar="FILE"),
        "no_setup": flag(bool, "Install nothing.", "--no-setup"),
        "data": flag(
            list[str], "Give each node a local path, or an s3:// or http(s):// URL.", metavar="DEST=FROM"
        ),
        "checkpoint": flag(str, "The file or folder that the script resumes from.", metavar="PATH"),
        "resume_args": flag(str, "Added to the script's once there is a checkpoint.", metavar="ARGS"),
        "per_node": flag(list[str], "Checkpoint files that are never copied between nodes.", metavar="GLOB"),
        "fresh": flag(bool, "Do not continue from an earlier run's checkpoint.", "--fresh"),
        "restarts": flag(int, "Restart a failed job up to N times.", metavar="N"),
        "hang_timeout": flag(str, "Fail the run when it prints nothing for this long.", metavar="DURATION"),
        "nccl_debug": flag(bool, "Set NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=ALL.", "--nccl-debug"),
        "mirror_every": flag(str, "How often spot nodes mirror outputs. Default: 1m.", metavar="DURATION"),
        "sweep": flag(list[str], "Run every combination of these values.", metavar="KEY=A,B"),
    },
    _job,
)
