"""Fixtures of the lab. A lab takes seconds to start, so each pytest process keeps one and resets it."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.lab.harness import Lab, why_unavailable


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.lab)


@pytest.fixture(scope="session")
def needs():
    """Skips a test for what this machine lacks. In CI that is a failure."""

    def check(is_there, reason):
        if not is_there:
            (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def borrow_lab(needs):
    """A context manager that lends an empty lab, starting one only if none is idle."""
    needs(not why_unavailable(), why_unavailable())
    idle = []

    @contextlib.contextmanager
    def borrow():
        lab = idle.pop() if idle else labs.enter_context(Lab(warm_disks=True, quick_start=True))
        yield lab
        lab.reset(everything=True)
        idle.append(lab)
        errors = lab.take_errors()
        assert not errors, f"the lab itself failed:\n{errors}"

    with contextlib.ExitStack() as labs:
        yield borrow


@pytest.fixture
def lab(borrow_lab):
    """An empty account whose instances boot. `lab.configure` changes its timing."""
    with borrow_lab() as lab:
        yield lab


@pytest.fixture
def api_lab(lab):
    """An empty account whose instances exist only in the API."""
    lab.configure(boot=False)
    return lab


@pytest.fixture(scope="module")
def module_lab(borrow_lab):
    """A lab that a module's tests share, apart from the one that `lab` gives."""
    with borrow_lab() as lab:
        yield lab
