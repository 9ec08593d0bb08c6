"""Code must get by with what is installed where it runs. pyproject.toml holds the other import rules."""

import ast
import importlib.metadata
import re
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


def imported(folder, version=(3, 8)):
    names = set()
    for path in (REPOSITORY / folder).rglob("*.py"):
        for part in ast.walk(ast.parse(path.read_text(), feature_version=version)):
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


def test_the_command_imports_only_what_installing_it_brings():
    """The tests' own environment has far more, so a missing dependency would go unnoticed."""
    required = [line for line in importlib.metadata.requires("ec2ddp") if "extra ==" not in line]
    declared = {re.match(r"[\w-]+", line)[0].lower() for line in required}
    brought_along = {"botocore", "paramiko"}  # By boto3 and Fabric, which choose their versions.
    for_mypy_alone = {"types_boto3_ec2"}
    outside = imported("src", (3, 10)) - sys.stdlib_module_names - {".", "ec2ddp"}
    packages = importlib.metadata.packages_distributions()
    assert {packages[name][0].lower() for name in outside - brought_along - for_mypy_alone} == declared
