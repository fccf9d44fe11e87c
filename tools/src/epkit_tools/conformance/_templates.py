"""Graphs with symbolic sizes, and the sizes to try: tile edges, broadcasts and empty tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Template:
    """A graph over float tensors.

    Attributes:
        nodes: In ONNX's text syntax. The values named `y`, `y2`, ... are the outputs.
        inputs: The shape of each, such as `"n, 3"`.
        sizes: Values for the named dimensions, in alphabetical order of those names. The first are
            large enough for concurrent runs to overlap.
        weights: The shapes of random constants.
        positive: Keep inputs and weights away from zero and below.
    """

    name: str
    nodes: str
    inputs: Mapping[str, str]
    sizes: Sequence[tuple[int, ...]]
    weights: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    positive: bool = False


_MATRICES = ((130, 257), (1, 1), (3, 17), (33, 7))
_SOME_EMPTY = (*_MATRICES, (0, 5), (3, 0))
_NO_ROWS = (*_MATRICES, (0, 5))
_IMAGES = ((17, 2, 19), (5, 1, 5), (8, 3, 7), (5, 0, 5))  # height, batch, width
_IMAGE = {"x": "n, 8, h, w"}

_UNARY = "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Neg Relu"
_MORE_UNARY = "Sigmoid Sign Sin Softplus Tanh Transpose"


def _integers(name: str, *values: int) -> str:
    return f"{name} = Constant <value_ints = {list(values)}> ()\n"


def _elementwise() -> list[Template]:
    templates = []
    for op in f"{_UNARY} {_MORE_UNARY}".split():
        templates.append(Template(op.lower(), f"y = {op} (x)", {"x": "m, n"}, _SOME_EMPTY))
    for op in ("Log", "Reciprocal", "Sqrt"):
        templates.append(
            Template(op.lower(), f"y = {op} (x)", {"x": "m, n"}, _SOME_EMPTY, positive=True)
        )
    operands = {
        "": {"a": "m, n", "b": "m, n"},
        "_row": {"a": "m, n", "b": "n"},
        "_both_broadcast": {"a": "m, 1", "b": "2, 1, n"},
        "_scalar": {"a": "", "b": "m, n"},
    }
    for op in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Less"):
        for suffix, inputs in operands.items():
            sizes = _SOME_EMPTY[::2] if suffix else _SOME_EMPTY
            nodes, positive = f"y = {op} (a, b)", op in ("Div", "Pow")
            templates.append(Template(op.lower() + suffix, nodes, inputs, sizes, positive=positive))
    return templates


def _along_an_axis() -> list[Template]:
    templates = []
    for axis in (1, 2):
        inputs = {"x": "m, 5, n"}
        for op in ("ReduceSum", "ReduceMean", "ReduceMax"):
            nodes = _integers("axes", axis) + f"y = {op} (x, axes)"
            templates.append(Template(f"{op.lower()}_axis{axis}", nodes, inputs, _NO_ROWS))
        for op in ("Softmax", "LogSoftmax"):
            nodes = f"y = {op} <axis = {axis}> (x)"
            templates.append(Template(f"{op.lower()}_axis{axis}", nodes, inputs, _MATRICES))
    return templates


def _conv(name: str, attributes: str, weight: tuple[int, ...]) -> Template:
    nodes = f"y = Conv <{attributes}> (x, weight, bias)"
    return Template(name, nodes, _IMAGE, _IMAGES, {"weight": weight, "bias": weight[:1]})


_WINDOW = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"
_ROWS = ((67,), (1,), (6,), (0,))

OPERATORS: Sequence[Template] = (
    *_elementwise(),
    *_along_an_axis(),
    Template(
        "matmul",
        "y = MatMul (a, b)",
        {"a": "m, k", "b": "k, n"},
        ((70, 65, 49), (1, 1, 1), (300, 1, 33), (17, 7, 1), (4, 0, 3), (0, 2, 3)),
    ),
    Template(
        "matmul_batched",
        "y = MatMul (a, b)",
        {"a": "2, 3, m, k", "b": "3, k, n"},
        ((16, 33, 17), (5, 1, 3)),
    ),
    Template("matmul_weights", "y = MatMul (x, w)", {"x": "2, m, 40"}, _ROWS, {"w": (40, 35)}),
    Template(
        "gemm",
        "y = Gemm <transB = 1, alpha = 0.5> (x, w, b)",
        {"x": "m, 40"},
        _ROWS,
        {"w": (35, 40), "b": (35,)},
    ),
    _conv("conv", "pads = [1, 1, 1, 1]", (20, 8, 3, 3)),
    _conv("conv_pointwise", "group = 1", (17, 8, 1, 1)),
    _conv("conv_strided", "strides = [2, 1], pads = [0, 1, 2, 0]", (16, 8, 3, 2)),
    _conv("conv_dilated", "dilations = [2, 2]", (4, 8, 3, 3)),
    _conv("conv_grouped", "group = 2", (6, 4, 3, 3)),
    _conv("conv_depthwise", "group = 8, pads = [1, 1, 1, 1]", (8, 1, 3, 3)),
    Template("maxpool", f"y = MaxPool <{_WINDOW}> (x)", _IMAGE, _IMAGES[:3]),
    Template("averagepool", f"y = AveragePool <{_WINDOW}> (x)", _IMAGE, _IMAGES[:3]),
    Template("globalaveragepool", "y = GlobalAveragePool (x)", _IMAGE, _IMAGES[:3]),
    Template(
        "batchnormalization",
        "y = BatchNormalization (x, scale, bias, mean, variance)",
        _IMAGE,
        _IMAGES,
        dict.fromkeys(("scale", "bias", "mean", "variance"), (8,)),
        positive=True,
    ),
    Template(
        "layernormalization",
        "y = LayerNormalization (x, scale, bias)",
        {"x": "m, 37"},
        _ROWS[:3],
        {"scale": (37,), "bias": (37,)},
    ),
    Template("concat", "y = Concat <axis = 1> (a, b)", {"a": "m, n", "b": "m, 3"}, _SOME_EMPTY),
    Template("reshape", _integers("to", -1) + "y = Reshape (x, to)", {"x": "m, n"}, _SOME_EMPTY),
    Template(
        "gather",
        _integers("indices", 4, -1, 0) + "y = Gather <axis = 1> (x, indices)",
        {"x": "m, 6, n"},
        _MATRICES,
    ),
)

MODELS: Sequence[Template] = (
    Template(
        "perceptron",
        """product = MatMul (x, w1)
           biased = Add (product, b1)
           hidden = Relu (biased)
           logits = Gemm (hidden, w2, b2)
           y = Softmax (logits)""",
        {"x": "n, 24"},
        _ROWS[:2],
        {"w1": (24, 33), "b1": (33,), "w2": (33, 10), "b2": (10,)},
    ),
    Template(
        "residual_network",
        f"""stem = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
            active = Relu (stem)
            pooled = MaxPool <{_WINDOW}> (active)
            branch = Conv <pads = [1, 1, 1, 1]> (pooled, w2)
            joined = Add (branch, pooled)
            block = Relu (joined)
            average = GlobalAveragePool (block)
            features = Flatten (average)
            y = Gemm (features, w3)""",
        _IMAGE,
        _IMAGES[:2],
        {"w1": (16, 8, 3, 3), "b1": (16,), "w2": (16, 16, 3, 3), "w3": (16, 10)},
    ),
    Template(
        "inverted_bottleneck",
        """low = Constant <value_float = 0.0> ()
           high = Constant <value_float = 1.5> ()
           expanded = Conv (x, w1)
           clipped = Clip (expanded, low, high)
           filtered = Conv <group = 24, pads = [1, 1, 1, 1]> (clipped, w2)
           gate = Sigmoid (filtered)
           gated = Mul (filtered, gate)
           projected = Conv (gated, w3)
           y = Add (projected, x)""",
        _IMAGE,
        _IMAGES[:2],
        {"w1": (24, 8, 1, 1), "w2": (24, 1, 3, 3), "w3": (8, 24, 1, 1)},
    ),
    Template(
        "encoder_layer",
        _integers("split", 0, 0, 4, 8)
        + _integers("merged", 0, 0, 32)
        + """root = Constant <value_float = 2.828427> ()
             q0 = MatMul (x, wq)
             k0 = MatMul (x, wk)
             v0 = MatMul (x, wv)
             q1 = Reshape (q0, split)
             k1 = Reshape (k0, split)
             v1 = Reshape (v0, split)
             q = Transpose <perm = [0, 2, 1, 3]> (q1)
             k = Transpose <perm = [0, 2, 3, 1]> (k1)
             v = Transpose <perm = [0, 2, 1, 3]> (v1)
             products = MatMul (q, k)
             scores = Div (products, root)
             attention = Softmax (scores)
             heads = MatMul (attention, v)
             by_token = Transpose <perm = [0, 2, 1, 3]> (heads)
             attended = Reshape (by_token, merged)
             residual = Add (attended, x)
             normal = LayerNormalization (residual, scale, bias)
             wide = MatMul (normal, w1)
             active = Gelu (wide)
             y = MatMul (active, w2)""",
        {"x": "n, t, 32"},
        ((2, 19), (1, 1)),
        {
            **dict.fromkeys(("wq", "wk", "wv", "w1", "w2"), (32, 32)),
            **dict.fromkeys(("scale", "bias"), (32,)),
        },
    ),
    # Inner values that a fusion must keep: those that are also outputs, or have a second reader.
    Template(
        "observed_intermediates",
        """y = MatMul (x, w)
           y2 = Add (y, b)
           active = Relu (y2)
           y3 = Mul (active, y)""",
        {"x": "n, 24"},
        _ROWS[:2],
        {"w": (24, 17), "b": (17,)},
    ),
    Template(
        "diamond",
        """active = Relu (x)
           left = Tanh (active)
           right = Add (active, active)
           joined = Add (left, right)
           y = Relu (joined)""",
        {"x": "m, n"},
        _MATRICES[:2],
    ),
)
