"""Data that each node pulls for itself, from S3 or a URL, once."""

from __future__ import annotations

import http.client
import json
import os
import re
import shutil
import subprocess
import time
import urllib.request

from ec2ddp.core.codec import decode
from ec2ddp.core.files.copying import discard, require_space
from ec2ddp.core.files.documents import write_json
from ec2ddp.core.files.listing import CHUNK_BYTES, PARTIAL, Listing, changed, list_path
from ec2ddp.core.paths import Root
from ec2ddp.core.run.plan import Plan
from ec2ddp.core.store.connect import open_store
from ec2ddp.core.store.pool import get_from_pool
from ec2ddp.core.store.protocol import Store
from ec2ddp.errors import NodeError
from ec2ddp.node.environment.data_index import WIPED, read_index
from ec2ddp.node.environment.installers import RunCommand
from ec2ddp.node.machine import facts, scratch
from ec2ddp.node.output.logbook import Logbook

# Before the key of a listing of files in the store's pool.
IN_STORE = "store:"
STALL_S = 60
LISTING_WAIT_S = 600
REPORT_EVERY_S = 10


def pull_all(root: Root, plan: Plan, env: dict[str, str], run: RunCommand, logbook: Logbook) -> None:
    """Download the job's data, and what a stop has wiped of earlier runs' data."""
    index, fast = read_index(root), scratch.folder_of(root)
    wiped = {
        name: url[len(WIPED) :] if url.startswith(WIPED) else url
        for name, url in index.items()
        if fast and url and (url.startswith(WIPED) or not os.path.exists(root.data_path(name)))
    }
    for path in filter(os.path.islink, map(root.data_path, wiped)):
        os.unlink(path)
    for destination, url in {**wiped, **plan.job.downloads}.items():
        path = root.data_path(destination)
        if index.get(destination) == url and os.path.exists(path):
            continue
        logbook.note(f"downloading {destination}")
        # A checkpoint to start from is copied as it is, and so must not be a link.
        is_new = not os.path.exists(path) and path != root.data_path(plan.job.checkpoint_path or "")
        is_own = os.path.realpath(path).startswith(f"{os.path.realpath(root.data)}/")
        real = os.path.normpath(f"{fast}/data/{destination}") if fast and is_new and is_own else path
        try:
            _pull(root, plan, url, os.path.realpath(real) if fast else real, env, run, logbook)
            if real != path:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(real, path)
            index = {**read_index(root), destination: url}
        except NodeError as error:
            if destination in plan.job.downloads:
                raise
            logbook.note(f"warning: {destination}, which a stop has wiped, is left out. {error}")
            index = {name: source for name, source in read_index(root).items() if name != destination}
        write_json(root.data_index, index)


def _pull(
    root: Root, plan: Plan, url: str, path: str, env: dict[str, str], run: RunCommand, logbook: Logbook
) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if url.startswith(IN_STORE) and plan.store:
        _from_store(open_store(plan.store, root), url[len(IN_STORE) :], path)
    elif url.startswith("s3://"):
        _from_s3(url, path, env, run)
    else:
        _from_web(url, path, logbook)


def _from_store(store: Store, key: str, path: str) -> None:
    listing = decode(Listing, json.loads(store.read(key) or "null"))
    wanted = changed(listing or {}, list_path(path))
    if not listing or len(get_from_pool(store, wanted, os.path.dirname(path))) < len(wanted):
        raise NodeError(f"the store lacks some of {os.path.basename(path)}. Start the run anew, with --from.")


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
