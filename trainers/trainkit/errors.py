"""Failures that the user can fix, shown as one message instead of a traceback."""

from __future__ import annotations

import sys
from typing import Any, Callable


class TrainingError(Exception):
    """Says what is wrong and what to do next."""


def run(main: Callable[..., None], *args: Any) -> None:
    try:
        main(*args)
    except (TrainingError, OSError) as error:
        sys.stderr.write(f"Error: {error}\n")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def say(line: str) -> None:
    """Print in one write, so that lines of several ranks neither mix nor wait in a pipe's buffer."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()
