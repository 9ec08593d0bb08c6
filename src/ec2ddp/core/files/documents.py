"""Small files that are written whole or not at all, and the one way in which their formats change."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
from typing import Any, Callable, Dict, Generic, TypeVar, Union

from ec2ddp.core.codec import decode, encode
from ec2ddp.core.files.copying import DISK_RESERVE_BYTES
from ec2ddp.core.files.listing import PARTIAL, Listing
from ec2ddp.errors import DamagedError, NewerFormatError

Value = TypeVar("Value")
Document = Dict[str, Any]
Place = Union[str, "os.PathLike[str]"]

BALLAST_BYTES = 4_000_000
_ballast: list[str] = []


class Format(Generic[Value]):
    """One kind of stored document. The first migration turns format 1 into 2, the next 2 into 3."""

    def __init__(self, kind: type[Value], remedy: str, *migrations: Callable[[Document], Document]) -> None:
        """`remedy` tells the user what to do about a damaged one."""
        self.version = len(migrations) + 1
        self._kind, self._remedy, self._migrations = kind, remedy, migrations

    def parse(self, document: Any, source: object) -> Value:
        try:
            version = int(document.pop("format", 1))
            if version < 1:
                raise ValueError(version)
            if version > self.version:
                raise NewerFormatError(
                    f"{source} has format {version}, of a newer ec2ddp. Upgrade ec2ddp to read it."
                )
            for migrate in self._migrations[version - 1 :]:
                document = migrate(document)
            return decode(self._kind, document)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise DamagedError(f"{source} is damaged. {self._remedy}") from None

    def read(self, path: Place) -> Value | None:
        """Read and migrate a document. None only if there is no such file."""
        document = read_json(path, object, self._remedy)
        return None if document is None else self.parse(document, path)

    def read_cache(self, path: Place) -> Value | None:
        with contextlib.suppress(DamagedError):
            return self.read(path)
        return None

    def write(self, path: Place, value: Value) -> None:
        write_text(path, self.dumps(value))

    def dumps(self, value: Value) -> str:
        return encode({"format": self.version, **(value if isinstance(value, dict) else vars(value))})

    def loads(self, text: str, source: object) -> Value:
        document = None
        with contextlib.suppress(ValueError, RecursionError):
            document = json.loads(text)
        return self.parse(document, source)


def read_json(path: Place, kind: type[Value], remedy: str = "") -> Value | None:
    try:
        with open(path, "rb") as file:
            if (document := json.load(file)) is None:
                raise ValueError(document)
            return decode(kind, document)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError):
        raise DamagedError(f"{path} is damaged or cannot be read. {remedy}") from None


def read_cache(path: Place, kind: type[Value]) -> Value | None:
    """Read a file whose loss only means more work, so that a damaged one counts as absent."""
    with contextlib.suppress(DamagedError):
        return read_json(path, kind)
    return None


def read_listing(path: Place) -> Listing:
    return read_cache(path, Listing) or {}


def write_json(path: Place, document: object) -> None:
    write_text(path, encode(document))


def write_text(path: Place, text: str, mode: int = 0o600) -> None:
    """Write a private file atomically. On a full disk the ballast is given up for it."""
    draft = f"{path}.{os.urandom(4).hex()}{PARTIAL}"
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not _ballast:
            raise
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_ballast.pop())
        write_text(path, text, mode)


def carry_ballast(path: str) -> None:
    """Set some room aside, so that a job which fills the disk can still be stopped, explained and fetched."""
    _ballast.append(path)
    with contextlib.suppress(OSError):
        if not os.path.exists(path) and shutil.disk_usage(os.path.dirname(path)).free > DISK_RESERVE_BYTES:
            with open(path, "wb") as file:
                file.write(bytes(BALLAST_BYTES))
