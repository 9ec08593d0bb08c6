"""Lists a project's files to deploy: git's view of it, less .ec2ddpignore and what never travels."""

import functools
import itertools
import os
import re
import stat
import subprocess
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ec2ddp import state
from ec2ddp.console import Console
from ec2ddp.core.files.listing import Listing, signature, total_size
from ec2ddp.core.files.text import read_text
from ec2ddp.core.files.trees import Content, key_of
from ec2ddp.errors import UsageError
from ec2ddp.model.units import format_size
from ec2ddp.runs.hashing import LocalTree, Statuses, hash_files

IGNORE_FILE = ".ec2ddpignore"
MAX_FILES = 200_000
BIG_UPLOAD_BYTES = 500_000_000

# The folders with credentials matter when the project is a home folder.
_NEVER = re.compile(
    rf"(?:^|/)(?:\.git|\.env(?:rc|\.[^/]*)?|\.aws|\.ssh|__pycache__|{state.RESULTS_FOLDER})(?:/|$)"
)
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Project:
    folder: Path
    files: Listing
    # Links whose folders, or missing files, lie outside the project.
    leading_out: tuple[str, ...] = ()
    statuses: Statuses = field(default_factory=dict, compare=False)

    @functools.cached_property
    def tree(self) -> LocalTree:
        top = str(self.folder)
        hashes = hash_files(top, self.statuses)
        files = {
            name: Content(*entry, hashes[name])
            if name in hashes
            else Content(*entry, link=os.readlink(f"{top}/{name}"))
            for name, entry in self.files.items()
        }
        return LocalTree(top, key_of(files), lambda: files)

    @property
    def size(self) -> int:
        return total_size(self.files)

    def require(self, *names: str | None) -> None:
        for name in filter(None, names):
            if os.path.isabs(name) or os.path.normpath(name).startswith("../"):
                raise UsageError(f"{name} would not be deployed. Name a file in {self.folder}, from there.")
            if os.path.normpath(name) not in self.files:
                raise UsageError(f"{name} would not be deployed: .gitignore or {IGNORE_FILE} excludes it.")

    def warn(self, console: Console, given: Container[str] = ()) -> None:
        """Warns of links that may dangle, and of a large upload. The nodes get the `given` paths as data."""
        if links := [name for name in self.leading_out if name not in given and f"{name}/" not in given]:
            console.warn(
                f"the link {', '.join(links[:5])} leads out of the project, and may dangle on a node. "
                f"Send what it holds with `--data {links[0]}={links[0]}`, or list it in {IGNORE_FILE}."
            )
        if self.size > BIG_UPLOAD_BYTES:
            largest = sorted(self.files, key=lambda name: -self.files[name].size)[:3]
            listed = ", ".join(f"{name} ({format_size(self.files[name].size)})" for name in largest)
            console.warn(
                f"the project is {format_size(self.size)}, and each run gets a copy. Largest: {listed}. "
                f"List data in {IGNORE_FILE}, and send it once: with `ec2ddp push`, or to a shared disk."
            )


def scan(folder: Path) -> Project:
    ignored = _matcher(folder / IGNORE_FILE)
    root = f"{folder}/"
    is_environment = _environment_test(root)
    files: Statuses = {}
    leading_out = []
    own_state = os.path.relpath(state.home().resolve(), folder) + "/"  # It holds the clusters' keys.
    for name in itertools.chain(_candidates(folder), ["uv.lock"]):  # Libraries often have git ignore it.
        if name.startswith(own_state):
            continue
        if (ignored and ignored(name)) or _NEVER.search(name) or is_environment(name.rpartition("/")[0]):
            continue
        try:
            status = os.lstat(root + name)
            # A link that leaves the project would dangle on a node, so its file travels instead.
            if stat.S_ISLNK(status.st_mode) and _leaves(folder, name):
                if os.path.isfile(root + name):
                    status = os.stat(root + name)
                else:
                    leading_out.append(name)
        except (FileNotFoundError, NotADirectoryError):
            continue  # Deleted, but not yet committed.
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            files[name] = status
        if len(files) > MAX_FILES:
            raise UsageError(
                f"{folder} has more than {MAX_FILES:,} files to deploy. List data folders in {IGNORE_FILE} "
                "and send them with `ec2ddp push`."
            )
    return Project(folder, {name: signature(one) for name, one in files.items()}, tuple(leading_out), files)


