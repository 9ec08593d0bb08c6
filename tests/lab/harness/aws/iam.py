"""The IAM calls that make an instance profile. Roles and profiles are kept, and grant nothing."""

from xml.sax.saxutils import escape

from tests.lab.harness.aws.wire import ACCOUNT_ID, AwsError


def existing(table, name):
    if name not in table:
        raise AwsError("NoSuchEntity", f"{name} cannot be found.", 404)
    return table[name]


def create(table, kind, name, facts):
    if name in table:
        raise AwsError("EntityAlreadyExists", f"{name} already exists.", 409)
    table[name] = facts | {"Arn": f"arn:aws:iam::{ACCOUNT_ID}:{kind}/{name}"}
    return table[name]


def perform(account, action, params):
    roles, profiles = account.roles, account.instance_profiles
    role, profile = params.get("RoleName"), params.get("InstanceProfileName")
    match action:
        case "CreateRole":
            return {"Role": create(roles, "role", role, {"RoleName": role, "Policies": []})}
        case "GetRole":
            return {"Role": existing(roles, role)}
        case "AttachRolePolicy":
            existing(roles, role)["Policies"].append(params["PolicyArn"])
        case "CreateInstanceProfile":
            facts = {"InstanceProfileName": profile, "Roles": []}
            return {"InstanceProfile": create(profiles, "instance-profile", profile, facts)}
        case "GetInstanceProfile":
            return {"InstanceProfile": existing(profiles, profile)}
        case "AddRoleToInstanceProfile":
            if existing(profiles, profile)["Roles"]:
                raise AwsError("LimitExceeded", "An instance profile holds one role.", 409)
            profiles[profile]["Roles"].append(existing(roles, role))
        case _:
            raise NotImplementedError(f"the lab's IAM has no {action}")
    return {}


def render(value):
    if isinstance(value, dict):
        return "".join(f"<{key}>{render(each)}</{key}>" for key, each in value.items())
    if isinstance(value, list):
        return "".join(render({"member": each}) for each in value)
    return escape(value)


def answer(account, call):
    result = perform(account, call.action, call.params)
    return render({f"{call.action}Response": {f"{call.action}Result": result}})
