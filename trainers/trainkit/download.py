"""Files from the web: checked, complete or absent, and fetched by one process at a time."""

from __future__ import annotations

import fcntl
import hashlib
import http.client
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Callable, Iterator

from trainkit.errors import TrainingError, say
from trainkit.world import PREPARATION_TIMEOUT

ATTEMPTS = 3
SILENCE_S = 30
PROGRESS_EVERY_S = 5
LARGEST_BYTES = 1 << 30
CHUNK_BYTES = 1 << 20


def md5(stream: IO[bytes]) -> str:
    """MD5 is what the data sets' authors publish. It guards against damage; no file is executed."""
    digest = hashlib.md5()
    for chunk in iter(lambda: stream.read(CHUNK_BYTES), b""):
        digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Runs on one machine, and nodes with a shared home, use the same cache."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise TrainingError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --data-dir."
        ) from None
    with lock:
        for second in range(int(PREPARATION_TIMEOUT.total_seconds())):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if second % 60 == 0:
                    say(f"Waiting for another process that is downloading to {folder}")
                time.sleep(1)
        else:
            raise TrainingError(
                f"Another process still holds {lock.name}. Stop it, or choose another --data-dir."
            )
        yield


def _copy(url: str, target: Path) -> None:
    with urllib.request.urlopen(url, timeout=SILENCE_S) as response, target.open("wb") as file:
        reported = time.monotonic()
        for chunk in iter(lambda: response.read1(CHUNK_BYTES), b""):
            file.write(chunk)
            if file.tell() > LARGEST_BYTES:
                raise ValueError(f"it is larger than {LARGEST_BYTES >> 30} GiB")
            if time.monotonic() - reported > PROGRESS_EVERY_S:
                reported = time.monotonic()
                say(f"  {file.tell() / 1e6:.0f} MB")


def fetch(url: str, path: Path, is_intact: Callable[[Path], bool]) -> None:
    """Make `path` an intact copy of `url`, unless it already is one."""

    def is_ready() -> bool:
        if path.exists() and not is_intact(path):
            raise TrainingError(f"{path} has the wrong checksum. Delete it, and it will be downloaded again.")
        return path.exists()

    if is_ready():  # before the lock, because a system's copy may be read-only
        return
    with locked(path.parent):
        if is_ready():
            return
        partial = path.with_name(path.name + ".tmp")
        for attempt in range(ATTEMPTS):
            time.sleep(attempt / 2)
            say(f"Downloading {url}")
            try:
                _copy(url, partial)
                if is_intact(partial):
                    partial.replace(path)
                    return
                problem = "it has the wrong checksum"
            except (OSError, ValueError, http.client.HTTPException) as error:
                problem = str(error)
            partial.unlink(missing_ok=True)
    raise TrainingError(f"Cannot download {url}: {problem}. Try --mirror, or put the file at {path}.")
