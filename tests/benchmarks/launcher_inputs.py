"""The launcher's benchmarks of data that is there already, and of a store with many runs."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.benchmarks.timing import medians, row, timed
from tests.lab.ec2.clusters import status, up
from tests.lab.ec2.policy import ADMIN
from tests.released import releases


def sent_bytes(hosts):
    """What the bastion, through which all from the laptop passes, and the node have received."""
    counters = (host.run(f"grep {host.interface}: /proc/net/dev").stdout for host in hosts.values())
    return sum(int(line.split(":")[1].split()[0]) for line in counters)


def same_data(lab, arguments):
    """A second run with the same --data, against the last release's. Each has a cluster of its own."""
    (project := lab.home / "project").mkdir()
    release = releases.command_of(releases.SECOND, lab.home / "release")
    for what, files, size in (("2 GB", 20, 100_000_000), ("100,000 files", 100_000, 1000)):
        lab.reset()
        source = lab.home / f"data-{files}"
        for number in range(files):
            (source / str(number // 1000)).mkdir(parents=True, exist_ok=True)
            (source / f"{number // 1000}/{number}").write_bytes(os.urandom(size))
        job = ["train", "--command", "test -e data/0/0", "--data", f"data={source}"]
        hosts = up(lab)
        lab.run([*release, "up", "--yes", "--name", "old"], timeout=600)
        today = partial(lab.ec2ddp, *job, cwd=project, timeout=900)
        old = partial(lab.run, [*release, *job, "--name", "old"], cwd=project, timeout=900)
        contenders = {"today": partial(timed, today), "release": partial(timed, old)}
        first = medians(contenders, 1)
        row(f"A first run with {what} of `--data`", first["today"], "the last release", first["release"])
        before = sent_bytes(hosts)
        contenders["today"]()
        sent = sent_bytes(hosts) - before
        row(
            f"Bytes sent for a second with {what}",
            sent / 1e6,
            "the data",
            files * size / 1e6,
            at_most=0.01,
            unit="MB",
        )
        took = medians(contenders, 5)
        row(
            f"A second run with {what}, from start to exit",
            took["today"],
            "the last release",
            took["release"],
            at_most=1.2,
        )


def many_runs(lab, arguments):
    """One real run, copied under other ids into stores of three sizes."""
    lab.ec2ddp("account", "init", "--bucket", "ec2ddp-team", "--yes", env=ADMIN)
    (project := lab.home / "project").mkdir()
    lab.ec2ddp("run", "--command", "echo x | tee out", "--yes", "--store", "s3://ec2ddp-team/1", cwd=project)
    run_id, s3 = status(lab)["runs"][0]["id"], lab.client("s3")
    keys = [
        one["Key"] for one in s3.list_objects_v2(Bucket="ec2ddp-team")["Contents"] if run_id in one["Key"]
    ]
    bodies = {key[1:]: s3.get_object(Bucket="ec2ddp-team", Key=key)["Body"].read() for key in keys}
    stores, requests, cold = {}, {}, {}
    for size in (20, 200, 2000):
        lab.ec2ddp("account", "init", "--bucket", bucket := f"ec2ddp-of-{size}", "--yes", env=ADMIN)
        ids = [f"{run_id[:-4]}{number:04x}" for number in range(size)]

        def copy(new, bucket=bucket):
            for key, body in bodies.items():
                s3.put_object(
                    Bucket=bucket,
                    Key=key[1:].replace(run_id, new),
                    Body=body.replace(run_id.encode(), new.encode()),
                )

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(copy, ids))
        stores[size] = ["--store", f"s3://{bucket}"]
        for command in ("logs", "files"):
            lab.clear_calls()
            assert "node0" in lab.ec2ddp(command, ids[7], *stores[size]).stdout
            requests[command, size] = len(lab.calls)
        cold[size] = timed(lambda: lab.ec2ddp("status", *stores[size], timeout=600))  # noqa: B023
        assert len(status(lab, *stores[size])["runs"]) == size
    for command in ("logs", "files"):
        row(
            f"Requests of `{command} RUN`, with 2,000 runs",
            requests[command, 2000],
            "20 runs",
            requests[command, 20],
            at_most=1,
            unit="",
        )
    took = medians(
        {size: lambda size=size: timed(lambda: lab.ec2ddp("status", *stores[size])) for size in (200, 2000)},
        5,
    )
    row("`status`, with 2,000 runs in the bucket", took[2000], "200 runs", took[200], at_most=2)
    row("The first `status`, which lists them all anew", cold[2000], "200 runs", cold[200])


def report(lab, arguments):
    """One real run with a model of 1 GB and 10,000 lines of metrics, linked under 99 other ids."""
    hosts = up(lab, "--no-bastion")
    lines = (
        """seq 10000 | sed 's/.*/{"step": &, "loss": 0.&, "val_loss": 1.&, "lr": 0.001}/' >metrics.jsonl"""
    )
    lab.ec2ddp("train", "--command", f"{lines}; head -c 1000000000 /dev/urandom >model.pt", timeout=900)
    run_id = status(lab)["runs"][0]["id"]
    plan = f"sed s/{run_id}/$new/g {run_id}/plan.json >plan && mv plan $new/plan.json"
    hosts["node0"].run(
        f"cd ec2ddp/runs && for n in $(seq 99); do new={run_id}-$n; cp -al {run_id} $new; {plan}; done"
    )
    counter = f"grep {hosts['node0'].interface}: /proc/net/dev"
    before = int(hosts["node0"].run(counter).stdout.split(":")[1].split()[8])
    began, done = time.perf_counter(), lab.ec2ddp("report", "--metric", "val_loss", "--json", timeout=900)
    print(f"report: {time.perf_counter() - began:.3g} s", file=sys.stderr)
    sent = int(hosts["node0"].run(counter).stdout.split(":")[1].split()[8]) - before
    assert [run["steps"] for run in json.loads(done.stdout)["runs"]] == [10_000] * 100
    row("Bytes that `report` takes from 100 runs", sent / 1e6, "their outputs", 1e5, at_most=0.01, unit="MB")
