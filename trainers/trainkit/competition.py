"""A Kaggle competition's files, fetched with Kaggle's own client."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

from trainkit.download import locked
from trainkit.errors import TrainingError, say

DOWNLOAD_TIMEOUT_S = 90 * 60
LAST_FILE = "train.csv"  # put in place last, so that its presence means that all are there


def _client() -> list[str]:
    if program := shutil.which("kaggle"):
        return [program]
    if importlib.util.find_spec("kaggle"):  # installed, but its script is not on PATH
        return [sys.executable, "-c", "from kaggle.cli import main; main()"]
    raise TrainingError("The kaggle client is missing. Run: pip install -r requirements-cassava.txt")


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as files:
            needed, free = sum(file.file_size for file in files.infolist()), shutil.disk_usage(folder).free
            if needed > free:
                raise TrainingError(
                    f"Unpacking needs {needed / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free."
                )
            say(f"Unpacking {needed / 1e9:.1f} GB into {folder}")
            # The TFRecords repeat the images in a form that is of no use here.
            files.extractall(folder, [n for n in files.namelist() if n != LAST_FILE and "tfrecords" not in n])
            partial = folder / f"{LAST_FILE}.tmp"
            partial.write_bytes(files.read(LAST_FILE))
            partial.replace(folder / LAST_FILE)
    except (OSError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        archive.unlink(missing_ok=True)
        raise TrainingError(f"Cannot unpack {archive}: {error}. Run again to download it afresh.") from None
    archive.unlink()


def download(competition: str, folder: Path) -> None:
    """The client reads its credentials from the environment or ~/.kaggle, never from an argument."""
    if (folder / LAST_FILE).exists():
        return
    with locked(folder):
        if (folder / LAST_FILE).exists():
            return
        say(f"Downloading {competition} to {folder}")
        command = [*_client(), "competitions", "download", "-c", competition, "-p", str(folder)]
        try:
            status = subprocess.call(command, stdin=subprocess.DEVNULL, timeout=DOWNLOAD_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise TrainingError(f"kaggle took over {DOWNLOAD_TIMEOUT_S // 60} minutes. Run again.") from None
        archive = folder / f"{competition}.zip"
        if status != 0 or not archive.exists():
            raise TrainingError(
                f"kaggle could not download {competition}. Accept the competition's rules on Kaggle, and set "
                "KAGGLE_API_TOKEN, or KAGGLE_USERNAME and KAGGLE_KEY (with ec2ddp, pass each as --secret). "
                "Or bring the data yourself and give --data-dir."
            )
        _unpack(archive, folder)
