"""What every kind of store does, and the keys under which a run lies in one."""

from __future__ import annotations

from typing import Protocol, TypeVar

from ec2ddp.core.files.documents import Format
from ec2ddp.core.files.listing import Listing
from ec2ddp.core.rpc.streaming import OnBytes, Sources

Value = TypeVar("Value")
# Where code and data lie, each blob under the SHA-256 of its content.
POOL = "pool"


class Store(Protocol):
    """Files under keys such as `saves/RUN/000007.json`. Each is written whole or not at all."""

    def read(self, key: str) -> str | None: ...

    def write(self, key: str, text: str) -> None: ...

    def children(self, prefix: str) -> list[str]: ...

    def listing(self, prefix: str) -> Listing: ...

    def put(
        self, prefix: str, listing: Listing, sources: Sources, on_bytes: OnBytes | None = None
    ) -> Listing:
        """Upload files, and return those that arrived whole, as they were when they were read."""

    def get(self, prefix: str, listing: Listing, folder: str, on_bytes: OnBytes | None = None) -> Listing:
        """Download files, and return those that arrived whole."""

    def remove(self, prefix: str, names: list[str]) -> None: ...

    def has_blobs(self, prefix: str, names: list[str]) -> list[str]:
        """Those of these blobs that it holds, and that nobody has written to."""

    def room(self) -> float:
        """How many more bytes it takes."""


def copy_key(node: str, run_id: str) -> str:
    return f"mirror/{node}/runs/{run_id}"


def saves_key(run_id: str) -> str:
    return f"saves/{run_id}"


def blobs_key(run_id: str) -> str:
    return f"saves/{run_id}/blobs"


def read_document(store: Store, key: str, form: Format[Value]) -> Value | None:
    return None if (text := store.read(key)) is None else form.loads(text, f"{key} in the store")


def bucket_of(url: str) -> str:
    return url.split("/")[2]
