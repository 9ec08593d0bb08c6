"""The flags that resnet.py and cassava.py share, and the settings that they become."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass, fields
from pathlib import Path

from ec2ddp_sync.settings import OUTER_RULES, Settings, with_defaults

from trainkit import flags
from trainkit.sync import METHODS, SyncSettings
from trainkit.world import DEFAULT_TIMEOUT_S

POST_LOCAL_PERIOD = 40


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    momentum: float = 0.9
    accumulation: int = 1
    max_steps: int | None = None
    warmup_steps: int = 0
    precision: str = "auto"
    seed: int = 0
    augment: bool = True
    log_every: int = 40
    eval_every: int | None = None  # in steps; None is once an epoch
    save_every: int | None = None
    sync: SyncSettings = SyncSettings()  # noqa: RUF009 (frozen)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ec2ddp"


def _period(text: str) -> int | str:
    return "auto" if text.lower() == "auto" else flags.count(text)


def parser(description: str | None, defaults: Recipe) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    shown = " (default %(default)s)"
    add = result.add_argument_group("training").add_argument
    add("--epochs", type=flags.count, help="passes over the data" + shown)
    add("--max-steps", type=flags.count, help="end, and end the schedule, after this many steps at most")
    add("--batch-size", type=flags.count, help="samples per process and pass" + shown)
    add("--accumulation", "--gradient-accumulation", type=flags.count, help="passes per step" + shown)
    add("--lr", type=flags.rate, help="peak learning rate; falls to 0 on a cosine" + shown)
    add("--warmup-steps", type=flags.index, help="steps over which the rate first rises" + shown)
    add("--momentum", type=flags.fraction, help="Nesterov momentum" + shown)
    add("--weight-decay", type=flags.rate, help=shown)
    add("--precision", choices=["auto", "fp32", "bf16", "fp16"], help="auto: mixed where the GPU gains")
    add("--seed", type=flags.index, help=shown)
    add("--no-augment", dest="augment", action="store_false", help="train on the images as they are")
    add("--log-every", type=flags.count, metavar="STEPS", help=shown)
    add("--eval-every", type=flags.count, metavar="STEPS", help="default: once an epoch")
    add("--save-every", type=flags.count, metavar="STEPS", help="default: once an epoch")
    result.set_defaults(**{f.name: getattr(defaults, f.name) for f in fields(Recipe) if f.name != "sync"})

    add = result.add_argument_group("between nodes").add_argument
    add("--sync", choices=METHODS, default="ddp", help=shown)
    add("--hook", choices=["none", "fp16", "powersgd"], help="ddp: compress the gradients")
    add("--powersgd-rank", type=flags.count, help="default 2")
    add("--powersgd-start", type=flags.count, metavar="STEPS", help="uncompressed steps (default 100)")
    usual = Settings()
    add(
        "--period", type=_period, metavar="STEPS|auto", help="between exchanges (default auto; post-local 40)"
    )
    add("--delay", type=flags.index, metavar="STEPS", help="from sending to blending; 0 blocks (default 3)")
    add("--compress", choices=["none", "bf16", "int8"], help=f"default {usual.compress}")
    add("--outer", choices=OUTER_RULES, help=f"a node's step before it sends (default {usual.outer})")
    add("--outer-lr", type=flags.rate, help=f"default {usual.outer_lr}")
    add("--outer-momentum", type=flags.fraction, help=f"default {usual.outer_momentum}")
    add("--sync-warmup", dest="warmup", type=flags.index, metavar="STEPS", help="average after each of these")
    add("--alpha", type=flags.fraction, help=f"the blend's weight (default {usual.alpha})")
    add("--blend", choices=["mean", "published"], help="published: as Gossip-2Steps-SGD, with its defaults")
    add("--backend", choices=["nccl", "gloo"], help="default: nccl with a GPU, otherwise gloo")
    add("--timeout", type=flags.count, default=DEFAULT_TIMEOUT_S, help="seconds to wait for a rank" + shown)
    add("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # torch.distributed.launch repeats LOCAL_RANK
    return result


def recipe(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Recipe:
    """A flag that the chosen method would ignore is an error: it would spoil a comparison unnoticed."""
    mixing = args.sync in ("two-step", "gossip")
    needs = {
        **dict.fromkeys(Settings._fields[1:], (mixing, "--sync two-step or gossip")),
        "period": (mixing or args.sync == "post-local", "--sync two-step, gossip or post-local"),
        "hook": (args.sync == "ddp", "--sync ddp"),
        "powersgd_rank": (args.hook == "powersgd", "--hook powersgd"),
        "powersgd_start": (args.hook == "powersgd", "--hook powersgd"),
    }
    given = {name: getattr(args, name) for name in needs if getattr(args, name) is not None}
    for name in given:
        applies, needed = needs[name]
        if not applies:
            parser.error(f"--{name.replace('_', '-').replace('warmup', 'sync-warmup')} needs {needed}")
    if args.powersgd_start == 1:
        parser.error("--powersgd-start must be 2 or more")
    if args.sync == "post-local" and given.setdefault("period", POST_LOCAL_PERIOD) == "auto":
        parser.error("--period auto needs --sync two-step or gossip")
    if args.blend == "published" and args.compress not in (None, "none"):
        parser.error("--blend published sends whole parameters. Drop --compress")
    sync = SyncSettings(args.sync, **given)
    if mixing:
        try:
            with_defaults(sync.for_averaged())
        except ValueError as error:
            parser.error(f"with --sync {args.sync}, {str(error).replace('_', '-')}")
    return Recipe(**{**{field.name: getattr(args, field.name) for field in fields(Recipe)}, "sync": sync})
