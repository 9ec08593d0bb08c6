"""A lab host's Docker must behave like a real one, and leave nothing on this machine."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.soak

RUN = "docker run -i --rm --network host --pid host --ipc host --user 1000:1000 --log-driver none"


def lab_cgroups(lab):
    return [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if Path(folder).name == lab.home.parent.name]


def test_a_host_runs_an_image_from_a_private_registry(lab):
    lab.configure(docker=True)
    [host] = lab.plain_hosts(1)
    registry = lab.registry(login=("ada", "secret"))
    script = "import os, ssl; print(os.environ['WORD'], open('/home/ubuntu/note').read())"
    image = registry.push("team/job:v1", files={"/app/job.py": script}, env={"WORD": "hello"})
    host.write("/home/ubuntu/note", "host")
    assert "no basic auth" in host.run(f"docker pull {image}", check=False).stderr
    host.run(f"docker login -u ada --password-stdin {registry.address}", input="secret")
    ssh = ["ssh", "-i", lab.plain_key, "-o", "StrictHostKeyChecking=no", f"ubuntu@{host.name}"]
    lab.run([*ssh, f"docker pull {image}"])

    options = "--name job --label a=b --mount type=bind,src=/home/ubuntu,dst=/home/ubuntu --entrypoint sh"
    with host.popen(f"{RUN} {options} {image} -c 'echo $$; exec sleep 600'") as container:
        pid = int(container.stdout.readline())
        assert host.run("docker exec -i job python3 /app/job.py").stdout == "hello host\n"
        host.run(f"grep -q sleep /proc/{pid}/cmdline && kill {pid}")
        assert container.wait(30) == 143

    before = host.run(f"docker manifest inspect {image}").stdout
    registry.push("team/job:v1", files={"/app/job.py": ""}, env={"WORD": "hello"})
    assert host.run(f"docker manifest inspect {image}").stdout != before

    host.run(f"{RUN} -d {image} sleep 600")
    assert lab_cgroups(lab)
    lab.reset()
    assert not lab_cgroups(lab)
