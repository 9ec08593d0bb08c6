import pickle

import pytest
import safetensors.torch
import torch

from ec2ddp.node.saves import checkpoint_formats

SAVERS = {
    "a.pt": lambda path: torch.save({"w": torch.ones(300)}, path),
    "a.safetensors": lambda path: safetensors.torch.save_file({"w": torch.ones(300)}, path),
    "a.pkl": lambda path: path.write_bytes(pickle.dumps(list(range(30)))),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_at_any_length_is_incomplete(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    whole = path.read_bytes()
    assert checkpoint_formats.is_complete(str(path))
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        assert checkpoint_formats.is_complete(str(path)) is False, length
