"""A step of decoding in a model of SmolLM2-135M's form, written for torch and for ONNX.

Both keep their keys and values in buffers of a fixed size, which is what lets torch capture a step.
The ONNX model has the operators that onnxruntime-genai's builder writes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

from benchmarks.feeds import Feeds
from benchmarks.gpu.case import Case, Setting

_EPSILON = 1e-5


class _Sizes(NamedTuple):
    layers: int
    heads: int
    cache_heads: int
    head_size: int
    hidden: int
    vocabulary: int
    capacity: int

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def already_cached(self) -> int:
        return self.capacity // 2


_SMOLLM2 = _Sizes(30, 9, 3, 64, 1536, 49152, 1024)
_TINY = _Sizes(2, 2, 1, 32, 96, 100, 32)


def _arrays(sizes: _Sizes) -> dict[str, Any]:
    """The weights, the tables of rotations, and caches that are full of earlier tokens."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return random.standard_normal(shape, np.float32)

    def matrix(rows: int, columns: int) -> Any:
        return normal(rows, columns) / np.float32(rows**0.5)

    half, width = sizes.head_size // 2, sizes.width
    angles = np.outer(np.arange(sizes.capacity), 1e5 ** -(np.arange(half) / half))
    arrays = {
        "embedding": normal(sizes.vocabulary, width),
        "head": matrix(width, sizes.vocabulary),
        "gain": 1 + normal(width) / 10,
        "cos": np.cos(angles).astype(np.float32),
        "sin": np.sin(angles).astype(np.float32),
    }
    for layer in range(sizes.layers):
        cache = (1, sizes.cache_heads, sizes.capacity, sizes.head_size)
        arrays |= {
            f"qkv{layer}": matrix(width, width + 2 * sizes.cache_heads * sizes.head_size),
            f"out{layer}": matrix(width, width),
            f"gate{layer}": matrix(width, sizes.hidden),
            f"up{layer}": matrix(width, sizes.hidden),
            f"down{layer}": matrix(sizes.hidden, width),
            f"keys{layer}": normal(*cache),
            f"values{layer}": normal(*cache),
        }
    return arrays


class _TorchDecoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: _Sizes, arrays: dict[str, Any]) -> None:
        super().__init__()
        self.sizes = sizes
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array))
        self.register_buffer("slots", torch.arange(sizes.capacity)[None])

    def forward(self, token: Any, position: Any) -> Any:
        position = position.long()
        visible = self.slots <= position
        rotate = partial(_rotate, cos=self.cos[position], sin=self.sin[position])
        x = functional.embedding(token, self.embedding)
        for layer in range(self.sizes.layers):
            x = x + self._attend(self._norm(x), layer, position, rotate, visible)
            gate, up, down = (getattr(self, f"{name}{layer}") for name in ("gate", "up", "down"))
            normed = self._norm(x)
            x = x + (functional.silu(normed @ gate) * (normed @ up)) @ down
        return self._norm(x) @ self.head

    def _norm(self, x: Any) -> Any:
        return functional.rms_norm(x, (self.sizes.width,), self.gain, _EPSILON)

    def _attend(
        self, x: Any, layer: int, position: Any, rotate: Callable[[Any], Any], visible: Any
    ) -> Any:
        sizes = self.sizes
        heads = (x @ getattr(self, f"qkv{layer}")).view(1, -1, 1, sizes.head_size)
        query, key, value = heads.split([sizes.heads, sizes.cache_heads, sizes.cache_heads], dim=1)
        keys = getattr(self, f"keys{layer}").index_copy_(2, position, rotate(key))
        values = getattr(self, f"values{layer}").index_copy_(2, position, value)
        # A group's queries go in as rows, since torch's fused kernels take no mask with groups.
        grouped = rotate(query).view(1, sizes.cache_heads, -1, sizes.head_size)
        mixed = functional.scaled_dot_product_attention(grouped, keys, values, visible)
        return mixed.reshape(1, 1, sizes.width) @ getattr(self, f"out{layer}")


def _rotate(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _nodes(sizes: _Sizes) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def node(op: str, *inputs: str, also: tuple[str, ...] = (), **attributes: Any) -> str:
        output = f"{op}{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output, *also], **attributes))
        return output

    def add_and_norm(x: str, branch: str) -> tuple[str, str]:
        total, op = f"sum{len(nodes)}", "SkipSimplifiedLayerNormalization"
        settings: dict[str, Any] = {"domain": "com.microsoft", "epsilon": _EPSILON}
        return total, node(op, x, branch, "gain", also=("", "", total), **settings)

    x = node("Gather", "embedding", "token")
    normed = node("SimplifiedLayerNormalization", x, "gain", epsilon=_EPSILON)
    for layer in range(sizes.layers):
        mixed = node(
            "GroupQueryAttention",
            *(node("MatMul", normed, f"qkv{layer}"), "", ""),
            *(f"past.keys{layer}", f"past.values{layer}", "position", "capacity", "cos", "sin"),
            also=(f"present.keys{layer}", f"present.values{layer}"),
            domain="com.microsoft",
            num_heads=sizes.heads,
            kv_num_heads=sizes.cache_heads,
            do_rotary=1,
        )
        x, normed = add_and_norm(x, node("MatMul", mixed, f"out{layer}"))
        gate = node("MatMul", normed, f"gate{layer}")
        activated = node("Mul", gate, node("Sigmoid", gate))
        hidden = node("Mul", activated, node("MatMul", normed, f"up{layer}"))
        x, normed = add_and_norm(x, node("MatMul", hidden, f"down{layer}"))
    return [*nodes, helper.make_node("MatMul", [normed, "head"], ["output"])]


def _model(sizes: _Sizes, weights: dict[str, Any], caches: dict[str, Any]) -> bytes:
    describe = helper.make_tensor_value_info
    floats = helper.np_dtype_to_tensor_dtype(weights["head"].dtype)
    inputs = [
        describe("token", TensorProto.INT64, [1, 1]),
        describe("position", TensorProto.INT32, [1]),
        *(describe(f"past.{name}", floats, cache.shape) for name, cache in caches.items()),
    ]
    outputs = [
        describe("output", floats, [1, 1, sizes.vocabulary]),
        *(describe(f"present.{name}", floats, cache.shape) for name, cache in caches.items()),
    ]
    constants = weights | {"capacity": np.array(sizes.capacity, np.int32)}
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(_nodes(sizes), "decoder", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return model


def decoding(setting: Setting) -> Case:
    sizes = _TINY if setting.is_rehearsal else _SMOLLM2
    arrays = _arrays(sizes)
    weights = {name: torch.from_numpy(a).to(setting.dtype).numpy() for name, a in arrays.items()}
    caches = {name: weights.pop(name) for name in arrays if name.startswith(("keys", "values"))}

    def feeds(step: int) -> Feeds:
        token, position = 7 * step % sizes.vocabulary, sizes.already_cached + step
        return {"token": np.array([[token]], np.int64), "position": np.array([position], np.int32)}

    return Case(
        title=f"decoder, a token after {sizes.already_cached} or more",
        network=partial(_TorchDecoder, sizes, arrays),
        model=_model(sizes, weights, caches),
        feeds=feeds,
        caches=caches,
    )
