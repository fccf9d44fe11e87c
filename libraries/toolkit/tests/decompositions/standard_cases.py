"""Nodes of the standard operators, in the forms that onnx's own cases leave out."""

import itertools

import ml_dtypes
import numpy as np
from cpu_testing import normal

from libraries.toolkit.tests.decompositions.support import case, ints

EDGES = np.float32(
    [np.nan, -np.inf, -3e38, -100, -2.5, -0.7, -0.0, 0, 1e-30, 0.5, 1.5, 100, 3e38, np.inf]
)
IMAGE = normal(2, 4, 7, 6)
REDUCTIONS = ("Sum", "Max", "Min", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array(
        [limits.min, limits.min + 1, 0, 1, 2, 7, 100, limits.max - 1, limits.max], dtype
    )


def _elementwise():
    for op in ("Abs", "Neg", "Sign", "Reciprocal", "Floor", "Ceil", "IsNaN", "IsInf", "Identity"):
        yield case(op, EDGES, oracle="cpu")
    for op in ("Relu", "Sigmoid", "Softplus"):
        yield case(op, EDGES, oracle="cpu")
    for op in ("HardSigmoid", "LeakyRelu", "Elu", "Selu", "Celu", "ThresholdedRelu", "Swish"):
        yield case(op, EDGES, alpha=0.75, oracle="cpu", opset=24)
    for op in ("HardSwish", "Softsign", "Mish", "Gelu"):
        yield case(op, EDGES[2:-1], oracle="cpu")
    yield case("Gelu", EDGES[2:-1], approximate="tanh", oracle="cpu")
    yield case("IsInf", EDGES, detect_positive=0)
    yield case("PRelu", IMAGE, normal(4, 1, 1))
    for op in ["Max", "Min", "Greater", "LessOrEqual", "GreaterOrEqual"]:
        yield case(op, EDGES[:, None], EDGES, oracle="cpu")
    yield case("Clip", EDGES, np.float32(1), np.float32(-1), oracle="cpu")
    yield case("Clip", EDGES, None, np.float32(np.nan), oracle="cpu")
    yield case("Clip", IMAGE, min=-0.5, opset=6)
    for op in ("Sum", "Mean", "Max"):
        yield case(
            op,
            np.float16([6e4, 1]),
            np.float16([[6e4], [2]]),
            np.float16(-6e4),
            oracle="cpu",
            tolerance=1e-3,
        )
    truths = np.array([True, False])
    for op in ("And", "Or", "Xor"):
        yield case(op, truths[:, None], truths)
    yield case("Not", truths)
    yield case("Pow", np.float32([-1, -2, 0.5]), ints(2**24 + 1, 3, -2))
    yield case("Pow", np.int32([3, -2]), np.int32([19, 5]))
    yield case("CastLike", EDGES, np.float16(0))
    for opset in (19, 25):
        zero = np.zeros((), ml_dtypes.float8_e5m2fnuz)
        yield case("CastLike", EDGES, zero, opset=opset, oracle="cpu")
        yield case("QuantizeLinear", EDGES, np.float32(2), zero, opset=opset, oracle="cpu")
    for target, opset in itertools.product(range(17, 21), (19, 25)):
        yield case("Cast", EDGES, to=target, opset=opset, oracle="cpu")
    yield case("Dropout", IMAGE, np.float32(0.5), np.bool_(False), outputs=2, constant=[2])


def _integers():
    for dtype in (np.int8, np.uint8, np.int64, np.uint64):
        x = extremes(dtype)
        for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
            yield case(op, x[:, None], x)
        for op in ("BitwiseNot", "Abs", "Sign"):
            yield case(op, x)
        for fmod in (0, 1):
            yield case("Mod", x[:, None], x[x != 0], fmod=fmod, oracle="cpu")
        shifts = np.array([0, 1, 6, 7, 8, 62, 63, 64, -1]).astype(dtype)
        for direction in ("LEFT", "RIGHT"):
            yield case("BitShift", x[:, None], shifts, direction=direction, opset=28, oracle="cpu")
        yield case("ReduceMin", x, oracle="cpu")
        yield case("ArgMin", x[::-1].copy(), oracle="cpu")


def _reductions():
    x, empty = normal(2, 3, 5), np.zeros((2, 0, 3), np.float32)
    for kind in REDUCTIONS:
        op = f"Reduce{kind}"
        yield case(op, abs(x), axes=[0, -1], keepdims=0, opset=11)
        yield case(op, abs(x), ints(-2))
        yield case(op, abs(x), ints(), noop_with_empty_axes=1, oracle="cpu")
        yield case(op, empty, ints(1), keepdims=0, constant=[1], oracle="cpu")
    rows = np.float32([[1e4, 1e4], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-np.inf, 3]])
    yield case("ReduceLogSumExp", rows, ints(1), oracle="cpu")
    yield case("ReduceMean", np.int32([[2**31 - 1] * 2, [-3, -4]]), ints(1), oracle="cpu")
    yield case("ReduceMean", np.full(3000, 60, np.float16), oracle="cpu")
    for op, last in itertools.product(("ArgMax", "ArgMin"), (0, 1)):
        yield case(op, rows, axis=1, keepdims=last, select_last_index=last, oracle="cpu")
    for op, flag in itertools.product(("CumSum", "CumProd"), (0, 1)):
        yield case(op, x, np.int32(-1), exclusive=flag, reverse=1 - flag, opset=26, oracle="cpu")
    yield case("CumSum", np.float32([1, np.inf, 2]), np.int64(0), reverse=1, constant=[1])
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        yield case(op, x * 100, axis=1, opset=11)
        yield case(op, rows[[0, 4]], axis=-1)


