"""Runs a shell or a command as if it were a run's job: in its folder, its environment and its container."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import Dict

from ec2ddp.core import entry
from ec2ddp.core.paths import Root, RunPaths
from ec2ddp.core.rpc.server import Caller, explain
from ec2ddp.core.run.plan import PLAN, Plan
from ec2ddp.errors import Ec2ddpError, NodeError
from ec2ddp.node.agent.runner_calls import dial_runner, variables_of
from ec2ddp.node.environment import container, setup
from ec2ddp.node.machine import facts, interpreter
from ec2ddp.node.runs import records

# Start-up files would activate another environment.
_SHELL = ["sh", "-c", "if command -v bash >/dev/null; then exec bash --norc -i; else exec sh -i; fi"]


def _plan(paths: RunPaths) -> Plan:
    if not (plan := PLAN.read(paths.plan)):
        raise NodeError(f"it does not have run {paths.id}. `ec2ddp fetch {paths.id}` gets its files.")
    return plan


def entering(caller: Caller, run: str, preferred: str | None) -> list[str]:
    """The words that enter a run. A command may follow them."""
    _plan(caller.root.run(run))
    return entry.command("agent.enter", caller.root.path, run, preferred or "")


def _own_variables(paths: RunPaths, plan: Plan) -> dict[str, str]:
    own = {**plan.env, "EC2DDP_RUN_ID": paths.id, "PS1": f"({paths.id}) {plan.node}$ "}
    with contextlib.suppress(NodeError, OSError), contextlib.closing(dial_runner(paths, "variables")) as wire:
        return {**own, **wire.reply(Dict[str, str])}
    if gone := [name for name in plan.job.secret if name not in os.environ]:
        print(f"ec2ddp: warning: {', '.join(gone)} ended with the run, as secrets do.", file=sys.stderr)
    return own


def _enter(paths: RunPaths, preferred: str, argv: list[str]) -> int:
    plan = _plan(paths)
    host = interpreter.find(*plan.job.interpreter, preferred, variables_of(paths.root, plan.about.group)).env
    env = {**({} if plan.job.docker_image else host), **_own_variables(paths, plan), "PWD": paths.work}
    if plan.setup and os.path.isdir(paths.root.environment(plan.setup.key)):
        env = setup.job_variables(paths, plan, env)
    elif plan.setup:
        print("ec2ddp: warning: its packages are not here. Setup failed, or they made room.", file=sys.stderr)
    env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), paths.library]))
    if image := plan.job.docker_image and (records.read_state(paths).get("image") or plan.job.docker_image):
        return container.enter(paths, plan, image, bool(facts.gpus()), argv, env)
    os.chdir(paths.work)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr)
        return 127


def main() -> None:
    root, run, preferred, *argv = sys.argv[1:]
    # Python ignores SIGPIPE, and a program that takes its place would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        sys.exit(_enter(Root(root).run(run), preferred, argv or _SHELL))
    except (Ec2ddpError, OSError) as error:
        sys.exit(f"ec2ddp: {explain(error)}")
