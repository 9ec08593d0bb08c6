"""Copies this machine's Python libraries to hosts, so that those need no package index."""

import importlib.metadata
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core.files.listing import Listing, list_path
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.cluster import Host
from ec2ddp.node.agent.imports import try_import
from ec2ddp.remote.session import Session
from ec2ddp.runs.spreading import distribute

# A folder, and those of its files that are meant.
Files = tuple[Path, Listing]


def with_dependencies(*names: str) -> list[importlib.metadata.Distribution]:
    """The named distributions and all that they require, as they are installed here."""
    found: dict[str, importlib.metadata.Distribution] = {}
    pending = list(names)
    while pending:
        # One that is absent is required only by another Python or system.
        for one in list(importlib.metadata.distributions(name=pending.pop()))[:1]:
            if found.setdefault(one.name, one) is one:
                required = (line for line in one.requires or () if not re.search(r";.*\bextra\b", line))
                pending += [re.split(r"[^\w.-]", line)[0] for line in required]
    return list(found.values())


def library_files(names: Sequence[str], wanted: re.Pattern[str]) -> Iterator[Files]:
    """The `wanted` files of the named distributions and of their dependencies."""
    for one in with_dependencies(*names):
        if not one.files:
            raise Ec2ddpError(
                f"{one.name} was installed without a list of its files, so hosts cannot be given a copy. "
                "Install ec2ddp with pip, in a virtual environment of its own."
            )
        # With its metadata, by which the bastion passes it on to new nodes.
        tops = {file.parts[0] for file in one.files if file.suffix == ".py" or file.name == "RECORD"} - {".."}
        for top in sorted(tops):
            yield files_at(Path(str(one.locate_file(top))), wanted)


def files_at(path: Path, wanted: re.Pattern[str]) -> Files:
    return path.parent, {
        name: entry for name, entry in list_path(str(path)).items() if wanted.fullmatch(name)
    }


def install(
    session: Session,
    hosts: Sequence[Host],
    library: str,
    parts: Callable[[], Iterable[Files]],
    console: Console,
    module: str | None = None,
) -> None:
    """Copy files to the folder `library` on the hosts that lack it, and check that `module` loads there."""
    mark = f"{library}/complete"
    marks = session.each(hosts, lambda host: session.disk_of(host).read(mark))
    if lacking := [host for host, found in marks.items() if not found]:
        for folder, listing in parts():
            distribute(session, lacking[0], folder, dict.fromkeys(lacking, listing), library, console)
        if module:
            session.call(lacking[0], try_import, library, module)
        session.each(lacking, lambda host: session.disk_of(host).write(mark, "true"))
