"""ResNets (He et al., 2015). Parameter names follow torchvision's and timm's, so their weights load."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn, relu_


@dataclass(frozen=True)
class Shape:
    blocks: tuple[int, ...]  # per stage
    width: int = 64
    bottleneck: bool = False
    stem_stride: int = 1
    grid: int = 1  # the classifier sees grid x grid positions; a shallow network needs more than one


SHAPES = {
    "small": Shape((1, 1), width=16, stem_stride=2, grid=7),
    "resnet18": Shape((2, 2, 2, 2)),
    "resnet50": Shape((3, 4, 6, 3), bottleneck=True),
}


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return relu_(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        self.conv1, self.bn1 = _conv(inputs, narrow, 1), nn.BatchNorm2d(narrow)
        self.conv2, self.bn2 = _conv(narrow, narrow, 3, stride), nn.BatchNorm2d(narrow)
        self.conv3, self.bn3 = _conv(narrow, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return relu_(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Module):
    """With `large_images`, ImageNet's stem, which shrinks the image fourfold; otherwise CIFAR's."""

    def __init__(self, shape: Shape, classes: int, channels: int = 3, large_images: bool = False) -> None:
        super().__init__()
        kernel, stride = (7, 2) if large_images else (3, shape.stem_stride)
        self.conv1, self.bn1 = _conv(channels, shape.width, kernel, stride), nn.BatchNorm2d(shape.width)
        self.pool = nn.MaxPool2d(3, 2, padding=1) if large_images else nn.Identity()
        block = Bottleneck if shape.bottleneck else BasicBlock
        self.stages: list[nn.Sequential] = []
        inputs = shape.width
        for number, depth in enumerate(shape.blocks):
            outputs = (shape.width << number) * (4 if shape.bottleneck else 1)
            first = block(inputs, outputs, stride=2 if number else 1)
            self.stages.append(nn.Sequential(first, *(block(outputs, outputs, 1) for _ in range(depth - 1))))
            self.add_module(f"layer{number + 1}", self.stages[-1])
            inputs = outputs
        self.grid = shape.grid
        self.fc = nn.Linear(inputs * shape.grid**2, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(self.bn1(self.conv1(x)).relu_())
        for stage in self.stages:
            x = stage(x)
        if x.shape[2:] != (self.grid, self.grid):
            x = nn.functional.adaptive_avg_pool2d(x, self.grid)
        scores: Tensor = self.fc(x.flatten(1)) / self.grid  # so that one learning rate suits every grid
        return scores
