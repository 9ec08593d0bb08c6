"""The lab, as a test sees it."""

import functools
import shutil
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Client
from pathlib import Path

from tests.lab.harness import installs
from tests.lab.harness.forked import ForkServer
from tests.lab.harness.host import Host
from tests.lab.harness.machine import API_PORT, METADATA_PORT
from tests.lab.harness.network import ROUTER
from tests.lab.harness.processes import finish, popen_inside, wait_until
from tests.lab.harness.registry import Registry
from tests.lab.harness.requirements import SYSTEM_PATH, why_unavailable

REPOSITORY = Path(__file__).parents[3]
MY_IP_PORT = 8444
# Process 1 is a shell: it reaps orphans, and tidies up even when the test process was killed.
SUPERVISOR = """
root=$1; shift; "$@"
[ $$ = 1 ] && kill -KILL -1 2>/dev/null
cgroup=$root/layers/cgroups/${root##*/}
for _ in {1..200}; do  # a cgroup can go only once its processes have
  [ -d "$cgroup" ] || break
  find "$cgroup" -type d -delete 2>/dev/null || sleep 0.05
done
cat "$root/daemon.log"; umount --lazy "$root"/layers "$root"/disks/*/root "$root"/disks 2>/dev/null
rm -rf --one-file-system "$root" || { sleep 1; rm -rf --one-file-system "$root"; }
"""


