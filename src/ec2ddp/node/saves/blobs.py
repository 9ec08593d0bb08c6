"""A node's blobs: copied from and to the checkpoint, and passed on from node to node as they arrive."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import threading
import time
from typing import IO, Callable

from ec2ddp.core.files.copying import copy_file, discard, draft_of, room_in, stamp
from ec2ddp.core.files.listing import CHUNK_BYTES, PARTIAL, Entry, signature
from ec2ddp.core.rpc.server import Request
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.errors import DamagedError, NodeError
from ec2ddp.node.saves.manifests import File

WAIT_S = 3600


def copy_hashing(source: IO[bytes], target: IO[bytes] | None, size: int) -> str:
    digest = hashlib.sha256()
    while size and (chunk := source.read(min(size, 1 << 20))):
        digest.update(chunk)
        size -= len(chunk)
        if target:
            target.write(chunk)
    return digest.hexdigest()


def take(path: str, entry: Entry, blobs: str, rider: bool, share: bool) -> str | None:
    """Keep a file's content, and return its hash. None if the file is no longer as `entry` says.

    With `share` nobody writes the file again, so a link will do. With no room, the file stands for its blob.
    """
    os.makedirs(blobs, exist_ok=True)
    draft = f"{blobs}/{os.urandom(4).hex()}{PARTIAL}"
    try:
        with open(path, "rb") as source, contextlib.ExitStack() as stack:
            is_copied = rider or (not share and entry.size <= room_in(blobs))
            blob = copy_hashing(
                source, stack.enter_context(open(draft, "wb")) if is_copied else None, entry.size
            )
            if not rider and signature(os.fstat(source.fileno())) != entry:
                return None
        if is_copied:
            os.replace(draft, f"{blobs}/{blob}")
        elif share:
            copy_file(path, f"{blobs}/{blob}", link=True)
        return blob
    except FileNotFoundError:
        return None
    finally:
        discard(draft)


def place(blob_path: str, file: File, path: str, is_moved: bool) -> None:
    """Put a file of a save in place, checking its content on the way."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = draft_of(path)
    discard(draft)
    if file.link:
        os.symlink(file.link, draft)
    else:
        with open(blob_path, "rb") as source, open(draft, "wb") as target:
            found = copy_hashing(source, None if is_moved else target, sys.maxsize)
        if found != file.hash:
            for damaged in (draft, blob_path):
                os.unlink(damaged)
            raise DamagedError(f"a copy of {file.name} is damaged.")
        if is_moved:
            shutil.move(blob_path, draft)
    stamp(draft, file.entry)
    os.replace(draft, path)


def pass_on(wire: Wire, locate: Callable[[], str | None], size: int, abandoned: threading.Event) -> None:
    """Send a blob that may still be arriving here. `locate` gives its path once it has begun to."""
    give_up_at, file = time.monotonic() + WAIT_S, None
    with contextlib.ExitStack() as stack:
        while not file or file.tell() < size:
            with contextlib.suppress(FileNotFoundError):
                file = file or ((path := locate()) and stack.enter_context(open(path, "rb"))) or None
            if file and (chunk := file.read(CHUNK_BYTES)):
                wire.send_data(chunk)
            elif (not file or file.tell() < size) and (abandoned.wait(0.02) or time.monotonic() > give_up_at):
                raise NodeError("the node before this one could not get the save.")


def receive(wire: Wire, blob: str, size: int, blobs: str) -> None:
    os.makedirs(blobs, exist_ok=True)
    # Unbuffered, because the next node reads it as it grows.
    with open(draft := f"{blobs}/{blob}{PARTIAL}", "wb", buffering=0) as file:
        wire.send(Request("blob", [blob, size], {}))
        wire.reply(object, file.write)
    os.replace(draft, f"{blobs}/{blob}")
