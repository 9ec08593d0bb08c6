"""A lab registry, as a test sees it. Images are made of this machine's files, without Docker."""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tarfile
from pathlib import Path

from tests.lab.harness.disks import PYTHON, SITE_PACKAGES, write
from tests.lab.harness.requirements import SYSTEM_PATH

COMMANDS = "bash cat chmod cp env id kill ls mkdir mkfifo mv python3 rm setsid sh sleep touch true"
UNUSED = re.compile(
    r"/python3[.\d]*/(test|idlelib|ensurepip|lib2to3|distutils|pydoc_data|tkinter|turtledemo|config-.*|site-packages)$|\.opt-\d\.pyc$"
)
TORCH_PACKAGES = "torch functorch numpy sympy mpmath networkx jinja2 markupsafe fsspec filelock typing_ext"
TORCH_PREFIX = "/opt/pytorch"
TORCHRUN = f"#!{TORCH_PREFIX}/bin/python\nfrom torch.distributed.run import main\nmain()\n"
MEDIA = "application/vnd.docker."


def add_entry(tar, name, content=b"", **fields):
    entry = tarfile.TarInfo(str(name).lstrip("/"))
    for field, value in ({"size": len(content), "mode": 0o755} | fields).items():
        setattr(entry, field, value)
    tar.addfile(entry, io.BytesIO(content))


def add_files(tar, files):
    for name, content in files.items():
        private_folder = {"type": tarfile.DIRTYPE, "mode": 0o700} if name.endswith("/") else {}
        add_entry(tar, name, content.encode() if isinstance(content, str) else content, **private_folder)


def add_libraries(tar, programs):
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for library in sorted(set(re.findall(r"(/\S+) \(0x", listing))):
        if (
            not Path(library).resolve().is_relative_to(SITE_PACKAGES.resolve())
        ):  # those come with their package
            add_entry(tar, os.path.normpath(library), Path(library).read_bytes())


def add_standard_library(tar, folder):
    tar.add(folder, filter=lambda entry: None if UNUSED.search(entry.name) else entry)
    return list(folder.glob("lib-dynload/*.so"))


def build_base(tar):
    add_entry(tar, "bin", type=tarfile.SYMTYPE, linkname="usr/bin")
    add_entry(tar, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
    # As in most images, the host's user has no name here.
    add_entry(tar, "etc/passwd", b"root:x:0:0:root:/root:/bin/sh\n", mode=0o644)
    programs = {name: Path(shutil.which(name, path="/usr/bin:/bin")).resolve() for name in COMMANDS.split()}
    for name, program in programs.items():
        tar.add(program, f"usr/bin/{name}")
    modules = add_standard_library(tar, Path("/usr/lib", programs["python3"].name))
    add_libraries(tar, [*programs.values(), *modules])


def build_torch(tar):
    """The tests' interpreter comes too, because their PyTorch was built for it."""
    tar.add(PYTHON)
    modules = add_standard_library(tar, Path(os.__file__).resolve().parent)
    packages = f"{TORCH_PREFIX}/lib/python{sysconfig.get_python_version()}/site-packages"
    for path in sorted(SITE_PACKAGES.iterdir()):
        if path.name.lower().startswith(tuple(TORCH_PACKAGES.split())):
            tar.add(path.resolve(), f"{packages}/{path.name}")
    add_libraries(tar, [PYTHON, *modules, *SITE_PACKAGES.glob("torch/_C.*.so")])
    for name in ("python", "python3"):
        add_entry(tar, f"{TORCH_PREFIX}/bin/{name}", type=tarfile.SYMTYPE, linkname=str(PYTHON))
    add_entry(tar, f"{TORCH_PREFIX}/pyvenv.cfg", f"home = {PYTHON.parent}\n".encode())
    add_entry(tar, f"{TORCH_PREFIX}/bin/torchrun", TORCHRUN.encode())


def sha256(path):
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class Registry:
    """It answers HTTPS at `address`. Docker on a host trusts it; the laptop can trust `certificate`."""

    def __init__(self, address, folder, certificate):
        self.address, self.certificate = address, certificate
        self._storage, self._scratch, self._layers = folder / "docker/registry/v2", folder / "scratch", {}

    def push(self, name_and_tag, files=None, env=None, entrypoint=None, torch=False):
        """Publish an image with `COMMANDS` and Python's standard library, and return its full reference.

        `files` maps absolute paths to text or bytes, and all are executable. `env` is a dict and
        `entrypoint` a list. `torch` puts the tests' PyTorch and its torchrun first on the PATH.
        """
        name, _, tag = name_and_tag.partition(":")
        layers = [
            self._shared_layer(build) for build in ([build_base, build_torch] if torch else [build_base])
        ]
        if files:
            layers.append(self._layer(lambda tar: add_files(tar, files)))
        env = {"PATH": f"{TORCH_PREFIX}/bin:{SYSTEM_PATH}" if torch else SYSTEM_PATH} | (env or {})
        config = self._config(layers, env, entrypoint)
        kind = "distribution.manifest.v2+json"
        parts = {"schemaVersion": 2, "mediaType": MEDIA + kind, "config": config, "layers": layers}
        self._link(name, tag or "latest", self._document(kind, parts), [config, *layers])
        return f"{self.address}/{name_and_tag}"

    def _config(self, layers, env, entrypoint):
        settings = {"Env": [f"{key}={value}" for key, value in env.items()]}
        settings |= {"Entrypoint": entrypoint} if entrypoint else {"Cmd": ["sh"]}
        config = {
            "os": "linux",
            "architecture": "arm64" if platform.machine() == "aarch64" else "amd64",
            "config": settings,
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
        }
        return self._document("container.image.v1+json", config)

    def _shared_layer(self, build):
        if build not in self._layers:
            self._layers[build] = self._layer(build)
        return self._layers[build]

    def _layer(self, build):
        """Compressing would take longer than all the rest, and Docker goes by the content, not the type."""
        with tarfile.open(self._scratch, "w", format=tarfile.GNU_FORMAT) as tar:
            build(tar)
        return self._store("image.rootfs.diff.tar.gzip")

    def _document(self, kind, content):
        self._scratch.write_text(json.dumps(content))
        return self._store(kind)

    def _store(self, kind):
        """Move the scratch file straight into the registry's storage, which spares an upload."""
        digest = sha256(self._scratch)
        blob = self._storage / "blobs/sha256" / digest[:2] / digest / "data"
        blob.parent.mkdir(parents=True, exist_ok=True)
        self._scratch.replace(blob)
        return {"mediaType": MEDIA + kind, "size": blob.stat().st_size, "digest": f"sha256:{digest}"}

    def _link(self, name, tag, manifest, blobs):
        repository = self._storage / "repositories" / name
        for folder, blob in [*(("_layers", blob) for blob in blobs), ("_manifests/revisions", manifest)]:
            write(repository / folder / blob["digest"].replace(":", "/") / "link", blob["digest"])
        write(repository / "_manifests/tags" / tag / "current/link", manifest["digest"])
