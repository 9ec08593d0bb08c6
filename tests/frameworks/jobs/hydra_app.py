"""A Hydra project, which saves into the new `outputs/DATE/TIME` of each start and has a `resume` option."""

import logging

import hydra
import torch
import torch.distributed as dist
import toy
from hydra.core.hydra_config import HydraConfig

log = logging.getLogger(__name__)


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(toy.model())
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=config.lr), 0
    if config.resume:
        saved = torch.load(config.resume)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    for step in range(done + 1, toy.STEPS + 1):
        loss = toy.loss(model, toy.batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.info("loss %.4f", loss.item())
        toy.finish_step(step)
        if step % toy.SAVE_EVERY == 0 and dist.get_rank() == 0:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(saved, f"{HydraConfig.get().runtime.output_dir}/last.pt")
    toy.print_weights(model)


main()
dist.destroy_process_group()