class Lab:
    """An AWS account whose instances really boot, and a laptop to use it from. Use it with `with`.

    Instances are `pending` for `boot_seconds` and then boot, a few at a time and about a second each.
    They are `stopping` or `shutting-down` for `shutdown_seconds`. Each of the product's API calls
    takes `api_latency` seconds. With `boot=False` there is only the API. Any region works.
    With `docker=True` every host boots as if `Host.start_docker` had been called before its sshd started.
    With `warm_disks`, nodes skip the first `import torch`, which costs each of them seconds.
    With `quick_start`, hosts boot with ec2ddp's own code unpacked and compiled, and their PyTorch environment
    runs quick_start/sitecustomize.py. `ec2ddp` then forks the command from a process of the install that has
    imported its modules already. Benchmarks leave it off.

    Attributes: `env` (the laptop's environment; edit it freely), `home` ($HOME and the default working
    folder), `command` and `python` (those of a plain install of the wheel), `state_dir` ($EC2DDP_HOME) and
    `plain_key` (logs in to `plain_hosts`). The laptop sees this machine's files, so `tmp_path` works there;
    hosts do not. A host that is told `endpoint_for_hosts` can call the API as the laptop does, if its
    security groups let it out. The laptop's own $AWS_ENDPOINT_URL works on hosts too, past their security
    groups and `Host.shape`.
    """

    region = "us-west-2"
    endpoint_for_hosts = f"http://{ROUTER}:{API_PORT}"

    def __init__(
        self,
        boot_seconds=0,
        api_latency=0,
        boot=True,
        shutdown_seconds=0.1,
        docker=False,
        warm_disks=False,
        quick_start=False,
    ):
        self._initial_settings = {
            "boot_seconds": boot_seconds,
            "api_latency": api_latency,
            "boot": boot,
            "shutdown_seconds": shutdown_seconds,
            "docker": docker,
            "warm_disks": warm_disks,
            "quick_start": quick_start,
        }
        self._clients, self._fork_servers = {}, {}

    def __enter__(self):
        if reason := why_unavailable():
            raise RuntimeError(reason)
        self._root = Path(tempfile.mkdtemp(prefix="ec2ddp-lab-"))
        self.home, self.state_dir = self._root / "home", self._root / "state"
        self.plain_key = self._root / "plain_key"
        self.home.mkdir()
        argv = ["unshare", "--net", "--mount", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        argv += ["env", "--default-signal", "bash", "-c", SUPERVISOR, "lab", self._root]
        with socket.create_server(("127.0.0.1", 0)) as listener, open(self._root / "daemon.log", "a") as log:
            self._test_endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._process = subprocess.Popen(
                [*argv, sys.executable, "-m", "tests.lab.harness.daemon", self._root, str(listener.fileno())],
                cwd=REPOSITORY,
                env={"PATH": SYSTEM_PATH, "HOME": str(self.home), "AWS_EC2_METADATA_DISABLED": "true"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        if (greeting := self._process.stdout.readline()) != "ready\n":
            raise RuntimeError(
                f"the lab did not start:\n{greeting}{self._process.communicate(timeout=60)[0]}"
            )
        self._laptop = {
            "net": self._inside(self._ask("laptop_namespace")),
            "mount": f"/proc/{self._process.pid}/ns/mnt",
            "uts": f"/proc/{self._process.pid}/ns/uts",
            "pid": f"/proc/{self._process.pid}/ns/pid_for_children",
        }
        self._restore_settings()
        return self

    def __exit__(self, *_):
        for server in self._fork_servers.values():
            server.close()
        try:
            sys.stderr.write(self._process.communicate(timeout=120)[0])
        finally:
            self._process.kill()
            shutil.rmtree(self._root, ignore_errors=True)

    def _ask(self, target, *arguments):
        with Client(str(self._root / "control")) as connection:
            connection.send((target, arguments))
            assert connection.poll(600), f"the lab did not answer {target}"
            error, result = connection.recv()
        assert not error, f"the lab could not do {target}:\n{error}"
        return result

    def _inside(self, path):
        return Path(f"/proc/{self._process.pid}/root{path}")

    def _restore_settings(self):
        self._settings = {}
        self.configure(**self._initial_settings)
        self.use_install(installs.PLAIN)
        self.env = {
            "PATH": f"{installs.PLAIN}/command:{Path(sys.executable).parent}:{SYSTEM_PATH}",
            "HOME": str(self.home),
            "USER": "root",
            "LANG": "C.UTF-8",
            "EC2DDP_HOME": str(self.state_dir),
            "EC2DDP_MY_IP_URL": f"http://127.0.0.1:{MY_IP_PORT}",
            "EC2DDP_METADATA_URL": f"http://127.0.0.1:{METADATA_PORT}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{API_PORT}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "lab-secret-access-key",
            "AWS_DEFAULT_REGION": self.region,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def use_install(self, prefix):
        """Take `command` and `python` from one of the environments of `installs`."""
        self.command, self.python = (installs.current(prefix) / "bin" / name for name in ("ec2ddp", "python"))

    def configure(self, **settings):
        """Change any of the constructor's arguments, for what happens from now on."""
        assert settings.keys() <= self._initial_settings.keys(), f"unknown setting in {settings}"
        self._settings |= settings
        self._ask("configure", self._settings)

    def reset(self, everything=False):
        """Return to an empty account: no hosts, buckets, roles, processes, faults, calls, prices or state.

        `everything` also empties `home`, and undoes `configure` and edits to `env`.
        """
        self._ask("reset")
        shutil.rmtree(self.state_dir, ignore_errors=True)
        if everything:
            shutil.rmtree(self.home, ignore_errors=True)
            self.home.mkdir(exist_ok=True)
            self._restore_settings()

    def take_errors(self):
        """Tracebacks of the lab's own bugs since the last call. The fixtures fail on any."""
        with open(self._root / "daemon.log", "r+") as log:
            text = log.read()
            log.truncate(0)
        return text

    # The laptop

    def popen(self, argv, env=None, cwd=None, **options):
        """Start a command on the laptop and return its real Popen: text pipes, no stdin, its own session.

        `env` is laid over `self.env`, and None unsets. Other options are Popen's.
        """
        folder = Path(cwd or self.home).absolute()
        return popen_inside(self._laptop, argv, folder, env=self._merged(env), **options)

    def _merged(self, env):
        return {key: str(value) for key, value in (self.env | (env or {})).items() if value is not None}

    def _fork_server(self):
        """It stays in the router's network, because `reset` ends every process in the laptop's."""
        if self.python not in self._fork_servers:
            namespaces = self._laptop | {"net": f"/proc/{self._process.pid}/ns/net"}
            start, network = functools.partial(popen_inside, namespaces), self._ask("laptop_namespace")
            self._fork_servers[self.python] = ForkServer(self.python, self.env, start, network)
        return self._fork_servers[self.python]

    def run(self, argv, env=None, cwd=None, input=None, timeout=120, check=True):
        """Run a command on the laptop and return a CompletedProcess. A failure shows the output."""
        __tracebackhide__ = True
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        return finish(self.popen(argv, env, cwd, stdin=stdin), input, timeout, check)

    def ec2ddp(self, *args, env=None, cwd=None, input=None, timeout=120, check=True):
        """`run` for the installed command. AWS_ACCESS_KEY_ID in `env` is the caller's IAM user name."""
        __tracebackhide__ = True
        argv, merged = [self.command, *args], self._merged(env)
        if self._settings["quick_start"] and input is None and self._fork_server().can_run(merged):
            return self._fork_server().run(argv, merged, Path(cwd or self.home).absolute(), timeout, check)
        return self.run(argv, env, cwd, input, timeout, check)

    def start_ec2ddp(self, *args, **options):
        """`popen` for the installed command."""
        return self.popen([self.command, *args], **options)

    @property
    def laptop_ip(self):
        """The laptop's public address. Hosts can reach a server that listens on it."""
        return self._ask("network.laptop_ip")

    def change_laptop_address(self):
        """Give the laptop another public address, and return it."""
        return self._ask("network.change_laptop_address")

    def cut_laptop(self, silent=False):
        """Reset the laptop's connections to hosts and refuse new ones; `silent` loses packets instead."""
        self._ask("network.cut_laptop", silent)

    def restore_laptop(self):
        self._ask("network.restore_laptop")

    def connect_vpn(self):
        """Until `reset`, the laptop reaches the instances' private addresses, from one of the VPC's."""
        self._ask("network.connect_vpn")

    def shape_laptop(self, mbit):
        """Limit the laptop's uplink; None lifts the limit."""
        self._ask("network.shape_laptop", mbit)

    def laptop_bytes_sent(self):
        """A running count of the bytes that the laptop has sent to hosts."""
        return self._ask("network.laptop_bytes_sent")

    # Hosts

    def host(self, instance_id):
        """The `Host` behind an instance."""
        return Host(self, instance_id)

    def plain_hosts(self, n, shared_dir=None):
        """Boot n hosts with /opt/pytorch and no firewall, named host0, host1, ... everywhere.

        The laptop logs in as ubuntu with `plain_key`, and ubuntu can ssh between them. `shared_dir` appears
        on each at the same path, and there the laptop's files belong to ubuntu.
        """
        if shared_dir:
            shared_dir = Path(shared_dir).absolute()
            shared_dir.mkdir(parents=True, exist_ok=True)
        return [Host(self, name) for name in self._ask("fleet.add_plain_hosts", n, shared_dir)]

    def lend(self, folder):
        """Until `reset`, new hosts see this machine's `folder` at the same path, read-only."""
        self._ask("fleet.lend", Path(folder).absolute())

    def registry(self, login=None):
        """Start a `Registry` that lasts until `reset`. With `login=(user, password)` it demands that."""
        return Registry(*self._ask("fleet.start_registry", login))

    def give_nvme(self):
        """Until `reset`, hosts boot with an empty /opt/dlami/nvme, as the Deep Learning AMI mounts it."""
        self._ask("fleet.give_nvme")

    def break_sshd(self, broken=True):
        """Hosts that boot from now on start no sshd."""
        self._ask("fleet.break_sshd", broken)

    # Looking at the account

    def client(self, service, region=None):
        """A boto3 client for the test itself. Its calls are neither recorded, delayed nor faulted."""
        import boto3
        from botocore.config import Config

        key = service, region or self.region
        if key not in self._clients:
            config = Config(retries={"total_max_attempts": 1}, proxies={})
            self._clients[key] = boto3.client(
                *key,
                endpoint_url=self._test_endpoint,
                aws_access_key_id="tester",
                aws_secret_access_key="lab-secret-access-key",
                config=config,
            )
        return self._clients[key]

    def credentials(self, instance_id):
        """New credentials of the instance's role, as its metadata server words them. It need not boot."""
        [credentials] = self._ask("account.credentials", instance_id).values()
        return credentials

    def inventory(self):
        """What exists, in all regions, as {kind: {id: facts}}. Compare two with ==.

        The kinds are instances (not terminated), volumes, interfaces, groups (with their rules; a default
        group only if they were changed), keys and placement_groups. In an empty account each is {}.
        Where there are any, it also has iam (roles and instance profiles), buckets and addresses.
        """
        return self._ask("account.inventory")

    def instances(self, region=None):
        """DescribeInstances' entries for the instances that are not terminated, oldest first."""
        reservations = self.client("ec2", region).describe_instances()["Reservations"]
        return [i for r in reservations for i in r["Instances"] if i["State"]["Name"] != "terminated"]

    def state(self, instance_id):
        return self._ask("account.state", instance_id)

    def wait_state(self, instance_id, state, timeout=60):
        wait_until(lambda: self.state(instance_id) == state, timeout, f"{instance_id} to be {state}")

    @property
    def calls(self):
        """The laptop's and hosts' API calls so far, each retry included, as `Call`s."""
        return self._ask("faults.recorded")

    @property
    def decisions(self):
        """What IAM would have had to judge of those calls, one `Decision` for each action and resource."""
        return self._ask("account.decisions")

    def clear_calls(self):
        self._ask("faults.clear_calls")

    # Faults of the API

    def fail(self, action, code, times=1, status=None, message=None, skip=0):
        """After `skip` more calls of `action` ("*" is any), refuse the next `times` (None: all).

        `status` defaults to what AWS sends with `code`. botocore retries throttling and 5xx by itself.
        """
        self._ask("faults.fail", action, code, times, status, message, skip)

    def drop_reply(self, action, times=1, skip=0):
        """Perform the next call of `action`, then close the connection without a reply."""
        self._ask("faults.fail", action, None, times, None, None, skip)

    def hold_after(self, n):
        """Perform the n-th changing call from now (1 is the next), and withhold its reply."""
        self._ask("faults.hold_after", n)

    def wait_held(self, process, timeout=120):
        """Wait until a reply is withheld (True) or `process` has ended without that (False)."""
        wait_until(lambda: self._ask("faults.is_held") or process.poll() is not None, timeout, "a held call")
        return self._ask("faults.is_held")

    def release(self):
        """Send the withheld reply, and withhold no other."""
        self._ask("faults.release")

    def hide_new(self, describes=2):
        """What is created from now on is NotFound or absent in the first calls that would see it."""
        self._ask("faults.hide_new", describes)

    def page_size(self, n):
        """Page every Describe reply that has a NextToken, even unasked."""
        self._ask("faults.set_page_size", n)

    def die_while_pending(self, times=1):
        """The next `times` instances go from pending to terminated, with a StateReason."""
        self._ask("account.doom", times)

    def clear_faults(self):
        """Undo this section's faults, and `break_sshd`."""
        self._ask("faults.clear")
        self.die_while_pending(0)
        self.break_sshd(False)

    # The state of AWS

    def set_capacity(self, instance_type, zone, count, spot=False):
        """At most `count` such instances can run in `zone` (a name, a region or "*" for each of theirs).

        None is no limit. With `spot`, it limits spot instances alone. Those that run are not ended.
        """
        self._ask("account.set", "capacity", (instance_type, zone, *(["spot"] if spot else [])), count)

    def set_boot_seconds(self, instance_type, seconds):
        """Keep instances of one type pending for this long, in place of `boot_seconds`."""
        self._ask("account.set", "boot_seconds_by_type", instance_type, seconds)

    def set_quota(self, code, vcpus, region=None):
        """Set a vCPU quota such as L-DB2E81BA, by default in every region. Each starts at 10,000."""
        self._ask("account.set", "quotas", (code, region), vcpus)

    def set_price(self, instance_type, region, usd):
        """Publish an hourly price. Until there is one, GetProducts is denied."""
        self._ask("account.set", "prices", (instance_type, region), usd)

    def set_spot_price(self, instance_type, usd, region=None):
        """Set the hourly spot price in every zone. It starts at $0.05 a vCPU with GPUs, else $0.01."""
        self._ask("account.set", "spot_prices", (instance_type, region), usd)

    def demand_tags(self, *keys):
        """As an organisation's policy does, deny every EC2 call that would create something without them."""
        self._ask("account.assign", "demanded_tags", keys)

    def refuse_late_addresses(self):
        """From now on, only an Elastic IP gives an instance with several cards a public address."""
        self._ask("account.assign", "elastic_only", True)

    def offer_classic(self):
        """Offer g3.8xlarge in us-west-1 and us-west-2, as AWS once did."""
        self._ask("account.offer_classic")

    def remove_images(self, name_glob):
        self._ask("account.remove_images", name_glob)

    def add_reservation(self, instance_type, zone, count, group=None, tenancy="default"):
        """Make a targeted capacity reservation and return its id."""
        return self._ask("account.add_reservation", instance_type, zone, count, group, tenancy)

    def add_capacity_block(self, instance_type, zone, count, starts_in_s, lasts_s):
        """Make a Capacity Block, which is scheduled until it starts, and return its id. It never ends."""
        return self._ask("account.add_capacity_block", instance_type, zone, count, starts_in_s, lasts_s)

    def remove_default_vpc(self, region=None):
        self._ask("account.remove_default_vpc", region or self.region)

    def force_state(self, instance_id, state):
        """Put an instance in a state at once. It stays there until a call moves it on.

        One forced to `stopping` or `shutting-down` goes on only when it is terminated.
        """
        self._ask("account.force_state", instance_id, state)
