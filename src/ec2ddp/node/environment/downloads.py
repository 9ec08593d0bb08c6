"""Data that each node pulls for itself, from S3 or a URL, once."""

from __future__ import annotations

import hashlib
import http.client
import os
import re
import shutil
import subprocess
import time
import urllib.request

from ec2ddp.core.files.copying import discard, require_space, stamp
from ec2ddp.core.files.documents import read_cache, write_json
from ec2ddp.core.files.listing import (
    CHUNK_BYTES,
    PARTIAL,
    checksums,
    list_within,
)
from ec2ddp.core.files.trees import UNTOUCHED_NS, Content, as_data, key_of
from ec2ddp.core.store import pool
from ec2ddp.core.store.folder import LocalFolder
from ec2ddp.core.store.protocol import POOL
from ec2ddp.errors import NodeError
from ec2ddp.node.environment.installers import RunCommand
from ec2ddp.node.machine import facts
from ec2ddp.node.output.logbook import Logbook

STALL_S = 60
LISTING_WAIT_S = 600
REPORT_EVERY_S = 10


def download(url: str, home: str, user: str, env: dict[str, str], run: RunCommand, logbook: Logbook) -> str:
    """Bring what a URL has into the pool in `home`, unless that was done before. Returns its tree's key."""
    own, folder = LocalFolder(home), f"{home}/downloads/{hashlib.sha256(url.encode()).hexdigest()[:32]}"
    if (key := read_cache(f"{folder}.key", str)) and pool.pin(own, user, key):
        return key
    logbook.note(f"downloading {url.partition('?')[0]}")
    os.makedirs(folder, exist_ok=True)
    _from_s3(url, f"{folder}/data", env, run) if url.startswith("s3://") else _from_web(
        url, f"{folder}/data", logbook
    )
    write_json(f"{folder}.key", key := take_in(f"{folder}/data", home, user))
    shutil.rmtree(folder, ignore_errors=True)
    return key


def take_in(path: str, home: str, user: str) -> str:
    """Move a file, or a folder's files, into the pool in `home`. Returns their tree's key."""
    listing = list_within(path)
    sources = {name: f"{path}/{name}".rstrip("/") for name in listing}
    links = {name: os.readlink(source) for name, source in sources.items() if os.path.islink(source)}
    files = [name for name in listing if name not in links]
    tree = {
        name: Content(listing[name].size, UNTOUCHED_NS, listing[name].mode, link=links[name])
        for name in links
    }
    for name, blob in zip(files, checksums([(sources[name], listing[name].size) for name in files])):
        tree[name] = as_data(listing[name].size, listing[name].mode, blob)
    pool.pin(own := LocalFolder(home), user, key := key_of(tree))
    lacking = pool.begin_tree(own, key, tree)
    os.makedirs(f"{home}/{POOL}", exist_ok=True)
    for name in files:
        if entry := lacking.pop(tree[name].blob, None):
            stamp(sources[name], entry)
            os.replace(sources[name], f"{home}/{POOL}/{tree[name].blob}")
    pool.mark_whole(own, key)
    return key


def _from_s3(url: str, path: str, env: dict[str, str], run: RunCommand) -> None:
    """Download with the aws command. A URL that ends in a slash is a folder."""
    aws = shutil.which("aws", path=env["PATH"])
    if not aws:
        raise NodeError(f"{url} needs the aws command, which this node lacks. Use `ec2ddp push` instead.")
    is_folder = url.endswith("/")
    argv = [aws, "s3", "ls", "--summarize", *(["--recursive"] if is_folder else []), url]
    try:
        listed = facts.capture(argv, LISTING_WAIT_S, env=env)
    except subprocess.TimeoutExpired:
        raise NodeError(f"{url} could not be listed in {LISTING_WAIT_S} s.") from None
    size = re.search(r"Total Size: (\d+)", listed.stdout)
    if listed.returncode or not size:
        raise NodeError(
            f"{url} cannot be read: {listed.stderr.strip()[-300:] or 'nothing is there'}. Check the URL, "
            "and give the nodes access with --instance-profile."
        )
    require_space(path, int(size[1]))
    argv = [aws, "s3", "sync" if is_folder else "cp", "--no-progress", url, path]
    run(argv, os.path.dirname(path), env, f"downloading {url}")


def _from_web(url: str, path: str, logbook: Logbook) -> None:
    draft, shown = path + PARTIAL, url.partition("?")[0]
    try:
        with urllib.request.urlopen(url, timeout=STALL_S) as response, open(draft, "wb") as file:
            size = int(response.headers.get("Content-Length") or 0)
            require_space(path, size)
            reported = time.monotonic()
            while chunk := response.read(CHUNK_BYTES):
                file.write(chunk)
                if time.monotonic() - reported > REPORT_EVERY_S:
                    reported = time.monotonic()
                    logbook.note(f"{shown}: {file.tell() / 1e6:.0f} of {size / 1e6:.0f} MB")
            if file.tell() < size:
                raise OSError(f"it ended after {file.tell()} of {size} bytes")
        os.replace(draft, path)
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise NodeError(f"{shown} could not be downloaded: {error}. Check the URL.") from None
    finally:
        discard(draft)
