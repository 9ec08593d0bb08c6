"""Older checkpoints that a script has kept. They arrive while it trains, and it waits if it needs one."""

from __future__ import annotations

import fcntl
import os
import threading
from typing import Callable

from ec2ddp.core.files.copying import discard
from ec2ddp.core.rpc.server import explain
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.places import is_within
from ec2ddp.node.saves.plain_rule import pattern_of

# Less than this is not worth a second transfer.
LEAST_BYTES = 16 << 20
WAIT_S = 6 * 3600


def older_of(save: Save) -> dict[str, str]:
    """The files of earlier checkpoints in the newest one's series, each with its checkpoint's name."""
    needed = [save.latest, *save.fits.values()]
    newest = [file.entry.modified_ns for file in save.checkpoint if is_within(file.name, save.latest)]
    series, depth, found, size = pattern_of(save.latest), save.latest.count("/") + 1, {}, 0
    for file in save.checkpoint if newest and save.known_by == "writer" else ():
        top = "/".join(file.name.split("/")[:depth])
        is_older = pattern_of(top) == series and top not in needed and file.entry.modified_ns < min(newest)
        if is_older and file.chunks:
            found[file.name], size = top, size + file.entry.size
    return found if size >= LEAST_BYTES else {}


class OlderCheckpoints:
    """One node's wait for them. The probe waits on a lock, which also ends with the runner."""

    def __init__(self, site: str, note: Callable[[str], None]) -> None:
        self._path, self._note, self._done = f"{site}/arriving", note, threading.Event()
        self._done.set()

    def begin(self, paths: set[str], bring: Callable[[], None]) -> None:
        discard(self._path)
        if not paths:
            return
        lock, done = open(self._path, "wb"), threading.Event()  # noqa: SIM115
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.write(os.fsencode("\0".join(f"{os.path.realpath(path)}/" for path in paths)))
        lock.flush()
        self._done = done

        def work() -> None:
            try:
                bring()
            except (Ec2ddpError, OSError) as error:
                self._note(f"warning: an older checkpoint has not arrived: {explain(error)}")
            finally:
                lock.close()
                done.set()

        threading.Thread(target=work, daemon=True).start()

    def wait(self) -> None:
        self._done.wait(WAIT_S)
