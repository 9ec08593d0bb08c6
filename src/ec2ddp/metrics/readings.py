"""A logged value, and which of a script's own tags are its training loss and its held-out accuracy."""

import functools
import math
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

LARGEST_VALUE = 1e100  # Beyond it a value counts as infinite, so that sums cannot overflow.
LOSS, ACCURACY = "loss", "accuracy"
_TRAINING = {"train", "training", "trn"}
_VALIDATION = {"val", "valid", "validate", "validation", "eval", "evaluation", "dev", "holdout", "heldout"}
_HELD_OUT = _VALIDATION | {"test", "testing"}
_FILLERS = {"epoch", "total", "avg", "average", "mean", "metric", "metrics", "scalar", "scalars", "charts"}
_OF_LOSS = {"loss", "losses", "step", "batch", "iter", "iteration", "per", "running", "samples", "lm"}
_OF_ACCURACY = {"acc", "accuracy", "top", "1"}
_NO_LOSS = {"scale", "scaler", "weight", "coef", "std", "var", "min", "max", "best", "grad", "time"}
# As `_words` cuts them, so "f" is of f1, "r" of r2 and "top" of top5.
_MORE_IS_BETTER = {
    *("acc", "accuracy", "top", "f", "auc", "auroc", "ap", "map", "iou", "miou", "dice", "precision"),
    *("recall", "bleu", "rouge", "psnr", "ssim", "r", "score", "reward", "return", "match"),
    *("samples", "throughput"),
}


class Reading(NamedTuple):
    """One value of a tag. In place of a part that it cannot read, a reader yields None."""

    tag: str
    step: float
    value: float
    wall_time: float | None = None


def number(value: object) -> float | None:
    """Converts to a float: None if there is no number, and NaN if it is not finite."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except ValueError:
        return None
    except OverflowError:
        return math.nan
    return result if abs(result) <= LARGEST_VALUE else math.nan


def finite(value: object) -> float | None:
    result = number(value)
    return None if result is None or math.isnan(result) else result


class Meaning(NamedTuple):
    quantity: str
    # Of several tags for one quantity, the lowest counts.
    rank: tuple[int, bool, bool, int, str]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


@functools.lru_cache(maxsize=4096)
def meaning(tag: str, split: str = "") -> Meaning | None:
    """Classifies a tag. `split` is what the file's folder says, and counts if the tag says nothing."""
    listed = _words(tag)
    words = set(listed)
    if split and not words & (_TRAINING | _HELD_OUT):
        words.add(split)
    is_training = bool(words & _TRAINING)
    if "loss" in words and not words & (_HELD_OUT | _NO_LOSS):
        # An unknown word may name a held-out set, so a tag with one and without "train" is the last resort.
        doubt = (1 if is_training else 2) if words - _TRAINING - _FILLERS - _OF_LOSS else 0
        return Meaning(LOSS, (doubt, "epoch" in words, not is_training, len(listed), tag))
    if words & {"acc", "accuracy"} and words <= _OF_ACCURACY | _HELD_OUT | _FILLERS:
        return Meaning(ACCURACY, (not words & _VALIDATION, not words & _HELD_OUT, False, len(listed), tag))
    return None


def spelling(tag: str) -> tuple[str, ...]:
    """What stays of a tag without its separators, letter case, order of words and "train"."""
    return tuple(sorted(set(_words(tag)) - _TRAINING)) or (tag,)


def with_split(tag: str, split: str) -> str:
    return f"{split}/{tag}" if split and not set(_words(tag)) & (_TRAINING | _HELD_OUT) else tag


def is_more_better(tag: str) -> bool:
    words = set(_words(tag))
    return bool(words & _MORE_IS_BETTER) and not words & {"loss", "error", "err"}


def is_result(tag: str) -> bool:
    return bool(set(_words(tag)) & {"loss", *_MORE_IS_BETTER})


def prominence(tag: str) -> tuple[bool, bool, bool, bool, bool, str]:
    """Orders tags: those of validation, then of testing, then the rest, each with its losses first."""
    words = set(_words(tag))
    is_timing = bool(words & {"runtime", "second", "time"})  # The Trainer times its evaluations too.
    lacks = [not words & kind for kind in (_VALIDATION, _HELD_OUT, {"loss"}, _MORE_IS_BETTER)]
    return is_timing, lacks[0], lacks[1], lacks[2], lacks[3], tag


def splits(names: Iterable[str]) -> dict[str, str]:
    """Gives each file the split that its folder names, as Keras and `add_scalars` do with `Loss_val`."""
    folders = {name: _words(PurePosixPath(name).parent.name) for name in names}
    trained = {tuple(words[:-1]) for words in folders.values() if words and words[-1] in _TRAINING}

    def split(words: list[str]) -> str:
        *stem, last = words or [""]
        # An experiment may well be called "test", so that takes a "train" beside it.
        is_plain = {*stem} & {"loss", "losses", "acc", "accuracy"} or (not stem and last in _VALIDATION)
        return last if last in _TRAINING | _HELD_OUT and (is_plain or tuple(stem) in trained) else ""

    return {name: split(words) for name, words in folders.items()}
