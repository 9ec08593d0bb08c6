import os
import random
import shutil
from pathlib import Path

import pytest

from ec2ddp.core.files.listing import list_files
from ec2ddp.core.paths import Root
from ec2ddp.core.store.pool import dump_tree
from ec2ddp.node.runs import code_cache, workspace


def change_at_random(code, rng):
    """Few names, so that files, folders and links keep taking each other's places."""
    for _ in range(rng.randrange(1, 12)):
        path = code.joinpath(*rng.choices("abc", k=rng.randrange(1, 4)))
        for blocker in [*reversed(path.parents), path]:
            if blocker.is_symlink() or blocker.is_file():
                blocker.unlink()
        shutil.rmtree(path, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        if rng.random() < 0.2:
            path.symlink_to(rng.choice(["a", "../b", "nowhere"]))
            os.utime(path, (rng.randrange(10**9),) * 2, follow_symlinks=False)
        elif rng.random() < 0.8:
            path.write_bytes(rng.randbytes(4))
            path.chmod(rng.choice([0o644, 0o755]))
            os.utime(path, (rng.randrange(10**9),) * 2)


def contents(folder):
    return {
        name: (entry, os.readlink(path) if (path := Path(folder, name)).is_symlink() else path.read_bytes())
        for name, entry in list_files(str(folder)).items()
    }


@pytest.mark.parametrize("seed", range(5))
def test_a_run_from_a_spare_equals_the_project_whatever_has_changed_since(tmp_path, seed):
    root, rng = Root(str(tmp_path)), random.Random(seed)
    code = Path(root.code("p"))
    code.mkdir(parents=True)
    Path(root.code_tree("p")).write_text(dump_tree({}))
    for number in range(20):
        code_cache.make(root, "p")
        change_at_random(code, rng)
        paths = root.run(str(number))
        workspace.create(paths, "p")
        assert not os.path.exists(root.next_copy("p"))
        assert contents(paths.work) == contents(code)
        assert list_files(paths.work) == workspace.given(paths)


def test_no_spare_is_made_where_room_is_short(tmp_path):
    root = Root(str(tmp_path))
    Path(root.code("p")).mkdir(parents=True)
    with open(f"{root.code('p')}/large", "wb") as file:
        file.truncate(shutil.disk_usage(tmp_path).free // 10)
    code_cache.make(root, "p")
    assert not os.path.exists(root.next_copy("p"))
