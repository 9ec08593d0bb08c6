"""SIGKILL after each changing call in turn. AWS has made the change, and the command never heard of it."""

import itertools

import pytest

from tests.lab.ec2.clusters import EMPTY, changes, lose_local_state, up, up_until_ssh

UP = ["up", "--nodes", 2, "--yes"]
HOSTS = ["bastion", "node0", "node1"]
WHOLE = {"instances": 3, "volumes": 3, "interfaces": 3, "groups": 2, "keys": 1, "placement_groups": 1}


def killed_after(lab, call, args):
    """False if the command ended before it had made that many changing calls."""
    lab.hold_after(call)
    process = lab.start_ec2ddp(*args)
    held = lab.wait_held(process)
    process.kill()
    said = process.communicate()[1]
    lab.release()
    assert held or process.returncode == 0, said
    return held


def sizes(lab):
    return {kind: len(found) for kind, found in lab.inventory().items()}


@pytest.mark.soak
def test_a_second_up_completes_without_duplicates(api_lab):
    up_until_ssh(api_lab, "--nodes", 2)
    undisturbed = changes(api_lab)
    assert len(undisturbed) > 5
    for call, action in enumerate(undisturbed, 1):
        api_lab.reset()
        assert killed_after(api_lab, call, UP)
        assert up_until_ssh(api_lab, "--nodes", 2) == HOSTS
        assert sizes(api_lab) == WHOLE, f"killed after {action}"


def test_hosts_that_a_killed_up_has_launched_answer_the_second(lab):
    assert killed_after(lab, 8, UP) and sizes(lab) == WHOLE
    assert list(up(lab, "--nodes", 2)) == HOSTS
    assert sizes(lab) == WHOLE


def test_a_second_up_does_not_repeat_a_launch_that_aws_does_not_list_yet(lab):
    lab.hide_new(3)
    assert killed_after(lab, 1, UP)
    process = lab.start_ec2ddp(*UP)
    while not lab.instances():
        lab.hold_after(1)
        assert lab.wait_held(process)
        if lab.instances():
            process.kill()
        lab.release()
    up(lab, "--nodes", 2, "--ttl", "1h")
    assert sizes(lab) == WHOLE
    assert "IdempotentParameterMismatch" in [call.error for call in lab.calls]


def test_down_without_local_state_leaves_nothing(api_lab):
    for call in itertools.count(1):
        assert killed_after(api_lab, call, UP)
        last = changes(api_lab)[-1]
        lose_local_state(api_lab)
        api_lab.ec2ddp("down", "--yes")
        assert api_lab.inventory() == EMPTY, f"killed after {last}"
        if last == "CreateTags":  # The last change. After it, `up` only waits for SSH.
            break
    assert call > 5


@pytest.mark.soak
def test_a_killed_down_is_finished_by_the_next(api_lab):
    for call in itertools.count(1):
        assert killed_after(api_lab, 8, UP) and sizes(api_lab) == WHOLE
        lose_local_state(api_lab)
        if not killed_after(api_lab, call, ["down", "--yes"]):
            break
        api_lab.ec2ddp("down", "--yes")
        assert api_lab.inventory() == EMPTY
    assert call > 5
