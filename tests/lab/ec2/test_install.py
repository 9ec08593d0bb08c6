"""What a user installs is what the tests run."""

import json
import subprocess

import pytest

from tests.lab.ec2.clusters import EMPTY, up
from tests.lab.ec2.policy import ADMIN
from tests.lab.harness import installs
from tests.reading import assert_refused, copy_jobs

VERSIONS = """
import importlib.metadata, json, sys
found = {one.name.lower(): one.version for one in importlib.metadata.distributions()}
print(json.dumps({"python": sys.version, **found}))
"""
LOAD_ALL = """
import importlib, pkgutil, ec2ddp, tensorboard.default
for found in pkgutil.walk_packages(ec2ddp.__path__, "ec2ddp."):
    importlib.import_module(found.name)
"""


def test_the_lab_s_command_has_none_of_the_tests_packages(api_lab):
    installed = json.loads(api_lab.run([api_lab.python, "-c", VERSIONS]).stdout)
    assert "ec2ddp" in installed and not installed.keys() & {"pytest", "moto", "torch", "pip"}
    place = api_lab.run([api_lab.python, "-c", "import ec2ddp; print(ec2ddp.__file__)"]).stdout
    assert place.startswith(str(installs.PLAIN))


@pytest.mark.soak
def test_the_main_job_with_the_lowest_versions(lab, needs):
    needs(installs.LOWEST_PYTHON.exists(), "Python 3.10 is missing: install micromamba, and run scripts/test")
    lab.use_install(installs.LOWEST)
    lab.configure(quick_start=False)
    installed = json.loads(lab.run([lab.python, "-c", VERSIONS]).stdout)
    assert installed["python"].startswith("3.10.") and installed["boto3"].startswith("1.42.")
    store = json.loads(lab.ec2ddp("account", "init", "--yes", "--json", env=ADMIN).stdout)["store"]
    up(lab, "--nodes", 2, "--spot", "--unattended", "--store", store)
    assert "epoch 2/2" in lab.ec2ddp("train", "torchrun", 2, 1, cwd=copy_jobs(lab.home)).stdout
    assert "g4dn.xlarge" in lab.ec2ddp("cost").stdout
    lab.ec2ddp("down", "--yes")
    assert {kind: lab.inventory()[kind] for kind in EMPTY} == EMPTY
    assert (lab.home / lab.ec2ddp("fetch").stdout.strip() / "checkpoint").exists()
    assert "torchrun" in lab.ec2ddp("report").stdout


def test_a_store_is_refused_where_the_image_s_python_cannot_reach_it(api_lab):
    api_lab.offer_classic()
    store = json.loads(api_lab.ec2ddp("account", "init", "--yes", "--json", env=ADMIN).stdout)["store"]
    refused = api_lab.ec2ddp("up", "--preset", "classic", "--store", store, "--yes", check=False)
    assert_refused(refused, 2, "--store", "Python 3.8")
    assert not api_lab.instances()


@pytest.mark.parametrize("prefix", [installs.PLAIN, installs.LOWEST], ids=lambda prefix: prefix.name)
def test_every_module_and_tensorboard_load(prefix):
    subprocess.run([installs.current(prefix) / "bin/python", "-c", LOAD_ALL], check=True, timeout=120)
