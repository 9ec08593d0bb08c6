"""The Docker container in which a node's ranks run. The runner stays outside, and nothing is installed."""

from __future__ import annotations

import contextlib
import csv
import getpass
import io
import json
import os
import pathlib
import re
import shlex
import signal
import subprocess
import tempfile
from typing import Callable, NamedTuple

from ec2ddp.core import entry, parallel
from ec2ddp.core.files.documents import write_json, write_text
from ec2ddp.core.paths import RunPaths
from ec2ddp.core.rpc.server import Caller
from ec2ddp.core.run.job import REGISTRY_LOGIN
from ec2ddp.core.run.plan import Plan
from ec2ddp.errors import NodeError
from ec2ddp.node.machine import facts, scratch
from ec2ddp.node.runs.pushed_data import read_index

START_WAIT_S, END_WAIT_S = 120, 10
# The container lives as long as its input is open, which is as long as the runner lives.
_LIFELINE = "echo $$ ready; while read -r _; do :; done"
# Variables come through the input, because Docker writes those that it is given to its disk.
_ENTER = 'eval "$(cat)" && exec "$@" </dev/null'
# Docker asks this for a registry's login, which so stays in memory.
_LOGIN_HELPER = f'#!/bin/sh\ncat >/dev/null\nprintf %s "${REGISTRY_LOGIN}"\n'


class PulledImage(NamedTuple):
    id: str
    # What names just this image on any node: its digest, or the id of one that no registry has.
    pinned: str


def check_image(caller: Caller, reference: str, login: str | None) -> bool:
    """Whether the image may exist, without pulling it."""
    if _inspect(reference):
        return True
    _require_docker()
    env = _with_login(dict(os.environ), f"{caller.root.path}/docker", login)
    with contextlib.suppress(subprocess.TimeoutExpired):
        argv = ["docker", "manifest", "inspect", "--insecure", reference]
        return not facts.capture(argv, facts.TOOL_WAIT_S, env=env).returncode
    return True


def pull_image(
    reference: str,
    paths: RunPaths,
    env: dict[str, str],
    login: str | None,
    run: Callable[..., None],
    note: Callable[[str], None],
) -> PulledImage:
    """Pull an image anew. One that only this node has, as after a build, will do too."""
    if "sha256:" in reference and (image := _inspect(reference)):
        return image
    try:
        env = _with_login(env, f"{paths.root.path}/docker", login)
        run(["docker", "pull", reference], paths.work, env, "docker pull")
    except NodeError as error:
        if not _inspect(reference):
            _require_docker()
            detail = str(error).partition("\n")[2]
            raise NodeError(
                f"{reference} cannot be pulled. Check its name, and `docker login` on your machine.\n{detail}"
            ) from None
        note(f"{reference} cannot be pulled, so this node's own copy is used")
    if not (image := _inspect(reference)):
        raise NodeError(f"Docker has pulled {reference}, and does not have it.")
    return image


def _require_docker() -> None:
    if facts.tool("docker", "version") is None:
        raise NodeError("--image needs a Docker that the login user may use. Try `docker version` there.")


def _inspect(reference: str) -> PulledImage | None:
    if not (text := facts.tool("docker", "image", "inspect", reference)):
        return None
    found, repository = json.loads(text)[0], re.sub(r"(:[^/:]*)?(@.*)?$", "", reference)
    # Docker leaves docker.io/library/ out of the names that it lists.
    digests = [one for one in found.get("RepoDigests") or () if repository.endswith(one.partition("@")[0])]
    return PulledImage(found["Id"], digests[0] if digests else found["Id"])


def _with_login(env: dict[str, str], folder: str, login: str | None) -> dict[str, str]:
    if not login:
        return env
    write_json(f"{folder}/config.json", {"credsStore": "ec2ddp"})
    write_text(f"{folder}/docker-credential-ec2ddp", _LOGIN_HELPER, 0o700)
    return {**env, "DOCKER_CONFIG": folder, "PATH": f"{env['PATH']}:{folder}", REGISTRY_LOGIN: login}


