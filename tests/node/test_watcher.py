import pytest

from ec2ddp.node.saves.checkpoint_formats import stays_at_restart
from ec2ddp.node.saves.watcher import Watcher
from ec2ddp.node.saves.wholeness import FIRST_REST_S, Whole, judge


@pytest.fixture
def watcher(tmp_path):
    watcher = Watcher(str(tmp_path), set)
    watcher.reset()
    (tmp_path / "model.bin").write_bytes(bytes(10))
    for _ in range(3):
        watcher.poll()
    return watcher


@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_a_larger_file_under_the_same_name_is_a_second_write(watcher, tmp_path, is_deleted_first):
    assert watcher.look({}, False).written[0].before_s is None
    if is_deleted_first:
        (tmp_path / "model.bin").unlink()
        watcher.poll()
    (tmp_path / "model.bin").write_bytes(bytes(10_000))
    assert watcher.look({}, False).written[0].before_s > 0


def test_a_first_save_waits_for_a_draft_that_is_being_written(watcher, tmp_path):
    (tmp_path / "optimizer.bin.tmp").write_bytes(bytes(10))
    look = watcher.look({}, False)
    rested = look._replace(written=[file._replace(age_s=20) for file in look.written])
    assert judge(None, [rested], 20, None) == "the first save may not be over"
    assert isinstance(judge(None, [rested._replace(draft_age_s=FIRST_REST_S)], 20, None), Whole)


def test_only_side_files_that_cannot_mislead_a_script_outlive_an_attempt():
    assert stays_at_restart("train.log", is_saved=True) and stays_at_restart("train.log", is_saved=False)
    assert not stays_at_restart("progress.json", is_saved=True)
    assert not stays_at_restart("checkpoint-20/metrics.json", is_saved=False)
