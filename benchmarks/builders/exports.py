"""Models exported from torch, all with a dynamic batch axis."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import feeds
from benchmarks.feeds import Feeds

OPSET = 17


class _Classifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> Any:
        return self.model(pixel_values=pixel_values).logits


class _Decoder(torch.nn.Module):  # type: ignore[misc]
    """A language model whose key-value cache goes in and out as plain tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, *past: Any) -> Any:
        cache = _Cache(list(past))
        columns = torch.arange(attention_mask.shape[1])
        rows = torch.arange(input_ids.shape[1]) + past[0].shape[2]
        visible = (columns <= rows[:, None]) & attention_mask[:, None, None, :].bool()
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        gpt = self.model.transformer
        hidden = gpt.wte(input_ids) + gpt.wpe(position_ids)
        for block in gpt.h:
            hidden = block(hidden, past_key_values=cache, attention_mask=bias)
            hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return self.model.lm_head(gpt.ln_f(hidden)), *cache.tensors


class _Cache:
    """One Concat per tensor. The library's own cache would leave a second copy in the trace."""

    def __init__(self, tensors: list[Any]) -> None:
        self.tensors = tensors

    def update(self, key: Any, value: Any, layer: int, *_: Any, **__: Any) -> list[Any]:
        for index, new in enumerate((key, value), start=2 * layer):
            self.tensors[index] = torch.cat((self.tensors[index], new), dim=2)
        return self.tensors[2 * layer : 2 * layer + 2]


def export(path: Path, module: Any, example: Feeds, axes: Mapping[str, dict[int, str]]) -> None:
    """`axes` names the dynamic axes of every input and output, the outputs in their order."""
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(torch.from_numpy(array) for array in example.values()),
            path,
            input_names=list(example),
            output_names=[name for name in axes if name not in example],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )


def _export_classifier(path: Path, model: Any) -> None:
    axes = {"pixel_values": {0: "batch"}, "logits": {0: "batch"}}
    export(path, _Classifier(model), feeds.images(1), axes)


def resnet50(path: Path) -> None:
    load = transformers.AutoModelForImageClassification.from_pretrained
    _export_classifier(path, load("microsoft/resnet-50"))


def vit(path: Path) -> None:
    load = transformers.AutoModelForImageClassification.from_pretrained
    _export_classifier(path, load("google/vit-base-patch16-224", attn_implementation="eager"))


def seed_convolutions(model: Any, example: Any) -> None:
    """Random weights, with batch norms fitted to them so that activations keep their scale."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # A random network whose units are cut off half the time amplifies rounding errors.
            torch.nn.init.uniform_(layer.bias, 0.5, 1.5)
    with torch.no_grad():
        model.train()(torch.from_numpy(example))


def mobilenetv2(path: Path) -> None:
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    seed_convolutions(model, feeds.images(4, seed=10)["pixel_values"])
    _export_classifier(path, model)


def distilgpt2(path: Path, *, with_matmul: bool = False) -> None:
    """GPT-2's projections export as Gemm, or `with_matmul` as MatMul, which quantizers look for."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load("distilbert/distilgpt2", attn_implementation="eager")
    if with_matmul:
        for layer in model.modules():
            if isinstance(layer, transformers.pytorch_utils.Conv1D):
                layer.forward = lambda x, layer=layer: x @ layer.weight + layer.bias
    axes = {
        "input_ids": {0: "batch", 1: "length"},
        "attention_mask": {0: "batch", 1: "total_length"},
        "position_ids": {0: "batch", 1: "length"},
        "logits": {0: "batch", 1: "length"},
        **{name: {0: "batch", 2: "past_length"} for name in feeds.cache_names("past_key_values")},
        **{name: {0: "batch", 2: "total_length"} for name in feeds.cache_names("present")},
    }
    export(path, _Decoder(model), feeds.next_tokens(2, cached=5, length=3), axes)
