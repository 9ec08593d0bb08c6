"""Results, on stdout: tables for people and JSON for scripts."""

import json
from collections.abc import Iterable, Sequence
from typing import Any


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain columns that never wrap or cut a value, so that ids can be copied and piped."""
    cells = [[title.upper() for title in header]]
    cells += [["-" if value is None else str(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(format_table(header, rows))
