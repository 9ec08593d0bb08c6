"""ec2ddp as a user has it: installed from the built wheel, with no extras and none of the tests' packages.

`scripts/setup dev` runs this module, which takes the dependencies from the package index. A lab only renews
the wheel, and needs no index for that.
"""

import fcntl
import functools
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[3]
PROJECT = REPOSITORY / "pyproject.toml"
# With the newest dependencies, and with the oldest that pyproject.toml allows.
PLAIN, LOWEST = Path(sys.prefix, "plain"), Path(sys.prefix, "lowest")
LOWEST_PYTHON = Path("/var/cache/ec2ddp-lab/python3.10/bin/python3")
UV = Path(sys.executable).with_name("uv")


def _run(*argv):
    subprocess.run(list(map(str, argv)), check=True, timeout=900, cwd=REPOSITORY, stdout=subprocess.DEVNULL)


def _digest(paths):
    return hashlib.sha256(b"".join(bytes(path) + path.read_bytes() for path in sorted(paths))).hexdigest()


def _holds(stamp, text):
    return stamp.exists() and stamp.read_text() == text


def _install_wheel(prefix, installer):
    with tempfile.TemporaryDirectory() as folder:
        _run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder)
        _run(*installer, *Path(folder).glob("*.whl"))
    _run(prefix / "bin/python", "-m", "compileall", "-q", *prefix.glob("lib/*/site-packages/ec2ddp"))


def _uv_install(prefix, *flags):
    return [UV, "pip", "install", "--quiet", "--python", prefix / "bin/python", "--link-mode=copy", *flags]


@functools.cache
def current(prefix=PLAIN):
    """The environment at `prefix`, once it has the wheel of the sources as they are now."""
    assert (prefix / "dependencies").exists(), f"{prefix} is missing: run scripts/setup dev"
    found = (path for name in ("src", "infra", "trainers") for path in (REPOSITORY / name).rglob("*"))
    digest = _digest([PROJECT, *(path for path in found if path.is_file() and path.suffix != ".pyc")])
    with open(prefix / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _holds(prefix / "sources", digest):
            _install_wheel(prefix, _uv_install(prefix, "--offline", "--no-deps", "--reinstall"))
            (prefix / "sources").write_text(digest)
    return prefix


def main():
    oldest = LOWEST_PYTHON if LOWEST_PYTHON.exists() else sys.executable
    for prefix, python in ((PLAIN, sys.executable), (LOWEST, oldest)):
        if not _holds(prefix / "dependencies", stamp := f"{python} {_digest([PROJECT])}"):
            shutil.rmtree(prefix, ignore_errors=True)
            _run(python, "-m", "venv", "--without-pip", prefix)
            if prefix == PLAIN:
                pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
                _install_wheel(prefix, [*pip, "install", "--quiet"])
            else:
                _run(*_uv_install(prefix, "--resolution=lowest-direct", "--compile-bytecode", "-r", PROJECT))
            # For a PATH, on which this environment's Python would hide the one with PyTorch.
            (prefix / "command").mkdir()
            (prefix / "command/ec2ddp").symlink_to("../bin/ec2ddp")
            (prefix / "dependencies").write_text(stamp)
        current(prefix)


if __name__ == "__main__":
    main()
