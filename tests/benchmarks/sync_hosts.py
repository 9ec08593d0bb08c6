"""What the synchronisation benchmarks share: lab hosts on a slow link, one rank on each."""

import contextlib
import os
import shlex
from pathlib import Path

from ec2ddp.bundled import TRAINERS

CODE = "/home/ubuntu/trainers"


def boot(lab, nodes, mbit):
    hosts = lab.plain_hosts(nodes)
    for host in hosts:
        host.shape(mbit, burst_kb=mbit // 2 + 2)  # A longer burst would let a small model through for free.
        for path in TRAINERS.rglob("*.py"):
            host.write(f"{CODE}/{path.relative_to(TRAINERS)}", path.read_bytes())
    return hosts


def run_ranks(hosts, folder, script, args, timeout_s=3600):
    """Rank 0's output also goes to this terminal."""
    command = shlex.join(["/opt/pytorch/bin/python", f"{CODE}/{script}", *map(str, args)])
    env = {"WORLD_SIZE": str(len(hosts)), "MASTER_ADDR": hosts[0].private_ip, "MASTER_PORT": "29500"}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": hosts[0].interface}
    ranks = [
        host.popen(
            f"mkdir -p {folder} && cd {folder} && exec {command} > "
            + ("/dev/null" if rank else ">(tee output)"),
            env=env | {"RANK": str(rank)},
            stdout=None,
            stderr=None,
        )
        for rank, host in enumerate(hosts)
    ]
    for process in ranks:
        # A rank has a session of its own, and Linux shares the CPU by session before it looks at `nice`.
        with contextlib.suppress(OSError):
            if os.getsid(process.pid) == process.pid:
                Path(f"/proc/{process.pid}/autogroup").write_text(str(os.nice(0)))
    assert [process.wait(timeout_s) for process in ranks] == [0] * len(ranks), "a rank failed"


def output_of(host, folder):
    return host.path(f"/home/ubuntu/{folder}/output").read_text()
