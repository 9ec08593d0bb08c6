"""What a file's own bytes say of it: whether it is text, and whether it is whole or cut short."""

from __future__ import annotations

import contextlib
import json
import os
import re

MAX_JSON_BYTES = 20_000_000
_NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".pickle")


def is_text(start: bytes) -> bool:
    return not re.search(rb"[\0-\x08\x0e-\x1a]|^\x80", start)


def is_complete(path: str) -> bool | None:
    """Judges torch.save's zip, safetensors, pickle and JSON. None for a format that cannot be judged."""
    if os.path.islink(path):
        return True
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = file.read(8)
        if b"PK\x03\x04".startswith(start[:4]) and start:
            file.seek(max(0, size - 22))
            return file.read(4) == b"PK\x05\x06"  # A zip's directory is written last.
        if not start:
            return False if path.endswith((*_NEVER_EMPTY, ".json")) else None
        if path.endswith(".safetensors"):
            header_size = int.from_bytes(start, "little")
            try:
                tensors = json.loads(file.read(min(header_size, MAX_JSON_BYTES)))
            except ValueError:
                return False
            ends = [entry["data_offsets"][1] for entry in tensors.values() if "data_offsets" in entry]
            return bool(size >= 8 + header_size + max(ends, default=0))
        file.seek(max(0, size - 64))
        end = file.read()
    # torch.save's old format starts as a pickle too, with this number, but does not end as one.
    if path.endswith((".pkl", ".pickle")) and start[0] == 0x80 and not start.startswith(b"\x80\x02\x8a\x0a"):
        return end.endswith(b".")
    if path.endswith(".json") and start[:1] in b"{[" and size < MAX_JSON_BYTES:
        with contextlib.suppress(ValueError, RecursionError), open(path, "rb") as file:
            # Only its first document, since some scripts write one on each line.
            return bool(json.JSONDecoder().raw_decode(file.read().decode(errors="replace")))
        return False
    return None
