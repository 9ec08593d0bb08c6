"""Earlier releases: the samples that they stored, and their code, which comes from git's history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
STORED = REPOSITORY / "tests/stored"
# Each release is known by its commit, since both call themselves 0.1.0.
FIRST, SECOND = RELEASES = ("86e5254", "c86483a")
FIRST_DEPLOYED_AT = 1798189200

LAUNCHER = """\
import json
import os
import sys

from ec2ddp.cli import main

try:
    main()
finally:
    files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "ec2ddp"]
    assert all(file.startswith(os.path.dirname(__file__) + "/") for file in files), files
"""


def unpack(sample, folder, home):
    """Copies a sample to `folder`, with `home` in place of /home/ana."""
    for source in (path for path in sample.rglob("*") if path.is_file() or path.is_symlink()):
        target = folder / source.relative_to(sample)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            target.symlink_to(source.readlink())
            continue
        target.write_bytes(source.read_bytes().replace(b"/home/ana", bytes(home)))
        target.chmod(0o644)
        os.utime(target, (FIRST_DEPLOYED_AT, FIRST_DEPLOYED_AT))
    # Outputs are told from deployed files by their time, which git does not keep.
    for listing in folder.rglob("deployed.json"):
        for name, (_, time_ns, _) in json.loads(listing.read_text()).items():
            if (deployed := listing.parent / "work" / name).exists():
                os.utime(deployed, ns=(time_ns, time_ns))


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
