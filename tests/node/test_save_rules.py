"""The pure parts of saves: the plain rule, what a checkpoint is, merging, and chunks."""

import io
import os
import random

import pytest

from ec2ddp.core.files.listing import Entry
from ec2ddp.node.saves import blobs, checkpoints, plain_rule
from ec2ddp.node.saves.latest import is_export, latest_of
from ec2ddp.node.saves.manifests import Chunk, File, Save, worth_keeping
from ec2ddp.node.saves.merging import merge
from ec2ddp.node.saves.probes import Event
from ec2ddp.node.saves.watcher import Changed


def changed(name, *ages, node=0, size=1000, step=5, **facts):
    ages = list(ages or [5])
    facts = {"is_text": name.endswith((".json", ".csv")), "is_complete": True, **facts}
    return Changed(name, Entry(size, 0, 0o100644), ages[0], step, ages, node=node, **facts)


def saved(name, writer=0, content=None, **facts):
    return File(name, Entry(1000, 0, 0o100644), [Chunk(content or name, 1000)], writer, **facts)


PAIR, SHARDS = {"0 model.pt": 1, "0 optim.pt": 1}, {"0 s#/r#.pt": 1, "1 s#/r#.pt": 1}
LAST_AND_BEST = {"0 last.pt": 1, "0 best.pt": 1}


@pytest.mark.parametrize(
    ("files", "groups", "options", "doubt"),
    [
        ([changed("model.pt", 3)], [], {}, "still changing"),
        ([changed("model.pt", 4)], [], {}, None),
        ([changed("model.pt", 0.1)], [{"0 model.pt": 1}], {}, None),
        ([changed("model.pt", 1.6), changed("optim.pt", 0.6)], [PAIR], {}, None),
        ([changed("model.pt", 50)], [PAIR], {}, "node0 has not written optim.pt"),
        ([changed("model.pt", 70)], [PAIR], {}, None),
        ([changed("model.pt", 700)], [PAIR], {"has_steps": True}, "has not written optim.pt"),
        ([changed("model.pt", 1)], [PAIR], {"failed_nodes": {0}}, "has not written optim.pt"),
        ([changed("model.pt", 1, 6)], [PAIR], {}, None),  # The job has gone on without the other.
        ([changed("model.pt", 1, 9), changed("optim.pt", 6)], [PAIR], {}, "a checkpoint ahead"),
        ([changed("model.pt", 4, 12), changed("optim.pt", 1, 9)], [PAIR], {}, None),
        (
            [changed("s2/r0.pt", 1), changed("s1/r0.pt", 3), changed("s1/r1.pt", 2.9, node=1)],
            [SHARDS],
            {},
            "ahead",
        ),
        (
            [changed("s2/r0.pt", 2), changed("s1/r0.pt", 5), changed("s1/r1.pt", 5.1, node=1)],
            [],
            {},
            "node1 has not",
        ),
        ([changed("last.pt")], [LAST_AND_BEST], {"has_steps": True}, "has not written best.pt"),
        ([changed("last.pt")], [LAST_AND_BEST], {"has_steps": True, "whole": {"last.pt"}}, None),
        ([changed("last.pt")], [{"0 last.pt": 1, "0 step.json": 1}], {"whole": {"last.pt"}}, "step.json"),
        ([changed("model.pt", 4), changed("where.json", 0, is_restless=True)], [], {}, None),
        ([changed("r0.pt", 1)], [], {"failed_nodes": {0}}, None),
        ([changed("r0.pt", 1)], [], {"failed_nodes": {1}}, "within its first checkpoint"),
        ([changed("r0.pt", 5)], [], {"failed_nodes": {1}, "failed_for_s": 4}, "within its first"),
        ([changed("r0.pt", 5)], [], {"failed_nodes": {1}, "failed_for_s": 1}, None),
        ([changed("model.pt", 70)], [PAIR], {"failed_nodes": {0}, "failed_for_s": 20}, "not written optim"),
        ([changed("model.pt", 1)], [], {"failed_nodes": {0}, "has_steps": True}, "within its first"),
        ([changed("last.pt", 1)], [], {"failed_nodes": {0}, "has_steps": True, "whole": {"last.pt"}}, None),
    ],
)
def test_the_plain_rule(files, groups, options, doubt):
    options = {"whole": (), "has_steps": False, "failed_nodes": None, **options}
    found = plain_rule.last_round(files, groups, **options).doubt
    assert doubt in (found or "") if doubt else found is None


def test_a_group_keeps_what_it_has_had_every_time():
    groups = plain_rule.learn([], [changed("last.pt"), changed("best.pt")], False)
    groups = plain_rule.learn(groups, [changed("export-1.bin")], False)
    assert plain_rule.learn(groups, [changed("last.pt")], False) == [{"0 last.pt": 1}, {"0 export-#.bin": 1}]


@pytest.mark.parametrize(
    ("files", "last", "parameters", "weights"),
    [
        ([changed("logs/wandb/config.pt")], {}, 100, ["logs/wandb/config.pt"]),
        ([changed("tokenizer.bin", step=0)], {}, 100, None),
        ([changed("last.bin", step=0)], {}, None, ["last.bin"]),
        ([changed("state.json")], {}, 100, ["state.json"]),
        ([changed("state.json")], {"form": "weights"}, None, None),
        ([changed("state.json")], {"form": "weights"}, 100, ["state.json"]),
        ([changed("metrics.csv")], {}, 10**6, None),
        ([changed("state.json")], {"path": "state.json"}, 10**6, ["state.json"]),
        ([changed("events.bin", is_log=True)], {}, 100, None),
        ([changed("sample.png")], {"known_by": "writer"}, 100, None),
        ([changed("a-1.pkl", step=3), changed("a-2.pkl", step=4)], {}, 100, ["a-2.pkl"]),
    ],
)
def test_what_is_a_checkpoint(files, last, parameters, weights):
    found = checkpoints.recognise(files, [], Save("run", **last), parameters)
    assert (found and [file.name for file, _ in found.weights]) == weights


