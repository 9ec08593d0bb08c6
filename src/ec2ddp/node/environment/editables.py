"""Has what `pip install -e` installed import from each run's own folder, in a shared environment."""

from __future__ import annotations

import ast
import glob
import os
import re

from ec2ddp.core.files.documents import write_text
from ec2ddp.core.run.job import PROJECT_FOLDER

_LITERAL = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")


def redirect(prefix: str, made: str) -> None:
    """Rewrite the paths that lead into `made`, the copy for setup, so that they follow the variable."""

    def expression(path: str) -> str | None:
        for top in (made, os.path.realpath(made)):
            if f"{path}/".startswith(f"{top}/"):
                return f"(__import__('os').environ.get({PROJECT_FOLDER!r}, {made!a}) + {path[len(top) :]!a})"
        return None

    def in_code(literal: re.Match[str]) -> str:
        is_path = os.path.basename(made) in literal[0]
        return (is_path and expression(ast.literal_eval(literal[0]))) or literal[0]

    def in_path_file(line: re.Match[str]) -> str:
        return f"import sys; sys.path.append({found})" if (found := expression(line[0])) else line[0]

    for pattern in ("*.pth", "*editable*.py"):
        for path in glob.glob(f"{glob.escape(prefix)}/lib/*/site-packages/{pattern}"):
            with open(path, encoding="utf-8", errors="replace") as file:
                text = file.read()
            if os.path.basename(made) in text and PROJECT_FOLDER not in text:
                text = re.sub(r"(?m)^/.*", in_path_file, _LITERAL.sub(in_code, text))
                # Or the base environment's package of that name, which pip could not remove, would win.
                write_text(path, text.replace("sys.meta_path.append(", "sys.meta_path.insert(0, "))
