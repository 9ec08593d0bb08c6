"""Hiding a secret in each of the forms in which a job may print it."""

from __future__ import annotations

import functools
import json
import os
import re
from typing import Callable, Iterable
from urllib.parse import quote, quote_plus

# Text that is shorter turns up by chance, so it is masked only where it stands alone.
DISTINCTIVE_LENGTH = 6


def secret_patterns(secrets: Iterable[str]) -> list[str]:
    """Patterns for each form of the secrets, longest first in case one holds another."""
    patterns = set()
    for secret in secrets:
        lines = [line.strip() for line in secret.splitlines() if line.strip()]
        for text in {secret, secret.strip(), *lines} if lines else ():
            if len(text.strip()) >= DISTINCTIVE_LENGTH:
                twice = {again for once in _escaped(text) for again in _escaped(once)}
                patterns |= {_literal(form) for form in twice if form.splitlines() == [form]}
            elif text in lines and len(lines) == 1:
                edges = [
                    r"\b" if letter.isalnum() and letter.isascii() else "" for letter in (text[0], text[-1])
                ]
                patterns |= {_literal(form).join(edges) for form in _escaped(text)}
            elif text in lines and any(map(str.isalnum, text)):  # The end of a key, but no brace of JSON.
                patterns.add(f"^ *{_literal(text)}$")
    return sorted(patterns, key=len, reverse=True)


def masker(secrets: Iterable[str]) -> Callable[[bytes], bytes]:
    pattern = os.fsencode("|".join(secret_patterns(secrets)))
    return functools.partial(re.compile(pattern, re.MULTILINE).sub, b"***") if pattern else bytes


def _escaped(text: str) -> set[str]:
    """A text as it is, and as Python, JSON, a shell or a URL would write it."""
    raw = os.fsencode(text)
    quoted = [repr(text), ascii(text), repr(raw)[1:], json.dumps(text), json.dumps(text, ensure_ascii=False)]
    forms = {text, text.replace("'", "'\\''"), quote(raw), quote(raw, safe=""), quote_plus(raw)}
    # Beside a double quote in the same string, repr escapes a single one.
    return {*forms, *(form[1:-1] for form in quoted), repr(text + '"')[1:-2]}


def _literal(text: str) -> str:
    return re.sub(r"[\\/.*+?^$|(){}\[]", r"\\\g<0>", text)
