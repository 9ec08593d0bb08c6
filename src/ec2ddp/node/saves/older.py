"""Older checkpoints that a script has kept. They arrive while it trains, and it waits if it needs one."""

from __future__ import annotations

import fcntl
import os
import re
import threading
from typing import Callable

from ec2ddp.core.files.copying import discard
from ec2ddp.core.rpc.server import explain
from ec2ddp.errors import Ec2ddpError
from ec2ddp.node.probe.page import ON_DEMAND
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.places import is_within
from ec2ddp.node.saves.plain_rule import pattern_of

# Less than this is not worth a second transfer.
LEAST_BYTES = 16 << 20
WAIT_S = 6 * 3600
_OF_FRAMEWORK = re.compile(r"(.*?(checkpoint-\d+|\d[^/]*\.ckpt))(/|$)")


def older_of(save: Save) -> dict[str, str]:
    """The files of the checkpoints before the script's newest, each with its checkpoint's name."""
    latest = _newest_own(save) if ON_DEMAND in save.latest else save.latest
    needed = [latest, *save.fits.values()]
    newest = [file.entry.modified_ns for file in save.checkpoint if is_within(file.name, latest)]
    series, depth, found, size = pattern_of(latest), latest.count("/") + 1, {}, 0
    for file in save.checkpoint if newest and save.known_by == "writer" else ():
        top = "/".join(file.name.split("/")[:depth])
        is_older = pattern_of(top) == series and top not in needed and file.entry.modified_ns < min(newest)
        if is_older and file.chunks:
            found[file.name], size = top, size + file.entry.size
    return found if size >= LEAST_BYTES else {}


def _newest_own(save: Save) -> str:
    """The newest checkpoint that the Trainer or Lightning has written by itself."""
    own = sorted((f for f in save.checkpoint if ON_DEMAND not in f.name), key=lambda f: -f.entry.modified_ns)
    return next((match[1] for file in own if (match := _OF_FRAMEWORK.match(file.name))), "")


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
