"""The command line: parse, call, print. Heavy imports stay inside the commands, so start-up is quick."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from ec2ddp import __version__
from ec2ddp.cli import batch, clusters, hosts, jobs, money, report
from ec2ddp.errors import Ec2ddpError

app = typer.Typer(
    help="From a training script to multi-node PyTorch on EC2, and back to a zero bill.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for commands in (clusters, jobs, hosts, money, batch):
    commands.register(app)
app.command()(report.report)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ec2ddp {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # A closed terminal or a `kill` cleans up as Ctrl-C does. Under nohup, SIGHUP stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    gc.set_threshold(50_000)  # Start-up makes many objects and little garbage.
    # typer inspects every flag of every command, so it is shown only the one that is asked for.
    asked = [
        c for c in app.registered_commands if [c.name or getattr(c.callback, "__name__", "")] == sys.argv[1:2]
    ]
    if asked:
        app.registered_commands, app.registered_groups = asked, []
    try:
        app()
    except Ec2ddpError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)
    finally:
        gc.freeze()  # Spares the interpreter a last collection of all that has been imported.


def _fail(message: str, exit_code: int) -> None:
    if os.environ.get("EC2DDP_DEBUG"):
        import traceback

        traceback.print_exc()
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_code)
