"""Trial imports on a fresh host: of a library that was sent, and of PyTorch to warm the disk."""

from __future__ import annotations

import contextlib
import os
import sys

from ec2ddp.core import entry
from ec2ddp.core.files.documents import write_text
from ec2ddp.core.rpc.server import Caller
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import interpreter, scratch
from ec2ddp.node.machine.facts import capture


def try_import(caller: Caller, library: str, module: str) -> None:
    """Check that this host's Python can load a module from a library that the laptop has sent."""
    program = f"import sys; sys.path.insert(0, sys.argv[1]); import {module}"
    done = capture([sys.executable, "-I", "-S", "-c", program, caller.path(library)], 120)
    if done.returncode:
        error = done.stderr.strip().rpartition("\n")[2]
        raise NodeError(
            f"its python3 ({sys.version.split()[0]}) cannot load {module}: {error}. "
            "--store and --unattended need an image with Python 3.10 or later."
        )


def warm_up(caller: Caller) -> None:
    """Prepare the disks. On a new one, the first `import torch` can take minutes."""
    root = caller.root
    scratch.claim(root)
    if os.path.ismount(scratch.MOUNT):
        scratch.ready(root, str)
    elif scratch.folder_of(root):
        entry.in_background("machine.scratch", root.path)
    if not os.path.exists(root.warmed):
        write_text(root.warmed, "")
        entry.in_background("agent.imports")


def main() -> None:
    with contextlib.suppress(NodeError):
        if (found := interpreter.find(None, None, None)).torch:
            os.execve(found.python, [found.python, "-c", "import torch"], found.env)
