"""What a job asks of a scheduler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """Each field is the flag, and the config key, of the same name."""

    scheduler: str | None = None
    nodes: int = 1
