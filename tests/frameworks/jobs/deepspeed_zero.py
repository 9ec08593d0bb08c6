"""DeepSpeed's own engine with ZeRO stage 2, which resumes from the tag in its `latest` file."""

import deepspeed
import on_cpus
import torch
import toy

on_cpus.turn_off_shared_memory_in_deepspeed()
deepspeed.init_distributed("gloo")
model = toy.model()
groups = [
    {"params": [one for one in model.parameters() if one.ndim > 1]},
    {"params": [one for one in model.parameters() if one.ndim == 1], "weight_decay": 0},
]
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(groups, lr=1e-2),
    config={
        "train_micro_batch_size_per_gpu": toy.BATCH,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
    },
)
engine.load_checkpoint("checkpoints")
while engine.global_steps < toy.STEPS:
    engine.backward(toy.loss(engine, toy.batch(engine.global_steps)))
    engine.step()
    toy.finish_step(engine.global_steps)
    if engine.global_steps % toy.SAVE_EVERY == 0:
        engine.save_checkpoint("checkpoints")
toy.print_weights(model)
torch.distributed.destroy_process_group()
