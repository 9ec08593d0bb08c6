"""Where a fetched run lies on this machine, and its run.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FOLDER = "ec2ddp-runs"
FORMAT = 1
RECORD = "run.json"


def begin(to: Path, record: Mapping[str, Any]) -> Path:
    """Make the folder of the run that `record` describes, and return it."""
    folder = to / str(record["id"])
    folder.mkdir(parents=True, exist_ok=True)
    if to.name == FOLDER:
        (to / ".gitignore").write_text("*\n")
    (folder / RECORD).write_text(json.dumps({"format": FORMAT, **record}, indent=2))
    return folder
