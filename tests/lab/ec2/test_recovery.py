"""One policy for recovery: only the job's own failures count against it."""

import re

import pytest

from tests.lab.ec2.clusters import launches, status, up
from tests.lab.harness import wait_until
from tests.reading import read_until

# It never saves, and its fifth attempt is the first to finish.
JOB = 'echo "attempt on $(hostname)"; [ "$(ssh bastion "echo >>n; wc -l <n")" -ge 5 ] || exec sleep 600'


@pytest.mark.soak
def test_an_attached_run_outlasts_more_losses_than_three_between_saves(lab):
    up(lab, "--spot")
    train = lab.start_ec2ddp("train", "--command", JOB, "--checkpoint", "ckpt")
    bastion = lab.host(status(lab)["hosts"][0]["id"])
    for number, fault in enumerate(["notice", "notice", "vanish", "notice"], 1):
        read_until(train, "attempt on")
        wait_until(lambda: bastion.run("wc -l <n", check=False).stdout.strip() == str(number))  # noqa: B023
        node = lab.host(lab.instances()[-1 if number > 1 else 0]["InstanceId"])
        node.spot_notice() if fault == "notice" else node.vanish()
    said = train.communicate(timeout=120)[1]
    assert train.returncode == 0, said
    assert len(re.findall("reclaiming", said)) == 3 and "node0 is gone" in said
    assert status(lab)["runs"][0]["attempts"] == 5 and len(launches(lab)) == 6
