"""Which checkpoints may arrive after a restart."""

import pytest

from ec2ddp.core.files.listing import Entry
from ec2ddp.node.saves.manifests import Chunk, File, Save
from ec2ddp.node.saves.older import older_of


@pytest.mark.parametrize("is_on_demand", [False, True])
@pytest.mark.parametrize(
    "series", ["out/checkpoint-{0}/model.bin", "logs/version_{0}/epoch={0}-step={0}.ckpt"]
)
def test_all_but_the_script_s_newest_and_the_one_to_resume_from(series, is_on_demand):
    names = [series.format(n) for n in (8, 9, 10)] + ["_ec2ddp-1-0/checkpoint-11/model.bin"] * is_on_demand
    files = [
        File(name, Entry(10**8, time, 0o100644), [Chunk(name, 10**8)], 0, role="state")
        for time, name in enumerate(names)
    ]
    save = Save("r", files=files, latest=names[-1].removesuffix("/model.bin"), known_by="writer")
    assert list(older_of(save)) == names[:2]