class Container:
    def __init__(
        self, paths: RunPaths, plan: Plan, image: str, env: dict[str, str], has_gpus: bool, role: str = "job"
    ) -> None:
        self.name, self._env = f"{_name(paths, plan, role)}{os.urandom(2).hex()}", env
        # With the host's processes in sight, ranks are signalled, sampled and watched as they are outside.
        argv = ["docker", "run", "--rm", "-i", "--name", self.name, "--label", f"ec2ddp.run={paths.id}"]
        argv += ["--network=host", "--ipc=host", "--pid=host", "--log-driver=none", "--entrypoint=sh"]
        argv += ["--user", f"{os.getuid()}:{os.getgid()}", *_mounts(paths, plan)]
        argv += ["--gpus=all"] if has_gpus else []
        if os.path.exists("/dev/infiniband"):
            argv += ["--device=/dev/infiniband", "--ulimit=memlock=-1"]
        argv += [image, "-c", _LIFELINE]
        self._client, self._lifeline = entry.spawn(
            argv, env=env, stderr=subprocess.STDOUT, start_new_session=True
        )
        entry.helpers.add(self._client.pid)
        self._lifeline.settimeout(START_WAIT_S)
        said = b""
        with contextlib.suppress(OSError):
            while not said.endswith(b"ready\n") and (more := self._lifeline.recv(4096)):
                said += more
        if not said.endswith(b"ready\n"):
            self.close()
            raise NodeError(
                f"the container did not start. Its image needs `sh`.\n{said.decode(errors='replace')}"
            )
        self.pid = int(said.split()[-2])
        # uv and conda install below /root, which in an image only root may enter. The image stays as it is.
        opening = ["docker", "exec", "--user=0", self.name, "chmod", "a+rx", "/root"]
        self.opened = parallel.background(lambda: os.getuid() and facts.tool(*opening))

    def inside(
        self, argv: list[str], folder: str, env: dict[str, str]
    ) -> tuple[list[str], dict[str, str], bytes]:
        """What runs a command in the container: the arguments, the variables and the input."""
        self.opened.result()
        entering = ["docker", "exec", "-i", "--workdir", folder, self.name, "sh", "-c", _ENTER, "ec2ddp"]
        return [*entering, *argv], self._env, _exports(env)

    def close(self) -> None:
        self._lifeline.close()
        try:
            self._client.wait(END_WAIT_S)
        except subprocess.TimeoutExpired:
            facts.tool("docker", "rm", "--force", self.name)


def _name(paths: RunPaths, plan: Plan, role: str) -> str:
    return f"ec2ddp-{paths.id}-{plan.node}-{role}-"


def _exports(env: dict[str, str]) -> bytes:
    own = {"HOME": os.path.expanduser("~"), "USER": getpass.getuser(), **env}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in own.items()]
    # The image's own PYTHONPATH stays, after the job's.
    return os.fsencode(
        "\n".join(["image=${PYTHONPATH:+:$PYTHONPATH}", *lines, "PYTHONPATH=$PYTHONPATH$image"])
    )


def enter(
    paths: RunPaths, plan: Plan, image: str, has_gpus: bool, argv: list[str], env: dict[str, str]
) -> int:
    """Run a person's command in the job's container, or once that has ended in one like it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.ExitStack() as stack:
        if not (
            name := (facts.tool("docker", "ps", "-qf", f"name={_name(paths, plan, 'job')}") or "").strip()
        ):
            own = Container(paths, plan, image, dict(os.environ), has_gpus, "shell")
            stack.callback(own.close)
            own.opened.result()
            name = own.name
        # The input is the person's, so the variables come through a pipe.
        os.mkfifo(
            pipe := f"{stack.enter_context(tempfile.TemporaryDirectory(dir=paths.folder))}/variables", 0o600
        )
        parallel.background(pathlib.Path(pipe).write_bytes, _exports(env))
        flags = ["-it" if os.isatty(0) and os.isatty(1) else "-i", "--workdir", paths.work]
        return subprocess.call(
            ["docker", "exec", *flags, name, "sh", "-c", 'eval "$(cat "$0")" && exec "$@"', pipe, *argv]
        )


def _mounts(paths: RunPaths, plan: Plan) -> list[str]:
    """Docker's flags that keep the job's paths as they are outside, with a home of its own."""
    root, home = paths.root, os.path.expanduser("~")
    data = map(root.data_path, [*read_index(root), *plan.job.downloads])
    outside = [*data, *filter(None, [scratch.folder_of(root)])]
    if plan.job.checkpoint_path:
        outside.append(os.path.dirname(paths.checkpoint(plan.job.checkpoint_path)))
        os.makedirs(outside[-1], exist_ok=True)
    shared = [
        path
        for path in outside
        if os.path.exists(path) and path != "/" and not f"{path}/".startswith(f"{root.path}/")
    ]
    pairs = {home: f"{root.path}/home", **{path: path for path in [root.path, *shared]}}
    options = []
    for target, source in pairs.items():
        if f"{target}/".startswith(f"{home}/"):  # Or Docker would make it there, as root.
            point = f"{root.path}/home{target[len(home) :]}"
            os.makedirs(os.path.dirname(point) if os.path.isfile(source) else point, exist_ok=True)
        csv.writer(text := io.StringIO(), lineterminator="").writerow(
            ["type=bind", f"src={source}", f"dst={target}"]
        )
        options += ["--mount", text.getvalue()]
    return options
