"""Turns the bytes of a user's file into text. No other module chooses an encoding for them."""

from __future__ import annotations

import io
import json
import os
from typing import IO


def as_text(file: io.BufferedReader, errors: str = "replace") -> IO[str]:
    """Reads UTF-8 or UTF-16, with or without a byte order mark, and with any line ends."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


def read_text(path: str | os.PathLike[str], limit: int = -1, errors: str = "replace") -> str:
    """Returns the file's first `limit` characters."""
    with open(path, "rb") as file, as_text(file, errors) as text:
        return text.read(limit)
