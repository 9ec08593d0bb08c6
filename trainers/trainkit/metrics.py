"""metrics.jsonl: one JSON object a line, appended by rank 0."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path

PATH = Path("metrics.jsonl")


def append(**values: float) -> None:
    row = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
    with PATH.open("ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed run tore its last line
                file.write(b"\n")
        file.write(json.dumps(row).encode() + b"\n")
