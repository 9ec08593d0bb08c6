"""Files as a stream on a wire: checksummed, resumable, and atomic file by file."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import stat
from typing import IO, Any, Callable, Dict, Iterator, NamedTuple, Union

from ec2ddp.core.codec import decode, encode
from ec2ddp.core.files.copying import discard, draft_of, inside
from ec2ddp.core.files.listing import CHUNK_BYTES, PARTIAL, Entry, Listing, digest_of, signature
from ec2ddp.core.files.trees import UNTOUCHED_NS
from ec2ddp.core.rpc.wire import Wire
from ec2ddp.errors import NodeError

OnBytes = Callable[[int], object]
# The folder that a listing's files are in, or each one's own path.
Sources = Union[str, Dict[str, str]]


# A link in a store leads nowhere, so that nothing can be read or written through it.
_INERT = "/dev/null/"
# A pool takes a blob only if it is what its name says.
_BLOB = re.compile(r"/pool/[0-9a-f]{64}$")


def source_path(sources: Sources, name: str) -> str:
    return inside(sources, name) if isinstance(sources, str) else sources[name]


class _Header(NamedTuple):
    name: str
    entry: Entry
    offset: int = 0
    link: str | None = None


def partial_offsets(folder: str, listing: Listing) -> dict[str, int]:
    """How much of each large file an interrupted copy has left."""
    offsets = {}
    for name, entry in listing.items():
        if entry.size > CHUNK_BYTES:
            with contextlib.suppress(OSError):
                offsets[name] = min(entry.size, os.path.getsize(draft_of(inside(folder, name))))
    return offsets


class _Batch:
    """Gathers small writes into frames, so that many small files do not mean many packets."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._pending = bytearray()

    def write(self, data: bytes) -> None:
        if len(data) >= CHUNK_BYTES:  # Spares it two copies.
            self.flush()
            self._wire.send_data(data)
            return
        self._pending += data
        if len(self._pending) >= CHUNK_BYTES:
            self.flush()

    def record(self, document: Any) -> None:
        self.write(encode(document).encode() + b"\n")

    def flush(self) -> None:
        if self._pending:
            self._wire.send_data(bytes(self._pending))
            self._pending.clear()


class _Unbatch:
    """The data frames of a wire as a stream again."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def recv(self, size: int) -> bytes:
        return self._wire.receive_data()


def send_files(
    wire: Wire,
    folder: Sources,
    listing: Listing,
    offsets: dict[str, int],
    on_bytes: OnBytes | None = None,
    as_listed: bool = False,
    are_blobs: bool = False,
) -> None:
    """Send each file as it is now, or `as_listed` if it has grown. One that cannot be read is left out.

    Blobs are named by their hashes, so only the receiver reads them for that.
    """
    batch = _Batch(wire)
    for name, entry in listing.items():
        path = source_path(folder, name)
        try:
            if stat.S_ISLNK(entry.mode):
                batch.record(_Header(name, entry, link=re.sub(f"^{_INERT}", "", os.readlink(path))))
                continue
            file = open(path, "rb")  # noqa: SIM115
        except OSError:
            continue
        with file:
            now = signature(os.fstat(file.fileno()))
            sent = entry if as_listed and now.size > entry.size else now
            _send_file(batch, name, file, sent, offsets.get(name, 0), on_bytes, are_blobs and len(name) == 64)
    batch.record(None)
    batch.flush()


def _send_file(
    batch: _Batch,
    name: str,
    file: IO[bytes],
    entry: Entry,
    offset: int,
    on_bytes: OnBytes | None,
    is_blob: bool,
) -> None:
    offset = min(offset, entry.size)
    batch.record(_Header(name, entry, offset))
    digest = digest_of(file, offset)
    left, whole = entry.size - offset, True
    while left:
        chunk = file.read(min(left, CHUNK_BYTES))
        if not chunk:  # Cut short while it was read. The promised length is padded out.
            chunk, whole = bytes(min(left, CHUNK_BYTES)), False
        if not is_blob:
            digest.update(chunk)
        batch.write(chunk)
        left -= len(chunk)
        if on_bytes:
            on_bytes(len(chunk))
    now = signature(os.fstat(file.fileno()))
    # A log that only grew is good up to the promised length. A rewritten file is not.
    whole = whole and (now == entry or now.size > entry.size)
    batch.record((name if is_blob else digest.hexdigest()) if whole else None)


def receive_files(wire: Wire, folder: str, on_bytes: OnBytes | None = None, inert: bool = False) -> Listing:
    """Store what `send_files` sends, and return the sender's entries of the files that arrived whole."""
    source = Wire(_Unbatch(wire))  # type: ignore[arg-type]
    arrived: Listing = {}
    parents: set[str] = set()
    while True:
        header = decode(_Header, json.loads(source.read_line()))
        if not header:
            return arrived
        path = inside(folder, header.name)
        if os.path.dirname(path) not in parents:
            make_parent(folder, path)
            parents.add(os.path.dirname(path))
        if header.link:
            discard(draft := draft_of(path))
            os.symlink(_INERT + header.link if inert else header.link, draft)
            parents.clear()
            os.utime(draft, ns=(header.entry.modified_ns,) * 2, follow_symlinks=False)
            os.replace(draft, path)
        else:
            with _own_draft(path, header.offset) as (draft, file):
                digest, is_blob = _receive_file(source, file, header, on_bytes), bool(_BLOB.search(path))
                if not digest or (is_blob and digest != header.name):
                    os.unlink(draft)
                    continue
                os.utime(draft, ns=(UNTOUCHED_NS if is_blob else header.entry.modified_ns,) * 2)
                os.replace(draft, path)
        arrived[header.name] = header.entry


@contextlib.contextmanager
def _own_draft(path: str, offset: int) -> Iterator[tuple[str, IO[bytes]]]:
    """Open a file's draft. If another command is sending the same file, this one gets a draft to itself."""
    draft = draft_of(path)
    with open(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as shared:
        try:
            fcntl.flock(shared, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = os.path.samestat(os.fstat(shared.fileno()), os.lstat(draft))
        except OSError:
            is_free = False
        if is_free:
            yield draft, shared
            return
        try:
            with open(own := f"{draft}.{os.urandom(4).hex()}{PARTIAL}", "w+b") as file:
                if offset:
                    shutil.copyfileobj(shared, file)
                    file.seek(0)
                yield own, file
        finally:
            discard(own)


def make_parent(folder: str, path: str) -> None:
    parent, root = os.path.realpath(os.path.dirname(path)), os.path.realpath(folder)
    if os.path.commonpath([root, parent]) != root:
        raise NodeError(f"{path} would be written through a link that leads out of {folder}.")
    os.makedirs(parent, exist_ok=True)


def _receive_file(source: Wire, file: IO[bytes], header: _Header, on_bytes: OnBytes | None) -> str | None:
    """Returns the file's SHA-256 if it has arrived whole."""
    size, _, mode = header.entry
    digest = digest_of(file, header.offset)
    file.truncate()
    left = size - header.offset
    while left:
        chunk = source.take(min(left, CHUNK_BYTES))
        digest.update(chunk)
        file.write(chunk)
        left -= len(chunk)
        if on_bytes:
            on_bytes(len(chunk))
    file.flush()
    os.fchmod(file.fileno(), mode & 0o777)
    return str(digest.hexdigest()) if json.loads(source.read_line()) == digest.hexdigest() else None
