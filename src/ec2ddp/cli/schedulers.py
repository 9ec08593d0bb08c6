"""Commands for PBS and Slurm clusters: submit and prepare."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ec2ddp import api
from ec2ddp.cli.options import DryRun
from ec2ddp.cli.views import print_json
from ec2ddp.console import Console
from ec2ddp.settings.cluster import Target, name_flag
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources


def submit(
    job: Job,
    resources: Resources,
    target: Annotated[Target, {"name"}],
    console: Console,
    dry_run: DryRun = False,
) -> None:
    """Queue a job, or a sweep of them, on a PBS or Slurm cluster."""
    if not dry_run:
        runs = api.schedulers.submit(job, resources, target, console).runs
        if console.json:
            keys = ("id", "job_id", "scheduler", "folder", "params")
            print_json({"sweep": runs[0].sweep, "runs": [{k: r.document()[k] for k in keys} for r in runs]})
        else:
            console.say(f"`ec2ddp logs {runs[0].id} --follow{name_flag(target)}` shows its output.")
            print(runs[0].sweep or runs[0].id)
        return
    plan = api.schedulers.scripts(job, resources, target, console)
    if plan.setup:
        console.say("\n  ".join(["First, on the login node, unless it was done before:", *plan.setup]))
    scripts = [(order.about, plan.script(order, is_filed=False)) for order in plan.orders]
    if console.json:
        listed = [{"id": run.id, "params": run.params, "script": script} for run, script in scripts]
        print_json({"sweep": scripts[0][0].sweep, "setup": plan.setup, "runs": listed})
    else:
        sys.stdout.buffer.write(os.fsencode("\n".join(script for _, script in scripts)))


def prepare(
    target: Annotated[Target, {"name"}],
    resources: Annotated[Resources, {"login", "modules", "conda", "conda_dir"}],
    console: Console,
    requirements: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: environment.yml, if there is one.")
    ] = None,
    tools: Annotated[bool, typer.Option("--tools", help="Also tmux, git and htop, where missing.")] = False,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A mirror of Miniforge's releases.")
    ] = None,
) -> None:
    """Prepare a cluster account without root: conda, and the environment of environment.yml."""
    usual = (path for path in map(Path, ("environment.yml", "environment.yaml")) if path.is_file())
    name = api.schedulers.prepare(resources, requirements or next(usual, None), tools, mirror, console)
    if console.json:
        print_json({"conda": name, "conda_dir": resources.conda_dir})
    elif name:
        folder = "" if resources.conda_dir == Resources.conda_dir else f" --conda-dir {resources.conda_dir}"
        print(f"The environment is ready. Submit with --conda {name}{folder}")
    else:
        print("conda is ready. There is no environment.yml here, so no environment was made.")
