"""S3 as a store. On nodes, botocore is the laptop's copy, and credentials come from the instance's role."""

from __future__ import annotations

import contextlib
import math
import os
import random
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator
from urllib.parse import quote, unquote_to_bytes

from ec2ddp.core.files.copying import discard, draft_of, inside, stamp
from ec2ddp.core.files.listing import Entry, Listing, checksum, signature
from ec2ddp.core.rpc.streaming import OnBytes, Sources, make_parent, source_path
from ec2ddp.core.run.roster import StoreAt
from ec2ddp.core.store.aws_session import session_for
from ec2ddp.core.store.protocol import POOL
from ec2ddp.errors import NodeError

# These two bound the memory that a transfer takes.
PART_BYTES = 8 << 20
PARTS_AT_ONCE = 64
# Each of these is three of botocore's own attempts, which do not cover a body that breaks off.
PART_TRIES = 5
MAX_PARTS = 10_000
MAX_DELETED_AT_ONCE = 1000
# From this many on, one listing is quicker than a question about each.
MANY_BLOBS = 200


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise NodeError(f"{url} cannot be used: {error}. Check its name, and your access to it.") from None


class Bucket:
    def __init__(self, at: StoreAt, profile: str | None = None) -> None:
        import botocore.config

        self.url = str(at.url)
        self._bucket, _, prefix = self.url[len("s3://") :].partition("/")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        with _explained(self.url):
            own = {"ec2_metadata_service_endpoint": at.metadata_url, "metadata_service_num_attempts": 3}
            # Otherwise each part gets a checksum of a kind that its upload has not announced.
            session = session_for(
                profile, request_checksum_calculation="when_required", **(own if at.metadata_url else {})
            )
            config = botocore.config.Config(
                connect_timeout=10, retries={"mode": "standard"}, max_pool_connections=PARTS_AT_ONCE
            )
            self._s3: Any = session.create_client("s3", at.region, endpoint_url=at.endpoint, config=config)

    @property
    def endpoint(self) -> str | None:
        """The URL of S3, or None for AWS's own."""
        url: str = self._s3.meta.endpoint_url
        return None if ".amazonaws.com" in url else url

    def _at(self, key: str) -> dict[str, str]:
        # A file's name may be any bytes, and a key must be text.
        return {"Bucket": self._bucket, "Key": self._prefix + quote(os.fsencode(key), "/=+,@ ")}

    def read(self, key: str) -> str | None:
        with _explained(self.url), contextlib.suppress(self._s3.exceptions.NoSuchKey):
            return str(self._s3.get_object(**self._at(key))["Body"].read().decode(errors="replace"))
        return None

    def write(self, key: str, text: str) -> None:
        with _explained(self.url):
            self._s3.put_object(**self._at(key), Body=text.encode())

    def _list(self, prefix: str, **options: str) -> Iterator[tuple[str, Any]]:
        start = self._at(f"{prefix}/")["Key"]
        with _explained(self.url):
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=start, **options
            )
            for found in pages.search("[Contents, CommonPrefixes][][]"):
                yield (
                    os.fsdecode(unquote_to_bytes((found.get("Key") or found["Prefix"])[len(start) :])),
                    found,
                )

    def children(self, prefix: str) -> list[str]:
        return sorted(name.rstrip("/") for name, _ in self._list(prefix, Delimiter="/"))

    def listing(self, prefix: str) -> Listing:
        return {name: Entry(found["Size"], 0, stat.S_IFREG | 0o644) for name, found in self._list(prefix)}

    def put(
        self, prefix: str, listing: Listing, sources: Sources, on_bytes: OnBytes | None = None
    ) -> Listing:
        def one(name: str) -> Entry | None:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                at, blob = self._at(f"{prefix}/{name}"), name if prefix == POOL else None
                entry = self._put(at, source_path(sources, name), listing[name], blob)
                if on_bytes:
                    on_bytes(listing[name].size)
                return entry
            return None

        return self._each(one, listing)

    def _put(self, at: dict[str, str], path: str, entry: Entry, blob: str | None) -> Entry | None:
        """A `blob` is uploaded only if the listed part of the file has that hash."""
        if stat.S_ISLNK(entry.mode):
            self._s3.put_object(**at, Body=os.fsencode(os.readlink(path)))
            return entry
        with open(path, "rb") as file:
            entry = entry if blob else signature(os.fstat(file.fileno()))

            def is_whole() -> bool:
                if blob:
                    return checksum(path, entry.size) == blob
                now = signature(os.fstat(file.fileno()))
                return now == entry or now.size > entry.size  # A log that only grew is good up to there.

            def part(number: int, start: int, size: int) -> dict[str, Any]:
                body = os.pread(file.fileno(), size, start)
                reply = _repeating(lambda: self._s3.upload_part(**at, PartNumber=number, Body=body))
                return {"PartNumber": number, "ETag": reply["ETag"]}

            if entry.size <= PART_BYTES:
                body = file.read(entry.size)
                return (
                    entry if is_whole() and _repeating(lambda: self._s3.put_object(**at, Body=body)) else None
                )
            at = {**at, "UploadId": self._s3.create_multipart_upload(**at)["UploadId"]}
            parts = None
            try:
                parts = _in_parts(part, entry.size)
            finally:
                if not (is_done := bool(parts) and is_whole()):
                    self._s3.abort_multipart_upload(**at)
            if is_done and self._s3.complete_multipart_upload(**at, MultipartUpload={"Parts": parts}):
                return entry
            return None

    def get(self, prefix: str, listing: Listing, folder: str, on_bytes: OnBytes | None = None) -> Listing:
        def one(name: str) -> Entry | None:
            with contextlib.suppress(self._s3.exceptions.NoSuchKey):
                make_parent(folder, path := inside(folder, name))
                self._get(self._at(f"{prefix}/{name}"), draft_of(path), listing[name], on_bytes)
                stamp(draft_of(path), listing[name])
                os.replace(draft_of(path), path)
                return listing[name]
            return None

        return self._each(one, listing)

    def _get(self, at: dict[str, str], draft: str, entry: Entry, on_bytes: OnBytes | None) -> None:
        first = _repeating(lambda: self._s3.get_object(**at))
        discard(draft)
        if stat.S_ISLNK(entry.mode):
            return os.symlink(first["Body"].read(), os.fsencode(draft))
        unread = {0: first}

        def read(start: int, size: int) -> None:
            # All of one version, should the object be replaced meanwhile.
            wanted = {"Range": f"bytes={start}-{start + size - 1}", "IfMatch": first["ETag"]}
            body = (unread.pop(start, None) or self._s3.get_object(**at, **wanted))["Body"]
            with open(draft, "r+b") as file:
                file.seek(start)
                while left := start + size - file.tell():
                    if not file.write(body.read(min(left, 1 << 20))):
                        raise ConnectionError(f"only a part of {at['Key']} arrived")

        def part(number: int, start: int, size: int) -> None:
            _repeating(lambda: read(start, size))
            if on_bytes:
                on_bytes(size)

        with open(draft, "wb"), contextlib.closing(first["Body"]):
            _in_parts(part, first["ContentLength"])
        return None

    def _each(self, one: Callable[[str], Entry | None], listing: Listing) -> Listing:
        """Transfer the small files side by side, and then each large one in parts."""
        small = [name for name, entry in listing.items() if entry.size <= PART_BYTES]
        with _explained(self.url), ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            done = dict(zip(small, pool.map(one, small)))
            done.update({name: one(name) for name in listing if name not in done})
        return {name: entry for name, entry in done.items() if entry}

    def remove(self, prefix: str, names: list[str]) -> None:
        keys = [{"Key": self._at(f"{prefix}/{name}")["Key"]} for name in names]
        with _explained(self.url):
            for start in range(0, len(keys), MAX_DELETED_AT_ONCE):
                reply = self._s3.delete_objects(
                    Bucket=self._bucket, Delete={"Objects": keys[start : start + MAX_DELETED_AT_ONCE]}
                )
                for refused in reply.get("Errors", ()):
                    raise NodeError(f"{self.url} would not delete a file: {refused['Message']}")

    def has_blobs(self, prefix: str, names: list[str]) -> list[str]:
        if len(names) >= MANY_BLOBS:
            return list(self.listing(prefix).keys() & set(names))

        def is_there(name: str) -> bool:
            try:
                return bool(self._s3.head_object(**self._at(f"{prefix}/{name}")))
            except self._s3.exceptions.ClientError as error:
                if error.response["Error"]["Code"] != "404":
                    raise
            return False

        with _explained(self.url), ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            return [name for name, found in zip(names, pool.map(is_there, names)) if found]

    def create(self, key: str, text: str) -> bool:
        """Write a key unless it exists. Of several who try at once, one succeeds."""
        with _explained(self.url):
            try:
                self._s3.put_object(**self._at(key), Body=text.encode(), IfNoneMatch="*")
            except self._s3.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in ("PreconditionFailed", "ConditionalRequestConflict"):
                    return False
                raise
        return True

    def room(self) -> float:
        return math.inf


def _in_parts(work: Callable[[int, int, int], Any], size: int) -> list[Any]:
    step = max(PART_BYTES, size // MAX_PARTS + 1)
    parts = [(number, start, min(step, size - start)) for number, start in enumerate(range(0, size, step), 1)]
    with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
        return list(pool.map(lambda part: work(*part), parts))


def _repeating(request: Callable[[], Any]) -> Any:
    """Make one part's request, and again after a broken read or while S3 scales to a new rate."""
    from botocore import exceptions

    broken = (
        ConnectionError,
        exceptions.IncompleteReadError,
        exceptions.ResponseStreamingError,
        exceptions.ReadTimeoutError,
    )
    for tries in range(PART_TRIES - 1):
        try:
            return request()
        except broken:
            pass
        except exceptions.ClientError as error:
            if error.response["Error"]["Code"] not in ("SlowDown", "503"):
                raise
            time.sleep(random.uniform(0, 2**tries))
    return request()
