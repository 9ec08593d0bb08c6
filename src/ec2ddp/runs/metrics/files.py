"""Which of a run's files are read, in what order, and by which reader."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO

from ec2ddp.node.agent.metric_files import CSV, EVENTS, TRAINER_STATE, MetricFile, kind_of
from ec2ddp.runs.metrics import tables, trainer_state
from ec2ddp.runs.metrics.values import Reading

# The first that has a loss counts. The Trainer's state comes last, as it is written only with a checkpoint.
KINDS = (EVENTS, CSV, TRAINER_STATE)
# Each has the whole history. The older ones stand in for one that is half written.
MOST_TRAINER_STATES = 3


def _age(file: MetricFile) -> tuple[object, ...]:
    """Names come before times, which a copy may have lost."""
    numbers = [int(digits) for digits in re.findall(r"\d+", PurePosixPath(file.name).name)]
    folders = [int(digits) for digits in re.findall(r"(?:version_|checkpoint-)(\d+)/", file.name)]
    is_final = kind_of(file.name) == TRAINER_STATE and not folders
    return numbers[:1], is_final, folders, numbers, file.modified_ns, file.size, file.name


def oldest_first(files: Iterable[MetricFile], kind: str) -> list[MetricFile]:
    found = sorted((file for file in files if kind_of(file.name) == kind), key=_age)
    if kind != TRAINER_STATE:
        return found
    # A fetched run has each of them twice.
    distinct = {(PurePosixPath(file.name).parent.name, file.size): file for file in found}
    return list(distinct.values())[-MOST_TRAINER_STATES:]


def readings(kind: str, file: IO[bytes]) -> Iterator[Reading | None]:
    if kind == EVENTS:
        from ec2ddp.runs.metrics import events

        return events.readings(file)
    return tables.readings(file) if kind == CSV else trainer_state.readings(file)
