"""Measures ec2ddp beside its references, in one run of the lab. docs/performance.md has the results.

    sudo .venv/bin/python -m tests.benchmarks.launcher [--ray PATH/TO/ray] [GROUP...]

Contenders take turns, and each time is the median of the repeats.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from tests.benchmarks import (
    bare_up,
    launcher_environments,
    launcher_inputs,
    launcher_large,
    launcher_notices,
    launcher_recovery,
    launcher_regions,
    launcher_saves,
    launcher_slurm,
    launcher_throughput,
    ray_up,
)
from tests.benchmarks.timing import medians, row, start_by_hand, timed, ubuntu_nodes
from tests.lab.ec2.clusters import group, up, work
from tests.lab.harness import Lab, wait_until
from tests.reading import copy_jobs

# Run on the laptop: the deploy that `train` makes, with its logins and without them.
DEPLOY = """
import sys, time, ec2ddp, ec2ddp.remote.over_fabric
from pathlib import Path
from ec2ddp.core import parallel
from ec2ddp.runs import deploying, project
session, console = ec2ddp.connect().session, ec2ddp.Console(quiet=True)
if sys.argv[1] == "connected":
    session.open().each(session.cluster.nodes, session.agent)
started = time.perf_counter()
scanned = parallel.background(project.scan, Path.cwd())
session.open().each(session.cluster.nodes, session.agent)
deploying.deploy(session, session.cluster.nodes, scanned.result(), console)
print(time.perf_counter() - started)
"""


def start_up(lab, arguments):
    env = {"AWS_ACCESS_KEY_ID": None}
    commands = ("--help", "cost --offline", "cost")
    contenders = {words: lambda words=words: lab.ec2ddp(*words.split(), env=env) for words in commands}
    if not arguments.ray:
        print("| start-up | not measured: give --ray | | | | |")
        return
    contenders["ray"] = lambda: lab.run([arguments.ray, "up", "--help"])
    took = medians({name: lambda run=run: timed(run) for name, run in contenders.items()}, 15)
    for name in commands:
        row(f"`ec2ddp {name}`", took[name], "`ray up --help`", took["ray"], at_most=0.4)


def bring_up(lab, arguments):
    def afresh(command):
        lab.reset()
        return timed(command)

    lab.configure(boot_seconds=10, api_latency=0.1)
    took = medians(
        {
            "bare": lambda: afresh(lambda: lab.run([sys.executable, bare_up.__file__, "--nodes", 2])),
            "ours": lambda: afresh(lambda: lab.ec2ddp("up", "--nodes", 2, "--yes")),
        },
        3,
    )
    row("`up --nodes 2`", took["ours"], "bare boto3 and Fabric", took["bare"], at_most=1.3)
    if arguments.ray:
        lab.reset()
        row("the same", took["ours"], "`ray up`", ray_up.seconds(lab, arguments.ray))
    lab.configure(boot_seconds=0, api_latency=0)
    calls, logins = {}, {}
    for nodes in (2, 32):
        lab.reset()
        logins[nodes] = up(lab, *ubuntu_nodes(lab, nodes), timeout=600)["bastion"].ssh_logins()
        calls[nodes] = sum("InstanceIds" not in call.params or call.changing for call in lab.calls)
    row("API calls of `up`, 32 nodes", calls[32], "2 nodes", calls[2], at_most=1, unit="")
    row("Logins to the bastion, 32 nodes", logins[32], "one", 1, at_most=1, unit="")


def overlap(lab, arguments):
    """GPU machines take longer to boot than the bastion does, which leaves time for the upload."""
    (lab.home / "blob").write_bytes(os.urandom(100_000_000))
    (lab.home / "empty.py").touch()
    job, nodes = ["empty.py", *launcher_large.PLAIN], ["--nodes", 2, "--yes"]

    def seconds(*commands):
        lab.reset()
        lab.configure(boot_seconds=10, api_latency=0.1)
        lab.set_boot_seconds("g4dn.xlarge", 30)
        lab.shape_laptop(40)
        return timed(lambda: [lab.ec2ddp(*command) for command in commands])

    together = seconds(["run", *job, *nodes])
    apart = seconds(["up", *nodes], ["train", *job], ["fetch"], ["down", "--yes"])
    row("`run`, uploading 100 MB while nodes boot", together, "up, train, fetch, down", apart)


def by_hand(hosts, script, env=""):
    started = start_by_hand(hosts, script, env)
    outputs = [process.communicate(timeout=300) for process in started]
    assert [process.returncode for process in started] == [0, 0], outputs


def train(lab, arguments):
    hosts = up(lab, "--nodes", 2)
    script = (copy_jobs(lab.home) / "echo.py").read_text()
    for node in ("node0", "node1"):
        hosts[node].write("/home/ubuntu/echo.py", script)
    job = ["train", "echo.py", "--env", "ALL_REDUCE=1"]
    lab.ec2ddp(*job)
    took = medians(
        {
            "hand": lambda: timed(lambda: by_hand(hosts, "echo.py", "ALL_REDUCE=1")),
            "torchrun": lambda: timed(lambda: lab.ec2ddp(*job)),
            "direct": lambda: timed(lambda: lab.ec2ddp(*job, "--launcher", "direct")),
        },
        9,
    )
    row("`train`, one all-reduce", took["torchrun"], "torchrun by hand", took["hand"], at_most=1.3)
    row("the same, `--launcher direct`", took["direct"], "torchrun by hand", took["hand"], at_most=0.9)


def deploy(lab, arguments):
    hosts = up(lab, *ubuntu_nodes(lab, 8))
    ssh = ["-F", lab.state_dir / "clusters/default/ssh_config"]
    project = lab.home / "project"
    project.mkdir()
    (project / "blob").write_bytes(os.urandom(200_000_000))

    def uplink(command):
        before = lab.laptop_bytes_sent()
        command()
        return (lab.laptop_bytes_sent() - before) / 1e6

    def our_deploy(state):
        return float(lab.run([lab.python, "-c", DEPLOY, state], cwd=project).stdout)

    ours = uplink(lambda: our_deploy("cold"))
    scp = uplink(
        lambda: [lab.run(["scp", *ssh, project / "blob", f"ec2ddp-default-node{n}:"]) for n in range(8)]
    )
    row(
        "Uplink, first deploy to 8 nodes",
        ours,
        f"the payload (scp sent {scp:.0f} MB)",
        200,
        at_most=1.1,
        unit="MB",
    )
    (project / "blob").unlink()
    for number in range(10_000):
        (project / f"package{number // 100}").mkdir(exist_ok=True)
        (project / f"package{number // 100}/module{number}.py").write_text(f"VALUE = {number}\n" * 50)
    lab.run(["sh", "-c", "git init -q . && git add ."], cwd=project)
    rsync = [
        "rsync",
        "-a",
        "--exclude",
        ".git",
        "-e",
        f"ssh -F {ssh[1]}",
        f"{project}/",
        "ec2ddp-default-node0:tree",
    ]

    def after_an_edit(command):
        with open(project / "package0/module0.py", "a") as file:
            file.write("EDITED = True\n")
        return command()

    lab.run(rsync), our_deploy("cold")
    took = medians(
        {
            "rsync": lambda: after_an_edit(lambda: timed(lambda: lab.run(rsync))),
            "cold": lambda: after_an_edit(lambda: our_deploy("cold")),
            "connected": lambda: after_an_edit(lambda: our_deploy("connected")),
        },
        7,
    )
    row("One edit in 10,000 files, to 8 nodes", took["cold"], "rsync to one node", took["rsync"], at_most=1)
    row("the same, less the logins", took["connected"], "rsync to one node", took["rsync"])
    job = ["train", "package0/module0.py", *launcher_large.PLAIN]
    code = [hosts[f"node{n}"].path("/home/ubuntu/ec2ddp/code") for n in range(8)]

    def whole_train():
        seconds = after_an_edit(lambda: timed(lambda: lab.ec2ddp(*job, cwd=project)))
        wait_until(lambda: all(list(folder.glob("*.spare")) for folder in code), 120)  # As a user edits.
        return seconds

    whole_train()
    whole = medians({"train": whole_train}, 3)
    row("a whole `train` of it, with each run's copy", whole["train"], "rsync to one node", took["rsync"])


def faults(lab, arguments):
    def start(hosts):
        run_id = lab.ec2ddp("train", "stubborn.py", "--launcher", "direct", "-d").stdout.strip()
        folder = hosts["node0"].path(work(run_id)).parent
        wait_until(lambda: "pids" in (folder / "log").read_text())
        return lambda: wait_until(lambda: json.loads((folder / "state.json").read_text()).get("ended"))

    hosts = up(lab, "--nodes", 2)
    copy_jobs(lab.home)
    ended = start(hosts)
    hosts["node1"].run("pkill -KILL -f '[s]tubborn.py'")
    row("A rank dies, until all have stopped", timed(ended), "the limit", 10, at_most=1)
    ended = start(hosts)
    hosts["node1"].vanish()
    row("A node vanishes, likewise", timed(ended), "the limit", 10, at_most=1)
    up(lab)
    inner, ec2 = group(lab, door=False), lab.client("ec2")
    ssh_only = inner["IpPermissions"][0] | {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22}
    ec2.authorize_security_group_ingress(GroupId=inner["GroupId"], IpPermissions=[ssh_only])
    ec2.revoke_security_group_ingress(GroupId=inner["GroupId"], IpPermissions=inner["IpPermissions"])
    started = time.perf_counter()
    assert "cannot open a TCP connection" in lab.ec2ddp("train", "torchrun", check=False).stderr
    row("`train` on a blocked network", time.perf_counter() - started, "the limit", 15, at_most=1)


GROUPS = {
    "start-up": start_up,
    "up": bring_up,
    "regions": launcher_regions.regions,
    "overlap": overlap,
    "train": train,
    "shell-and-uv": launcher_environments.shell_and_uv,
    "rerun": launcher_environments.rerun,
    "report": launcher_inputs.report,
    "image": launcher_environments.image,
    "throughput": launcher_throughput.throughput,
    "deploy": deploy,
    "faults": faults,
    "hosts": launcher_large.many_hosts,
    "sizes": launcher_large.sizes,
    "restart": launcher_saves.restart,
    "one-change": launcher_saves.one_change,
    "large-save": launcher_saves.large_save,
    "probe": launcher_saves.probe,
    "held-up": launcher_saves.held_up,
    "growing-log": launcher_saves.growing_log,
    "saving": launcher_saves.saving_throughput,
    "same-data": launcher_inputs.same_data,
    "many-runs": launcher_inputs.many_runs,
    "recovery": launcher_recovery.recovery,
    "goodput": launcher_notices.goodput,
    "large-notice": launcher_notices.large_notice,
    "small-notice": launcher_notices.small_notice,
    "paced-bucket": launcher_notices.paced_bucket,
    "to-peer": launcher_notices.to_peer,
    "kept-checkpoints": launcher_notices.kept_checkpoints,
    "copied-environment": launcher_notices.copied_environment,
    "long-queue": launcher_recovery.long_queue,
    "slurm": launcher_slurm.slurm,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; default: all")
    parser.add_argument("--ray", type=Path, help="Ray's executable, the reference for start-up and `up`")
    arguments = parser.parse_args()
    print("| Work | ec2ddp | Reference | Ratio | Target | |\n|---|---|---|---|---|---|")
    with Lab() as lab:
        for name in arguments.groups or GROUPS:
            GROUPS[name](lab, arguments)
            lab.reset(everything=True)


if __name__ == "__main__":
    main()
