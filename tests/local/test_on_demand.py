"""A job is asked for a checkpoint when it must stop, or by the clock, and loses no step."""

import json
import re

from tests.lab.harness import wait_until
from tests.reading import assert_refused, steps_by_rank

HANDLER = """
import os, signal, time, ec2ddp_job
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(1))
step = 0
while not told:
    ec2ddp_job.step()
    step += 1
    print("step", step, 0)
    time.sleep(0.05 + 0.03 * int(os.environ["RANK"]))
with open(f"state{os.environ['RANK']}.pkl", "wb") as file:
    time.sleep(float(os.environ["WRITE_S"]))
    file.write(b"I%d\\n." % step)
print("saved", step, "after", len(told))
"""
KEEPER = """
import glob, os, sys, time, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
rank, found = os.environ["RANK"], sorted(glob.glob("step-*"))
if found:
    print("newest", torch.load(f"{found[-1]}/w.pt")["step"], "oldest", torch.load(f"{found[0]}/w.pt")["step"])
    optimizer.step()
    sys.exit()
for step in range(1, 4):
    optimizer.step()
    if rank == "0":
        os.mkdir(f"step-{step}")
        torch.save({"step": step, "w": torch.rand(2_500_000)}, f"step-{step}/w.pt")
    time.sleep(1)
optimizer.step()
time.sleep(3)
sys.exit(1)
"""


def started(laptop, *args, **options):
    run_id = laptop.direct("-d", *args, **options).stdout.strip()
    wait_until(lambda: laptop.ec2ddp("logs").stdout.count("] step 3 ") == 2)
    return run_id


def test_stop_and_resume_lose_no_step_of_a_job_that_never_saves_by_itself(two_nodes, tmp_path):
    started(two_nodes, "asked.py", "--env", f"UNTIL={tmp_path}/end", "--", 0)
    two_nodes.ec2ddp("stop")
    [step] = set(re.findall(r"saved (\d+)", two_nodes.ec2ddp("logs").stdout))
    (tmp_path / "end").touch()
    two_nodes.ec2ddp("resume", "--", int(step) + 3)
    assert steps_by_rank(two_nodes.ec2ddp("logs").stdout) == [list(range(1, int(step) + 4))] * 2
    assert two_nodes.runs()[0]["lost_steps"] == 0


def test_after_a_notice_the_job_trains_on_until_its_node_is_replaced(two_nodes):
    run_id = started(two_nodes, "asked.py", "--", 10**6)
    (two_nodes.root(1) / f"active/{run_id}.stop").write_text(json.dumps("spot"))
    wait_until(lambda: "trains on for up to" in two_nodes.ec2ddp("logs").stdout)
    [run] = two_nodes.runs()
    assert (run["state"], run["leaving"], run["saves"]) == ("running", ["node1"], 1)
    (two_nodes.root(1) / "replaced.json").touch()
    log = two_nodes.ec2ddp("logs", "-f", check=False).stdout
    first, last = sorted(map(int, set(re.findall(r"saved (\d+)", log))))
    [run] = two_nodes.runs()
    assert first < last and [steps[-1] for steps in steps_by_rank(log)] == [last] * 2
    assert (run["cause"], run["lost"], run["saves"], run["step"]) == ("spot", "node1", 2, last)


def test_a_handler_is_signalled_once_at_one_step_and_may_write_past_its_grace(two_nodes):
    (two_nodes.project / "handler.py").write_text(HANDLER)
    started(two_nodes, "handler.py", "--env", "WRITE_S=12")
    two_nodes.ec2ddp("stop")
    first, second = re.findall(r"saved (\d+) after 1", two_nodes.ec2ddp("logs").stdout)
    assert first == second and two_nodes.runs()[0]["saves"] == 1


def test_checkpoints_by_the_clock_come_in_the_same_step_on_all_ranks(two_nodes):
    log = two_nodes.direct("asked.py", "--save-every", "2s", "--", 80).stdout
    saved = [re.findall(rf"rank{rank}\] saved (\d+)", log) for rank in (0, 1)]
    assert saved[0] == saved[1] and len(saved[0]) >= 2
    assert "saved" not in two_nodes.direct("asked.py", "--", 20).stdout
    assert_refused(two_nodes.direct("asked.py", "--save-every", "often", check=False), 2, "--save-every")


def test_an_older_checkpoint_is_there_when_the_script_opens_it(two_nodes):
    (two_nodes.project / "keeper.py").write_text(KEEPER)
    two_nodes.direct("keeper.py", check=False)
    output = two_nodes.ec2ddp("resume").stdout
    assert output.count("newest 3 oldest 1") == 2 and "warning" not in output
    assert (two_nodes.root(1) / f"runs/{two_nodes.runs()[0]['id']}").joinpath("work/step-2/w.pt").exists()
    assert two_nodes.ec2ddp("files", "*.pt").stdout.count("w.pt") == 3


def test_a_built_in_trainer_saves_when_it_is_stopped(laptop):
    laptop.up()
    laptop.ec2ddp("train", "singlegpu", "-d", 10**6, 10**6)
    wait_until(lambda: "epoch 2/" in laptop.ec2ddp("logs").stdout)
    laptop.ec2ddp("stop")
    log = laptop.ec2ddp("logs").stdout
    assert re.findall(r"after epoch (\d+)", log) == re.findall(r"epoch (\d+)/", log)[-1:]
