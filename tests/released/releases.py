"""Earlier releases: the samples that they stored, and their code, which comes from git's history."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
STORED = REPOSITORY / "tests/stored"
# Each release is known by its commit, since both call themselves 0.1.0.
FIRST, SECOND = RELEASES = ("86e5254", "c86483a")

LAUNCHER = """\
import os
import sys

from ec2ddp.cli import main

try:
    main()
finally:
    files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "ec2ddp"]
    assert all(file.startswith(os.path.dirname(__file__) + "/") for file in files), files
"""


def check_out(release, folder, *paths):
    """Copies a release's files from git. Without the history this skips the test, or in CI fails it."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", release, *paths], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        give_up(f"needs commit {release}, so a clone with its history: {archive.stderr.decode()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def command_of(release, folder):
    """Returns the words that run a release's command, which fails if any of today's code was imported."""
    check_out(release, folder, "src", "infra", "trainers")
    # A script's own folder comes before the installed package.
    (folder / "src/release.py").write_text(LAUNCHER)
    return [sys.executable, folder / "src/release.py"]
