"""Flags: those that commands share, and those that come from the declarations in settings/."""

import functools
import inspect
import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ec2ddp.cli.help import GroupedHelp
from ec2ddp.console import Console
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.settings import config
from ec2ddp.settings.cluster import ClusterSpec
from ec2ddp.settings.fields import Settings, plain_type
from ec2ddp.settings.job import Job
from ec2ddp.settings.trainers import TRAINERS
from ec2ddp.state import RESULTS_FOLDER

RESULTS = Path(RESULTS_FOLDER)
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would be done, and do nothing.")]
RunId = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="A run, sweep or label. Default: the latest.")
]
_Program = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SCRIPT|NAME [-- ARGS]", help=f"A Python or shell script, or {', '.join(TRAINERS)}."
    ),
]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is a Console or a class of settings by flags, and pass in the built value.

    `Annotated[Job, {"python", "activate"}]` offers those flags alone.
    """
    flags: dict[str, Parameter] = {}
    builders: dict[str, Callable[[dict[str, Any]], object]] = {}

    def offer(name: str, annotation: object, default: object = None) -> None:
        flags[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    for name, parameter in inspect.signature(command).parameters.items():
        is_annotated = typing.get_origin(parameter.annotation) is Annotated
        kind, only = typing.get_args(parameter.annotation) if is_annotated else (parameter.annotation, ())
        if kind is Console:
            offer("yes", Yes, False)
            offer("as_json", Json, False)
            builders[name] = lambda given: Console(yes=given["yes"], json=given["as_json"])
        elif kind in config.SECTIONS:
            offered = [
                one for one in fields(kind) if one.metadata["help"] and one.name in (only or [one.name])
            ]
            if kind is Job and not only:
                offer("words", _Program)
            for one in offered:
                offer(one.name, _flag(one))
            builders[name] = functools.partial(_load, kind, offered)
        else:
            offer(name, parameter.annotation, parameter.default)
            builders[name] = operator.itemgetter(name)

    @functools.wraps(command)
    def call(**given: Any) -> None:
        command(**{name: build(given) for name, build in builders.items()})

    call.__signature__ = inspect.Signature(list(flags.values()))  # type: ignore[attr-defined]
    call.__annotations__ = {name: flag.annotation for name, flag in flags.items()}
    return call


def _flag(one: Field[Any]) -> Any:
    """Declare a setting's flag. It is None unless given, so that the config file can fill it in."""
    about, kind = one.metadata, plain_type(one)
    if kind in (Sequence, Mapping) or about.get("once"):
        kind = str if about.get("split") == "shell" else list[str]
    text = about["help"]
    if one.default and type(one.default) in (str, int, bool):
        text += " Default: ." if one.default == "." else f" Default: {one.default}."
    names = about.get("flags", [f"--{one.name.replace('_', '-')}"])
    return Annotated[
        kind | None, typer.Option(*names, help=text, metavar=about["metavar"], show_default=False)
    ]


def _load(kind: type[Settings], offered: list[Field[Any]], given: dict[str, Any]) -> Settings:
    flags = {one.name: given[one.name] for one in offered if given[one.name] is not None}
    for one in offered:
        if not (values := flags.get(one.name)):
            continue
        if plain_type(one) is Mapping:
            if any("=" not in pair for pair in values):
                raise SettingError(one.name, "write it as NAME=VALUE.")
            flags[one.name] = dict(pair.split("=", 1) for pair in values)
        elif one.metadata.get("once"):
            if len(set(values)) > 1:
                how = f", or list them as {','.join(values)}" if one.metadata.get("split") else ""
                raise SettingError(one.name, f"it is given as {' and '.join(values)}. Keep one{how}.")
            flags[one.name] = values[0]
    if kind is Job and "words" in given:
        flags |= {"script": given["words"][0] or None, "args": given["words"][1:]}
    return config.load(kind, flags, say=Console().say)


class JobCommand(GroupedHelp):
    """The parser of commands that take a job. What follows `--` belongs to the script, whatever it is."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        script_args = args[cut + 1 :]
        try:
            rest = super().parse_args(ctx, args[:cut])
        except Exception as error:  # typer does not export click's NoSuchOption.
            if not hasattr(error, "possibilities"):
                raise
            name = vars(error)["option_name"]
            hint = "Arguments for the script go after `--`."
            if name[2:].replace("-", "_") in ClusterSpec.__dataclass_fields__:
                hint = f"{name} belongs to `ec2ddp up`. {hint}"
            raise UsageError(f"{vars(error)['message']}. {hint}") from None
        words = list(ctx.params.get("words") or ())
        # The first word is the script, and an empty one stands for the config's, -m or --command.
        ctx.params["words"] = [
            *(["", *words] if ctx.params.get("module") or ctx.params.get("command") else words or [""]),
            *script_args,
        ]
        return rest


class TrailingWords(TyperCommand):
    """Sets apart what follows `--`, so that it is not taken for an optional argument before it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta["args"] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)
