"""The pure parts of the EC2 provider."""

import ast
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from botocore import xform_name
from botocore.session import get_session

from ec2ddp import bundled
from ec2ddp.clusters.providers import ec2
from ec2ddp.clusters.providers.adopted import parse_hosts
from ec2ddp.clusters.providers.ec2 import catalog, meter
from ec2ddp.clusters.providers.ec2.account import OBJECT_ACTIONS
from ec2ddp.clusters.providers.ec2.aws import owner_of
from ec2ddp.clusters.providers.ec2.guards import user_data
from ec2ddp.clusters.providers.ec2.inventory import Instance
from ec2ddp.clusters.providers.ec2.limits import with_deadline
from ec2ddp.clusters.providers.ec2.record import Label, Record, pack_ranks, read_record, unpack_ranks
from ec2ddp.core.store import bucket
from ec2ddp.errors import Ec2ddpError, SettingError
from ec2ddp.model.cluster import Host
from ec2ddp.model.prices import Price
from tests.lab.ec2.policy import ACCOUNT_ACTIONS, ACTIONS
from tests.lab.harness.aws.permissions import action_of

HOUR = 3600
# With its address a node costs $1 an hour, and its disk $0.10.
RECORD = Record(
    *(2, "g4dn.xlarge", "ami-1", 73, "subnet-1", None),
    node_price=Price(0.995, "test", "today"),
    node_ceiling=Price(0.995, "test", "today"),
    disk_price=Price(1.0, "test", "today"),
    deadline=100 * HOUR,
    metered_at=HOUR,
    metered_nodes=2,
    spent=5.0,
)


def node(state, ended_h=None, name="node0"):
    return Instance(Host(name, "", "", state), 0, ended_h and ended_h * HOUR, "", "", ())


@pytest.mark.parametrize(
    ("second", "usd", "is_bound"),
    [
        ([node("running")], 4.4, False),
        ([node("stopped", 2)], 1.4, False),
        ([node("terminated", 2)], 1.1, False),
        ([node("stopped")], 4.4, True),
        ([], 4.4, True),
    ],
)
def test_the_meter(second, usd, is_bound):
    found = [node("running"), node("terminated", 0.5), *second]
    assert meter.spent(RECORD, found, 5 * HOUR) == pytest.approx(5 + 4.4 + usd)
    assert meter.is_bound(RECORD, found) == is_bound
    banked = meter.metered(RECORD, found, 5 * HOUR)
    assert meter.spent(banked, found, 5 * HOUR) == pytest.approx(5 + 4.4 + usd)


def test_a_host_s_own_stop_time_corrects_the_meter():
    found = meter.with_stop_times(
        [node("stopped"), node("stopped", name="node1")], {"node0": 2 * HOUR, "node1": 3 * HOUR}
    )
    assert meter.spent(RECORD, found, 50 * HOUR) == pytest.approx(5 + 3 + 49 * 0.2, abs=0.02)


def test_a_budget_counts_what_is_spent_and_the_most_that_spot_can_cost():
    record = replace(RECORD, budget=27, spot=True, node_price=Price(0.1, "spot", "today"))
    assert with_deadline(record, 0).deadline == pytest.approx(10 * HOUR - meter.SHUTDOWN_S, abs=1)
    assert meter.spent(replace(RECORD, node_price=None), [node("running")], 2 * HOUR) is None


def test_the_record_fits_in_tags_and_a_newer_one_is_refused():
    [tagging] = Label("c", "me").tagging(["key-pair"], RECORD.tags())
    assert len(tagging["Tags"]) <= 40 and read_record(tagging) == RECORD
    with pytest.raises(Ec2ddpError, match="newer"):
        read_record({"Tags": [{"Key": "ec2ddp:format", "Value": "2"}]})
    assert len(user_data(RECORD).encode()) < 16384


def test_ranks_survive_their_tag():
    rng = random.Random(5)
    for _ in range(300):
        ranks = sorted(rng.sample(range(40), rng.randrange(1, 41)))
        assert unpack_ranks(pack_ranks(ranks)) == ranks
    assert pack_ranks(range(512)) == "0-511"


