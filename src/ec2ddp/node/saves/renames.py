"""Gives one node's files the names that they would have on a shared disk, once another renames a folder."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from ec2ddp.core.files.copying import discard, move_file
from ec2ddp.core.files.listing import Entry, Listing
from ec2ddp.node.saves.places import Places, is_within
from ec2ddp.node.saves.probes import Event


class Renames:
    """Files move on the disk only while the ranks stand or have gone, since one may rename them itself."""

    def __init__(self, places: Places, rank: int) -> None:
        self._places, self._rank = places, rank
        self._own: set[tuple[str, str]] = set()
        # Each file that has yet to move, by its new name, as it was when it got that.
        self._entries: dict[str, Entry] = {}
        places.aliases.clear()

    def apply(
        self, listing: Listing, moves: list[Event], step_of: Callable[[str, float], int], is_still: bool
    ) -> list[str]:
        """Rename within a listing. Returns the new names whose files have since been written over."""
        aliases, lapsed = self._places.aliases, []
        for name, real in list(aliases.items()):
            if listing.get(real) == self._entries[name]:
                listing[name] = listing.pop(real)
            else:
                del aliases[name]
                lapsed += [] if name in listing else [name]
        self._own.update((move.name, move.detail) for move in moves if move.node == self._rank)
        for move in (move for move in moves if (move.name, move.detail) not in self._own):
            for name in [name for name in listing if is_within(name, move.name) and not name.endswith("/")]:
                # Later files are the next checkpoint's, on their way to the same folder.
                if step_of(name, listing[name].modified_ns / 1e9) <= move.step:
                    new = move.detail + name[len(move.name) :]
                    if new in listing and new not in aliases:  # The other node has made room for it.
                        discard(self._places.path(new))
                    aliases[new] = aliases.pop(name, name)
                    listing[new] = self._entries[new] = listing.pop(name)
        if is_still:
            self._move_on_disk(listing)
        return lapsed

    def _move_on_disk(self, listing: Listing) -> None:
        moved, places = dict(self._places.aliases), self._places
        for known in (places.aliases, self._entries, self._own):
            known.clear()
        for name, real in moved.items():
            with contextlib.suppress(OSError):
                move_file(places.path(real), places.path(name))
                os.rmdir(places.path(os.path.dirname(real)))
                listing.pop(f"{os.path.dirname(real)}/", None)
