"""A broken connection says what became of the host, advice can be followed, and numbers are in range."""

import json

import pytest

from tests.lab.ec2.clusters import up
from tests.reading import assert_refused, copy_jobs, read_until


def test_a_lost_bastion_is_named_and_the_advice_works(lab):
    hosts = up(lab)
    train = lab.start_ec2ddp("train", "count.py", "--launcher", "direct", cwd=copy_jobs(lab.home))
    read_until(train, "count 1")
    lab.client("ec2").terminate_instances(InstanceIds=[hosts["bastion"].name])
    read_until(train, "bastion is missing. `ec2ddp up` replaces it", train.stderr)
    up(lab)
    lab.ec2ddp("stop")
    assert "was stopped" in train.stderr.read()


def test_a_node_that_does_not_answer_is_looked_up(lab):
    up(lab, "--nodes", 2, "--no-bastion")["node1"].vanish()
    assert_refused(lab.ec2ddp("exec", "true", check=False), 1, "node1 is missing. `ec2ddp up` replaces it")


def test_run_does_not_advise_resume_on_the_cluster_that_it_has_removed(lab):
    (lab.home / "halt.py").write_text("import os, time; os.kill(os.getppid(), 15); time.sleep(60)")
    result = lab.ec2ddp("run", "halt.py", "--launcher", "single", "--local", check=False)
    assert_refused(result, 1, "was interrupted", "is gone")
    assert "resume" not in result.stderr


def test_what_the_organisation_forbids_gets_no_advice_about_iam(api_lab):
    denial = "not authorized to perform: ec2:RunInstances with an explicit deny in a service control policy"
    api_lab.fail("RunInstances", "UnauthorizedOperation", 100, message=denial)
    result = api_lab.ec2ddp("up", "--yes", check=False)
    assert_refused(result, 1, "Your organisation forbids it")
    assert "iam-policy" not in result.stderr


def test_a_comparison_of_spot_prices_shows_spot_prices(api_lab):
    types = json.loads(api_lab.ec2ddp("cost", "--compare", "--spot", "--json").stdout)["types"]
    assert {row["source"] for row in types} == {"AWS spot market"}
    assert types == sorted(types, key=lambda row: row["usd_per_gpu_hour"])
    assert_refused(api_lab.ec2ddp("cost", "--compare", "--spot", "--offline", check=False), 1, "--on-demand")


def test_a_closed_pipe_is_no_error(api_lab):
    command = api_lab.command
    for words in ("up --dry-run", "cost --offline"):
        assert "Error" not in api_lab.run(["sh", "-c", f'"$0" {words} | true', command]).stderr


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("up --region us-east-1 --region us-west-2", "us-east-1 and us-west-2. Keep one"),
        ("up --budget 1e308", "--budget: give an amount"),
        ("up --budget 5 --price 1e-300", "--price: give an amount"),
        ("cost --hours 1e308", "--hours: give a number"),
    ],
)
def test_what_would_mislead_is_refused(api_lab, command, said):
    assert_refused(api_lab.ec2ddp(*command.split(), check=False), 2, said)


def test_the_largest_budget_still_gives_a_deadline(api_lab):
    assert "Stops at" in api_lab.ec2ddp("up", "--dry-run", "--budget", "1e9").stderr
