"""Code must get by with what is installed where it runs. pyproject.toml holds the other import rules."""

import ast
import collections
import graphlib
import importlib.metadata
import re
import sys
from pathlib import Path

import grimp
import pytest

REPOSITORY = Path(__file__).parents[1]
SOURCES = sorted(REPOSITORY.glob("src/**/*.py"))


def imported(folder, version=(3, 8)):
    names = set()
    for path in (REPOSITORY / folder).rglob("*.py"):
        for part in ast.walk(ast.parse(path.read_text(), feature_version=version)):
            if isinstance(part, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in part.names}
            elif isinstance(part, ast.ImportFrom):
                names.add("." * part.level or part.module.partition(".")[0])
    return names


def test_the_hosts_code_needs_the_standard_library_alone():
    """But for botocore, which the laptop brings along where the store is a bucket."""
    assert imported("src/ec2ddp/core") - sys.stdlib_module_names == {"ec2ddp", "botocore"}
    assert imported("src/ec2ddp/node") - sys.stdlib_module_names == {"ec2ddp", "."}
    assert imported("src/ec2ddp/node/probe") - sys.stdlib_module_names == {"."}


@pytest.mark.parametrize("folder", ["trainers", "infra"])
def test_trainers_stand_alone(folder):
    assert "torch" in imported(folder) and "ec2ddp" not in imported(folder)


def test_the_command_imports_only_what_installing_it_brings():
    """The tests' own environment has far more, so a missing dependency would go unnoticed."""
    required = [line for line in importlib.metadata.requires("ec2ddp") if "extra ==" not in line]
    declared = {re.match(r"[\w-]+", line)[0].lower() for line in required}
    brought_along = {"botocore", "paramiko"}  # By boto3 and Fabric, which choose their versions.
    for_mypy_alone = {"types_boto3_ec2", "typing_extensions"}
    outside = imported("src", (3, 10)) - sys.stdlib_module_names - {".", "ec2ddp"}
    packages = importlib.metadata.packages_distributions()
    assert {packages[name][0].lower() for name in outside - brought_along - for_mypy_alone} == declared


def test_the_architecture_page_has_the_layers_of_the_import_rules():
    rules = re.findall(r"^layers = \[(.*?)\]", (REPOSITORY / "pyproject.toml").read_text(), re.S | re.M)
    page = (REPOSITORY / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)", row.split("|")[1]) for row in page.splitlines() if row.startswith("| `")]
    assert rows == [re.findall(r"\w+", layer) for rule in rules for layer in rule.strip().splitlines()]


def test_no_modules_and_no_folders_import_each_other_in_a_circle():
    graph = grimp.build_graph("ec2ddp", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()

    def folder(module):
        is_top = module.count(".") == 1  # Each of those is a layer of its own.
        return module if is_top or graph.find_children(module) else module.rpartition(".")[0]

    folders = collections.defaultdict(set)
    for module, others in imports.items():
        folders[folder(module)] |= set(map(folder, others)) - {folder(module)}
    graphlib.TopologicalSorter(folders).prepare()


def test_a_class_name_means_one_thing():
    names = [n for path in SOURCES for n in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.M)]
    assert [name for name, number in collections.Counter(names).items() if number > 1] == []


def test_only_the_two_choosers_ask_for_a_cluster_s_kind():
    asking = re.compile(r"\.provider\b *(==|!=|in |if )|isinstance\([^)]*(Provider|Transport)")
    found = {path.name for path in SOURCES if asking.search(path.read_text())}
    assert found == {"lookup.py", "transports.py"}