def _normalizations():
    offset, channels = IMAGE + 100, [abs(normal(4, seed=seed)) for seed in range(4)]
    yield case(
        "LayerNormalization",
        offset,
        normal(7, 6),
        normal(6),
        axis=2,
        outputs=3,
        tolerance=1e-4,
        oracle="cpu",
    )
    halves = (IMAGE * 1000).astype(np.float16), normal(6, dtype=np.float16)
    yield case("LayerNormalization", *halves, tolerance=1e-3)
    yield case("RMSNormalization", *halves, opset=23, tolerance=1e-3, oracle="cpu")
    yield case("SimplifiedLayerNormalization", IMAGE, normal(6), epsilon=0.5, outputs=2)
    yield case("BatchNormalization", IMAGE, *channels, opset=9)
    yield case(
        "BatchNormalization", IMAGE, *channels, training_mode=1, outputs=3, oracle="reference"
    )
    yield case("InstanceNormalization", IMAGE, *channels[:2])
    yield case("GroupNormalization", IMAGE, *channels[:2], num_groups=2)
    yield case(
        "GroupNormalization",
        IMAGE,
        normal(2),
        normal(2, seed=1),
        num_groups=2,
        opset=18,
        oracle="cpu",
    )
    yield case("MeanVarianceNormalization", IMAGE, axes=[1, 3])
    yield case("LpNormalization", np.float32([[0, 0], [3, -4]]), p=1)
    yield case("LRN", IMAGE, size=2, alpha=0.5, oracle="cpu")
    angles = normal(2, 7, 2)
    yield case(
        "RotaryEmbedding", IMAGE, np.cos(angles), np.sin(angles), rotary_embedding_dim=4, opset=23
    )


