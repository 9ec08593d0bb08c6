"""A fault in one part of a transfer with S3 repeats that part alone."""

import collections
import os
import socket

import pytest

from ec2ddp.core.files.listing import list_files
from ec2ddp.core.run.roster import StoreAt
from ec2ddp.core.store import bucket
from ec2ddp.errors import NodeError
from tests.lab.harness import web

CONTENT = os.urandom(3000)


@pytest.fixture
def serving(monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setattr(bucket, "PART_BYTES", 1000)
    monkeypatch.setattr("time.sleep", lambda _: None)
    (tmp_path / "a").write_bytes(CONTENT)
    listener = socket.create_server(("127.0.0.1", 0))

    def serving(respond):
        web.serve(listener, respond)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        return bucket.Bucket(StoreAt(None, "s3://some", "us-east-1", url))

    yield serving
    web.stop(listener)


@pytest.mark.parametrize("breaks", [2, 100])
def test_a_read_that_breaks_off(serving, tmp_path, breaks):
    asked = collections.Counter()

    def respond(method, path, headers, body):
        start, end = map(int, headers.get("Range", "bytes=0-2999")[6:].split("-"))
        asked[start] += 1
        sent = CONTENT[start : start + 10 if start == 1000 and asked[start] <= breaks else end + 1]
        return 200, {"ETag": '"1"', "Content-Length": str(end + 1 - start), "Connection": "close"}, sent

    def get():
        return serving(respond).get("b", list_files(str(tmp_path)), f"{tmp_path}/back")

    if breaks > bucket.PART_TRIES:
        with pytest.raises(NodeError):
            get()
        assert not (tmp_path / "back/a").exists()
    else:
        assert get() and (tmp_path / "back/a").read_bytes() == CONTENT
        assert asked == {0: 1, 1000: 3, 2000: 1}


def test_a_part_that_s3_slows_down(serving, tmp_path):
    parts, asked = {}, collections.Counter()

    def respond(method, path, headers, body):
        if method == "POST":
            return 200, "text/xml", "<Result><UploadId>u</UploadId></Result>"
        asked[number := path.partition("partNumber=")[2][0]] += 1
        if number == "2" and asked[number] <= 7:
            return 503, "text/xml", "<Error><Code>SlowDown</Code></Error>"
        parts[number] = body
        return 200, {"ETag": '"1"'}, b""

    assert serving(respond).put("b", list_files(str(tmp_path)), str(tmp_path))
    assert asked == {"1": 1, "2": 8, "3": 1} and b"".join(map(parts.get, "123")) == CONTENT
