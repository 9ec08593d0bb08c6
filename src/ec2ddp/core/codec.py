"""Turns typed values into JSON, and JSON back into the types that a function or a class declares."""

from __future__ import annotations

import functools
import json
import sys
import typing
from typing import Any, Callable, Dict, List, Tuple, TypeVar

Value = TypeVar("Value")
_SCALARS: dict[Any, tuple[type, ...]] = {str: (str,), bool: (bool,), int: (int,), float: (int, float)}


def encode(value: object) -> str:
    """Write a value as JSON. A dataclass becomes an object, and a named tuple a list."""
    return json.dumps(value, default=vars, separators=(",", ":"))


def decode(kind: type[Value], value: object) -> Value:
    """Build a `kind` from parsed JSON, or raise ValueError. None passes for any type."""
    try:
        return typing.cast(Value, _decoder(typing.cast(Any, kind))(value))
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{error}") from None


@functools.lru_cache(maxsize=None)
def declared(owner: Any) -> dict[str, Any]:
    """The types of a class's fields, or of a function's parameters and result."""
    fields = getattr(owner, "__dataclass_fields__", None)
    written = {name: field.type for name, field in fields.items()} if fields else owner.__annotations__
    # On Python 3.8, typing.get_type_hints understands neither `list[str]` nor `str | None`.
    names = {**vars(sys.modules[owner.__module__]), "list": List, "dict": Dict, "tuple": Tuple}
    texts = {name: getattr(kind, "__forward_arg__", kind) for name, kind in written.items()}
    return {n: eval(t.replace(" | None", ""), names) if isinstance(t, str) else t for n, t in texts.items()}


@functools.lru_cache(maxsize=None)
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in parts:
        return _decoder(parts[0])
    if kind in _SCALARS:
        return _expecting(_SCALARS[kind], lambda value: value)
    if origin in (list, tuple):
        item = _decoder(parts[0])
        return _expecting((list,), lambda values: origin(map(item, values)))
    if origin is dict:
        item = _decoder(parts[1])
        return _expecting((dict,), lambda values: {key: item(value) for key, value in values.items()})
    if hasattr(kind, "_fields") and all(field is int for field in declared(kind).values()):
        return typing.cast(Any, kind)._make  # type: ignore[no-any-return]  # A listing has 100,000 of these.
    if not (hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")):
        return lambda value: value
    fields = {name: _decoder(field) for name, field in declared(kind).items()}

    def build(values: Any) -> Any:
        if isinstance(values, kind):
            return values
        named = values.items() if isinstance(values, dict) else zip(fields, values)
        return kind(**{name: fields[name](value) for name, value in named if name in fields})

    return _expecting((kind, dict, list), build)


def _expecting(accepted: tuple[type, ...], convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        if value is not None and not isinstance(value, accepted):
            raise ValueError(f"{type(value).__name__} in place of {accepted[-1].__name__}")
        return None if value is None else convert(value)

    return checked
