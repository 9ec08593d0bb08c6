"""A university cluster in the lab: nodes host0 and host1, the login node host2, and a shared disk."""

import json
import shlex
import shutil
from pathlib import Path

from tests.lab.harness import wait_until

HERE = Path(__file__).parent
LOGIN = "ubuntu@host2"

SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=host2
SlurmUser=root
StateSaveLocation=/var/tmp/slurmctld
SlurmdSpoolDir=/var/tmp/slurmd
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdLogFile=/var/log/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
EnforcePartLimits=ALL
ReturnToService=2
AuthInfo=cred_expire=5
GresTypes=gpu
NodeName=host[0-1] CPUs=8 RealMemory=4000 Gres=gpu:2
PartitionName=workq Nodes=ALL Default=YES MaxTime=48:00:00
"""
MODULE = """\
echo "Welcome to the cluster"
module() {
    shift
    for name; do
        case $name in
        pytorch) export PATH=/opt/pytorch/bin:$PATH ;;
        openmpi) export MPI_HOME=/usr ;;
        *) echo "Unable to locate a modulefile for '$name'" >&2; return 1 ;;
        esac
    done
}
"""


class Cluster:
    """`laptop` runs ec2ddp with --login, and `ec2ddp` runs it on the login node. Both use `project`."""

    def __init__(self, lab, shared):
        self.lab, self.shared = lab, shared
        lab.lend(lab.command.parents[1])
        *self.nodes, self.login = self.hosts = lab.plain_hosts(3, shared_dir=shared)
        self.project, self.workdir = shared / "project", shared / "jobs"
        for host in self.hosts:
            host.write("/etc/profile.d/modules.sh", MODULE)
        self.login.path("/usr/local/bin/ec2ddp").symlink_to(lab.command)
        # ssh finds its own configuration through the password file, so a wrapper names the test's.
        self.ssh_config = lab.home / "ssh_config"
        self.ssh_config.write_text(
            f"IdentityFile {lab.plain_key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
            "LogLevel ERROR\n"
        )
        wrapper = lab.home / "bin/ssh"
        wrapper.parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {self.ssh_config} "$@"\n')
        wrapper.chmod(0o755)
        lab.env["PATH"] = f"{wrapper.parent}:{lab.env['PATH']}"

    def start_slurm(self):
        for host in self.hosts:
            host.write("/etc/slurm/slurm.conf", SLURM_CONF)
            host.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
            # Hosts have no cgroups. Named outright, the plugin is loaded but never used.
            host.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
            host.write("/etc/munge.key", b"lab" * 20, 0o600)
            daemon = "slurmctld" if host is self.login else "slurmd"
            munged = "munged --force --key-file /etc/munge.key --log-file /var/log/munged.log"
            host.run(f"mkdir -p /run/munge /var/tmp/{daemon}; {munged}", user="root")
        self.login.run("slurmctld", user="root")
        for node in self.nodes:
            node.run("slurmd || { cat /var/log/slurmd.log; exit 1; }", user="root")
        wait_until(lambda: self.login.run("sinfo -h -o '%T %D'").stdout == "idle 2\n", 60, "two idle nodes")

    def install_pbs(self):
        self.spool = self.shared / "spool"
        self.spool.mkdir()
        for host in self.hosts:
            host.path("/etc/pbs-spool").symlink_to(self.spool)
            for name in ("qsub", "qstat", "qdel", "qsig", "pbsnodes", "pbsdsh", "pbs_mom"):
                host.write(f"/usr/local/bin/{name}", (HERE / "pbs_standin.py").read_text(), 0o755)

    def new_project(self, scheduler):
        shutil.rmtree(self.project, ignore_errors=True)
        self.project.mkdir()
        shutil.copy(HERE / "worker.py", self.project)
        (self.spool / "dialect").write_text(scheduler)
        family = "slurm" if scheduler == "slurm" else "pbs"
        self.write("ec2ddp.yaml", f"scheduler: {family}\nworkdir: {self.workdir}\nmodules: pytorch\n")

    def end_every_job(self):
        """With the schedulers' own commands, so that it works however a test has failed."""

        def are_gone():
            spooled = [json.loads(path.read_text()) for path in self.spool.glob("*.json")]
            if pbs := [job["id"] for job in spooled if job["state"] != "C"]:
                self.login.run(shlex.join(["qdel", *pbs]))
            if slurm := self.login.run("squeue -h -o %i").stdout.split():
                self.login.run(shlex.join(["scancel", *slurm]), check=False)
            return not pbs and not slurm

        wait_until(are_gone, 120, "every job to end")

    def write(self, name, text):
        (self.project / name).write_text(text)

    def shell(self, command, **options):
        return self.login.run(f"cd {self.project} && {command}", **options)

    def ec2ddp(self, *args, **options):
        __tracebackhide__ = True
        return self.shell(shlex.join(["ec2ddp", *map(str, args)]), **options)

    def laptop(self, *args, **options):
        __tracebackhide__ = True
        return self.lab.ec2ddp(*args, cwd=self.project, **options)

    def submit(self, *args, **options):
        """Returns the id of the run or the sweep."""
        return self.ec2ddp("submit", *args, **options).stdout.strip()

    def follow(self, run_id):
        return self.ec2ddp("logs", run_id, "--follow", check=False)

    def queue(self, *args, **options):
        return json.loads(self.ec2ddp("queue", *args, "--json", **options).stdout)

    def wait_for_ranks(self, run_id, ranks):
        work = self.workdir / run_id / "work"
        wait_until(lambda: len(list(work.glob("rank*.json"))) == ranks, 60, f"{ranks} ranks to start")

    def reports(self, run_id):
        return [json.loads(p.read_text()) for p in sorted((self.workdir / run_id).glob("work/rank*.json"))]

    def workers(self):
        return "".join(node.run("pgrep -af '[w]orker.py'", check=False).stdout for node in self.nodes)
