"""`account init` and `account remove`, and the check that `up --store` makes."""

import json

import pytest

from ec2ddp.clusters.providers.ec2.account import node_profile
from ec2ddp.clusters.providers.ec2.roles import SUPERVISOR_PROFILE
from tests.lab.ec2.clusters import EMPTY, changes
from tests.lab.ec2.policy import ADMIN
from tests.lab.harness.aws.permissions import action_of, allows, s3_arn
from tests.lab.test_harness import launch, new_bucket

BUCKET = "ec2ddp-123456789012-us-west-2"
ROLE = node_profile(BUCKET)
MAKING = ["CreateBucket", "PutPublicAccessBlock", "PutBucketLifecycleConfiguration"]
MAKING += ["CreateRole", "PutRolePolicy", "CreateInstanceProfile", "AddRoleToInstanceProfile"]
MAKING += ["CreateRole", *["PutRolePolicy"] * 2, "CreateInstanceProfile", "AddRoleToInstanceProfile"]
MAKING += ["CreateServiceLinkedRole"]
REMOVING = ["RemoveRoleFromInstanceProfile", "DeleteInstanceProfile", *["DeleteRolePolicy"] * 2, "DeleteRole"]
REMOVING += ["RemoveRoleFromInstanceProfile", "DeleteInstanceProfile", "DeleteRolePolicy", "DeleteRole"]
REMOVING += ["DeleteBucket"]


def account(lab, *args):
    lab.clear_calls()
    return json.loads(lab.ec2ddp("account", *args, "--yes", "--json", env=ADMIN).stdout)


def refused(lab, *args, exit_code=1):
    before = lab.inventory()
    result = lab.ec2ddp("account", *args, env=ADMIN, check=False)
    assert (result.returncode, result.stdout, lab.inventory()) == (exit_code, "", before), result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def supervisor_policies(lab):
    profile = lab.client("iam").get_instance_profile(InstanceProfileName=SUPERVISOR_PROFILE)
    [role] = profile["InstanceProfile"]["Roles"]
    return {name: json.loads(text) for name, text in lab.inventory()["iam"][role["Arn"]]["Inline"].items()}


def assert_complete(lab):
    assert supervisor_policies(lab).keys() == {"recover", f"pass-{ROLE}"}
    s3, iam = lab.client("s3"), lab.client("iam")
    assert [tag["Key"] for tag in s3.get_bucket_tagging(Bucket=BUCKET)["TagSet"]] == ["ec2ddp:account"]
    blocks = s3.get_public_access_block(Bucket=BUCKET)["PublicAccessBlockConfiguration"]
    assert list(blocks.values()) == [True] * 4
    [rule] = s3.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"]
    assert "AbortIncompleteMultipartUpload" in rule and "Expiration" not in rule
    [role] = iam.get_instance_profile(InstanceProfileName=ROLE)["InstanceProfile"]["Roles"]
    [trust] = role["AssumeRolePolicyDocument"]["Statement"]
    assert trust["Principal"] == {"Service": "ec2.amazonaws.com"}
    [policy] = lab.inventory()["iam"][role["Arn"]]["Inline"].values()
    assert {each["Resource"]: sorted(each["Action"]) for each in json.loads(policy)["Statement"]} == {
        s3_arn(BUCKET): ["s3:ListBucket"],
        s3_arn(BUCKET, "*"): ["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:GetObject", "s3:PutObject"],
    }


def test_init_and_remove_ask_first_and_can_be_repeated(api_lab):
    assert BUCKET in refused(api_lab, "init", exit_code=2)
    assert len(account(api_lab, "init", "--dry-run")["changes"]) == len(MAKING) and not changes(api_lab)
    result = api_lab.ec2ddp("account", "init", "--yes", env=ADMIN)
    assert f"up --store s3://{BUCKET}" in result.stdout.splitlines()[-1]
    assert changes(api_lab) == MAKING
    assert_complete(api_lab)
    assert account(api_lab, "init") == {
        "bucket": BUCKET,
        "region": "us-west-2",
        "store": f"s3://{BUCKET}",
        "instance_profile": ROLE,
        "manages_bucket": True,
        "changes": [],
        "dry_run": False,
    }
    assert not changes(api_lab)

    assert "--yes" in refused(api_lab, "remove", exit_code=2)
    assert account(api_lab, "remove", "--dry-run")["changes"] and not changes(api_lab)
    account(api_lab, "remove")
    assert (changes(api_lab), api_lab.inventory()) == (REMOVING, EMPTY)
    assert not account(api_lab, "remove")["changes"]


def kill_after(lab, command, step):
    lab.hold_after(step)
    process = lab.start_ec2ddp("account", command, "--yes", env=ADMIN)
    assert lab.wait_held(process)
    process.kill()
    process.communicate(timeout=10)
    lab.release()


