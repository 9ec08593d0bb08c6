"""Reads and checks a teammate's public key."""

import base64
import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ec2ddp.core.files.text import read_text
from ec2ddp.errors import UsageError
from ec2ddp.model.units import count

MAX_KEY_CHARS, MAX_COMMENT_CHARS = 724, 40
MAX_FILE_BYTES = 16384


@dataclass(frozen=True)
class Guest:
    # The key's type and its Base64, as OpenSSH writes them.
    key: str
    comment: str

    @property
    def fingerprint(self) -> str:
        """The key's hash, as `ssh-keygen -l` shows it."""
        digest = hashlib.sha256(base64.b64decode(self.key.split()[1])).digest()
        return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"

    @property
    def line(self) -> str:
        return f"{self.key} {self.comment}".strip()


def read_guest(key_or_file: str | os.PathLike[str]) -> Guest:
    if not os.path.isfile(path := os.path.expanduser(key_or_file)):
        return _parse(os.fspath(key_or_file))
    return _parse(read_text(path, MAX_FILE_BYTES))


def choose_guest(guests: Sequence[Guest], which: str | os.PathLike[str]) -> Guest:
    named = [guest for guest in guests if which in (guest.fingerprint, guest.comment)]
    with contextlib.suppress(UsageError):
        named = named or [guest for guest in guests if guest.key == read_guest(which).key]
    if len(named) != 1:
        raise UsageError(
            f"That names {count(len(named), 'guest')}. Give a fingerprint that `ec2ddp share` lists."
        )
    return named[0]


def _parse(text: str) -> Guest:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    if "PRIVATE KEY" in text:
        raise UsageError(
            "That is a private key, which must stay with its owner. Give the file that ends in .pub."
        )
    if len(text.strip().splitlines()) != 1:
        raise UsageError(
            "Give one public key on one line. `ssh-keygen -i` converts one that PuTTY has saved."
        )
    words = text.split()
    key = " ".join(words[:2])
    try:
        load_ssh_public_key(key.encode())
    except (ValueError, UnsupportedAlgorithm):
        raise UsageError(
            "That is neither a file nor an OpenSSH public key, such as ~/.ssh/id_ed25519.pub holds."
        ) from None
    if len(key) > MAX_KEY_CHARS or "-cert-" in words[0] or words[0] == "ssh-dss":
        raise UsageError("Give a plain ed25519, ECDSA or RSA key, of at most 4096 bits.")
    return Guest(key, re.sub(r"[^\w@.+=-]", "_", "_".join(words[2:]), flags=re.ASCII)[:MAX_COMMENT_CHARS])
