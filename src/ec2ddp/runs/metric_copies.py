"""Copies runs' metrics files for a report, from the nodes or the store, and none of their other outputs."""

import os
import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ec2ddp.console import Console
from ec2ddp.core.files.copying import remove_files
from ec2ddp.core.files.listing import is_same, list_files
from ec2ddp.core.run.info import RunInfo
from ec2ddp.errors import Ec2ddpError
from ec2ddp.model.units import count
from ec2ddp.node.agent.metric_files import kind_of
from ec2ddp.remote.session import Session
from ec2ddp.runs import results
from ec2ddp.runs.copies import Copy, copies_of, outputs_of
from ec2ddp.runs.receipts import read_receipt

REPORT_EVERY = 20


def _stage(run: RunInfo) -> list[object]:
    return [run.attempts, run.state, run.ended]


def is_here(run: RunInfo, root: Path) -> bool:
    """Whether the run has ended, and `root` has its metrics as they were then."""
    folder = root / run.id
    if not (run.over and (record := results.FETCHED.read_cache(folder / results.RECORD))):
        return False
    if record.get(results.METRICS_OF):
        return bool(record[results.METRICS_OF] == _stage(run))
    receipt = read_receipt(run.id)
    return (
        receipt.whole == record.get("attempts") == run.attempts and str(folder.resolve()) in receipt.folders
    )


def _has_metrics(copy: Copy) -> bool:
    return any(map(kind_of, outputs_of(copy)))


def mirror(session: Session, run: RunInfo, folder: Path, console: Console) -> bool:
    """Make a folder hold the metrics files of the first node that has any. False if some may be missing."""
    copies, problems = copies_of(session, replace(run, nodes=1, hosts=run.hosts[:1]), console, True)
    if run.nodes > 1 and not (problems or any(map(_has_metrics, copies))):
        copies, problems = copies_of(session, run, console, True)
    if problems and not copies:
        raise Ec2ddpError(problems[0])
    here, kept, is_whole = list_files(str(folder)), set(), not (problems or any(copy.gap for copy in copies))
    for copy in list(filter(_has_metrics, copies))[:1]:
        for part in copy.parts:
            top = os.path.join(copy.node, part.to, "")
            found = {n: entry for n, entry in part.listing.items() if kind_of(n) and stat.S_ISREG(entry.mode)}
            kept |= {top + name for name in found}
            if wanted := {n: entry for n, entry in found.items() if not is_same(here.get(top + n), entry)}:
                is_whole &= len(copy.download(part, wanted, str(folder / top), int)) == len(wanted)
    if copies:  # A restart may have undone some.
        remove_files(str(folder), here.keys() - kept)
    return is_whole


def copy_metrics(session: Session, runs: Sequence[RunInfo], root: Path, console: Console) -> None:
    """Bring each run's record and metrics to its folder in `root`. One that fails holds up no other."""
    for done, run in enumerate(runs):
        if runs[1:] and not done % REPORT_EVERY:
            console.say(f"Getting the metrics of {count(len(runs) - done, 'run')}")
        folder = results.begin(root, run)
        try:
            is_whole = mirror(session, run, folder / results.METRICS, console)
            results.complete(session, run, folder, with_code=False)
        except Ec2ddpError as error:
            console.warn(f"the metrics of {run.id} may be old or missing. {error}")
        else:
            if (folder / results.METRICS).exists() or not any(folder.glob("node*/")):
                results.update(folder, {results.METRICS_OF: _stage(run) if is_whole else ["partly"]})
