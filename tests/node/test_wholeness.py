"""`judge` and `merge`, on a model of the nodes' disks and of the time."""

import itertools
import random
import stat

import pytest

from ec2ddp.core.files.listing import Entry
from ec2ddp.node.saves.checkpoint_formats import is_named_as_side_file
from ec2ddp.node.saves.manifests import Save
from ec2ddp.node.saves.watcher import Look, Written
from ec2ddp.node.saves.wholeness import FIRST_REST_S, LONG_S, VERY_LONG_S, Whole, is_deleted, judge, merge

PERIOD_S = 20
ENDINGS = pytest.mark.parametrize("ending", [None, "failed"], ids=["running", "crashed"])


class Job:
    """A write is `(node, name)`, and a deletion `(node, "-name")`. A file's content is its step."""

    def __init__(self, nodes=2):
        self.nodes, self.now, self.last, self.since = nodes, 0.0, None, None
        self.times, self.steps, self.deleted, self.busy, self.cut = {}, {}, set(), set(), set()

    def write(self, step, writes, after_s=PERIOD_S):
        self.now += after_s
        for node, name in writes:
            self.now += 0.2
            self.since = self.since or self.now
            if name.startswith("-"):
                self.deleted.add((node, name[1:]))
                self.steps = {
                    (n, old): at
                    for (n, old), at in self.steps.items()
                    if n != node or not is_deleted(old, [name[1:]])
                }
            else:
                self.times.setdefault((node, name), []).append(self.now)
                self.steps[node, name] = step
        return self

    def written(self, node, name):
        times = self.times[node, name]
        return Written(
            name,
            Entry(1, int(times[-1] * 1e9), stat.S_IFREG),
            age_s=self.now - times[-1],
            before_s=self.now - times[-2] if times[1:] else None,
            is_text=name.endswith((".json", ".py", ".log", "latest")),
            is_complete=name not in self.cut,
            rider=is_named_as_side_file(name),
            is_busy=name in self.busy,
        )

    def take(self, ending=None, after_s=FIRST_REST_S + 0.1):
        """Whether there is a new save."""
        self.now += after_s
        looks = [
            Look(
                [self.written(n, name) for n, name in self.steps if n == node],
                [name for n, name in self.deleted if n == node],
                ended_well=ending == "succeeded",
            )
            for node in range(self.nodes)
        ]
        whole = judge(self.last, looks, 0 if ending else self.now - (self.since or self.now), ending)
        if not isinstance(whole, Whole):
            self.since = whole and self.since
            return False
        hashes = [
            {name: str(step) for (n, name), step in self.steps.items() if n == node}
            for node in range(self.nodes)
        ]
        files, _ = merge(self.last, whole, hashes, [], "ckpt")
        self.last = Save("run", 1, 1, 0, "ckpt", False, files, whole.latest, whole.shape, whole.misses)
        self.steps, self.deleted, self.since = {}, set(), None
        return True

    def save(self, step, writes):
        assert self.write(step, writes).take()
        return self

    @property
    def state(self):
        return {file.name: int(file.hash) for file in self.last.files if not file.rider}


def on(node, *names):
    return [(node, name) for name in names]


def trainer(step):
    """transformers 5.27, with save_total_limit=2."""
    names = ["config.json", "generation_config.json", "model.safetensors", "training_args.bin"]
    names += ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "trainer_state.json"]
    rotation = on(0, f"-checkpoint-{step - 2}/") if step > 2 else []
    return [
        on(0, *(f"checkpoint-{step}/{name}" for name in names)) + rotation,
        on(1, f"checkpoint-{step}/rng_state_1.pth"),
    ]


def lightning(step):
    """Lightning 2.6, with save_last and save_top_k=2."""
    rotation = [f"-epoch={step - 3}-step={2 * step - 4}.ckpt"] if step > 2 else []
    return [on(0, f"epoch={step - 1}-step={2 * step}.ckpt", *rotation, "last.ckpt"), []]


def deepspeed(step):
    """DeepSpeed 0.20, ZeRO-2."""
    shard = f"global_step{step}/zero_pp_rank_{{}}_mp_rank_00_optim_states.pt"
    model = f"global_step{step}/mp_rank_00_model_states.pt"
    return [
        on(0, model, shard.format(0), "zero_to_fp32.py", "zero_to_torch.py", "latest"),
        on(1, shard.format(1)),
    ]


