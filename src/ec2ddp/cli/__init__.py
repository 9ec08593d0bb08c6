"""The command line: parse, call, print. The API loads only once a command runs, so start-up is quick."""

import gc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Container
from typing import Annotated

import typer

from ec2ddp import __version__
from ec2ddp.cli import clusters, hosts, jobs, money, report, schedulers
from ec2ddp.cli.help import GroupedHelp
from ec2ddp.cli.options import JobCommand, TrailingWords, with_settings
from ec2ddp.console import discard, end_as_on_ctrl_c
from ec2ddp.errors import Ec2ddpError

_COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__.replace("execute", "exec").replace("_", "-"): command
    for command in (
        *(clusters.up, clusters.down, clusters.status, clusters.ls, clusters.extend, clusters.init),
        *(jobs.train, jobs.run, jobs.resume, jobs.logs, jobs.stacks, jobs.stop, jobs.fetch, report.report),
        *(report.tensorboard, jobs.files, jobs.rm),
        *(hosts.execute, hosts.ssh, hosts.push, hosts.doctor, money.cost, money.iam_policy),
        *(schedulers.submit, schedulers.prepare, clusters.share),
    )
}
_PARSERS = {
    "up": GroupedHelp,
    "train": JobCommand,
    "run": JobCommand,
    "submit": JobCommand,
    "resume": TrailingWords,
    "ssh": TrailingWords,
}
_GROUPS = {
    "queue": "Show PBS or Slurm jobs, queues and nodes, or cancel.",
    "account": "Make or remove the bucket and the roles that --store and --unattended need.",
}


def build(asked: Container[str]) -> typer.Typer:
    """Build the command line. Only the commands `asked` for get their flags, which are slow to build."""
    app = typer.Typer(
        help="From a training script to multi-node PyTorch on EC2, and back to a zero bill.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_options)
    for name, command in _COMMANDS.items():
        app.command(name, cls=_PARSERS.get(name), help=command.__doc__)(
            with_settings(command) if name in asked else lambda: None
        )
    for name, summary in _GROUPS.items():
        group = importlib.import_module(f"ec2ddp.cli.{name}").app if name in asked else typer.Typer()
        app.add_typer(group, name=name, help=summary)
    return app


def __getattr__(name: str) -> typer.Typer:
    if name != "app":
        raise AttributeError(name)
    return build({*_COMMANDS, *_GROUPS})


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ec2ddp {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    end_as_on_ctrl_c()
    gc.set_threshold(50_000)  # Start-up makes many objects and little garbage.
    try:
        build(sys.argv[1:3] or {*_COMMANDS, *_GROUPS})()  # A shell that completes flags gives no arguments.
    except Ec2ddpError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # As after `| head`.
            discard(sys.stdout)
        gc.freeze()  # Spares the interpreter a last collection of all that has been imported.


def _fail(message: str, exit_code: int) -> None:
    if os.environ.get("EC2DDP_DEBUG"):
        import traceback

        traceback.print_exc()
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_code)
