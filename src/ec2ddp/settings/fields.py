"""How a setting is declared, and how a value from a flag, the config file or Python is read and checked."""

import contextlib
import datetime
import numbers
import os
import re
import shlex
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ec2ddp.errors import SettingError

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Takes a value and its setting's key, and raises SettingError.
Check = Callable[[Any, str], object]

_SCALARS: dict[type, tuple[type, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
}


def _wrong_type(key: str, value: Any, meaning: str) -> SettingError:
    # The value is not repeated: it may hold a secret.
    return SettingError(key, f"give {meaning}, not {type(value).__name__}.")


_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")


class Declaration(TypedDict, total=False):
    check: Check
    # The flag's spellings, if not the key's alone.
    flags: Sequence[str]
    lower_case: bool
    # How text becomes a list: as a shell splits it, or at commas. Otherwise it is a list of one.
    # A setting that is itself text keeps its items between commas.
    split: Literal["shell", "commas"]
    # Keys whose values in the config file are moot once this flag is given.
    replaces: Sequence[str]
    # Set where the config file's value describes the file's own script, and no other.
    of_script: bool
    # Set where a repeated flag might be taken for a list, so that keeping the last would mislead.
    once: bool


def setting(default: Any, metavar: str | None = None, help: str = "", **more: "Unpack[Declaration]") -> Any:
    """Declares a field, which is also a config key and, if it has help, a flag."""
    metadata = {"metavar": metavar, "help": help, **more}
    if default == {}:
        return field(default_factory=dict, hash=False, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """A group of settings that converts its values to their declared types, and checks them, when made."""

    def __post_init__(self) -> None:
        for one in fields(self):
            if (value := getattr(self, one.name)) is not one.default:
                object.__setattr__(self, one.name, value := converted(one, value))
                if check := one.metadata.get("check"):
                    for item in value if isinstance(value, tuple) else [value]:
                        check(item, one.name)
        for key, problem in self._conflicts():
            raise SettingError(key, problem)

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        """Yields what is wrong with the settings taken together: the key to blame, and why."""
        return iter(())


def plain_type(one: Field[Any]) -> Any:
    """Reduces a field's type to Sequence, Mapping or a scalar's type."""
    origin = typing.get_origin(one.type)
    return origin if origin in (Sequence, Mapping) else next(iter(typing.get_args(one.type)), one.type)


def converted(one: Field[Any], value: Any) -> Any:
    kind, key, lower_case = plain_type(one), one.name, one.metadata.get("lower_case")
    if kind is Sequence:
        items = words(key, value, one.metadata.get("split"))
        return tuple(item.lower() for item in items) if lower_case else items
    if kind is Mapping:
        if not isinstance(value, Mapping):
            raise _wrong_type(key, value, "a dict")
        return {_text(key, name): _text(key, item) for name, item in value.items()}
    if kind is str:
        value = ",".join(words(key, value, "commas")) if one.metadata.get("split") else value
        return _text(key, value).strip().lower() if lower_case else _text(key, value)
    accepted, meaning = _SCALARS[kind]
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise _wrong_type(key, value, meaning)
    return kind(value)


def from_text(one: Field[Any], value: Any) -> Any:
    """Converts a value of the config file, in which numbers and truth values are text too."""
    kind = plain_type(one)
    if kind not in _SCALARS:
        return converted(one, value)
    if kind is bool and str(value).lower() in (*_TRUE, *_FALSE):
        return value.lower() in _TRUE
    with contextlib.suppress(ValueError, TypeError):
        if kind is float or (kind is int and float(value).is_integer()):
            return kind(float(value))
    meaning = {int: "integer", float: "number", bool: "boolean"}[kind]
    raise SettingError(one.name, f"input should be a valid {meaning}, not {value!r}.")


def words(key: str, value: Any, split: str | None = None) -> tuple[str, ...]:
    if isinstance(value, str) and split == "shell":
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise SettingError(key, f"{error}. Balance the quotes.") from None
    elif isinstance(value, Mapping):
        raise _wrong_type(key, value, "a list")
    elif isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    items = [_text(key, item) for item in value]
    return tuple(" ".join(items).replace(",", " ").split() if split == "commas" else items)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike | numbers.Number | datetime.datetime):
        raise _wrong_type(key, value, "text")
    if "\0" in (text := os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)):
        raise SettingError(key, "it cannot hold a NUL character.")
    return text


def between(low: float, high: float, what: str = "a number") -> Check:
    def check(value: float, key: str) -> None:
        if not low <= value <= high:
            raise SettingError(key, f"give {what} from {low} to {high}.")

    return check


def shaped(pattern: str, meaning: str) -> Check:
    def check(value: str, key: str) -> None:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise SettingError(key, f"{value!r} is not {meaning}.")

    return check


def one_of(*choices: str) -> Check:
    return shaped("|".join(choices), f"one of {', '.join(choices)}")


def unless_empty(check: Check) -> Check:
    return lambda value, key: value and check(value, key)