def flat(step):
    return itertools.chain(*step)


def prefixes(by_node):
    """Wherever the nodes may each have got to, short of all having written their last file."""
    for cuts in itertools.product(*(range(len(writes) + 1) for writes in by_node)):
        done = [writes[:cut] for writes, cut in zip(by_node, cuts, strict=True)]
        if any(not name.startswith("-") for _, name in set(flat(by_node)) - set(flat(done))):
            yield list(flat(done))


def after_two_saves(layout):
    return Job().save(1, flat(layout(1))).save(2, flat(layout(2)))


@ENDINGS
@pytest.mark.parametrize("layout", [trainer, lightning, deepspeed])
def test_no_part_of_a_library_s_save_is_taken(layout, ending):
    for writes in prefixes(layout(3)):
        assert not after_two_saves(layout).write(3, writes).take(ending), writes


@ENDINGS
@pytest.mark.parametrize(
    ("layout", "latest", "steps"),
    [
        (trainer, "checkpoint-3", {2, 3}),
        (lightning, "last.ckpt", {2, 3}),
        (deepspeed, "global_step3", {1, 2, 3}),
    ],
)
def test_all_of_it_is(layout, latest, steps, ending):
    job = after_two_saves(layout)
    assert job.write(3, flat(layout(3))).take(ending)
    assert job.last.latest == latest and set(job.state.values()) == steps
    new = {name for _, name in flat(layout(3)) if not name.startswith("-")}
    assert {name for name, step in job.state.items() if step == 3} == new


@ENDINGS
@pytest.mark.parametrize(("layout", "telling"), [(trainer, 4), (deepspeed, 1)])
def test_nor_part_of_a_first_save_once_the_library_can_be_told(layout, telling, ending):
    for writes in prefixes(layout(1)):
        if layout(1)[0][telling - 1] in writes:
            assert not Job().write(1, writes).take(ending), writes


@ENDINGS
def test_a_file_that_is_cut_short_is_no_save(ending):
    job = after_two_saves(lightning)
    job.cut.add("last.ckpt")
    assert not job.write(3, flat(lightning(3))).take(ending)


@pytest.mark.parametrize("name", ["last.ckpt", "last-v1.ckpt"])
def test_lightning_needs_no_new_top_k(name):
    job = after_two_saves(lightning).save(3, on(0, name))
    assert job.last.latest == name
    assert not job.write(4, on(0, "epoch=3-step=8.ckpt")).take("failed")


def test_deepspeed_s_latest_is_state_however_often_it_changes():
    job = after_two_saves(deepspeed)
    job.busy.add("latest")
    assert job.save(3, flat(deepspeed(3))).state["latest"] == 3


def test_the_settings_in_a_step_folder_do_not_outlive_it():
    assert not is_named_as_side_file("checkpoint-8/config.json")
    assert is_named_as_side_file("run1/config.json") and is_named_as_side_file("checkpoint-8/train.log")


@ENDINGS
def test_nor_are_they_a_first_save(ending):
    assert not Job().write(1, trainer(1)[0][:2]).take(ending)


def test_latest_is_the_step_and_not_a_numbered_folder_above_it():
    assert Job().save(1, on(0, "gpt2/checkpoint-5/model.pt")).last.latest == "gpt2/checkpoint-5"


PAIR = on(0, "model.pt", "optimizer.pt")


@ENDINGS
def test_two_files_that_are_overwritten_go_together(ending):
    job = Job().save(1, PAIR)
    assert not job.write(2, PAIR[:1]).take(ending)
    assert job.write(2, PAIR[1:], after_s=0).take(ending)
    assert job.state == {"model.pt": 2, "optimizer.pt": 2}


@ENDINGS
def test_also_if_the_save_between_was_missed(ending):
    assert not Job().save(1, PAIR).write(2, PAIR).write(3, PAIR[:1]).take(ending)


def test_also_if_they_were_given():
    job = Job()
    assert job.write(1, PAIR).take("given")
    assert not job.write(2, PAIR[:1]).take("failed")
    assert job.write(2, PAIR[1:], after_s=0).take("failed")


@ENDINGS
@pytest.mark.parametrize("other", ["export.pt", "best.pt", "best/model.pt"])
def test_also_after_something_else_was_saved(other, ending):
    job = Job().save(1, PAIR).save(1, on(0, other))
    assert not job.write(2, PAIR[:1]).take(ending)
    assert job.write(2, PAIR[1:], after_s=0).take(ending)