@pytest.mark.soak
def test_a_kill_after_each_step_loses_no_progress(api_lab):
    for _ in MAKING:
        kill_after(api_lab, "init", 1)
    assert changes(api_lab) == MAKING
    assert_complete(api_lab)
    for _ in REMOVING:
        kill_after(api_lab, "remove", 1)
    assert (changes(api_lab), api_lab.inventory()) == (MAKING + REMOVING, EMPTY)


@pytest.mark.parametrize("step", [1, 4, 6, 9])
def test_remove_undoes_an_init_that_was_killed(api_lab, step):
    kill_after(api_lab, "init", step)
    account(api_lab, "remove")
    assert api_lab.inventory() == EMPTY


def test_lost_replies_and_what_aws_does_not_know_yet(api_lab):
    api_lab.fail("PutPublicAccessBlock", "NoSuchBucket")
    api_lab.fail("PutRolePolicy", "NoSuchEntity", status=404)
    for action in dict.fromkeys(MAKING + REMOVING):
        api_lab.drop_reply(action)
    account(api_lab, "init")
    assert_complete(api_lab)
    account(api_lab, "remove")
    assert api_lab.inventory() == EMPTY


def test_us_east_1_and_a_bucket_in_another_region(api_lab):
    assert account(api_lab, "init", "--region", "us-east-1")["bucket"] == "ec2ddp-123456789012-us-east-1"
    again = account(api_lab, "init", "--bucket", "ec2ddp-123456789012-us-east-1")
    assert (again["region"], again["manages_bucket"], again["changes"]) == ("us-east-1", True, [])


def test_the_supervisors_role_goes_with_the_last_bucket(api_lab):
    account(api_lab, "init")
    one = api_lab.inventory()["iam"]
    account(api_lab, "init", "--bucket", "ec2ddp-two")
    assert changes(api_lab) == [*MAKING[:7], "PutRolePolicy"]
    assert len(supervisor_policies(api_lab)) == 3
    [bastion] = launch(api_lab.client("ec2"), IamInstanceProfile={"Name": SUPERVISOR_PROFILE})
    account(api_lab, "remove", "--bucket", "ec2ddp-two")
    assert api_lab.inventory()["iam"] == one
    assert not account(api_lab, "remove", "--bucket", "ec2ddp-two")["changes"]

    said = refused(api_lab, "remove", "--yes")
    assert bastion in said and SUPERVISOR_PROFILE in said
    api_lab.force_state(bastion, "terminated")
    iam, extra = api_lab.client("iam"), {"RoleName": SUPERVISOR_PROFILE, "PolicyName": "pass-mine"}
    iam.put_role_policy(**extra, PolicyDocument=json.dumps(supervisor_policies(api_lab)["recover"]))
    assert "pass-mine" in refused(api_lab, "remove", "--yes")
    iam.delete_role_policy(**extra)
    account(api_lab, "remove")
    assert api_lab.inventory() == EMPTY


def test_init_restores_the_supervisors_policy_to_the_printed_one(api_lab):
    account(api_lab, "init")
    other = json.dumps(supervisor_policies(api_lab)[f"pass-{ROLE}"])
    api_lab.client("iam").put_role_policy(
        RoleName=SUPERVISOR_PROFILE, PolicyName="recover", PolicyDocument=other
    )
    account(api_lab, "init")
    assert changes(api_lab) == ["PutRolePolicy"]
    printed = api_lab.ec2ddp("iam-policy", "--supervisor").stdout
    assert supervisor_policies(api_lab)["recover"] == json.loads(printed)
    assert api_lab.ec2ddp("iam-policy", "--supervisor", "--account", check=False).returncode == 2


def test_a_bucket_of_the_users_own_is_neither_changed_nor_deleted(api_lab):
    api_lab.client("s3").put_object(**new_bucket(api_lab, "mine"), Key="data", Body=b"1")
    before = api_lab.inventory()
    assert not account(api_lab, "init", "--bucket", "mine")["manages_bucket"]
    assert changes(api_lab) == MAKING[3:]
    account(api_lab, "remove", "--bucket", "mine")
    assert api_lab.inventory() == before


def test_init_keeps_the_users_lifecycle_rules(api_lab):
    account(api_lab, "init")
    s3, rule = api_lab.client("s3"), {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": "old/"}}
    rules = {"Rules": [rule | {"Expiration": {"Days": 9}}]}
    s3.put_bucket_lifecycle_configuration(Bucket=BUCKET, LifecycleConfiguration=rules)
    account(api_lab, "init")
    kept, _ = s3.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"]
    assert kept == rules["Rules"][0]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("", "3 to 63"),
        ("My_Bucket", "lower-case"),
        ("s3://runs/a", "such as runs,"),
        ("10.0.0.1", "reserves"),
    ],
)
def test_a_bad_name(api_lab, name, phrase):
    assert phrase in refused(api_lab, "init", "--bucket", name, exit_code=2)
    assert not api_lab.calls


