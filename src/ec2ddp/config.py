"""Settings: flags first, then ec2ddp.yaml, then defaults. A config key is a flag's name."""

import functools
import typing
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from ec2ddp import settings
from ec2ddp.batch.resources import Resources
from ec2ddp.errors import SettingError, UsageError
from ec2ddp.job import Job
from ec2ddp.spec import ClusterSpec, Target

FILE_NAME = "ec2ddp.yaml"
FORMAT = 1
MAX_BYTES = 256 * 1024
MAX_DEPTH = 4

_SECTIONS = (Target, ClusterSpec, Job, Resources)
# A flag on the left makes the file's answer to the same question moot.
_REPLACES = {
    "script": ("module",),
    "module": ("script",),
    "python": ("activate",),
    "activate": ("python",),
    "local": ("hosts",),
    "hosts": ("local", "nodes"),
    "preset": ("instance_type", "ami"),
    "instance_type": ("preset",),
}

Section = TypeVar("Section", Target, ClusterSpec, Job, Resources)


@dataclass(frozen=True)
class _Entry:
    value: Any
    line: int


def load(section: type[Section], flags: Mapping[str, Any], folder: Path | None = None) -> Section:
    """One group of settings. A flag that is None or empty counts as not given."""
    path = (folder or Path()) / FILE_NAME
    given = {key: value for key, value in flags.items() if value not in (None, [], (), {})}
    moot = {key for flag, value in given.items() if value for key in _REPLACES.get(flag, ())}
    entries = _read(path)
    program = [given.get(key) for key in ("script", "module")]
    in_file = [entries[key].value if key in entries else None for key in ("script", "module")]
    if any(program) and any(in_file) and program != in_file:
        # They describe the file's own script.
        moot |= {"args", "rank_args", "resume_args", "checkpoint", "launcher"}
    names = {f.name for f in fields(section)} - moot
    from_file = {key: entry for key, entry in entries.items() if key in names}
    values = {key: entry.value for key, entry in from_file.items()}
    for key, value in given.items():
        values[key] = {**values[key], **value} if isinstance(values.get(key), dict) else value
    try:
        return section(**values)
    except SettingError as error:
        if error.key in from_file and error.key not in given:
            line = from_file[error.key].line
            raise UsageError(f"{path} line {line}: {error.key}: {error.problem}") from None
        raise


def _read(path: Path) -> Mapping[str, _Entry]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        if path.with_suffix(".yml").exists():
            raise UsageError(f"Rename ec2ddp.yml to {FILE_NAME}, or its settings are not read.") from None
        return {}
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 1024} kB.")
    return _parse(path, content)


@functools.cache
def _parse(path: Path, content: bytes) -> Mapping[str, _Entry]:
    import yaml

    try:
        _check_nesting(path, content)
        # BaseLoader leaves every value as text. YAML 1.1 would read 12:00:00 as 43200 and 2.10 as 2.1.
        document = yaml.compose(content, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path} line {line}: this is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if document is None or document.value == "":
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{path} must hold `key: value` lines. `ec2ddp init` writes an example.")
    entries: dict[str, _Entry] = {}
    for key_node, node in document.value:
        key = str(key_node.value).strip().lower().replace("-", "_")
        line = key_node.start_mark.line + 1
        try:
            if key in entries:
                raise ValueError(f"it is already set on line {entries[key].line}. Keep one.")
            entries[key] = _Entry(_convert(key, node), line)
        except ValueError as error:
            raise UsageError(f"{path} line {line}: {key}: {error}") from None
    return {key: entry for key, entry in entries.items() if entry.value is not MISSING}


def _check_nesting(path: Path, content: bytes) -> None:
    import yaml

    depth = 0
    for event in yaml.parse(content, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UsageError(
                f"{path} line {line}: use no aliases, and at most {MAX_DEPTH} levels of nesting."
            )


def _convert(key: str, node: Any) -> Any:
    import difflib

    import pydantic

    value = _plain(node)
    if key == "version":
        if value != str(FORMAT):
            raise ValueError(f"this ec2ddp reads version {FORMAT}. Upgrade it to read version {value}.")
        return MISSING
    kinds = {name: kind for section in _SECTIONS for name, kind in typing.get_type_hints(section).items()}
    if key not in kinds:
        close = difflib.get_close_matches(key, kinds, n=1)
        raise ValueError("no such key. " + (f"Did you mean {close[0]}?" if close else "See `ec2ddp init`."))
    if node.id == "scalar" and not node.style and value.lower() in ("", "~", "null"):
        return MISSING
    try:
        if typing.get_origin(kinds[key]) is Sequence:
            return settings.words(key, value)
        return pydantic.TypeAdapter(kinds[key]).validate_python(value)
    except SettingError as error:
        raise ValueError(error.problem) from None
    except pydantic.ValidationError as error:
        raise ValueError(f"{error.errors()[0]['msg'].split(',')[0].lower()}, not {value!r}.") from None


def _plain(node: Any) -> Any:
    if node.id == "scalar":
        return node.value
    if node.id == "sequence":
        return [_plain(item) for item in node.value]
    mapping = {str(_plain(key)): _plain(value) for key, value in node.value}
    if len(mapping) < len(node.value):
        raise ValueError("one of its keys is set twice. Keep one.")
    return mapping
