"""Seeded faults against a job whose state can be checked exactly.

    sudo .venv/bin/python -m tests.lab.chaos FIRST_SEED SEEDS FAULTS_EACH [--unattended | --markets]

Every attempt must start from one state that the job really saved, no older than the last save that `status`
had reported, and the result must equal that of a run which nothing disturbed.
"""

import base64
import collections
import contextlib
import json
import random
import re
import sys
import time

from tests.benchmarks.timing import ubuntu_nodes
from tests.lab.ec2.clusters import EMPTY, launches, shrink_disk, status, up
from tests.lab.harness import Lab, wait_until
from tests.reading import copy_jobs

LAYOUTS = ("shards", "steps", "flat", "file")
NODES = ("node0", "node1")
JOB = ["exact.py", "--launcher", "direct", "--python", "python3", "--checkpoint", "ckpt", "--restarts", 1000]
PACE = ["--pause", 1.2, "--jitter", 0.7, "--megabytes", 0.5]
NOT_WHOLE = re.compile(r"MIXED|BadZipFile|FileNotFoundError|KeyError")


class Chaos:
    FLAGS, ARGS = (), ()

    def __init__(self, lab, seed):
        self.lab, self.rng, self.layout = lab, random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
        self.hosts, self.checked = {}, collections.Counter()
        copy_jobs(lab.home)
        self.bring_up(*ubuntu_nodes(lab, 2), *self.FLAGS, *(["--spot"] if seed // len(LAYOUTS) % 2 else []))
        flags = ["--env", "SKEW_FILE=/tmp/skew", "--mirror-every", "2s", "--detach"]
        self.run_id = lab.ec2ddp(
            "train", *JOB, *flags, "--", self.layout, 10**6, *PACE, *self.ARGS
        ).stdout.strip()
        self.recover(0)

    def bring_up(self, *flags):
        for name, host in up(self.lab, *flags).items():
            if name not in self.hosts or self.hosts[name].name != host.name:
                shrink_disk(host, 260)
                self.hosts[name] = host

    @property
    def node(self):
        return self.hosts[self.rng.choice(NODES)]

    def kill_a_rank(self):
        self.node.run("pkill -KILL -f '[e]xact.py'", check=False)

    def kill_a_runner(self):
        self.node.run("pkill -KILL -f '[r]unner.main'", check=False)

    def lose_a_node(self):
        self.node.vanish()

    def lose_all_nodes(self):
        for name in NODES:
            self.hosts[name].vanish()

    def lose_the_bastion(self):
        self.hosts["bastion"].vanish()

    def kill_the_laptop_in_a_resume(self):
        self.lab.ec2ddp("stop")
        resuming = self.lab.start_ec2ddp("resume", "--yes")
        time.sleep(self.rng.uniform(0.5, 3))
        resuming.kill()

    def cut_a_link(self):
        host = self.hosts[self.rng.choice([*NODES, "bastion"])]
        host.nft("table ip f { chain c { type filter hook input priority 0; policy drop; }; }")
        time.sleep(self.rng.uniform(1, 6))
        host.nft("delete table ip f")

    def fill_a_disk(self):
        host = self.hosts[self.rng.choice([*NODES, "bastion"])]
        host.run(
            "timeout 3 sh -c 'while :; do cat /dev/zero >>ec2ddp/junk; done'; rm ec2ddp/junk", check=False
        )

    def step_a_clock(self):
        self.node.run(f"echo {self.rng.choice([-3600, 3600])} >/tmp/skew")
        time.sleep(self.rng.uniform(2, 4))
        self.kill_a_rank()

    FAULTS = (
        *(kill_a_rank, kill_a_runner, lose_a_node, lose_all_nodes, lose_the_bastion),
        *(kill_the_laptop_in_a_resume, cut_a_link, fill_a_disk, step_a_clock),
    )

    def run(self):
        [run] = [run for run in status(self.lab)["runs"] if run["id"] == self.run_id]
        return run

    def recover(self, since):
        """As a user would, until a save that the job made after `since` is committed."""

        def is_saving():
            now = status(self.lab)
            if now["state"] != "running":
                self.bring_up()
                return False
            [run] = now["runs"]
            if run["state"] not in ("running", "queued"):
                # Refused while some runner has yet to notice that the run is over.
                self.lab.ec2ddp("resume", "--yes", "--detach", check=False)
            return run["state"] == "running" and (run["saved_at"] or 0) > since and not run["store_problem"]

        try:
            wait_until(is_saving, 240)
        except Exception:
            print(self.run(), self.lab.ec2ddp("logs", check=False).stdout[-6000:], file=sys.stderr)
            raise

    def strike(self):
        fault = self.rng.choice(self.FAULTS)
        saved_at = self.run()["saved_at"]
        made = re.findall(r"saved (\d+) begun at (\S+)", self.lab.ec2ddp("logs").stdout)
        floor = max((float(at), int(step)) for step, at in made if float(at) <= saved_at)[1]
        time.sleep(self.rng.uniform(0, 2))
        began = time.time()
        fault(self)
        self.recover(time.time())
        log = self.lab.ec2ddp("logs").stdout
        starts = [
            int(n) for n, at in re.findall(r"starting from (\d+) .* at (\S+)", log) if float(at) > began
        ]
        assert not NOT_WHOLE.search(log) and min(starts, default=floor) >= floor, (fault, floor, log[-6000:])
        self.checked.update({fault.__name__: 1, "ranks started": len(starts)})

    def finish(self):
        lab = self.lab
        lab.ec2ddp("stop")
        steps = max(map(int, re.findall(r"saved (\d+)", lab.ec2ddp("logs").stdout))) + 2
        arguments = ["--", self.layout, steps, "--pause", 0, "--megabytes", 0]
        assert "starting from 0" not in lab.ec2ddp("resume", *arguments).stdout
        lab.ec2ddp("train", *JOB, "--fresh", *arguments)
        folders = lab.ec2ddp("fetch", "--all").stdout.split()
        disturbed, calm = (
            [(lab.home / f / node / "result.txt").read_text() for node in NODES] for f in folders
        )
        assert disturbed == calm


class Unattended(Chaos):
    """Nobody helps: the supervisor must see the run through, though it is struck too."""

    FLAGS = ("--unattended",)

    def __init__(self, lab, seed):
        lab.ec2ddp("account", "init", "--yes")
        super().__init__(lab, seed)

    def bring_up(self, *flags):
        up(self.lab, *flags)

    def give_notice(self):
        (node := self.node).spot_notice()
        time.sleep(self.rng.uniform(3, 8))
        if self.lab.state(node.name) == "running":
            node.vanish()

    def kill_the_supervisor_in_a_recovery(self):
        self.lose_a_node()
        for newest in self.rng.choices(["--newest", ""], k=2):
            time.sleep(self.rng.uniform(0.5, 4))
            self.hosts["bastion"].run(f"pkill -KILL {newest} -f '[c]lusters.unattended'", check=False)

    def reboot_the_bastion_in_a_recovery(self):
        self.lose_a_node()
        time.sleep(self.rng.uniform(0, 5))
        self.hosts["bastion"].reboot()

    FAULTS = (
        *(Chaos.kill_a_runner, Chaos.lose_a_node, Chaos.lose_all_nodes, Chaos.cut_a_link, give_notice),
        *[kill_the_supervisor_in_a_recovery] * 2,
        reboot_the_bastion_in_a_recovery,
    )

    def recover(self, since):
        """It is watched on the bastion's disk, because a command would start a missing supervisor."""
        root = self.hosts.get("bastion") or self.lab.host(status(self.lab)["hosts"][0]["id"])
        state = root.path(f"/home/ubuntu/ec2ddp/mirror/node0/runs/{self.run_id}/state.json")
        try:
            wait_until(
                lambda: state.exists() and (json.loads(state.read_text()).get("saved_at") or 0) > since + 3,
                240,
            )
            wait_until(lambda: len(self.lab.instances()) == 3)
        except AssertionError:
            print(root.path("/home/ubuntu/ec2ddp/queue/log").read_text()[-6000:], self.run(), file=sys.stderr)
            raise
        whole = wait_until(lambda: (now := status(self.lab))["state"] == "running" and now, 240)
        self.hosts = {host["name"]: self.lab.host(host["id"]) for host in whole["hosts"]}


class Markets(Unattended):
    """Spot comes and goes, and the supervisor is struck while it changes the nodes' market."""

    BUDGET, ARGS = 3, ("--count-steps",)
    FLAGS = ("--unattended", "--spot", "--fallback", "on-demand", "--budget", BUDGET)

    def set_spot(self, count):
        for kind in {one["InstanceType"] for one in self.lab.instances()}:
            self.lab.set_capacity(kind, "*", count, spot=True)

    def billing(self):
        return [one for one in self.lab.instances() if one["State"]["Name"] in ("pending", "running")]

    def on_spot(self):
        return [one["InstanceId"] for one in self.billing() if one.get("InstanceLifecycle")]

    def take_spot_away(self):
        self.set_spot(0)
        for name in self.on_spot()[self.rng.randrange(2) :] or self.on_spot():
            self.lab.host(name).spot_notice(8) if self.rng.random() < 0.5 else self.lab.host(name).vanish()

    def begin_a_return(self):
        """Returns once spot nodes have been launched beside on-demand ones."""
        if len(self.on_spot()) == len(NODES):
            self.take_spot_away()
            self.recover(time.time() + 8)
        self.set_spot(None)
        wait_until(lambda: len(self.on_spot()) == len(NODES), 240, "a return to spot")

    def kill_the_supervisor_in_a_return(self):
        self.begin_a_return()
        time.sleep(self.rng.uniform(0, 2))
        self.hosts["bastion"].run("pkill -KILL -f '[c]lusters.unattended'", check=False)

    def lose_a_node_in_a_return(self):
        self.begin_a_return()
        time.sleep(self.rng.uniform(0, 2))
        with contextlib.suppress(Exception):  # The supervisor may have ended it just now.
            self.lab.host(self.rng.choice([*self.on_spot(), self.node.name])).vanish()

    def reboot_the_bastion_in_a_return(self):
        self.begin_a_return()
        self.hosts["bastion"].reboot()

    FAULTS = (
        *(take_spot_away, begin_a_return),
        *(kill_the_supervisor_in_a_return, lose_a_node_in_a_return, reboot_the_bastion_in_a_return),
    )

    def strike(self):
        """Every host stops by the first deadline, and at the on-demand price that is within the budget."""
        deadline = status(self.lab)["deadline"]
        super().strike()
        now = status(self.lab)
        ahead_usd = now["worst_hourly_usd"] * (now["seconds_left"] + 90) / 3600
        assert now["deadline"] == deadline and now["spent_usd"] + ahead_usd <= self.BUDGET
        for call in launches(self.lab):
            assert f'"deadline": {deadline}' in base64.b64decode(call.params["UserData"]).decode()

    def finish(self):
        super().finish()
        self.lab.ec2ddp("train", *JOB, "--fresh", "--detach", "--", self.layout, 10**6, *PACE, *self.ARGS)
        self.run_id = status(self.lab)["runs"][-1]["id"]
        self.recover(time.time())
        self.begin_a_return()
        time.sleep(self.rng.uniform(0, 3))
        self.lab.ec2ddp("down", "--yes")
        assert all(self.lab.inventory()[kind] == {} for kind in EMPTY)


def main():
    first, seeds, faults = map(int, sys.argv[1:4])
    kind = {"": Chaos, "--unattended": Unattended, "--markets": Markets}["".join(sys.argv[4:])]
    total = collections.Counter()
    with Lab() as lab:
        for seed in range(first, first + seeds):
            chaos = kind(lab, seed)
            for _ in range(faults):
                chaos.strike()
            chaos.finish()
            total += chaos.checked
            print(f"seed {seed}, {chaos.layout}: {dict(chaos.checked)}", flush=True)
            lab.reset(everything=True)
    print("in all:", dict(total))


if __name__ == "__main__":
    main()
