"""What the releases promised on EC2, and the upgrade of a cluster there. tests/released has the rest."""

import json
import shutil
import time

import ec2ddp
from tests.lab.ec2.clusters import EMPTY, status, up
from tests.lab.ec2.policy import ADMIN
from tests.lab.harness import wait_until
from tests.reading import copy_jobs
from tests.released.promises import STEPS, assert_keys
from tests.released.releases import FIRST, REPOSITORY, SECOND, STORED, command_of, unpack

ROOT = "/home/ubuntu/ec2ddp"
GUEST = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKqB0R02N2BG/xmfCGahnBuHLYEIsT+N71CAbi0aP1W5 ben@laptop"
# Saves a step, and then waits until the file /tmp/STEP lets it go on.
STEPS_AT_A_GATE = """
import json, os, time
for step in (1, 2):
    with open("last.json", "w") as file:
        json.dump({"step": step}, file)
    print("step", step)
    while not os.path.exists(f"/tmp/{step}"):
        time.sleep(0.1)
"""


def check_in_python(lab, *lines, env=None):
    """Runs the lines on the lab's laptop, where the API can reach the lab's AWS."""
    imports = ["import ec2ddp", "from tests.released.promises import assert_attributes"]
    lab.run([lab.python, "-c", "\n".join([*imports, *lines])], env={"PYTHONPATH": REPOSITORY, **(env or {})})


def test_json_keys_of_a_dry_run(api_lab):
    shutil.copy(STEPS, api_lab.home)
    assert_keys("up --dry-run, ec2", api_lab.ec2ddp("up", "--dry-run").stdout)
    assert_keys("run --dry-run, ec2", api_lab.ec2ddp("run", "steps.py", "--dry-run").stdout)
    check_in_python(api_lab, 'assert_attributes(ec2ddp.choices(ec2ddp.ClusterSpec())[0], "a choice")')
    assert api_lab.inventory() == EMPTY


def test_keys_of_an_account(api_lab):
    for command in ("init", "remove"):
        assert_keys("account", api_lab.ec2ddp("account", command, "--yes", "--json", env=ADMIN).stdout)
    calls = [f'assert_attributes(ec2ddp.{name}_account(), "an account")' for name in ("init", "remove")]
    check_in_python(api_lab, *calls, env=ADMIN)


def test_a_stored_bucket_is_listed_and_fetched(api_lab):
    sample, s3 = STORED / SECOND / "bucket", api_lab.client("s3")
    store = json.loads(api_lab.ec2ddp("account", "init", "--yes", "--json", env=ADMIN).stdout)["store"]
    for path in (path for path in sample.rglob("*") if path.is_file()):
        key = str(path.relative_to(sample))
        s3.put_object(Bucket=store.removeprefix("s3://"), Key=key, Body=path.read_bytes())
    [run] = status(api_lab, "--store", store)["runs"]
    assert (run["state"], run["exit_code"], run["saves"]) == ("failed", 7, 1)
    fetched = api_lab.home / api_lab.ec2ddp("fetch", "--store", store).stdout.strip()
    assert (fetched / "checkpoint/last.json").read_text() == '{"step": 2}'
    assert "step 2" in (fetched / "node0.log").read_text() and (fetched / "node0/metrics.jsonl").exists()


def test_json_keys_of_a_cluster_and_its_stored_limits(lab):
    def check(case, *args):
        return assert_keys(case, lab.ec2ddp(*args, "--json").stdout)

    cluster = check("up, ec2", "up", "--no-bastion", "--budget", 50, "--ttl", "2h", "--yes")
    check("status, ec2", "status")
    check("ls, ec2", "ls")
    check("cost, ec2", "cost")
    assert check("extend", "extend", "1h", "--yes")["deadline"] == cluster["deadline"] + 3600
    check("share", "share", GUEST, "--yes")
    check_in_python(lab, 'assert_attributes(ec2ddp.connect().guests()[0], "a guest")')
    check("down --dry-run, ec2", "down", "--dry-run")

    # The sample's own deadline may lie ahead of this machine's clock.
    limits = json.loads((STORED / SECOND / "limits.json").read_text()) | {"deadline": int(time.time())}
    [node] = cluster["hosts"]
    lab.host(node["id"]).write(f"{ROOT}/limits.json", json.dumps(limits))
    lab.wait_state(node["id"], "stopped")
    check("down, ec2", "down", "--yes")


