import gc
import ipaddress
import os
import socket
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.reading")
gc.set_threshold(50_000)  # Collecting the tests imports PyTorch, in every worker.

TESTS = Path(__file__).parent
# The longest start first, so that every worker stays busy to the end.
LONGEST_FIRST = (
    *("lab/test_chaos.py", "lab/test_conformance.py", "lab/batch", "trainers"),
    *("lab/ec2/test_own_code.py", "lab/ec2/test_main_job.py", "lab/ec2/test_unattended.py"),
    *("lab", "local/test_saves.py", "local", "released"),
)


def group_of(item):
    """The tests of a group go to one worker, in their order. A test with no group goes to any."""
    folder = item.path.relative_to(TESTS).parts[0]
    if folder == "trainers":  # They fork from one server that has imported PyTorch.
        return folder
    if folder in ("lab", "local", "released") and "module_lab" not in item.fixturenames:
        return None
    return str(item.path.relative_to(TESTS))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.path.is_relative_to(TESTS / place) for place in LONGEST_FIRST])
    for item in items:
        if group := group_of(item):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True, scope="session")
def sealed_environment(tmp_path_factory):
    """No test sees the developer's AWS account or state, or dials anything but loopback."""
    connect = socket.socket.connect

    def loopback_only(self, address):
        if self.family in (socket.AF_INET, socket.AF_INET6):
            host = "127.0.0.1" if address[0] == "localhost" else address[0]
            assert ipaddress.ip_address(host).is_loopback, f"a test dialled {address}"
        return connect(self, address)

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "EC2DDP_"))]:
            patch.delenv(name)
        nowhere = "http://127.0.0.1:9"
        for name, value in {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": nowhere,
            "EC2DDP_MY_IP_URL": nowhere,
            "EC2DDP_METADATA_URL": nowhere,
            "EC2DDP_HOME": str(tmp_path_factory.mktemp("state")),
        }.items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(TESTS / "lab/harness/quick_start"), os.pathsep)
        patch.setattr(socket.socket, "connect", loopback_only)
        yield
