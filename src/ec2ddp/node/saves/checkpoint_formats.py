"""What a file in a checkpoint is: a draft, a log, or state that is whole or cut short."""

from __future__ import annotations

import contextlib
import json
import os
import re

MAX_JSON_BYTES = 20_000_000

# What atomic writers leave behind: `tmp-checkpoint-5/`, `last.pt.tmp`, `last.tmp.pt`.
_DRAFT = re.compile(r"/\.?tmp[-_.]|\.(tmp|temp|part|partial|incomplete)(/|$)|\.tmp\.")
_NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".pickle")
# A folder whose name says that it holds one save: `checkpoint-500`, `global_step5`.
STEP_FOLDER = r"[^/]*(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+"
_SETTINGS_OF_A_STEP = re.compile(rf"(^|/){STEP_FOLDER}/(.*[/_-])?(config|args|hparams)\.(json|yaml|yml)$")
_IN_A_STEP = re.compile(rf"(^|/){STEP_FOLDER}/")
_STATUS = re.compile(r"(^|[/_-])(status|progress)(\.(txt|json|yaml|yml))?$")
_SIDE_FILE = re.compile(
    r"\.(log|out|err|jsonl|csv|tsv|lock|pid|yaml|yml|png|html)$|tfevents|(^|/)(wandb|logs?|tensorboard)/"
    r"|(^|[/_-])(logs?|status|progress|heartbeat|metrics|config|args|hparams|stdout|stderr)(\.(txt|json))?$"
)


def is_draft(name: str) -> bool:
    """Whether a name within the checkpoint's folder is that of an unfinished file."""
    return bool(_DRAFT.search(f"/{name}"))


def is_named_as_side_file(name: str) -> bool:
    """Whether it is a side file: a log, status or setting, which never makes or delays a save."""
    return bool(_SIDE_FILE.search(name)) and not is_never_side_file(name)


def is_never_side_file(name: str) -> bool:
    """Whether it must not be a side file, which would outlive a torn save and lead to it.

    DeepSpeed's `latest` names the folder to load. The Hugging Face Trainer begins a step folder with its
    config.json, and resumes from the folder with the highest number.
    """
    return os.path.basename(name) == "latest" or bool(_SETTINGS_OF_A_STEP.search(name))


def stays_at_restart(rider: str, is_saved: bool) -> bool:
    """Whether a side file is kept. A log is, but a script may resume from a status file."""
    return not _STATUS.search(rider) if is_saved else not _IN_A_STEP.search(rider)


def is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return not re.search(rb"[\0-\x08\x0e-\x1a]", file.read(512)) and not path.endswith(_NEVER_EMPTY)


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
