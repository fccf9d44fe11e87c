"""Small models of the kinds that matter, written as exporters write them."""

import numpy as np
from cpu_testing import graph_model
from cuda_testing import low_bit_weights
from ml_dtypes import bfloat16, finfo
from onnx import helper, numpy_helper

WIDTH, HEADS, VOCABULARY, LAYERS = 32, 2, 50, 2


class _Builder:
    def __init__(self, dtype):
        self.dtype = dtype
        self.nodes = []
        self.constants = {}
        self._random = np.random.default_rng(0)

    def __call__(self, op, *inputs, name=None, more_outputs=(), **attributes):
        domain, _, op = op.rpartition(".")
        name = name or f"{op}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(
            helper.make_node(op, names, [name, *more_outputs], domain=domain, **attributes)
        )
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
        gain = 1 + node.weights(WIDTH, fan_in=100) // 0.25 / 4
        return node("LayerNormalization", x, gain.astype(dtype))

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


def optimised_encoder(dtype):
    """Like BERT after onnxruntime's transformer optimiser, whose mask has only the lengths."""
    node = _Builder(dtype)

    def vectors(count, size=WIDTH):
        return [node.weights(size) for _ in range(count)]

    def add_and_norm(x, skip, inputs):
        product = node("MatMul", x, node.weights(inputs, WIDTH, fan_in=inputs))
        return node("com.microsoft.SkipLayerNormalization", product, skip, *vectors(3))

    ids, mask, segments = (node("Cast", name, to=6) for name in sentences(1, 1))
    tables = [node.weights(count, WIDTH) for count in (VOCABULARY, 64, 2)]
    embedding = (ids, segments, *tables, *vectors(2), mask)
    x = node("com.microsoft.EmbedLayerNormalization", *embedding, more_outputs=["lengths"])
    for _ in range(LAYERS):
        projection = node.weights(WIDTH, 3 * WIDTH, fan_in=4 * WIDTH), *vectors(1, 3 * WIDTH)
        mixed = node("com.microsoft.Attention", x, *projection, "lengths", num_heads=HEADS)
        x = add_and_norm(mixed, x, WIDTH)
        hidden = node("MatMul", x, node.weights(WIDTH, 2 * WIDTH, fan_in=WIDTH))
        hidden = node("com.microsoft.BiasGelu", hidden, *vectors(1, 2 * WIDTH))
        x = add_and_norm(hidden, x, 2 * WIDTH)
    return graph_model(node.nodes, sentences(1, 1), node.constants, outputs=[x])


def sentences(batch, length):
    """Each is one token shorter than the one before."""
    tokens = np.arange(batch * length).reshape(batch, length) * 7 % VOCABULARY
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"tokens": tokens, "mask": mask.astype(np.int64), "segments": tokens % 2}


def in_4_bits(model):
    """A decoder with other weights, which are of the form that the builder's `int4` gives."""
    graph = model.graph
    shapes = {each.name: each.dims for each in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type == "MatMul":
            (codes, scales), attributes = low_bit_weights(*shapes[node.input[1]], seed=index)
            op, inputs = "MatMulNBits", [node.input[0], f"codes{index}"]
        elif node.op_type == "Gather" and node.input[0] in shapes:
            (codes, scales), _ = low_bit_weights(*shapes[node.input[0]][::-1])
            codes, attributes = codes.reshape(len(codes), -1), {"block_size": 32}
            op, inputs = "GatherBlockQuantized", [f"codes{index}", node.input[1]]
        else:
            continue
        inputs.append(f"scales{index}")
        node.CopyFrom(
            helper.make_node(op, inputs, node.output, domain="com.microsoft", **attributes)
        )
        constants = {f"codes{index}": codes, f"scales{index}": scales * 4}
        graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in constants.items())
    return model


def cache_names():
    return [f"{layer}{part}" for layer in range(LAYERS) for part in ("key", "value")]


def prompt(dtype, length=11):
    empty = np.zeros((1, HEADS, 0, WIDTH // HEADS), dtype)
    tokens = np.arange(length)[None] * 7 % VOCABULARY
    return {"tokens": tokens, **{f"past{name}": empty for name in cache_names()}}
