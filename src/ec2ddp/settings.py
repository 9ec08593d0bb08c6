"""Brings a group of settings into one form, whether they came from flags, the config file or Python."""

import numbers
import os
import shlex
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from ec2ddp.errors import SettingError

# Instance types, launchers and the like are lower case whichever way they were typed.
_CASELESS = {"region", "instance_type", "bastion_type", "preset", "on_deadline", "launcher", "scheduler"}
_COMMA_LISTS = {"hosts", "instance_type"}
_SCALARS: dict[type, tuple[type, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
}


def normalise(settings: Any) -> None:
    """For a frozen dataclass's `__post_init__`. Lists become tuples, and paths and numbers become text."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value is not field.default:
            object.__setattr__(settings, field.name, _converted(field.name, field.type, value))


def _converted(key: str, kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is Sequence:
        return words(key, value)
    if typing.get_origin(kind) is Mapping:
        if not isinstance(value, Mapping):
            raise _wrong_type(key, value, "a dict")
        return {_text(key, name): _text(key, item) for name, item in value.items()}
    plain = next(iter(typing.get_args(kind)), kind)
    if plain is str:
        return _text(key, value)
    accepted, meaning = _SCALARS[plain]
    if not isinstance(value, accepted) or isinstance(value, bool) != (plain is bool):
        raise _wrong_type(key, value, meaning)
    return plain(value)


def words(key: str, value: Any) -> tuple[str, ...]:
    """Text alone is a list of one, but a script's arguments are split as a shell would."""
    if isinstance(value, str) and key in ("args", "resume_args"):
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise SettingError(key, f"{error}. Balance the quotes.") from None
    elif isinstance(value, Mapping):
        raise _wrong_type(key, value, "a list")
    elif isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    items = [_text(key, item) for item in value]
    return tuple(" ".join(items).replace(",", " ").split() if key in _COMMA_LISTS else items)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike | numbers.Number):
        raise _wrong_type(key, value, "text")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    return text.strip().lower() if key in _CASELESS else text


def _wrong_type(key: str, value: Any, meaning: str) -> SettingError:
    # The value is not repeated: it may hold a secret.
    return SettingError(key, f"give {meaning}, not {type(value).__name__}.")