def _products():
    heads = [normal(2, 2, 3, 8, seed=seed).astype(np.float16) * 300 for seed in range(5)]
    options = {"outputs": 3, "opset": 24, "tolerance": 1e-3, "oracle": "cpu"}
    yield case("Attention", *heads[:3], None, *heads[3:], is_causal=1, **options)
    yield case("MatMul", normal(3), normal(2, 3, 4))
    yield case("MatMul", normal(3), normal(3, seed=1))
    yield case(
        "Gemm",
        normal(3, 2),
        normal(4, 3),
        normal(4),
        transA=1,
        transB=1,
        alpha=0.5,
        beta=2.0,
        opset=9,
    )
    yield case("Gemm", normal(2, 3), normal(3, 1), np.float32([np.nan]), beta=0.0)
    for equation, *shapes in (
        ("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
        ("iji->j", (3, 2, 3)),
        ("ab,bc,cd->da", (2, 3), (3, 4), (4, 5)),
        ("bi,bj->bij", (2, 3), (2, 4)),
        ("ij,jk->i", (2, 1), (3, 4)),
    ):
        yield case("Einsum", *(normal(*shape) for shape in shapes), equation=equation, oracle="cpu")


def _quantization():
    x, codes = normal(4, 6) * 99, (normal(4, 6) * 50).astype(np.int8)
    ties = np.float32([0.5, 1.5, -2.5, 1e9, -np.inf])
    yield case("QuantizeLinear", ties, np.float32(1), np.int8(1))
    yield case("QuantizeLinear", x, abs(normal(4, 2)), codes[:, :2].copy(), block_size=4)
    yield case("DequantizeLinear", codes, normal(4), codes[:, 0].copy(), axis=0)
    yield case("DequantizeLinear", codes, normal(2, 6), axis=0, block_size=2)
    nibbles = codes.astype(ml_dtypes.int4)
    inputs = nibbles, normal(4, 2), nibbles[:, :2].copy()
    yield case("DequantizeLinear", *inputs, block_size=4, constant=(0, 2))
    yield case("DynamicQuantizeLinear", x, outputs=3)
    yield case("DynamicQuantizeLinear", x * 0, outputs=3)
    image, filters = (IMAGE * 40 + 128).astype(np.uint8), (normal(6, 2, 3, 3) * 40).astype(np.int8)
    a, b = image[0, 0], codes.T.copy()
    yield case("MatMulInteger", a, b, np.uint8(100), np.int8(-3), oracle="cpu")
    inputs, outputs = (np.float32(0.02), np.uint8(120)), (np.float32(0.5), np.uint8(99))
    yield case("QLinearMatMul", a, *inputs, b, np.float32(0.03), np.int8(0), *outputs, oracle="cpu")
    window = {"group": 2, "pads": [1, 0, 2, 1], "needs_sizes": True, "oracle": "cpu"}
    yield case("ConvInteger", image, filters, np.uint8(7), np.int8(2), **window)
    coding = abs(normal(6)) / 30, np.zeros(6, np.int8)
    yield case(
        "QLinearConv",
        image,
        *inputs,
        filters,
        *coding,
        *outputs,
        np.int32(range(6)) * 500,
        **window,
    )


def _windows():
    same = {"auto_pad": "SAME_LOWER", "strides": [2, 3]}
    filters, weights = normal(6, 2, 3, 4), {"group": 2, "constant": [1]}
    yield case("Conv", IMAGE, filters, normal(6), **same, **weights)
    yield case("Conv", normal(2, 4, 9), normal(6, 2, 3), dilations=[2], pads=[1, 3], **weights)
    volume = {"strides": [2, 1, 2], "dilations": [2, 1, 1], "pads": [1, 0, 1, 2, 1, 0]}
    yield case("Conv", normal(2, 4, 7, 4, 5), normal(6, 2, 2, 3, 2), normal(6), **volume, **weights)
    filters = normal(4, 3, 3, 4)
    yield case("ConvTranspose", IMAGE, filters, normal(6), **same, **weights)
    window = {
        "strides": [2, 3],
        "dilations": [2, 1],
        "output_padding": [1, 0],
        "pads": [5, 0, 1, 4],
    }
    yield case("ConvTranspose", IMAGE, filters, **window, **weights)
    yield case(
        "ConvTranspose",
        IMAGE,
        filters,
        strides=[2, 2],
        output_shape=[14, 13],
        needs_sizes=True,
        **weights,
    )
    for op in ("MaxPool", "AveragePool", "LpPool"):
        yield case(op, IMAGE, kernel_shape=[3, 4], **same)
        yield case(op, IMAGE, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1)
        yield case(op, IMAGE[0], kernel_shape=[2], dilations=[3], pads=[1, 1])
    yield case(
        "AveragePool",
        IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
        count_include_pad=1,
    )
    yield case("MaxPool", (IMAGE * 9 - 100).astype(np.int8), kernel_shape=[2, 2], pads=[1] * 4)
    for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield case(op, IMAGE, oracle="cpu")


def _movement():
    x, empty = normal(2, 3, 4), np.zeros((0, 3), np.float32)
    for constant in ((), (1,)):
        yield case("Reshape", x, ints(0, -1, 2), constant=constant)
        yield case("Reshape", empty, ints(0, 1, 3), constant=constant)
        yield case("Unsqueeze", x, ints(-1, 1), constant=constant)
        yield case("Squeeze", x[:, :1], ints(-2), constant=constant)
        yield case("Split", x, ints(1, 0, 3), axis=-1, outputs=3, constant=constant)
        yield case("Tile", x, ints(2, 1, 3), constant=constant)
        yield case("Trilu", x, np.int64(-1), upper=len(constant), constant=constant)
        for mode in ("constant", "edge", "reflect", "wrap"):
            yield case(
                "Pad", x, ints(0, 5, -1, 1, -1, 2), mode=mode, constant=constant, oracle="cpu"
            )
    yield case("Pad", x, ints(2, -1, 0, 1), np.float32(7), ints(-1, 0))
    yield case("Pad", x, pads=[0, 1, 0, 0, 0, 2], value=3.0, opset=10)
    yield case("Flatten", empty, axis=0)
    yield case("Squeeze", x[:1, :, :1], needs_sizes=True)
    yield case("Split", normal(7), num_outputs=3, outputs=3)
    yield case("Transpose", x)
    yield case("Slice", x, starts=[1], ends=[-1], axes=[2], opset=9)
    yield case("Slice", x, np.int32([1, -9]), np.int32([9, 2]), constant=(1, 2))
    for mode in ("DCR", "CRD"):
        yield case("DepthToSpace", normal(2, 8, 2, 3), blocksize=2, mode=mode)
    yield case("SpaceToDepth", normal(2, 3, 4, 6), blocksize=2)
    yield case("GatherElements", x, np.int32([[[-1, 0], [2, 1]]]), axis=1)
    yield case("GatherND", x, ints(2, -1, 0, 1).reshape(2, 1, 2), batch_dims=1, needs_sizes=True)
    yield case("ReverseSequence", x, ints(2, 0, 1), oracle="cpu")
    for mode, starts in (("linear", ints(1, 0)), ("circular", ints(2, 4))):
        yield case("TensorScatter", x, normal(2, 2, 4), starts, mode=mode, opset=24)
    yield case("OneHot", ints(0, -1, 5, -9), np.float32(3), np.float32([2, 7]), axis=0)
    yield case("EyeLike", x[0], k=1)
    yield case("ConstantOfShape", ints(2, 0))
    for dtype, bounds in itertools.product(
        (np.int32, np.float32), ((1, 8, 3), (8, 1, -2), (5, 2, 3))
    ):
        yield case("Range", *map(dtype, bounds))


def _resizing():
    transformations = "half_pixel pytorch_half_pixel half_pixel_symmetric align_corners asymmetric"
    for mode, name in itertools.product(("nearest", "linear", "cubic"), transformations.split()):
        options = {"mode": mode, "coordinate_transformation_mode": name, "oracle": "cpu"}
        yield case("Resize", IMAGE, None, np.float32([1, 1, 0.6, 2.5]), constant=[2], **options)
    for rounding in ("floor", "ceil", "round_prefer_ceil"):
        yield case("Resize", IMAGE, None, None, ints(14, 3), axes=[2, 3], nearest_mode=rounding)
    yield case("Resize", IMAGE, np.float32([1, 1, 0.6, 2.5]), opset=10)
    yield case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7)
    fixed = {
        "axes": [2, 3],
        "constant": (1, 3),
        "needs_sizes": True,
        "oracle": "cpu",
        "mode": "linear",
    }
    yield case("Resize", IMAGE, None, None, ints(3, 2), antialias=1, **fixed)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    yield case(
        "Resize", IMAGE, np.float32([0.2, -0.3, 1.4, 0.9]), None, ints(4, 5), **crop, **fixed
    )