def test_what_belongs_to_others_or_is_not_permitted(api_lab):
    api_lab.fail("HeadBucket", "AccessDenied")
    assert "another AWS account" in refused(api_lab, "init", "--yes")
    assert api_lab.calls[-1].params["ExpectedBucketOwner"] == "123456789012"
    api_lab.fail("CreateBucket", "BucketAlreadyExists")
    assert "Choose another with --bucket" in refused(api_lab, "init", "--yes")
    api_lab.fail("GetRole", "AccessDenied", status=403)
    assert "iam-policy --account" in refused(api_lab, "init", "--yes")
    for name in (ROLE, SUPERVISOR_PROFILE):
        api_lab.client("iam").create_role(RoleName=name, AssumeRolePolicyDocument="{}")
        for command in ("init", "remove"):
            assert f"{name} lacks the tag" in refused(api_lab, command, "--yes")
        api_lab.client("iam").delete_role(RoleName=name)


def test_remove_refuses_while_anything_would_be_lost(api_lab):
    account(api_lab, "init")
    s3, iam, ec2 = map(api_lab.client, ("s3", "iam", "ec2"))
    s3.put_object(Bucket=BUCKET, Key="runs/last.pt", Body=b"1")
    said = refused(api_lab, "remove", "--yes")
    assert all(phrase in said for phrase in ("runs/last.pt", "aws s3 sync", "aws s3 rm"))
    s3.delete_object(Bucket=BUCKET, Key="runs/last.pt")

    extra = {"RoleName": ROLE, "PolicyArn": "arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess"}
    iam.attach_role_policy(**extra)
    assert "AmazonS3ReadOnlyAccess" in refused(api_lab, "remove", "--yes")
    iam.detach_role_policy(**extra)

    launch(ec2, IamInstanceProfile={"Name": "other"})
    [node] = launch(ec2, IamInstanceProfile={"Name": ROLE})
    api_lab.force_state(node, "stopped")
    assert node in refused(api_lab, "remove", "--yes")
    api_lab.force_state(node, "terminated")
    account(api_lab, "remove")
    assert changes(api_lab) == REMOVING


def test_old_versions_count_as_objects(api_lab):
    account(api_lab, "init")
    s3 = api_lab.client("s3")
    s3.put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": "Enabled"})
    s3.put_object(Bucket=BUCKET, Key="a", Body=b"1")
    s3.delete_object(Bucket=BUCKET, Key="a")
    assert "old versions" in refused(api_lab, "remove", "--yes")


def test_the_printed_policies_cover_the_resources_of_each_call(api_lab):
    def statements(*flags):
        texts = [api_lab.ec2ddp("iam-policy", *flags, *more).stdout for more in ([], ["--account"])]
        return json.loads(texts[0])["Statement"] + json.loads(texts[1])["Statement"]

    def resource(params):
        if "InstanceProfileName" in params:
            return f"arn:aws:iam::123456789012:instance-profile/{params['InstanceProfileName']}"
        if service := params.get("AWSServiceName"):
            return f"arn:aws:iam::123456789012:role/aws-service-role/{service}/AWSServiceRoleForEC2Spot"
        if "RoleName" in params:
            return f"arn:aws:iam::123456789012:role/{params['RoleName']}"
        return s3_arn(params["Bucket"]) if "Bucket" in params else "*"

    for command in ("init", "init", "remove"):
        api_lab.ec2ddp("account", command, "--bucket", "runs", "--yes", env=ADMIN)
    needs = {(action_of(call.service, call.action), resource(call.params)) for call in api_lab.calls}
    needs.add(("s3:PutObject", s3_arn("runs", "a")))
    plain, wider = statements(), statements("--bucket", "runs")
    assert all(allows(wider, *need) for need in needs)
    assert all(allows(plain, *need) != need[0].startswith("s3:") for need in needs)
    assert not allows(wider, "s3:PutObject", s3_arn("runs-of-others", "a"))
    assert api_lab.ec2ddp("iam-policy", "--bucket", "*", check=False).returncode == 2


def test_the_python_api_and_the_check_before_a_launch(api_lab):
    def python(code, env=None):
        return api_lab.run([api_lab.python, "-c", f"import ec2ddp\n{code}"], env=env, check=False)

    def check(own_profile, region="us-west-2"):
        return python(
            "from ec2ddp.clusters.providers.ec2 import account, aws\n"
            f"here = aws.Aws({region!r}, None)\n"
            f"print(account.require_store(here, 'runs', {own_profile}, ec2ddp.Console()))"
        )

    advice = "`ec2ddp account init --bucket runs`"
    assert advice in check(True).stderr
    new_bucket(api_lab, "runs")
    assert advice in check(False).stderr
    assert check(True).stdout == "us-west-2\n"
    assert python("print(ec2ddp.init_account('runs').store)", ADMIN).stdout == "s3://runs\n"
    near, far = check(False), check(False, "us-east-1")
    assert (near.stdout, near.stderr, far.stdout) == ("us-west-2\n", "", "us-west-2\n")
    assert "warning: the bucket runs is in us-west-2" in far.stderr
    assert python("print(len(ec2ddp.remove_account('runs').changes))", ADMIN).stdout == "9\n"
