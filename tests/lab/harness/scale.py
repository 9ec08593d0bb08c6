"""The scale model: hosts whose links and disks are a hundredth of AWS's, on the same clock."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from .kernel import command

SCALE = 100
FLOW_GBIT, FLOW_CLASSES = 5, 64
THROTTLE = Path("/sys/fs/cgroup/blkio")


def limit_link(host, gbit):
    """Limit what the host sends, in all and on each connection, until its next boot."""
    link, flow = (f"{rate * 1000 / SCALE}mbit" for rate in (gbit, min(gbit, FLOW_GBIT)))
    device, numbers = f"dev {host.interface}", range(FLOW_CLASSES)
    classes = ", ".join(f"{n} : 1:{100 + n}" for n in numbers)
    lines = [
        f"tc qdisc replace {device} root handle 1: htb default 100",
        f"tc class add {device} parent 1: classid 1:1 htb rate {link} quantum 60000",
        *(
            f"tc class add {device} parent 1:1 classid 1:{100 + n} htb rate 8kbit ceil {flow} quantum 60000"
            for n in numbers
        ),
        "nft add table ip scale",
        "nft 'add chain ip scale out { type filter hook postrouting priority 0; }'",
        "nft 'add rule ip scale out meta priority set "
        f"jhash tcp sport . tcp dport mod {FLOW_CLASSES} map {{ {classes} }}'",
    ]
    host.run(" && ".join(lines), user="root")


@contextlib.contextmanager
def ordered_disk(host, folder, gb, mibps):
    """Put a folder of the host's on a disk of that size, which takes writes at that rate."""
    with tempfile.NamedTemporaryFile() as image:
        image.truncate(gb * 2**30 // SCALE)
        command("mkfs.ext4", "-q", "-O", "^has_journal", "-m", "0", image.name)
        device = command("losetup", "--find", "--show", image.name).strip()
        number = os.stat(device).st_rdev
        own = Path("/proc/self/cgroup").read_text().partition(":blkio:/")[2].partition("\n")[0]
        rule, name = (
            THROTTLE / own / "blkio.throttle.write_bps_device",
            f"{os.major(number)}:{os.minor(number)}",
        )
        try:
            os.mknod(host.path(device), stat.S_IFBLK | 0o600, number)
            # Without `sync`, writes would go to memory and escape the limit.
            host.run(
                f"mount --mkdir -o sync {device} {folder} && cd {folder} && rmdir lost* && chown ubuntu: .",
                user="root",
            )
            rule.write_text(f"{name} {mibps * 2**20 // SCALE}")
            yield
        finally:
            rule.write_text(f"{name} 0")
            command("losetup", "--detach", device)