def test_versions_compare_as_numbers_before_dates():
    names = [
        ("PyTorch 2.9", "2026-12"),
        ("PyTorch 2.14", "2026-01"),
        ("PyTorch 2.14", "2026-02"),
        ("PyTorch 2.10.1", "2026-11"),
    ]
    newest = max(({"Name": name, "CreationDate": date} for name, date in names), key=catalog.newest_first)
    assert newest == {"Name": "PyTorch 2.14", "CreationDate": "2026-02"}


@pytest.mark.parametrize(
    ("resource", "owner"),
    [
        ("user/team/ana", "ana/me"),
        ("root", "root/me"),
        ("assumed-role/Trainer/botocore-session-1700000000", "Trainer/me"),
        ("assumed-role/AWSReservedSSO_Admin_1/ana", "ana/me"),
        ("assumed-role/Okta/ana@example.com", "ana@example.com/me"),
    ],
)
def test_an_owner_is_a_person_and_not_a_session(resource, owner):
    assert owner_of(f"arn:aws:sts::123456789012:{resource}", "me") == owner


def test_host_lists():
    rng = random.Random(9)
    for _ in range(200):
        hosts = [
            f"gpu-{n}.example{rng.choice(['', ':2222'])}" for n in rng.sample(range(99), rng.randrange(1, 6))
        ]
        assert parse_hosts([f"me@{hosts[0]}", *hosts[1:]]) == [f"me@{host}" for host in hosts]
    for bad in (["a", "a"], ["a:0"], ["a:99999"], ["-x"], ["a;b"], ["@a"]):
        with pytest.raises(SettingError):
            parse_hosts(bad)


def actions_in(paths, *services):
    words = set()
    for path in paths:
        for part in ast.walk(ast.parse(path.read_text())):
            if isinstance(part, ast.Attribute | ast.Constant):
                words.add(part.attr if isinstance(part, ast.Attribute) else part.value)
    return {
        action_of(service, operation)
        for service in services
        for operation in get_session().get_service_model(service).operation_names
        if xform_name(operation) in words
    }


def test_the_policies_allow_exactly_the_calls_in_the_code():
    """The lab's tests also judge each call that they record, and so which policy it must be in."""
    folder = Path(ec2.__file__).parent
    provider = set(folder.glob("*.py"))
    account = {folder / name for name in ("account.py", "roles.py")}
    everyday = actions_in(provider, "ec2", "sts", "pricing", "service-quotas")
    for service in ("s3", "iam"):
        everyday |= actions_in([p for p in provider - account if f'"{service}"' in p.read_text()], service)
    everyday |= actions_in([Path(bucket.__file__)], "s3")
    # The laptop may do in a store what nodes may, and `up` looks for their profile and passes its role.
    everyday |= {*OBJECT_ACTIONS, "s3:ListBucket", "iam:GetInstanceProfile", "iam:PassRole"}
    # EC2 uses the account's key for disks in the caller's name.
    assert everyday == {action for action in ACTIONS if not action.startswith("kms:")}
    tags_at_creation = {"s3:TagResource", "iam:TagRole", "iam:TagInstanceProfile"}
    assert actions_in(account, "s3", "iam") - ACTIONS | tags_at_creation == ACCOUNT_ACTIONS


@pytest.mark.parametrize("name", ["iam-policy.json", "iam-policy-supervisor.json"])
def test_a_key_for_disks_can_be_used_through_ec2_and_in_no_other_way(name):
    statements = [
        one
        for one in json.loads(bundled.infra(name).read_text())["Statement"]
        if "kms:" in str(one["Action"])
    ]
    assert {"kms:CreateGrant", "kms:Decrypt"} <= {action for one in statements for action in one["Action"]}
    assert all(one["Condition"]["StringLike"]["kms:ViaService"].startswith("ec2.") for one in statements)
