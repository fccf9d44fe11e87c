"""MiniLM and ResNet-50, at fixed shapes and at lengths that they have not seen."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import feeds
from benchmarks.gpu.case import Case, Setting

_LONGEST, _LONGEST_IN_REHEARSAL = 512, 24


class _FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Any, names: list[str]) -> None:
        super().__init__()
        self.network = network
        self.names = names

    def forward(self, *inputs: Any) -> Any:
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


def _minilm(attention: str, tiny: bool) -> Any:
    heads, layers = (2, 1) if tiny else (12, 6)
    config = transformers.BertConfig(
        hidden_size=32 * heads,
        intermediate_size=128 * heads,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        attn_implementation=attention,
    )
    return transformers.BertModel(config, add_pooling_layer=False)


def _resnet50(attention: str, tiny: bool) -> Any:
    """Its batch norms are fitted to the weights, so that activations stay within float16."""
    sizes = {"embedding_size": 16, "hidden_sizes": [64, 64], "depths": [1, 1]} if tiny else {}
    config = transformers.ResNetConfig(num_labels=1000, **sizes)
    network = transformers.ResNetForImageClassification(config)
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # Weak branches keep a random network from amplifying its rounding errors.
            torch.nn.init.constant_(layer.weight, 0.1 if ".layer.2." in name else 1.0)
    network.train()(torch.from_numpy(feeds.images(4, seed=10)["pixel_values"]))
    return network


NETWORKS: dict[str, Callable[[str, bool], Any]] = {"minilm": _minilm, "resnet50": _resnet50}


def sample_feeds(name: str, batch: int, tiny: bool) -> feeds.Feeds:
    if name == "minilm":
        return feeds.sentences(batch, 8) if tiny else feeds.sentences(batch)
    return feeds.images(batch, size=(32, 32)) if tiny else feeds.images(batch)


def _build(name: str, attention: str, tiny: bool) -> Any:
    torch.manual_seed(0)
    return _FirstOutput(NETWORKS[name](attention, tiny), list(sample_feeds(name, 1, tiny))).eval()


def export(name: str, sample: feeds.Feeds, setting: Setting, *, any_length: bool = False) -> bytes:
    """With attention spelt out, as users export it. torch itself uses its fused attention."""
    device, dtype = setting.torch_device, setting.dtype
    network = _build(name, "eager", setting.is_rehearsal).to(device, dtype)
    tensors = (torch.from_numpy(each).to(device) for each in sample.values())
    file = io.BytesIO()
    torch.onnx.export(
        network,
        tuple(each.to(dtype) if each.is_floating_point() else each for each in tensors),
        file,
        input_names=list(sample),
        output_names=["output"],
        dynamic_axes={key: {1: "length"} for key in (*sample, "output") if any_length},
        opset_version=17,
        dynamo=False,
    )
    return file.getvalue()


def fixed_shape(name: str, batch: int, setting: Setting) -> Case:
    sample = sample_feeds(name, batch, setting.is_rehearsal)
    return Case(
        title=f"{name}, batch {batch}",
        network=partial(_build, name, "sdpa", setting.is_rehearsal),
        model=export(name, sample, setting),
        feeds=lambda step: sample,
        has_fixed_feeds=True,
    )


def unseen_lengths(setting: Setting) -> Case:
    longest = _LONGEST_IN_REHEARSAL if setting.is_rehearsal else _LONGEST
    lengths = np.random.default_rng(0).permutation(np.arange(2, longest))
    sentences = [feeds.sentences(1, length) for length in lengths]
    # A row with padding keeps the exporter from dropping the mask.
    sample = feeds.sentences(1, longest)
    sample["attention_mask"][:, -1] = 0
    return Case(
        title="minilm, a new length each run",
        network=partial(_build, "minilm", "sdpa", setting.is_rehearsal),
        model=export("minilm", sample, setting, any_length=True),
        feeds=sentences.__getitem__,
        has_fixed_shapes=False,
    )