def test_also_if_the_first_took_minutes_to_write():
    job = Job().save(1, PAIR).write(2, PAIR[:1], after_s=3600)
    job.since -= 2 * LONG_S
    assert not job.take()


def test_a_first_save_that_was_taken_early_does_not_set_the_count_for_good():
    layers = on(0, "layer1.pt", "layer2.pt")
    job = Job().save(1, layers[:1]).save(1, layers[1:]).save(2, layers)
    assert not job.write(3, layers[:1]).take("failed")


@pytest.mark.parametrize("best", [["best.pt"], ["best.ckpt"], ["best/model.pt", "best/optimizer.pt"]])
def test_a_best_model_is_kept_but_neither_awaited_nor_resumed_from(best):
    job = Job().save(1, on(0, "step-1/model.pt", *best)).save(2, on(0, "step-2/model.pt"))
    job.save(2, on(0, *best))
    assert job.last.latest == "step-2" and job.state[best[0]] == 2
    assert job.save(3, on(0, "step-3/model.pt", *best)).last.latest == "step-3"


def test_a_best_folder_is_replaced_whole():
    best = on(0, "best/model.pt", "best/optimizer.pt")
    assert not Job().save(1, PAIR + best).write(2, PAIR + best[:1]).take("failed")


def shard(name, node, step, keep=9):
    rotation = [f"-{name.format(node, step - keep)}"] if step > keep else []
    return on(node, name.format(node, step), *rotation)


@ENDINGS
@pytest.mark.parametrize(
    ("name", "keep"), [("rank{}.pt", 9), ("step-{1}/rank{0}.pt", 9), ("rank{}-{}.pt", 9), ("rank{}-{}.pt", 1)]
)
def test_one_node_is_a_whole_save_ahead(name, keep, ending):
    def both(step):
        return shard(name, 0, step, keep) + shard(name, 1, step, keep)

    job = Job().save(1, both(1)).write(2, both(2))
    assert not job.write(3, shard(name, 0, 3, keep)).take(ending)
    assert job.write(3, shard(name, 1, 3, keep), after_s=0).take(ending)


@pytest.mark.parametrize("name", ["rank{}.pt", "step-{1}/rank{0}.pt"])
def test_a_node_that_hangs_is_not_taken_to_have_no_shard(name):
    job = Job().save(1, shard(name, 0, 1) + shard(name, 1, 1)).write(2, shard(name, 0, 2))
    assert not job.take(after_s=LONG_S + 1) and not job.take(after_s=VERY_LONG_S)
    # Unless the job goes on without it.
    assert job.write(3, shard(name, 0, 3)).take()


@pytest.mark.parametrize("name", ["rank{}.pt", "step-{1}/rank{0}.pt"])
def test_nor_if_the_save_before_was_missed(name):
    job = Job().save(1, shard(name, 0, 1) + shard(name, 1, 1))
    job.write(2, shard(name, 0, 2) + shard(name, 1, 2)).write(3, shard(name, 0, 3))
    assert not job.take(after_s=LONG_S + 1)


