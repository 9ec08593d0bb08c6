"""A GPT-2 with dropout, shuffled data and a schedule, under the Hugging Face Trainer."""

import argparse
import os

import on_cpus
import torch
import toy
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", default="out")
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--resume_from_last", action="store_true")
parser.add_argument("--keep_all", action="store_true")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--never_save", action="store_true")
args = parser.parse_args()


class Report(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        toy.finish_step(state.global_step)


sharding = {}
if args.fsdp:
    on_cpus.allow_fsdp_in_accelerate()
    sharding = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}

transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
trainer = transformers.Trainer(
    model=transformers.GPT2LMHeadModel(config),
    args=transformers.TrainingArguments(
        args.output_dir,
        max_steps=toy.STEPS,
        save_strategy="no" if args.never_save else "steps",
        save_only_model=args.never_save,
        save_steps=toy.SAVE_EVERY,
        save_total_limit=None if args.keep_all else 1,
        per_device_train_batch_size=toy.BATCH,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
        **sharding,
    ),
    train_dataset=[{"input_ids": text, "labels": text} for text in torch.randint(64, (256, 8))],
    callbacks=[Report()],
)
if args.resume_from_last and os.path.isdir(args.output_dir):
    args.resume_from_checkpoint = transformers.trainer_utils.get_last_checkpoint(args.output_dir)
    assert args.resume_from_checkpoint or not os.listdir(args.output_dir), "the output folder is not empty"
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
toy.print_weights(trainer.model)
torch.distributed.destroy_process_group()
