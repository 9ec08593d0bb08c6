"""The supervisor's two processes: one does the work, and the other holds the secrets and starts it again."""

from __future__ import annotations

import fcntl
import mmap
import os
import time
import traceback
from typing import Callable

from ec2ddp.core.files import locks
from ec2ddp.core.files.documents import carry_ballast, write_json
from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import serve_methods
from ec2ddp.core.rpc.wire import listen
from ec2ddp.core.run.roster import Endpoint
from ec2ddp.node.supervisor.config import Inbox, QueuePaths, shared_memory
from ec2ddp.node.supervisor.loop import Supervisor
from ec2ddp.node.supervisor.replacement import CloudAccess

MAX_PAUSE_S = 60


def main(provider: Callable[[Root], CloudAccess] | None = None) -> None:
    root = Root(os.getcwd())
    paths, memory, pause_s = QueuePaths(root), shared_memory(), 0.25
    if not (alive := locks.acquire(paths.alive, 0.2)):
        return
    while os.path.exists(paths.start):
        began = time.monotonic()
        if not (worker := os.fork()):
            _work(root, memory, provider, lambda: fcntl.flock(alive, fcntl.LOCK_UN))
        if not os.waitpid(worker, 0)[1]:
            return
        pause_s = min(MAX_PAUSE_S, 2 * pause_s) if time.monotonic() - began < 2 else 0.25
        time.sleep(pause_s)


def _work(
    root: Root, memory: mmap.mmap, provider: Callable[[Root], CloudAccess] | None, leave: Callable[[], None]
) -> None:
    try:
        carry_ballast(f"{root.ballast}.supervisor")
        inbox, token = Inbox(memory), os.urandom(16).hex()
        port = listen("127.0.0.1", token, lambda wire, _: serve_methods(wire, inbox))
        write_json(QueuePaths(root).address, Endpoint("127.0.0.1", port, token))
        Supervisor(root, inbox, provider(root) if provider else None).run(leave)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