def test_a_job_that_keeps_one_folder_and_drops_a_file_is_saved_in_the_end():
    job = Job().save(1, on(0, "step-1/model.pt", "step-1/vocabulary.bin"))
    for step in range(2, 3 + VERY_LONG_S // PERIOD_S):
        job.write(step, on(0, f"step-{step}/model.pt", f"-step-{step - 1}/"))
    assert job.take()


def test_a_folder_that_rank_0_deletes_is_gone_for_all():
    def both(step):
        return [(node, f"step-{step}/rank{node}.pt") for node in (0, 1)]

    job = Job().save(1, both(1)).write(2, both(2)).save(3, both(3) + on(0, "-step-1/", "-step-2/"))
    assert job.state == {"step-3/rank0.pt": 3, "step-3/rank1.pt": 3}
    job.save(4, both(4))
    assert not job.write(4, on(0, "-step-3/")).take()
    assert job.take("failed") and set(job.state.values()) == {4}


@pytest.mark.parametrize("folder", ["", "step-1/"])
def test_a_crash_while_the_newest_save_is_being_deleted_keeps_all_of_it(folder):
    job = Job().save(1, on(0, f"{folder}model.pt", f"{folder}optimizer.pt"))
    assert not job.write(2, on(0, f"-{folder}model.pt")).take("failed")


def test_a_deletion_brings_no_text_of_the_next_save_with_it():
    job = Job().save(1, on(0, "step.json", "model-1.pt")).save(2, on(0, "step.json", "model-2.pt"))
    assert job.write(3, on(0, "-model-1.pt", "step.json")).take("failed")
    assert job.state == {"step.json": 2, "model-2.pt": 2}


@ENDINGS
@pytest.mark.parametrize(("status", "is_busy"), [("status.json", False), ("where.json", True)])
def test_a_status_file_neither_makes_a_save_nor_holds_one_up(status, is_busy, ending):
    job = Job()
    job.busy = {status} if is_busy else set()
    job.save(1, PAIR + on(0, status))
    assert not job.write(2, on(0, status)).take(ending)
    job.write(2, PAIR).write(2, on(0, status), after_s=1)
    job.cut.add(status)
    assert job.take(ending, after_s=0) and job.state == {"model.pt": 2, "optimizer.pt": 2}


def test_nor_is_it_the_first_save_before_it_is_seen_to_be_busy():
    status = on(0, "where.json")
    assert not Job().write(1, status).write(2, status, after_s=0).take(after_s=0.1)


@ENDINGS
def test_nor_does_slow_text_beside_weights_make_one(ending):
    assert not Job().save(1, PAIR).write(2, on(0, "where.json")).take(ending)


@pytest.mark.parametrize("saves_often", [False, True])
def test_a_file_of_the_first_save_alone_is_awaited_once_and_kept(saves_often):
    job = Job().save(1, on(0, "vocabulary.bin") + PAIR)
    assert not job.write(2, PAIR).take()
    for _ in range(3 * saves_often):
        job.write(2, PAIR)
    assert job.take(after_s=1 if saves_often else LONG_S)
    assert job.save(3, PAIR).state == {"vocabulary.bin": 1, "model.pt": 3, "optimizer.pt": 3}


def random_layout(rng, nodes):
    """Returns what gives a step's writes, by node."""
    form = rng.choice(["{name}.pt", "last/{name}.pt", "step-{step}/{name}.pt", "{name}-{step}.pt"])
    stride, keep = rng.choice([1, 50]), rng.choice([1, 2, 99]) if "{step}" in form else 99
    names = [
        (rng.randrange(nodes), name) for name in rng.sample(["model", "optim", "ema"], rng.randint(1, 3))
    ]
    ranks = rng.randint(0, 2)
    names += [(rank // ranks, f"rank{rank}") for rank in range(nodes * ranks)]
    rng.shuffle(names)

    def writes(step):
        by_node = [[] for _ in range(nodes)]
        for node, name in names:
            by_node[node] += on(node, form.format(name=name, step=step * stride))
        for node, name in names if step > keep else ():
            by_node[node] += on(node, "-" + form.format(name=name, step=(step - keep) * stride))
        return by_node

    return writes


def interleaved(rng, by_node):
    turns = [node for node, writes in enumerate(by_node) for _ in writes]
    rng.shuffle(turns)
    return [by_node[node].pop(0) for node in turns]


def test_no_mixed_state_is_judged_whole_after_the_first_save():
    """A save takes less than half of the time between two, and any of them may be missed."""
    for seed in range(400):
        rng = random.Random(seed)
        job = Job(rng.randint(1, 3))
        layout = random_layout(rng, job.nodes)
        job.write(1, flat(layout(1)))
        assert job.take() or job.take(after_s=LONG_S), seed
        for step in range(2, 7):
            writes = interleaved(rng, layout(step))
            cut = rng.randint(1, len(writes))
            ending = rng.choice([None, None, "failed"])
            is_taken = job.write(step, writes[:cut]).take(ending, after_s=0.6)
            newest = max(job.state.values())
            wanted = {name: newest for _, name in flat(layout(newest)) if not name.startswith("-")}
            assert wanted.items() <= job.state.items(), seed
            if ending:
                break
            job.write(step, writes[cut:], after_s=0)
            if rng.random() < 0.6 and not is_taken:
                assert job.take(after_s=0.6), seed


def test_nodes_that_write_the_same_names_are_never_mixed():
    job = Job().write(1, [(0, "model.pt"), (1, "model.pt"), (1, "optimizer.pt"), (0, "optimizer.pt")])
    assert job.take()
    assert {file.writer for file in job.last.files} == {0}
