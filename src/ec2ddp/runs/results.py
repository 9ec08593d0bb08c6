"""A fetched run's folder on this machine, and its run.json."""

import json
from pathlib import Path

from ec2ddp import state
from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.run.info import RunInfo

RECORD = "run.json"
FETCHED = Format(Document, "Fetch the run again.")


def begin(to: Path, run: RunInfo) -> Path:
    folder = to / run.id
    folder.mkdir(parents=True, exist_ok=True)
    if to.name == state.RESULTS_FOLDER:
        (to / ".gitignore").write_text("*\n")
    (folder / RECORD).write_text(json.dumps({"format": FETCHED.version, **run.document()}, indent=2))
    return folder


def names_in(root: Path) -> dict[Path, tuple[str, None, str | None]]:
    """Each fetched run's id and label, oldest first."""
    records = {folder: FETCHED.read_cache(folder / RECORD) or {} for folder in root.glob("*/")}
    oldest_first = sorted(records, key=lambda folder: str(records[folder].get("created")))
    return {folder: (folder.name, None, records[folder].get("label")) for folder in oldest_first}
