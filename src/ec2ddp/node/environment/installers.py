"""Building an environment from a project's file, with the tool that the file is written for."""

from __future__ import annotations

import glob
import os
import shlex
import shutil
from typing import Callable, Dict, List

from ec2ddp.core.files.copying import copy_file
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.paths import Root
from ec2ddp.core.run.plan import Plan, Setup
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import facts
from ec2ddp.node.machine.interpreter import CONDA_HOMES

# An empty environment on top of the base one: it sees the image's torch, and never changes it.
# Python reads .pth files in the order of their names, and the base's packages must come last.
OVERLAY = '''
import glob, os, shlex, site, sys, venv
layer = os.path.abspath(sys.argv[1])
venv.create(layer, symlinks=True)
bases = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
with open(glob.glob(glob.escape(layer) + "/lib/*/site-packages")[0] + "/zzz-ec2ddp-base.pth", "w") as file:
    file.writelines("import site; site.addsitedir(%r)\\n" % base for base in bases)
pip = """#!/bin/sh
{0} -c "import pip" 2>/dev/null || {0} -m ensurepip
exec {0} -m pip "$@"
""".format(shlex.quote(layer + "/bin/python"))
for name in ("pip", "pip3"):
    with open(layer + "/bin/" + name, "w") as file:
        file.write(pip)
    os.chmod(file.name, 0o755)
'''


_LAUNCHERS = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
    "deepspeed": "deepspeed.launcher.runner",
}
_ABOUT = "import site, sys; print(sys.version_info[:2], *site.getsitepackages(), sep='\\n')"
# Runs a command to its end: its words, folder and variables, and what to call it if it fails.
RunCommand = Callable[[List[str], str, Dict[str, str], str], None]


class Installer:
    def __init__(self, plan: Plan, root: Root, run: Callable[[list[str], dict[str, str], str], None]) -> None:
        """`run` carries out a command in the copy of the project that setup works in."""
        assert plan.setup
        self._setup = plan.setup
        self._options = list(plan.job.install_options)
        self._root, self._is_uv = root, is_uv(plan)
        self._is_copied = bool(plan.cluster.get("instance_type"))
        self._run = run
        self._prefix = root.environment(plan.setup.key)

    def install(self, base: dict[str, str], activated: dict[str, str]) -> None:
        file = str(self._setup.requirements)
        if is_conda(self._setup):
            argv = [_conda(base), "env", "create", "--prefix", self._prefix, "--file", file]
            return self._run(argv, {**base, "CONDA_ALWAYS_YES": "true", "MAMBA_ALWAYS_YES": "true"}, "conda")
        if self._is_uv:
            return self._uv_sync(file, base)
        self.lay_over(base)
        what = self._options if os.path.basename(file) == "pyproject.toml" else ["-r", file]
        argv = [f"{self._prefix}/bin/pip", "install", "--progress-bar", "off", *what]
        return self._run(argv, activated, f"pip install {shlex.join(what)}")

    def lay_over(self, base: dict[str, str]) -> None:
        shutil.rmtree(self._prefix, ignore_errors=True)
        self._run([self._setup.base_python, "-c", OVERLAY, self._prefix], base, "creating the environment")
        # The base's own commands would not see the new packages.
        for name, module in _LAUNCHERS.items():
            if os.path.exists(f"{os.path.dirname(self._setup.base_python)}/{name}"):
                self._add_command(name, [f"{self._prefix}/bin/python", "-m", module])

    def _uv_sync(self, file: str, base: dict[str, str]) -> None:
        env = {name: value for name, value in base.items() if name != "VIRTUAL_ENV"}
        uv, locked = self._uv(base), ["--locked"] if os.path.basename(file) == "uv.lock" else []
        argv = [uv, "sync", *locked, "--project", os.path.dirname(file) or ".", *self._options]
        # Both go with the environment to other nodes.
        own = {
            "UV_PYTHON_INSTALL_DIR": f"{self._prefix}.python",
            **env,
            "UV_PROJECT_ENVIRONMENT": self._prefix,
        }
        self._run(
            argv,
            own if self._is_copied else {**env, "UV_PROJECT_ENVIRONMENT": self._prefix},
            "uv sync",
        )
        if self._is_copied and not os.path.exists(f"{self._prefix}/bin/uv"):
            copy_file(os.path.realpath(uv), f"{self._prefix}/bin/uv", link=True)
        self._add_command("uv", [uv])
        if not has_own_torch(self._prefix):
            self._borrow_torch()

    def _uv(self, base: dict[str, str]) -> str:
        tools = f"{self._root.common}/tools"
        search = [base["PATH"], os.path.expanduser("~/.local/bin"), f"{tools}/bin"]
        if not (found := shutil.which("uv", path=":".join(search))):
            self._run([self._setup.base_python, "-c", OVERLAY, tools], base, "creating an environment for uv")
            argv = [f"{tools}/bin/pip", "install", "--progress-bar", "off", "--ignore-installed", "uv"]
            self._run(argv, base, "pip install uv")
        return found or f"{tools}/bin/uv"

    def _borrow_torch(self) -> None:
        """Lay the locked packages over the image's, for a lock file that leaves PyTorch out."""
        (version, own, *_), (theirs, *bases) = (
            (facts.tool(python, "-c", _ABOUT) or "\n\n").splitlines()
            for python in (f"{self._prefix}/bin/python", self._setup.base_python)
        )
        if not any(os.path.isdir(f"{folder}/torch") for folder in bases):
            return
        if version != theirs:
            raise NodeError(
                "it has no torch, and needs another Python than the node's PyTorch. Run `uv add torch`."
            )
        write_text(
            f"{own}/zzz-ec2ddp-base.pth",
            "".join(f"import site; site.addsitedir({base!r})\n" for base in bases),
        )
        self._add_command("torchrun", [f"{self._prefix}/bin/python", "-m", _LAUNCHERS["torchrun"]])

    def _add_command(self, name: str, argv: list[str]) -> None:
        if not os.path.exists(path := f"{self._prefix}/bin/{name}"):
            write_text(path, f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n', 0o755)


def has_own_torch(prefix: str) -> bool:
    return bool(glob.glob(f"{glob.escape(prefix)}/lib/*/site-packages/torch"))


def installed(prefix: str) -> dict[str, str]:
    folders = glob.glob(f"{glob.escape(prefix)}/lib/*/site-packages/*.dist-info")
    names = (os.path.basename(folder)[: -len(".dist-info")].rpartition("-") for folder in folders)
    return {name: version for name, _, version in names}


def is_conda(setup: Setup) -> bool:
    return (setup.requirements or "").endswith((".yml", ".yaml"))


def is_uv(plan: Plan) -> bool:
    return plan.job.is_uv_project or os.path.basename(plan.job.requirements_file or "") == "uv.lock"


def _conda(env: dict[str, str]) -> str:
    search = ":".join([env["PATH"], *(os.path.expanduser(f"{home}/bin") for home in CONDA_HOMES)])
    for name in ("mamba", "conda", "micromamba"):
        if found := shutil.which(name, path=search):
            return found
    raise NodeError(
        "an environment.yml needs conda, mamba or micromamba, and this node has none. "
        "Use --requirements requirements.txt, or --no-setup to run with the node's own PyTorch."
    )
