"""Small models of the kinds that matter, written as exporters write them."""

import numpy as np
from cpu_testing import graph_model
from ml_dtypes import bfloat16, finfo
from onnx import helper

WIDTH, HEADS, VOCABULARY, LAYERS = 32, 2, 50, 2


class _Builder:
    def __init__(self, dtype):
        self.dtype = dtype
        self.nodes = []
        self.constants = {}
        self._random = np.random.default_rng(0)

    def __call__(self, op, *inputs, name=None, **attributes):
        name = name or f"{op}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def weights(self, *shape, fan_in=1):
        """Halves hold them exactly, so models in every type have the same ones."""
        values = self._random.standard_normal(shape) / np.sqrt(fan_in)
        return values.astype(bfloat16).astype(self.dtype)

    def number(self, value):
        return np.array(value, self.dtype)

    def _constant(self, value):
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name


def resnet(dtype):
    """A stem, two bottleneck blocks, of which the first has a projection, and a classifier."""
    node = _Builder(dtype)

    def conv(x, channels, count, width, stride=1):
        filters = node.weights(count, channels, width, width, fan_in=channels * width**2)
        window = {"strides": [stride] * 2, "pads": [width // 2] * 4}
        return node("Conv", x, filters, node.weights(count), **window)

    x = node("Relu", conv("image", 3, 16, 7, stride=2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels, stride in ((16, 2), (32, 1)):
        y = node("Relu", conv(x, channels, 16, 1))
        y = conv(node("Relu", conv(y, 16, 16, 3, stride)), 16, 32, 1)
        x = node("Relu", node("Add", y, x if stride == 1 else conv(x, channels, 32, 1, stride)))
    x = node("Flatten", node("GlobalAveragePool", x))
    node("Gemm", x, node.weights(10, 32, fan_in=32), node.weights(10), transB=1, name="logits")
    return graph_model(node.nodes, images(dtype), node.constants, outputs=["logits"])


def images(dtype, batch=2):
    pixels = np.random.default_rng(1).standard_normal((batch, 3, 32, 32))
    return {"image": pixels.astype(bfloat16).astype(dtype)}


def decoder(dtype):
    """Like GPT-2, with a cache of keys and values, and a causal mask that is made from shapes."""
    node = _Builder(dtype)

    def linear(x, inputs, outputs):
        product = node("MatMul", x, node.weights(inputs, outputs, fan_in=inputs))
        return node("Add", node.weights(outputs, fan_in=10), product)

    def norm(x):
        return node("LayerNormalization", x, 1 + node.weights(WIDTH, fan_in=100) // 0.25 / 4)

    shape = node("Shape", "tokens")
    cached = node("Gather", node("Shape", "past0key"), 2)
    total = node("Add", cached, node("Gather", shape, 1))
    positions = node("Range", cached, total, 1)
    visible = node("LessOrEqual", node("Range", 0, total, 1), node("Unsqueeze", positions, [1]))
    mask = node("Where", visible, node.number(0), node.number(finfo(dtype).min))
    split, joined = (node("Concat", shape, sizes, axis=0) for sizes in ([HEADS, -1], [WIDTH]))

    def heads(x):
        return node("Transpose", node("Reshape", linear(x, WIDTH, WIDTH), split), perm=[0, 2, 1, 3])

    words = node("Gather", node.weights(VOCABULARY, WIDTH), "tokens")
    x = node("Add", words, node("Gather", node.weights(64, WIDTH), positions))
    for layer in range(LAYERS):
        normed = norm(x)
        key, value = (
            node("Concat", f"past{name}", heads(normed), axis=2, name=f"present{name}")
            for name in cache_names()[2 * layer : 2 * layer + 2]
        )
        scores = node("MatMul", heads(normed), node("Transpose", key, perm=[0, 1, 3, 2]))
        weights = node("Softmax", node("Add", node("Div", scores, node.number(4)), mask))
        mixed = node("Transpose", node("MatMul", weights, value), perm=[0, 2, 1, 3])
        x = node("Add", x, linear(node("Reshape", mixed, joined), WIDTH, WIDTH))
        hidden = node("Gelu", linear(norm(x), WIDTH, 2 * WIDTH), approximate="tanh")
        x = node("Add", x, linear(hidden, 2 * WIDTH, WIDTH))
    node("MatMul", norm(x), node.weights(WIDTH, VOCABULARY, fan_in=WIDTH), name="logits")
    outputs = ["logits", *(f"present{name}" for name in cache_names())]
    return graph_model(node.nodes, prompt(dtype), node.constants, outputs=outputs)


def cache_names():
    return [f"{layer}{part}" for layer in range(LAYERS) for part in ("key", "value")]


def prompt(dtype, length=11):
    empty = np.zeros((1, HEADS, 0, WIDTH // HEADS), dtype)
    tokens = np.arange(length)[None] * 7 % VOCABULARY
    return {"tokens": tokens, **{f"past{name}": empty for name in cache_names()}}
