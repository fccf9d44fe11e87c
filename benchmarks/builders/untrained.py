"""Well-known architectures, written here in torch. Their weights are seeded and untrained."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from benchmarks import feeds
from benchmarks.builders.exports import export, seed_convolutions
from benchmarks.feeds import Feeds

_Activation: TypeAlias = Callable[[], Any]
# An inverted residual block: its kernel, stride, expanded channels and output channels.
_BlockShape: TypeAlias = tuple[int, int, int, int]


class _Network(nn.Module):  # type: ignore[misc]
    """A module whose `forward` is a function of the input and of the layers."""

    def __init__(self, function: Callable[..., Any], *layers: Any) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.layers)


def _conv(
    inputs: int,
    outputs: int,
    kernel: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: _Activation = nn.SiLU,
) -> Any:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def _residual(*layers: Any) -> Any:
    return _Network(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def _save(path: Path, model: Any, example: Feeds, output: str, **axes: dict[int, str]) -> None:
    (name,) = example
    seed_convolutions(model, example[name])
    export(path, model, example, {name: {0: "batch"}, output: {0: "batch"}} | axes)


def _cross_stage(inputs: int, outputs: int, count: int, *, shortcut: bool = False) -> Any:
    """Half the channels go through `count` bottlenecks, and every stage's result is kept."""

    def forward(x: Any, enter: Any, leave: Any, *bottlenecks: Any) -> Any:
        stages = list(enter(x).split(half, dim=1))
        for bottleneck in bottlenecks:
            stages.append(bottleneck(stages[-1]))
        return leave(torch.cat(stages, dim=1))

    half, join = outputs // 2, _residual if shortcut else nn.Sequential
    bottlenecks = (join(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(count))
    leave = _conv((2 + count) * half, outputs)
    return _Network(forward, _conv(inputs, outputs), leave, *bottlenecks)


def _pooling_pyramid(channels: int) -> Any:
    def forward(x: Any, enter: Any, leave: Any) -> Any:
        levels = [enter(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return leave(torch.cat(levels, dim=1))

    return _Network(forward, _conv(channels, channels // 2), _conv(2 * channels, channels))


class _Detector(nn.Module):  # type: ignore[misc]
    """Gives a box and 80 class scores for each cell of three grids."""

    _CLASSES, _BINS, _STRIDES = 80, 16, (8, 16, 32)

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.ModuleList(
            [
                nn.Sequential(_conv(3, 16, 3, 2), self._stage(16, 1), self._stage(32, 2)),
                self._stage(64, 2),
                nn.Sequential(self._stage(128, 1), _pooling_pyramid(256)),
            ]
        )
        self.upward = nn.ModuleList([_cross_stage(384, 128, 1), _cross_stage(192, 64, 1)])
        self.shrink = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.downward = nn.ModuleList([_cross_stage(192, 128, 1), _cross_stage(384, 256, 1)])
        self.boxes = nn.ModuleList(self._head(each, 4 * self._BINS) for each in (64, 128, 256))
        self.classes = nn.ModuleList(self._head(each, self._CLASSES) for each in (64, 128, 256))
        cells, strides = [], []
        for stride in self._STRIDES:
            centres = torch.arange(feeds.DETECTOR_SIDE // stride) + 0.5
            cells.append(torch.cartesian_prod(centres, centres).flip(1))
            strides.append(torch.full((len(centres) ** 2,), float(stride)))
        self.cells, self.strides = torch.cat(cells).T[None], torch.cat(strides)
        self.bins = torch.arange(float(self._BINS)).view(1, -1, 1, 1)

    @staticmethod
    def _stage(inputs: int, count: int) -> Any:
        wide = 2 * inputs
        shrink = _conv(inputs, wide, 3, 2)
        return nn.Sequential(shrink, _cross_stage(wide, wide, count, shortcut=True))

    @staticmethod
    def _head(inputs: int, outputs: int) -> Any:
        last = nn.Conv2d(outputs, outputs, 1)
        return nn.Sequential(_conv(inputs, outputs, 3), _conv(outputs, outputs, 3), last)

    def forward(self, image: Any) -> Any:
        levels = [image := stage(image) for stage in self.backbone]
        for fine, merge in zip((1, 0), self.upward, strict=True):
            enlarged = nn.functional.interpolate(levels[fine + 1], scale_factor=2.0)
            levels[fine] = merge(torch.cat((enlarged, levels[fine]), dim=1))
        for coarse, shrink, merge in zip((1, 2), self.shrink, self.downward, strict=True):
            levels[coarse] = merge(torch.cat((shrink(levels[coarse - 1]), levels[coarse]), dim=1))
        channels = (4 * self._BINS, self._CLASSES)
        grids = [
            torch.cat((box(level), score(level)), dim=1).view(level.shape[0], sum(channels), -1)
            for level, box, score in zip(levels, self.boxes, self.classes, strict=True)
        ]
        sides, scores = torch.cat(grids, dim=2).split(channels, dim=1)
        return torch.cat((self._decode(sides), scores.sigmoid()), dim=1)

    def _decode(self, sides: Any) -> Any:
        """From a distribution over each side's distance to a centre, a width and a height."""
        cells = self.strides.shape[0]
        weights = sides.view(-1, 4, self._BINS, cells).transpose(1, 2).softmax(1)
        distances = nn.functional.conv2d(weights, self.bins).view(-1, 4, cells)
        before, after = distances.chunk(2, dim=1)
        first, last = self.cells - before, self.cells + after
        return torch.cat(((first + last) / 2, last - first), dim=1) * self.strides


def detector(path: Path) -> None:
    """The layers of YOLOv8n."""
    torch.manual_seed(0)
    _save(path, _Detector(), feeds.scenes(2, seed=10), "detections")


def _squeeze_excite(channels: int, squeezed: int, inner: _Activation, gate: _Activation) -> Any:
    squeeze, excite = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
    weigh = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, inner(), excite, gate())
    return _Network(lambda x, weigh: weigh(x) * x, weigh)


def _inverted_residual(inputs: int, shape: _BlockShape, activation: _Activation, gate: Any) -> Any:
    kernel, stride, wide, outputs = shape
    layers = [
        *([_conv(inputs, wide, activation=activation)] if wide != inputs else []),
        _conv(wide, wide, kernel, stride, wide, activation),
        gate,
        _conv(wide, outputs, activation=nn.Identity),
    ]
    return _residual(*layers) if (stride, inputs) == (1, outputs) else nn.Sequential(*layers)


def _save_classifier(path: Path, features: Iterable[Any], *head: Any) -> None:
    model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)
    _save(path, model, feeds.images(4, seed=10), "logits")


def efficientnet(path: Path) -> None:
    """B0. A stage is its blocks' count, kernel, expansion and channels, and the first's stride."""
    torch.manual_seed(0)
    stages = [(1, 3, 1, 16, 1), (2, 3, 6, 24, 2), (2, 5, 6, 40, 2), (3, 3, 6, 80, 2)]
    stages += [(3, 5, 6, 112, 1), (4, 5, 6, 192, 2), (1, 3, 6, 320, 1)]
    layers, inputs = [_conv(3, 32, 3, 2)], 32
    for count, kernel, expansion, outputs, first_stride in stages:
        for stride in (first_stride, *[1] * (count - 1)):
            wide = expansion * inputs
            gate = _squeeze_excite(wide, inputs // 4, nn.SiLU, nn.Sigmoid)
            layers += [_inverted_residual(inputs, (kernel, stride, wide, outputs), nn.SiLU, gate)]
            inputs = outputs
    _save_classifier(path, [*layers, _conv(inputs, 1280)], nn.Linear(1280, 1000))


def mobilenetv3(path: Path) -> None:
    """The large one. Each block's shape is followed by the width of its gate, if it has one."""
    torch.manual_seed(0)
    early = [((3, 1, 16, 16), 0), ((3, 2, 64, 24), 0), ((3, 1, 72, 24), 0), ((5, 2, 72, 40), 24)]
    early += [((5, 1, 120, 40), 32)] * 2
    late = [((3, 2, 240, 80), 0), ((3, 1, 200, 80), 0), *[((3, 1, 184, 80), 0)] * 2]
    late += [((3, 1, 480, 112), 120), ((3, 1, 672, 112), 168), ((5, 2, 672, 160), 168)]
    late += [((5, 1, 960, 160), 240)] * 2
    layers, inputs = [_conv(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for blocks, activation in ((early, nn.ReLU), (late, nn.Hardswish)):
        for shape, squeezed in blocks:
            gate = nn.Identity()
            if squeezed:
                gate = _squeeze_excite(shape[2], squeezed, nn.ReLU, nn.Hardsigmoid)
            layers.append(_inverted_residual(inputs, shape, activation, gate))
            inputs = shape[3]
    layers.append(_conv(inputs, 960, activation=nn.Hardswish))
    _save_classifier(path, layers, nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))


def deepspeech(path: Path) -> None:
    """Deep Speech 2: two convolutions, then five bidirectional LSTMs of 512 units."""

    def recur(x: Any, lstm: Any) -> Any:
        both, _ = lstm(x)
        return both.unflatten(2, (2, hidden)).sum(2)

    def forward(spectrogram: Any, convolve: Any, recognize: Any) -> Any:
        frames = convolve(spectrogram).flatten(1, 2).permute(2, 0, 1)
        return recognize(frames).transpose(0, 1).log_softmax(2)

    torch.manual_seed(0)
    hidden, channels, bands, characters = 512, 32, 41, 29
    convolve = nn.Sequential()
    for inputs, kernel, stride in ((1, (41, 11), (2, 2)), (channels, (21, 11), (2, 1))):
        conv = nn.Conv2d(inputs, channels, kernel, stride, [size // 2 for size in kernel])
        convolve.extend([conv, nn.BatchNorm2d(channels), nn.Hardtanh(0, 20)])
    recognize = nn.Sequential()
    for inputs in (channels * bands, *[hidden] * 4):
        lstm = _Network(recur, nn.LSTM(inputs, hidden, bidirectional=True))
        recognize.extend([lstm, nn.LayerNorm(hidden)])
    recognize.append(nn.Linear(hidden, characters, bias=False))
    axes = {"spectrogram": {0: "batch", 3: "frames"}, "characters": {0: "batch", 1: "steps"}}
    model = _Network(forward, convolve, recognize)
    _save(path, model, feeds.spectrograms(1, frames=64), "characters", **axes)