@pytest.mark.parametrize(
    ("written", "before", "latest"),
    [
        ({"out/last.pt": ""}, [], "out/last.pt"),
        ({"out/last.pt": "whole", "out/best.pt": ""}, [], "out/last.pt"),
        ({"out/model.pt": "", "out/optimizer.pt": "part"}, [], "out"),
        ({"out/step-4/model.pt": ""}, [], "out/step-4"),
        ({"out/resnet50/epoch_2.pt": ""}, [], "out/resnet50/epoch_2.pt"),
        ({"out/resnet50/last.pt": ""}, ["out/resnet50/last.pt"], "out/resnet50/last.pt"),
        ({"out/s4/rank0.pt": "whole", "out/s4/rank1.pt": "whole"}, [], "out/s4"),
        ({"model.pt": "", "optimizer.pt": "part"}, [], "."),
        ({"v_0/a.ckpt/meta.pt": "", "v_0/a.ckpt/x.distcp": "", "v_0/a.ckpt": "fit 1"}, [], "v_0/a.ckpt"),
        ({"out-gpt2/last.pt": ""}, [], "out-gpt2/last.pt"),
        ({"out/epoch2/last.pt": ""}, ["out/epoch1/last.pt"], "out/epoch2"),
    ],
)
def test_what_latest_stands_for(written, before, latest):
    wrote = [Event("wrote", name, 5, kind) for name, kind in written.items()]
    files = [changed(name) for name, kind in written.items() if not kind.startswith("fit")]
    last = Save(
        "run", count=len(before), files=[saved(name, role="state") for name in before], latest="out/s4"
    )
    new = checkpoints.recognise(files, wrote, last, 100)
    folders = [changed(os.path.dirname(file.name) + "/") for file in files]
    assert latest_of(new, last, [saved(file.name) for file in files], folders) == latest


@pytest.mark.parametrize(
    ("name", "size", "form", "is_less"),
    [
        ("best.pt", 500, "weights", True),
        ("status.json", 9000, "weights", True),
        ("logits.pt", 9000, "whole", True),
        ("last.pt", 500, "whole", False),
        ("next.pt", 1000, "weights", False),
    ],
)
def test_an_export_does_not_take_the_checkpoint_s_place(name, size, form, is_less):
    last = Save("run", count=1, files=[saved("last.pt", role="state")], latest="last.pt", form=form)
    new = checkpoints.recognise([changed(name, size=size)], [Event("wrote", name, 5, "")], last, 100)
    assert is_export(new, last) == is_less


def test_a_deletion_reaches_other_nodes_shards_but_not_their_scratch_files():
    old = [saved("s1/r1.pt", 1, role="state"), saved("tmp/x", 0), saved("tmp/x", 1), saved("tmp/y", 1)]
    merged = merge(old, [], [["s1/", "tmp/", "tmp/x"], []])
    assert [(file.name, file.writer) for file in merged] == [("tmp/x", 1), ("tmp/y", 1)]


def test_each_node_keeps_its_own_log_and_gets_the_last_writer_s_state():
    versions = [
        saved(name, node, str(node), is_log=name == "log") for node in (0, 1) for name in ("log", "m")
    ]
    save = Save("run", files=merge([], versions, []))
    seen = [{name: file.writer for name, file in save.seen_by(node).items()} for node in range(3)]
    assert seen == [{"log": 0, "m": 1}, {"log": 1, "m": 1}, {"log": 1, "m": 1}]


def test_the_last_two_checkpoints_are_kept_whatever_follows_them():
    kinds = [
        (6, 3, "partial"),
        (5, 3, "behind"),
        (4, 3, "whole"),
        (3, 3, "whole"),
        (2, 2, "whole"),
        (1, 1, "whole"),
    ]
    saves = [Save("run", number, count, kind=kind) for number, count, kind in kinds]
    assert [save.number for save in worth_keeping(saves)] == [6, 4, 2]


@pytest.mark.parametrize("seed", range(20))
def test_chunks_join_to_the_file_and_growth_sends_little_more_than_itself(seed, monkeypatch):
    monkeypatch.setattr(blobs, "BLOB_BYTES", 1024)
    rng, chunks, held = random.Random(seed), [], {}
    data = rng.randbytes(start := rng.randrange(20_000))
    for _ in range(200):
        data += rng.randbytes(rng.randrange(30))
        cut = list(blobs.cut(io.BytesIO(data), len(data), chunks))
        chunks, held = [chunk for chunk, _ in cut], held | {chunk.hash: piece for chunk, piece in cut}
        assert b"".join(held[chunk.hash] for chunk in chunks) == data
    assert sum(map(len, held.values())) < start + 1024 + 8 * (len(data) - start)
    assert len(chunks) < 2 * len(data) / 1024 + 10
    changed_head = b"!" + data[1:]
    assert sum(c not in chunks for c, _ in blobs.cut(io.BytesIO(changed_head), len(data), chunks)) == 1
