"""Loads settings: flags first, then ec2ddp.yaml, then defaults. A config key is a flag's name."""

import functools
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ec2ddp import bundled
from ec2ddp.core.files.documents import Document, Format
from ec2ddp.core.files.text import read_text
from ec2ddp.errors import Ec2ddpError, SettingError, UsageError
from ec2ddp.settings.cluster import ClusterSpec, Target
from ec2ddp.settings.fields import Settings, from_text
from ec2ddp.settings.job import Job
from ec2ddp.settings.resources import Resources

FILE_NAME = "ec2ddp.yaml"
MAX_BYTES = 256 * 1024
MAX_DEPTH = 4

SECTIONS = (Target, ClusterSpec, Job, Resources)
_KEYS = {one.name: one for section in SECTIONS for one in fields(section)}
_SPELLINGS = {flag[2:]: key for key, one in _KEYS.items() for flag in one.metadata.get("flags", ())[:1]}
_FORMAT = Format(Document, "Its version must be a whole number.")

Section = TypeVar("Section", bound=Settings)


class _Entry(NamedTuple):
    value: Any
    line: int


def load(
    section: type[Section],
    flags: Mapping[str, Any],
    folder: Path | None = None,
    say: Callable[[str], object] = str,
) -> Section:
    """Loads one group of settings. A flag that is None or empty counts as not given."""
    path, declared = (folder or Path()) / FILE_NAME, {one.name: one.metadata for one in fields(section)}
    given = {key: value for key, value in flags.items() if value not in (None, [], (), {})}
    moot = {key for flag, value in given.items() if value for key in declared[flag].get("replaces", ())}
    entries = _read(path)
    program = _program(given, path.parent)
    in_file = _program({key: entry.value for key, entry in entries.items()}, path.parent)
    if any(program) and any(in_file) and program != in_file:
        of_script = {key for key in declared if declared[key].get("of_script")}
        if dropped := sorted(of_script & entries.keys() - given.keys()):
            say(f"Leaving out {', '.join(dropped)} of {path}, which belong to its own script")
        moot |= of_script
    elif "args" in given and "args" in entries and tuple(given["args"]) != entries["args"].value:
        say(
            f"The arguments given here take the place of those in {path}: {shlex.join(entries['args'].value)}"
        )
    values = {key: entries[key].value for key in declared.keys() & entries.keys() - moot}
    for key, value in given.items():
        values[key] = {**values[key], **value} if isinstance(values.get(key), dict) else value
    try:
        return section(**values)
    except SettingError as error:
        if error.key in values and error.key not in given:
            raise UsageError(f"{path} line {entries[error.key].line}: {error.key}: {error.problem}") from None
        raise


def _program(values: Mapping[str, Any], folder: Path) -> list[str | None]:
    """Returns what is run, with a script's path in one spelling."""
    script = values.get("script")
    return [script and os.path.realpath(folder / script), values.get("module"), values.get("command")]


def write_example(target: Target) -> None:
    text = bundled.infra(FILE_NAME).read_text()
    if target.name != Target.name:
        text = text.replace("# name: default", f"name: {target.name}")
    if target.region:
        text = text.replace("# region: us-west-2", f"region: {target.region}")
    try:
        with Path(FILE_NAME).open("x") as file:
            file.write(text)
    except FileExistsError:
        raise Ec2ddpError(f"{FILE_NAME} exists already. Edit it, or delete it first.") from None


def _read(path: Path) -> Mapping[str, _Entry]:
    try:
        content = read_text(path, MAX_BYTES + 1, "strict")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except FileNotFoundError:
        if path.with_suffix(".yml").exists():
            raise UsageError(f"Rename ec2ddp.yml to {FILE_NAME}, or its settings are not read.") from None
        return {}
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content.encode()) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 1024} kB.")
    return _parse(path, content)


@functools.cache
def _parse(path: Path, content: str) -> Mapping[str, _Entry]:
    import yaml

    try:
        _check_nesting(path, content)
        # BaseLoader leaves every value as text. YAML 1.1 would read 12:00:00 as 43200 and 2.10 as 2.1.
        document = yaml.compose(content, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path} line {line}: this is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} holds control characters. Save it as plain UTF-8 text.") from None
    if document is None or document.value == "":
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{path} must hold `key: value` lines. `ec2ddp init` writes an example.")
    entries: dict[str, _Entry] = {}
    for key_node, node in document.value:
        key = str(key_node.value).strip().lower().replace("-", "_")
        key = _SPELLINGS.get(key, key)
        line = key_node.start_mark.line + 1
        try:
            if key in entries:
                raise ValueError(f"it is already set on line {entries[key].line}. Keep one.")
            is_unset = node.id == "scalar" and not node.style and node.value.lower() in ("", "~", "null")
            entries[key] = _Entry(None if is_unset else _plain(node), line)
        except ValueError as error:
            raise UsageError(f"{path} line {line}: {key}: {error}") from None
    try:
        version = entries.pop("version", _Entry(1, 0)).value
        current = _FORMAT.parse({**entries, "format": version}, path)
    except Ec2ddpError as error:
        raise UsageError(str(error)) from None
    known = {key: _converted(path, key, entry) for key, entry in current.items()}
    return {key: entry for key, entry in known.items() if entry.value is not None}


def _converted(path: Path, key: str, entry: _Entry) -> _Entry:
    where = f"{path} line {entry.line}: {key}"
    if key not in _KEYS:
        import difflib

        hints = [f"Did you mean {close}?" for close in difflib.get_close_matches(key, _KEYS)]
        raise UsageError(f"{where}: no such key. {[*hints, 'See `ec2ddp init`.'][0]}")
    try:
        return entry if entry.value is None else _Entry(from_text(_KEYS[key], entry.value), entry.line)
    except SettingError as error:
        raise UsageError(f"{where}: {error.problem}") from None


def _check_nesting(path: Path, content: str) -> None:
    import yaml

    depth = 0
    for event in yaml.parse(content, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UsageError(
                f"{path} line {line}: use no aliases, and at most {MAX_DEPTH} levels of nesting."
            )


def _plain(node: Any) -> Any:
    if node.id == "scalar":
        return node.value
    if node.id == "sequence":
        return [_plain(item) for item in node.value]
    mapping = {str(_plain(key)): _plain(value) for key, value in node.value}
    if len(mapping) < len(node.value):
        raise ValueError("one of its keys is set twice. Keep one.")
    return mapping