def _recurrences():
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        x, state = normal(4, 3, 5), normal(2, 3, 2)
        inputs = [x, normal(2, gates * 2, 5), normal(2, gates * 2, 2), normal(2, gates * 4)]
        inputs += [np.int32([4, 2, 0]), state, *([-state, normal(2, 6)] if op == "LSTM" else [])]
        options = {
            "hidden_size": 2,
            "direction": "bidirectional",
            "needs_sizes": True,
            "oracle": "cpu",
        }
        yield case(op, *inputs, clip=1.5, outputs=2 + (op == "LSTM"), **options)
        if op == "GRU":
            yield case(op, *inputs[:4], linear_before_reset=1, layout=1, outputs=2, **options)


def _before_opset_7():
    a, b = abs(normal(2, 3, 4)), abs(normal(4))
    for op in ("Add", "Sub", "Mul", "Div", "Pow", "Less", "Equal", "Greater"):
        pair = (np.int32(a * 2), np.int32(b * 2)) if op == "Equal" else (a, b)
        yield case(op, *pair, broadcast=1, opset=6, oracle="cpu")


CASES = [
    *_elementwise(),
    *_integers(),
    *_reductions(),
    *_normalizations(),
    *_products(),
    *_quantization(),
    *_windows(),
    *_movement(),
    *_resizing(),
    *_recurrences(),
    *_before_opset_7(),
]
