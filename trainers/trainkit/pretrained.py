"""ResNet weights in timm's or torchvision's naming, from the Hugging Face hub or from disk."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch import Tensor, nn

from trainkit.errors import TrainingError

DEFAULT_REPOSITORY = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
PATTERNS = ("model.safetensors", "*.safetensors", "*.pth", "*.pt", "*.bin")


def locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        found = next(filter(None, (sorted(path.glob(pattern)) for pattern in PATTERNS)), [])
        if len(found) != 1:
            raise TrainingError(f"{path} holds {len(found)} weight files. Give --weights the one to use.")
        return found[0]
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or path.parent.is_dir():
        raise TrainingError(f"--weights {source} is no file, folder or hub name like timm/resnet18.a1_in1k.")

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # the client's errors differ between its versions
        raise TrainingError(
            f"Cannot get model.safetensors of {source} from the Hugging Face hub ({type(error).__name__}). "
            "Check the name and the network, or give --weights a folder."
        ) from None


def read(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(str(path))
        content = torch.load(path, map_location="cpu", weights_only=True)
        return dict(content.get("model", content))  # model.pt of an earlier run, or a bare state dict
    except Exception as error:  # a damaged file can raise nearly anything
        raise TrainingError(f"{path} holds no readable weights ({type(error).__name__}).") from None


def load_backbone(model: nn.Module, source: str) -> None:
    """Load everything but the classifier, which stays new. A partial match is an error."""
    path = locate(source)
    weights = {name: tensor for name, tensor in read(path).items() if not name.startswith("fc.")}
    wanted = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("fc.")}
    for name in sorted({*weights, *wanted}):
        fits = name in wanted and getattr(weights.get(name), "shape", None) == wanted[name].shape
        if not fits and not name.endswith("num_batches_tracked"):  # older files lack these counters
            raise TrainingError(
                f"{source} does not fit this model, starting with {name}. "
                "Choose the matching --model, and weights in timm's or torchvision's naming."
            )
    model.load_state_dict(weights, strict=False)
