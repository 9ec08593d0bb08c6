"""Readers and downloads, on generated files and a loopback server."""

import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from trainkit import datasets
from trainkit.errors import TrainingError

from tests.trainers import ranks


@pytest.fixture
def server(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            web.requests.append(self.path)

    folder = tmp_path / "web"
    folder.mkdir()
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as web:
        web.folder, web.requests, web.url = folder, [], f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        yield web
        web.shutdown()


def random_images(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_cifar10_is_downloaded_once_and_read(server, tmp_path):
    images, path = random_images(6, 3, 32, 32), server.folder / "cifar-10-binary.tar.gz"
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    with tarfile.open(path, "w:gz") as archive:
        for label, name in reversed(list(enumerate(names))):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(bytes([label, *images[label].flatten().tolist()])))
    checksums = {path.name: hashlib.md5(path.read_bytes()).hexdigest()}
    source = dataclasses.replace(datasets.SOURCES["cifar10"], url=server.url, checksums=checksums)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: datasets.prepare(source, tmp_path / "data"), range(3)))
    assert server.requests == ["/cifar-10-binary.tar.gz"]
    (train, train_labels), (test, test_labels) = source.read(tmp_path / "data")
    assert torch.equal(train, images[:5]) and train_labels.tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(test, images[5:]) and test_labels.tolist() == [5]

    (tmp_path / "data" / path.name).write_bytes(b"damaged")
    with pytest.raises(TrainingError, match="Delete it"):
        datasets.prepare(source, tmp_path / "data")


def test_idx_files_are_read(tmp_path):
    images = random_images(3, 28, 28)
    for name, part in [("train", slice(2)), ("t10k", slice(2, 3))]:
        for kind, values in [("images-idx3", images[part]), ("labels-idx1", torch.tensor([9, 0, 4])[part])]:
            header = struct.pack(f">HBB{values.dim()}I", 0, 8, values.dim(), *values.shape)
            content = gzip.compress(header + bytes(values.flatten().tolist()))
            (tmp_path / f"{name}-{kind}-ubyte.gz").write_bytes(content)
    (train, train_labels), (test, test_labels) = datasets.read_fashion_mnist(tmp_path)
    assert torch.equal(torch.cat([train, test]), images[:, None])
    assert (train_labels.tolist(), test_labels.tolist()) == ([9, 0], [4])


def test_a_bad_download_stops_all_ranks_and_leaves_nothing(server, tmp_path):
    (server.folder / "train-images-idx3-ubyte.gz").write_text("<html>Please log in</html>")
    args = ("--data", "fashion-mnist", "--mirror", server.url)
    message = ranks.start(tmp_path, "resnet.py", *args, nodes=[2]).error(rank=1)
    assert "wrong checksum" in message and "--mirror" in message
    assert len(server.requests) == 3, "one rank of the node makes three attempts"
    assert [path.name for path in (tmp_path / "cache/ec2ddp/fashion-mnist").iterdir()] == [".lock"]


def test_augmentation_is_a_padded_crop_and_a_mirror():
    images = random_images(50, 3, 6, 7)
    random = torch.rand(50, 5, generator=torch.Generator().manual_seed(1))
    results = datasets.crop_and_flip(images, random, padding=2)
    for image, (down, across, mirror, *_), result in zip(images, random, results, strict=True):
        top, left = int(down * 5), int(across * 5)
        crop = torch.nn.functional.pad(image, [2] * 4)[:, top : top + 6, left : left + 7]
        assert torch.equal(result, crop.flip(2) if mirror < 0.5 else crop)