def _leaves(folder: Path, name: str) -> bool:
    link = folder / name
    return os.path.isabs(os.readlink(link)) or not Path(os.path.realpath(link)).is_relative_to(folder)


def _environment_test(root: str) -> Callable[[str], bool]:
    known = {"": False}

    def inside(directory: str) -> bool:
        if directory not in known:
            known[directory] = inside(directory.rpartition("/")[0]) or _is_environment(root + directory)
        return known[directory]

    return inside


def _is_environment(directory: str) -> bool:
    return any(os.path.exists(f"{directory}/{mark}") for mark in _ENVIRONMENT_MARKS)


def _candidates(folder: Path) -> Iterator[str]:
    listed = _git(folder, "ls-files", "-z", "--stage", "--others", "--exclude-standard")
    # A folder that its repository ignores, such as an installed package, lists nothing.
    if not listed:
        yield from _walk(folder, "", [])
        return
    for record in os.fsdecode(listed).split("\0")[:-1]:
        tracked = record[6:7] == " " and record[:6].isdigit() and "\t" in record
        name = record.partition("\t")[2] if tracked else record
        if name.endswith("/") or (tracked and record.startswith("160000")):  # A repository within.
            nested = name.rstrip("/")
            if (folder / nested / ".git").exists():
                yield from (f"{nested}/{inner}" for inner in _candidates(folder / nested))
        else:
            yield name


def revision(folder: Path) -> tuple[str | None, bool | None]:
    """Returns the commit that is checked out, and whether the folder differs from it."""
    lines = _git(folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch", ".").splitlines()
    if not (found := re.match(rb"# branch.oid ([0-9a-f]+)$", lines[0] if lines else b"")):
        return None, None
    return found[1].decode(), any(not line.startswith(b"#") for line in lines)


def _git(folder: Path, *args: str) -> bytes:
    """Returns git's output, or nothing outside a repository. Only git knows which files are private."""
    if not any((place / ".git").exists() for place in (folder, *folder.parents)):
        return b""
    try:
        done = subprocess.run(["git", "-C", folder, *args], capture_output=True, timeout=120)
    except FileNotFoundError:
        return b""
    except subprocess.TimeoutExpired:
        raise UsageError(f"git took over 2 minutes to list {folder}. Add data to .gitignore.") from None
    if done.returncode and any((place / ".git/HEAD").exists() for place in (folder, *folder.parents)):
        said = done.stderr.decode(errors="replace").strip()
        raise UsageError(f"git will not say which files of {folder} to leave out, so none is sent:\n{said}")
    return done.stdout


def _walk(folder: Path, prefix: str, rules: list[tuple[str, Callable[[str], bool]]]) -> Iterator[str]:
    """Lists the files without git. The .gitignore files still count."""
    if matcher := _matcher(folder / prefix / ".gitignore"):
        rules = [*rules, (prefix, matcher)]
    for entry in sorted(os.scandir(folder / prefix), key=lambda entry: entry.name):
        is_folder = entry.is_dir(follow_symlinks=False)
        name = prefix + entry.name + ("/" if is_folder else "")
        if _NEVER.search(name) or any(matches(name[len(start) :]) for start, matches in rules):
            continue
        if not is_folder:
            yield name
        elif not _is_environment(entry.path):
            yield from _walk(folder, name, rules)


def _matcher(path: Path) -> Callable[[str], bool] | None:
    if not path.is_file():
        return None
    import pathspec

    try:
        text = read_text(path, errors="surrogateescape")  # As the names of files are decoded.
        return pathspec.GitIgnoreSpec.from_lines(text.splitlines()).match_file
    except ValueError as error:
        raise UsageError(f"{path}: {error}. Write it like a .gitignore.") from None