def test_a_run_that_only_the_first_release_s_mirror_has_is_fetched_and_resumed(lab, tmp_path):
    """To a new cluster, both of the run's nodes were lost after step 3."""
    bastion = up(lab, "--nodes", 2)["bastion"]
    unpack(STORED / FIRST / "bastion/mirror", tmp_path, tmp_path)
    shutil.copytree(tmp_path, bastion.path(f"{ROOT}/mirror"), dirs_exist_ok=True)
    bastion.run(f"chown -R ubuntu: {ROOT}/mirror", user="root")

    [run] = status(lab)["runs"]
    assert run["state"] == "interrupted"
    fetched = lab.home / "ec2ddp-runs" / run["id"]
    lab.ec2ddp("fetch")
    assert (fetched / "node0/last.json").read_text() == '{"step": 3}'
    assert not (fetched / "node0/steps.py").exists()

    output = lab.ec2ddp("resume", "--yes").stdout
    assert "[node0 rank0] starting from 3\n" in output and "[node1 rank1] starting from 3\n" in output
    lab.ec2ddp("fetch")
    assert [(fetched / node / "model.txt").read_text() for node in ("node0", "node1")] == ["from 3"] * 2
    assert "starting from 0" in (fetched / "node0.log").read_text()


def test_an_unattended_cluster_that_the_last_release_left_with_a_queue(lab, tmp_path):
    command = command_of(SECOND, tmp_path)

    def release(*args, **options):
        return lab.run([*command, *args], **options).stdout

    def supervisors():
        return set(bastion.run("pgrep -f '[c]lusters.unattended'", check=False).stdout.split())

    def is_on_the_bastion(step):
        blobs = bastion.run(f"cat {ROOT}/saves/{going}/blobs/*", check=False).stdout
        return json.dumps({"step": step}) in blobs

    (copy_jobs(lab.home) / "at_a_gate.py").write_text(STEPS_AT_A_GATE)
    release("account", "init", "--yes", env=ADMIN)
    made = json.loads(
        release("up", "--spot", "--unattended", "--budget", 50, "--ttl", "2h", "--yes", "--json")
    )
    bastion, node = (lab.host(host["id"]) for host in made["hosts"])
    queue = ("train", "--enqueue", "--launcher", "direct")
    going = release(*queue, "at_a_gate.py", "--checkpoint", "last.json").strip()
    queued = release(*queue, "gated.py", "--", "/tmp").strip()
    wait_until(lambda: is_on_the_bastion(1), what="the first save")

    same = ("name", "state", "region", "owner", "spot", "deadline", "idle_s", "budget_usd", "hourly_usd")
    [listed] = json.loads(lab.ec2ddp("ls", "--json").stdout)["clusters"]
    now = status(lab)
    for seen in (listed, now):
        assert [seen[key] for key in same] == [made[key] for key in same]
        assert all(new.items() >= old.items() for new, old in zip(seen["hosts"], made["hosts"], strict=True))
    assert [(run["id"], run["state"]) for run in now["runs"]] == [(going, "running"), (queued, "queued")]
    assert "step 1" in lab.ec2ddp("logs", going).stdout
    lab.ec2ddp("fetch", going)
    assert (lab.home / "ec2ddp-runs" / going / "checkpoint/last.json").read_text() == '{"step": 1}'

    old = supervisors()
    lab.ec2ddp("up", "--yes")
    wait_until(lambda: supervisors() and not old & supervisors(), 30, "a new supervisor")
    # Its last argument is the folder of its code.
    library = bastion.run(f"cat /proc/{min(supervisors())}/cmdline").stdout.split("\0")[-2]
    version = bastion.run(f"cd {ROOT} && grep ^__version__ {library}/ec2ddp/__init__.py").stdout
    assert old and f'"{ec2ddp.__version__}"' in version

    node.run("touch /tmp/1")
    wait_until(lambda: is_on_the_bastion(2), what="the old run's next save")
    node.run("touch /tmp/2")
    assert "token of" in lab.ec2ddp("logs", queued, "--follow").stdout
    assert [(run["state"], run["attempts"]) for run in status(lab)["runs"]] == [("succeeded", 1)] * 2

    lab.ec2ddp("down", "--yes")
    assert {kind: found for kind, found in lab.inventory().items() if kind in EMPTY} == EMPTY
