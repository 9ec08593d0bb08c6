"""Lightning with its default logger and checkpoints: one at the end of each epoch."""

import argparse
import os
import time

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--ckpt_path")
parser.add_argument("--set_ckpt_path")
parser.add_argument("--keep_all", action="store_true")
parser.add_argument("--async_io", action="store_true")
parser.add_argument("--two_optimizers", action="store_true")
parser.add_argument("--sharded", action="store_true")
parser.add_argument("--never_save", action="store_true")
parser.add_argument("--full_disk", action="store_true")
args = parser.parse_args()


class Model(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters()
        self.network = toy.model()

    def configure_model(self):
        if args.sharded:
            fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = toy.loss(self.network, batch)
        self.log("train_loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        toy.finish_step(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class TwoOptimizers(Model):
    def __init__(self, settings):
        super().__init__(settings)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(toy.loss(self.network, batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def on_train_batch_end(self, *_):
        toy.finish_step(self.global_step // 2)

    def configure_optimizers(self):
        return [torch.optim.AdamW(self.network[layer].parameters(), lr=1e-2) for layer in (0, 2)]


class SlowDisk(TorchCheckpointIO):
    """Takes several steps over a checkpoint, as with a real model."""

    def save_checkpoint(self, *args, **kwargs):
        time.sleep(1)
        super().save_checkpoint(*args, **kwargs)


class FullDisk(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, **kwargs):
        if "_ec2ddp-" in str(path):
            raise OSError(28, "No space left on device")
        super().save_checkpoint(checkpoint, path, **kwargs)


lightning.seed_everything(0)
ranks, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
data = torch.randn(toy.SAVE_EVERY * toy.BATCH * ranks, 16)
model = (TwoOptimizers if args.two_optimizers else Model)(args)
trainer = lightning.Trainer(
    accelerator="cpu",
    num_nodes=ranks // devices,
    devices=devices,
    strategy=ModelParallelStrategy(ranks, 1) if args.sharded else "ddp",
    max_epochs=toy.STEPS // toy.SAVE_EVERY,
    callbacks=ModelCheckpoint(save_top_k=-1) if args.keep_all else None,
    plugins=AsyncCheckpointIO(SlowDisk()) if args.async_io else FullDisk() if args.full_disk else None,
    enable_checkpointing=not args.never_save,
    log_every_n_steps=1,
    enable_progress_bar=False,
)
if args.set_ckpt_path:
    trainer.ckpt_path = args.set_ckpt_path
# A checkpoint holds the parsed arguments, which PyTorch does not load by default.
resuming = (
    {"ckpt_path": args.ckpt_path, "weights_only": False} if args.ckpt_path or args.set_ckpt_path else {}
)
trainer.fit(model, torch.utils.data.DataLoader(data, toy.BATCH, shuffle=True), **resuming)
toy.print_weights(model)
torch.distributed.destroy_process_group()
