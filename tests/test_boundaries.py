"""What runs on the hosts must get by with what is there. pyproject.toml holds the other import rules."""

import ast
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


def imported(folder):
    names = set()
    for path in (REPOSITORY / folder).rglob("*.py"):
        for part in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
            if isinstance(part, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in part.names}
            elif isinstance(part, ast.ImportFrom):
                names.add("." * part.level or part.module.partition(".")[0])
    return names


def test_the_node_package_needs_the_standard_library_alone():
    assert imported("src/ec2ddp/node") - sys.stdlib_module_names == {"."}


@pytest.mark.parametrize("folder", ["trainers", "infra"])
def test_trainers_stand_alone(folder):
    assert "torch" in imported(folder) and "ec2ddp" not in imported(folder)
