"""Finds this package wherever it was unpacked, and starts its modules as processes."""

from __future__ import annotations

import glob
import os
import socket
import subprocess
import sys
from typing import Any, Sequence

# The runner's own children, such as its ssh to the store, which are no part of the job.
helpers: set[int] = set()


def command(module: str, *arguments: str) -> list[str]:
    # -I and -S keep the user's packages and variables out, and start faster.
    folder = os.path.abspath(f"{__file__}/../../..")
    program = (
        f"import sys; sys.path.insert(0, sys.argv.pop(1)); from ec2ddp.node.{module} import main; main()"
    )
    return [sys.executable, "-I", "-S", "-c", program, folder, *arguments]


def spawn(argv: Sequence[str], **options: Any) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a process with a socket for its stdin and stdout, which unlike pipes can time out."""
    ours, theirs = socket.socketpair()
    with theirs:
        return subprocess.Popen(argv, stdin=theirs.fileno(), stdout=theirs.fileno(), **options), ours


def detach(argv: Sequence[str], env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Start a process that outlives the connection."""
    null = subprocess.DEVNULL
    return subprocess.Popen(
        argv, stdin=null, stdout=null, stderr=null, cwd="/", env=env, start_new_session=True
    )


def in_background(module: str, *arguments: str) -> None:
    """Start detached work that takes only what a job leaves of the processors."""
    detach(["nice", "-n", "19", *command(module, *arguments)])


def job_modules() -> dict[str, str]:
    """The source of `ec2ddp_sync` and `ec2ddp_job`, which any job may import, by each file's path."""
    package = os.path.abspath(f"{__file__}/../..")
    # In a checkout it lies beside src/.
    trainers = f"{package}/trainers" if os.path.isdir(f"{package}/trainers") else f"{package}/../../trainers"
    sources = {}
    for path in sorted(glob.glob(f"{glob.escape(trainers)}/ec2ddp_*/*.py")):
        with open(path, encoding="utf-8") as file:
            sources[os.path.relpath(path, trainers)] = file.read()
    return sources
