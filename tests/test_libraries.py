"""Hosts get a library with whatever it depends on here."""

import re

import pytest

from ec2ddp.core.paths import Root
from ec2ddp.core.rpc.server import Caller
from ec2ddp.errors import NodeError
from ec2ddp.node.agent.imports import try_import
from ec2ddp.runs.libraries import library_files


def test_dependencies_come_from_the_installed_metadata(tmp_path, monkeypatch):
    requires = {
        "top": ["mid-dle (>=1)", 'absent; python_version < "3"', 'optional; extra == "more"'],
        "mid_dle": ["top"],
        "optional": [],
    }
    for name, lines in requires.items():
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\n" + "".join(f"Requires-Dist: {x}\n" for x in lines))
        (info / "RECORD").write_text(f"{name}.py,,\n../../bin/{name}.py,,\n{info.name}/RECORD,,\n")
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    sent = [name for _, listing in library_files(["top"], re.compile(".*")) for name in listing]
    assert [name for name in sent if "/" not in name] == ["top.py", "mid_dle.py"]
    assert {"top-1.dist-info/METADATA", "mid_dle-1.dist-info/RECORD"} < set(sent)


def test_a_library_that_a_host_cannot_load_is_named(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/newer.py").write_text("import pytest")
    with pytest.raises(NodeError, match=r"cannot load newer: .*'pytest'.*Python 3\.10"):
        try_import(Caller(None, Root(str(tmp_path))), "lib", "newer")
