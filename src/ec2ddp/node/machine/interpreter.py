"""Finding the Python that a job runs with. A non-interactive shell has activated nothing."""

from __future__ import annotations

import glob
import json
import os
import shlex
import shutil
import subprocess
from typing import Iterator, NamedTuple

from ec2ddp.core.codec import decode
from ec2ddp.errors import NodeError
from ec2ddp.node.machine.facts import capture

ACTIVATION_WAIT_S = 120
CONDA_HOMES = ("/opt/conda", "~/miniforge3", "~/miniconda3", "~/anaconda3")

# Reads torch's version without importing it, which on a cold disk takes minutes.
_DESCRIBE = """
import importlib.machinery, importlib.util, json, os, resource, sys
found, about = importlib.machinery.PathFinder.find_spec("torch", sys.path[1:]), {}
if found and found.origin:
    with open(os.path.join(os.path.dirname(found.origin), "version.py")) as file:
        for line in file:
            if line.startswith("__version__"):
                about["torch"] = line.split("=")[1].strip().strip("'").strip('"')
            if line.startswith("cuda"):
                about["lacks_cuda"] = line.split("=")[1].strip() == "None"
about["launchers"] = [n for n in ("accelerate", "deepspeed") if importlib.util.find_spec(n)]
about["limits"] = {n: resource.getrlimit(getattr(resource, n)) for n in dir(resource) if "RLIMIT_" in n}
print("\\n" + json.dumps(dict(about, python=sys.executable, env=dict(os.environ))))
"""


class Interpreter(NamedTuple):
    python: str
    env: dict[str, str]
    torch: str | None = None
    # The shell command that activates it.
    activate: str | None = None
    lacks_cuda: bool = False
    launchers: tuple[str, ...] = ()
    # The soft and hard resource limits after the activation, by name.
    limits: dict[str, list[int]] | None = None


def find(
    python: str | None, activate: str | None, preferred: str | None, env: dict[str, str] | None = None
) -> Interpreter:
    """Describe the Python that the user has chosen, or else the first that has torch."""
    if python or activate:
        return _describe(os.path.expanduser(python or "python"), activate, env)
    without_torch = []
    for interpreter, activation in _candidates(preferred):
        found = _describe(interpreter, activation, env)
        if found.torch:
            return found
        without_torch.append(found)
    return without_torch[-1]


def _candidates(preferred: str | None) -> Iterator[tuple[str, str | None]]:
    if preferred:
        yield preferred, None
    if os.path.exists("/opt/pytorch/bin/activate"):
        yield "/opt/pytorch/bin/python", "source /opt/pytorch/bin/activate"
    for home in map(os.path.expanduser, CONDA_HOMES):
        prefixes = sorted(glob.glob(f"{home}/envs/*"), key=lambda path: (not path.endswith("/pytorch"), path))
        for prefix in [*prefixes, home]:
            if glob.glob(f"{prefix}/lib/python3*/site-packages/torch") or prefix.endswith("/envs/pytorch"):
                script = shlex.quote(f"{home}/etc/profile.d/conda.sh")
                name = "base" if prefix == home else os.path.basename(prefix)
                yield f"{prefix}/bin/python", f"source {script} && conda activate {shlex.quote(name)}"
    yield "python3", None


def _describe(python: str, activate: str | None, env: dict[str, str] | None) -> Interpreter:
    if activate:
        argv = ["bash", "-c", f'{{ {activate}\n}} >&2 || exit; exec "$0" -c "$1"', python, _DESCRIBE]
        what = f"the activation command `{activate}`"
    else:
        argv, what = [python, "-c", _DESCRIBE], f"the interpreter {python}"
        if not shutil.which(python, path=env.get("PATH") if env else None):
            raise NodeError(f"{what} does not exist. Correct --python.")
    try:
        done = capture(argv, ACTIVATION_WAIT_S, env=env)
        found = decode(Interpreter, json.loads(done.stdout.rstrip().rpartition("\n")[2]))
    except subprocess.TimeoutExpired:
        raise NodeError(f"{what} did not finish in {ACTIVATION_WAIT_S} s.") from None
    except ValueError:
        detail = done.stderr.strip()[-500:] or f"exit status {done.returncode}"
        raise NodeError(f"{what} gave no working Python: {detail}\nCorrect --python or --activate.") from None
    if not activate:
        found.env["PATH"] = f"{os.path.dirname(found.python)}:{found.env.get('PATH', os.defpath)}"
    return found._replace(activate=activate)
