import pytest

from tests.lab.ec2.policy import ADMIN, denied_calls
from tests.reading import copy_jobs


@pytest.fixture(autouse=True)
def every_call_is_allowed_by_the_policy(request):
    labs = [request.getfixturevalue(name) for name in ("lab", "module_lab") if name in request.fixturenames]
    yield
    for lab in labs:
        assert not denied_calls(lab.calls)


@pytest.fixture
def account(lab):
    lab.ec2ddp("account", "init", "--bucket", "ec2ddp-team", "--yes", env=ADMIN)
    copy_jobs(lab.home)
    return lab
