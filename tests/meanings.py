"""Single nodes at the edges of what operators mean, which every provider gets right or refuses.

A case has onnxruntime's answer, unless it states one. docs/operator-semantics.md has the reasons.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from cpu_testing import assert_same, graph_model, node_model, normal, run_onnxruntime

import epkit

NAN, LOWEST = np.nan, np.finfo(np.float32).min
POOLS = ("MaxPool", "AveragePool", "LpPool")


class Case(NamedTuple):
    topic: str
    op: str
    inputs: tuple
    options: dict
    expected: list | None

    def __str__(self):
        return f"{self.topic}: {self.op}"

    def model(self, *, static):
        """The model and its feeds. Unless `static`, only the ranks are known before the run."""
        model, feeds = node_model(self.op, *self.inputs, **self.options)
        graph = model.graph
        if static:
            declared = graph_model([], feeds, static=True).graph.input
            for value, known in zip(graph.input, declared, strict=True):
                value.CopyFrom(known)
        return model, feeds


def case(topic, op, *inputs, expected=None, **options):
    return Case(topic, op, inputs, options, expected)


def floats(*rows):
    return np.array(rows, np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def _unofficial_operators():
    image, topic = normal(2, 3, 5, 6), "unofficial"
    for opset in (7, 9):
        yield case(topic, "ImageScaler", image, scale=0.5, bias=[1.0, 2.0, 3.0], opset=opset)
        yield case(topic, "Affine", image, alpha=2.0, beta=-1.0, opset=opset)
        yield case(topic, "ThresholdedRelu", image, alpha=0.25, opset=opset)
    yield case(topic, "ImageScaler", image, scale=2.0, opset=8, expected=[image * 2])
    yield case(topic, "ThresholdedRelu", image, opset=8)
    yield case(topic, "Scale", image, scale=1.5, note="any attribute may be added", opset=8)
    yield case(topic, "ScaledTanh", image, alpha=2.0, beta=0.5, opset=8)
    yield case(topic, "ParametricSoftplus", image, alpha=0.5, beta=3.0, opset=8)
    yield case(topic, "Crop", image, border=[1, 2, 0, 1], opset=8)
    yield case(topic, "Crop", image, border=[2, 1, 0, 0], scale=[4, 3], opset=8)
    yield case(topic, "DynamicSlice", image, ints(1, 0), ints(99, -1), opset=9)
    bounds = np.int32([[1], [-2], [3]])
    yield case(topic, "DynamicSlice", image, *bounds, constant=(1, 2, 3), opset=9)
    for across, variance in itertools.product((0, 1), (0, 1)):
        flags = {"across_channels": across, "normalize_variance": variance}
        yield case(topic, "MeanVarianceNormalization", image, opset=8, **flags)
    yield case(topic, "MeanVarianceNormalization", normal(2, 3, 4), opset=8)
    yield case(topic, "LayerNormalization", image, normal(6), normal(6, seed=1), opset=11)
    yield case(topic, "LayerNormalization", image, normal(5, 6), axis=2, outputs=3, opset=16)
    yield case(topic, "SimplifiedLayerNormalization", image, normal(6), opset=14)
    yield case("statistics", "SimplifiedLayerNormalization", image, normal(6), outputs=2)
    yield case(topic, "MemcpyToHost", image)
    yield case(topic, "MemcpyFromHost", image)


def _short_axes():
    image, window = normal(1, 3, 2, 6), {"kernel_shape": [3, 2], "strides": [3, 2]}
    for op in POOLS:
        yield case("short axis", op, image, opset=11, **window)
        yield case("short axis", op, image, ceil_mode=1, **window)
        yield case("short axis", op, normal(2, 1, 1), kernel_shape=[4], strides=[3], pads=[1, 0])
        yield case("no window", op, image, kernel_shape=[3, 2])
    yield case(
        "short axis", "MaxPool", normal(1, 2, 3, 1, 2), kernel_shape=[2] * 3, strides=[2] * 3
    )
    padded = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4}
    yield case("padded axis", "MaxPool", normal(2, 1, 3, 1), **padded)
    yield case("short axis with indices", "MaxPool", image, outputs=2, **window)
    yield case("short axis", "AveragePool", image, auto_pad="VALID", **window)
    for opset, ceil_mode in itertools.product((11, 19), (0, 1)):
        flags = {"count_include_pad": 1, "ceil_mode": ceil_mode, "pads": [0, 1, 0, 1]}
        yield case("short axis", "AveragePool", image, opset=opset, **flags, **window)
    codes, coding = np.uint8([[[12, 24]]]), (np.float32(1), np.uint8(0))
    flags = {"kernel_shape": [3], "strides": [3], "count_include_pad": 1}
    yield case("short axis", "com.microsoft.QLinearAveragePool", codes, *coding, *coding, **flags)


def _nans():
    row, halves = floats([[NAN, 1, 2, NAN, NAN, NAN, 3, 4]]), {"kernel_shape": [2], "strides": [2]}
    largest = floats([[NAN, NAN, NAN, 4]])
    for dtype in (np.float16, np.float32, np.float64):
        x, y = (np.tile(each, (1, 19, 1)).astype(dtype) for each in (row, largest))
        yield case(f"NaN in {x.dtype}", "MaxPool", x, expected=[y], **halves)
        yield case(f"NaN in {x.dtype}", "GlobalMaxPool", x, expected=[y[..., :1]])
    found = [largest, ints(0, 3, 4, 7).reshape(1, 1, 4)]
    yield case("NaN with indices", "MaxPool", row, outputs=2, expected=found, **halves)
    for op in POOLS[1:]:
        yield case("NaN", op, row, **halves)
    image, nan = floats([[[1, NAN], [2, 3]]]), [floats([[[NAN]]])]
    yield case(
        "NaN", "MaxRoiPool", image, floats([0, 0, 0, 1, 1]), pooled_shape=[1, 1], expected=nan
    )
    yield case("NaN", "RoiAlign", image, floats([0, 0, 2, 2]), ints(0), mode="max", expected=nan)
    left, right, both = floats(NAN, 1), floats(1, NAN), [floats(NAN, NAN)]
    for op in ("Relu", "LeakyRelu", "HardSigmoid", "HardSwish", "Elu", "Celu", "Selu", "Softplus"):
        yield case("NaN", op, both[0], expected=both)
    yield case("NaN", "Clip", both[0], np.float32(0), np.float32(6), expected=both)
    for name in ("Max", "Min"):
        yield case("NaN", name, left, right, expected=both)
        rows = np.stack([left, right])
        yield case("NaN", f"Reduce{name}", rows, ints(0), keepdims=0, expected=both)
        yield case("NaN", f"Reduce{name}", rows, ints(1), keepdims=0, expected=both)
        yield case("NaN", f"Arg{name}", rows, keepdims=0, expected=[ints(0, 1)])
        how = {"reduction": name.lower(), "expected": both}
        yield case("NaN", "ScatterElements", left, ints(0, 1), right, **how)
        yield case("NaN", "ScatterND", left, ints(0, 1)[:, None], right, **how)


def _scaled_sizes():
    for size, new_size in ((13, 25), (10, 7), (22, 13)):
        x, scales = normal(1, 2, size, size), floats(1, 1, new_size / size, new_size / size)
        for mode in ("nearest", "linear"):
            yield case("scaled size", "Resize", x, None, scales, mode=mode, constant=[2])
        asymmetric = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        yield case("scaled size", "Resize", x, None, scales, **asymmetric)
        yield case("scaled size", "Resize", x, None, scales[3:], axes=[-1], constant=[2])
        yield case("scaled size at opset 10", "Resize", x, scales, opset=10)
    x, scales = normal(1, 2, 13, 6), floats(1, 1, 25 / 13, 10 / 6)
    for mode in ("nearest", "linear"):
        yield case("scaled size", "Upsample", x, scales, mode=mode, opset=9)
        yield case("scaled size", "Upsample", x, scales=scales.tolist(), mode=mode, opset=7)


def _empty_inputs():
    x, empty = normal(1, 2, 3, 8), np.zeros((1, 0, 0, 8), np.float32)
    for parts in ((empty, x), (x, empty, x), (np.zeros((5, 4, 0, 1), np.float32), empty, x)):
        joined = np.concatenate([part for part in parts if part.size], 2)
        yield case("empty input", "Concat", *parts, axis=-2, expected=[joined])
    yield case("empty axes", "Squeeze", normal(1, 2, 1), ints())
    yield case("empty axes", "Squeeze", normal(1, 2, 1), ints(), constant=[1])
    yield case("repeated axes", "Squeeze", normal(1, 2, 1), ints(0, 0), constant=[1])


def _padding_masks():
    x, weights, bias = normal(2, 3, 8), normal(8, 24) / 2, normal(24)
    masks = {
        "mask of one column": ([[1], [0]], [[0]]),
        "mask of keys": ([[1, 1, 0], [1, 0, 1]], [[[1, 0, 1]] * 3, np.tri(3)]),
        "mask of lengths": ([2, 1], [2, 3, 1, 0], [2, 1, 0, 3, 6, 0, 3, 6]),
    }
    for topic, forms in masks.items():
        for mask in map(np.int32, forms):
            yield case(topic, "com.microsoft.Attention", x, weights, bias, mask, num_heads=2)
    heads, column = np.split(x @ weights, 3, -1), np.int32([[1], [0]])
    op, topic = "com.microsoft.MultiHeadAttention", "mask of one column"
    unmasked = case(topic, op, *heads, num_heads=2)
    yield unmasked._replace(inputs=(*heads, None, column), expected=unmasked)
    codes = (x * 20 + 128).astype(np.uint8), (weights * 30).astype(np.int8)
    coding = np.float32(0.05), np.float32(0.03), column, np.uint8(128), np.int8(0)
    yield case(topic, "com.microsoft.QAttention", *codes, bias, *coding, num_heads=2)


def _scales_of_products():
    """The products are square, so that a scale fits the wrong axis as well as the right one."""
    a, b = (counting(3, 3) * 7 % 11).astype(np.uint8), (counting(3, 3) - 4).astype(np.int8)
    vector, bias, sums = floats(0.5, 2, 3), floats(1, 20, 300), a.astype(np.float32) @ b
    forms = (np.float32(0.25), vector, vector[:, None], vector[None])
    for left, right in itertools.product(forms, forms):
        inputs, y = (a, b, left, right + 1, None, None, bias), sums * left * (right + 1) + bias
        yield case("scales", "com.microsoft.MatMulIntegerToFloat", *inputs, expected=[y])
    for scale in forms[1:]:
        yield case("scales", "com.microsoft.DynamicQuantizeMatMul", normal(3, 3), b, scale)
    rows, columns = np.uint8([1, 2, 5]), np.int8([-1, 0, 3])
    sums = (a.astype(np.int32) - rows[:, None]) @ (b - columns)
    yield case("scales", "MatMulInteger", a, b, rows, columns, expected=[sums])
    y = np.clip(np.rint(sums * vector[:, None] * vector / 8) + 100, 0, 255).astype(np.uint8)
    inputs = (a, vector, rows, b, vector, columns, np.float32(8), np.uint8(100))
    yield case("scales", "QLinearMatMul", *inputs, expected=[y])
    for transposed in (0, 1):
        inputs = (a, np.float32(0.5), rows[0], b, vector, columns)
        yield case("scales", "com.microsoft.QGemm", *inputs, transB=transposed)


def _where_onnxruntime_departs():
    """From what the specification spells out."""
    window = {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1}
    for op, y in (("MaxPool", [2, 4]), ("AveragePool", [1.5, 3.5])):
        yield case("VALID with ceil_mode", op, counting(1, 1, 5), expected=[floats([y])], **window)
    window = {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}
    y = floats([[2, 3, 4, 3]])
    yield case("SAME with dilations", "MaxPool", counting(1, 1, 4), expected=[y], **window)
    for end in (2**31 - 1, 2**63 - 1):
        cut = ints(3), ints(end), ints(0), ints(-1)
        yield case("backwards to INT_MAX", "Slice", counting(5), *cut, expected=[floats()])
    x, kernel, y = counting(1, 1, 3), floats([[1]]), floats([[1, 0, 2, 0, 3, 0]])
    same = {"strides": [2], "auto_pad": "SAME_UPPER"}
    yield case("kernel below stride", "ConvTranspose", x, kernel, expected=[y], **same)
    query, cache, y = counting(1, 1, 1, 2), counting(1, 1, 2, 2), floats([[[2, 3]]])
    inputs = (query, cache, cache, floats([LOWEST, LOWEST]))
    yield case("row of lowest floats", "Attention", *inputs, opset=23, expected=[y])
    x, kernel, y = counting(1, 1, 8), floats([[1]]), floats([[1, 5]])
    same = {"strides": [4], "auto_pad": "SAME_UPPER"}
    yield case("kernel below stride", "Conv", x, kernel, expected=[y], **same)
    yield case("kernel below stride", "MaxPool", x, kernel_shape=[1], expected=[y], **same)
    stretched = [floats(1, 1.75, 31 / 12, 41 / 12)]
    yield case(
        "same size", "Resize", counting(4), None, floats(1.2), mode="linear", expected=stretched
    )
    inputs = ints(-1), np.int64(2), floats(0, 1)
    yield case("negative index", "OneHot", *inputs, opset=9, expected=[floats([0, 0])])
    ones, zeros = np.ones((1, 2, 2, 2), np.float32), np.zeros((1, 2, 2, 2), np.float32)
    yield case("no variance", "MeanVarianceNormalization", ones, expected=[zeros])


CASES = [
    *_unofficial_operators(),
    *_short_axes(),
    *_nans(),
    *_scaled_sizes(),
    *_empty_inputs(),
    *_padding_masks(),
    *_scales_of_products(),
    *_where_onnxruntime_departs(),
]


def answer_to(case):
    """`expected` may also be another case, whose answer is the same."""
    if isinstance(case.expected, Case):
        return answer_to(case.expected)
    return case.expected or run_onnxruntime(*case.model(static=False))


def check(case, provider, *, static, refused=(), tolerance=1e-5):
    """The provider has the answer, unless the case's name contains one of the texts `refused`."""
    model, feeds = case.model(static=static)

    def run():
        with epkit.InferenceSession(model, providers=[provider], strict=True) as session:
            return session.run(None, feeds)

    if any(text in str(case) for text in refused):
        with pytest.raises((epkit.FallbackError, epkit.UnsupportedModel)):
            run()
    else:
        assert_same(run(), answer_to(case), tolerance)
