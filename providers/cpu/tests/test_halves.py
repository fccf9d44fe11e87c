"""float16 and bfloat16 stay in float32 between nodes, on the CPU and the reference provider."""

import re

import numpy as np
import onnx
import pytest
from cpu_testing import assert_same, cpu_session, normal, run_cpu, run_onnxruntime, text_model

import epkit
from epkit.sdk import DataType

HALVES = ["float16", "bfloat16"]


def numpy_type(name):
    return DataType[name.upper()].numpy


def typed_model(graph, half, opset=22, **constants):
    """`half` stands for the type, in the text and for the constants that are floats."""
    graph = graph.replace("to=half", f"to={DataType[half.upper()].value}")
    model = text_model(re.sub(r"\bhalf\b", half, graph), opset)
    for name, contents in constants.items():
        array = np.asarray(contents)
        array = array.astype(numpy_type(half)) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def run_on_reference(model, feeds):
    with epkit.InferenceSession(model, providers=["reference"], strict=True) as session:
        return session.run(None, feeds)


def profiled(model, feeds):
    """The outputs, and the arguments of each kernel's event."""
    with cpu_session(model) as session, session.profile() as profile:
        outputs = session.run(None, feeds)
    return outputs, [event["args"] for event in profile.events if event.get("cat") == "Node"]


@pytest.fixture(
    params=[run_cpu, lambda *given: run_cpu(*given, optimize=False), run_on_reference],
    ids=["optimized", "plain", "reference"],
)
def run(request):
    return request.param


# Each adds 1 to 4096, which neither type can hold, and after some detour takes 4096 away again.
KEPT = {
    "directly": "t = Identity(s)",
    "moved": "a = Transpose(s) b = Flatten(a) c = Gather(b, zero) t = Squeeze(c, zero)",
    "selected": "k = Greater(s, x) t = Where(k, s, x)",
    "joined": "a = Concat<axis=0>(x, s) t, i = TopK(a, count)",
    "same_cast": "t = Cast<to=half>(s)",
    "same_cast_like": "t = CastLike(s, x)",
    "folded": "a = Add(large, one) b = Unsqueeze(a, zero) c = Abs(b) t = Squeeze(c, zero)",
    "scattered": 't = ScatterElements<reduction="add">(x, zero, one)',
    "dequantized": "q = QuantizeLinear(s, scale, origin) t = DequantizeLinear(q, scale, origin)",
}
ROUNDED = {
    "cast": "f = Cast<to=1>(s) t = Cast<to=half>(f)",
    "cast_like": "f = Cast<to=1>(s) t = CastLike(f, s)",
    "folded_cast": "a = Add(large, one) f = Cast<to=1>(a) t = Cast<to=half>(f)",
    "sequence": "q = SequenceConstruct(s) t = ConcatFromSequence<axis=0>(q)",
    "bits": "b = BitCast<to=4>(s) t = BitCast<to=half>(b)",
    "branch": """k = Greater(s, x) t = If(k) <
        then_branch = a () => (half[1] p) { p = Abs(s) },
        else_branch = b () => (half[1] n) { n = Neg(s) }>""",
}


@pytest.mark.parametrize(
    ("half", "detour"),
    [
        (half, detour)
        for half in HALVES
        for detour in (*KEPT, *ROUNDED)
        if (half, detour) != ("bfloat16", "sequence")  # ONNX has no such sequences.
    ],
)
def test_where_a_value_is_rounded(run, half, detour):
    nodes = (KEPT | ROUNDED)[detour]
    graph = f"g (half[1] x) => (half[1] y) {{ s = Add(x, one) {nodes} y = Sub(t, x) }}"
    numbers = {"one": [1.0], "large": [4096.0], "zero": [0], "count": [1]}
    model = typed_model(graph, half, 26, **numbers, scale=1.0, origin=np.int16(0))
    (y,) = run(model, {"x": np.array([4096], numpy_type(half))})
    assert_same(y, np.array([detour in KEPT], numpy_type(half)), 0)


def test_overflow_shows_only_in_outputs_and_to_is_inf(run):
    graph = """g (half[1] x) => (half[1] s, half[1] y, float[1] f, int64[1] i, bool[1] lost) {
        s = Mul(x, x) y = Sqrt(s) f = Cast<to=1>(s) i = Cast<to=7>(s) lost = IsInf(s) }"""
    outputs = run(typed_model(graph, "float16"), {"x": np.float16([400])})
    assert [output.item() for output in outputs] == [np.inf, 400, 160000, 160000, True]


def test_bodies_and_functions_keep_float32_within(run):
    graph = """g (half[1] x) => (half[1] y) {
        s = local.Square(x)
        r = Sqrt(s)
        y = Loop(count, "", r) <body = b (int64 i, bool go, half[1] v) => (bool on, half[1] w) {
            on = Identity(go) t = Mul(v, v) w = Div(t, x) }>
    }"""
    model = typed_model(graph, "float16", count=2)
    function = '<domain: "local", opset_import: ["": 22]> Square (a) => (b) { b = Mul(a, a) }'
    model.functions.append(onnx.parser.parse_function(function))
    model.opset_import.add(domain="local", version=1)
    assert_same(run(model, {"x": np.float16([400])}), [np.float16([400])], 0)


def test_a_range_has_the_length_that_was_inferred(run):
    graph = """g (half[1] x) => (half[?] y) {
        end = Add(start, length) r = Range(start, end, step) y = Sub(r, x) }"""
    model = typed_model(graph, "float16", 27, start=4096.0, length=9.0, step=4.0)
    assert_same(run(model, {"x": np.float16([4096])}), [np.float16([0, 4])], 0)


LAYER_NORM = """
    mean = ReduceMean<axes=[-1]>(x) centred = Sub(x, mean) squares = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(squares) padded = Add(variance, epsilon)
    deviation = Sqrt(padded) normal = Div(centred, deviation) y = Mul(normal, gain)"""
ATTENTION = """
    key = Transpose<perm=[0,1,3,2]>(x) products = MatMul(x, key) root = Sqrt(depth)
    scores = Div(products, root) masked = Add(scores, mask) soft = Softmax<axis=-1>(masked)
    weights = Cast<to=half>(soft) y = MatMul(weights, x)"""
FUSIONS = {
    "layer_norm": LAYER_NORM,
    "attention": ATTENTION,
    "gelu": """p = MatMul(x, matrix) b = Add(p, gain) root = Sqrt(two) d = Div(b, root) e = Erf(d)
        f = Add(e, one) m = Mul(b, f) y = Mul(m, a_half)""",
    "tanh_gelu": """c = Pow(x, three) d = Mul(c, cubic) e = Add(x, d) f = Mul(e, slope) t = Tanh(f)
        u = Add(t, one) h = Mul(x, a_half) y = Mul(h, u)""",
    "swish": "s = Sigmoid(x) y = Mul(x, s)",
    "convolutions": """p = Pad(x, pads) c = Conv(p, filters) n = BatchNormalization(c, v, v, v, v)
        r = Relu(n) d = Conv<pads=[1,1,1,1]>(r, filters) a = Add(d, r) y = HardSwish(a)""",
    "quantized": """q = QuantizeLinear(x, step, origin) a = DequantizeLinear(q, step, origin)
        b = DequantizeLinear(codes, step, origin) p = MatMul(a, b)
        r = QuantizeLinear(p, a_half, origin) y = DequantizeLinear(r, a_half, origin)""",
}


def fusion_model(name, half, values_of):
    """With the constants that the type `values_of` can hold, unless a pattern fixes them."""
    exact = {"two": 2.0, "one": 1.0, "three": 3.0, "a_half": 0.5, "depth": 8.0, "step": 1 / 32}
    exact |= {"cubic": 0.044715, "slope": np.sqrt(2 / np.pi), "pads": [0, 0, 1, 1] * 2}
    exact |= {"origin": np.int8(0), "codes": (normal(8, 8) * 30).astype(np.int8)}
    weights = {"gain": normal(8), "matrix": normal(8, 8), "filters": normal(4, 4, 3, 3) / 6}
    weights |= {"epsilon": 1e-5, "v": 1 + normal(4) ** 2, "mask": np.triu(np.full((8, 8), -65504))}
    weights = {
        key: np.asarray(each, np.float32).astype(numpy_type(values_of)).astype(np.float32)
        for key, each in weights.items()
    }
    graph = f"g (half[1,4,8,8] x) => (half[1,4,8,8] y) {{ {FUSIONS[name]} }}"
    return typed_model(graph, half, 17 if name == "layer_norm" else 22, **exact, **weights)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", FUSIONS)
def test_fusions_are_those_of_float32(name, half):
    x = normal(1, 4, 8, 8).astype(numpy_type(half))
    x[0, 0, 0, 3] = 400  # Its square overflows float16.
    (wide,), twin_steps = profiled(fusion_model(name, "float", half), {"x": x.astype(np.float32)})
    (y,), steps = profiled(fusion_model(name, half, half), {"x": x})

    kernels = [step["kernel"] for step in steps]
    assert kernels.count("Cast") == 2
    assert [each for each in kernels if each != "Cast"] == [step["kernel"] for step in twin_steps]
    assert len(twin_steps) < FUSIONS[name].count(" = ")
    assert_same(y, wide.astype(y.dtype), 2**-7 if half == "bfloat16" else 2**-10)


@pytest.mark.parametrize("name", ["layer_norm", "attention"])
def test_overflows_on_the_way_do_no_harm(run, name):
    """The first row of the mask hides every key, and its scores are far below zero."""
    x = normal(1, 4, 8, 8, dtype=np.float16)
    x[0, 0, 0, 3], x[0, 0, 1:, 3] = 400, -1
    model = fusion_model(name, "float16", "float16")
    assert_same(run(model, {"x": x}), run_onnxruntime(model, {"x": x}), 4e-3)


def converted_sizes(steps):
    shapes = (step["input_type_shape"][0] for step in steps if step["kernel"] == "Cast")
    return sorted(np.prod(*shape.values()) for shape in shapes)


def test_a_cache_is_extended_in_halves():
    graph = """g (half[500,8] past, half[1,8] x) => (half[501,8] present, half[1,8] y) {
        new = Exp(x) present = Concat<axis=0>(past, new)
        row = Gather(present, last) y = Neg(row) }"""
    feeds = {"past": normal(500, 8, dtype=np.float16), "x": normal(1, 8, dtype=np.float16)}
    model = typed_model(graph, "float16", last=[-1])
    outputs, steps = profiled(model, feeds)
    assert_same(outputs, run_onnxruntime(model, feeds), 1e-3)
    assert converted_sizes(steps) == [8] * 4


@pytest.mark.parametrize(
    "nodes",
    [
        "rows = Gather(table, ids) y = Exp(rows)",
        'y, n = com.microsoft.EmbedLayerNormalization(ids, "", table, table, "", gain, gain)',
    ],
    ids=["Gather", "EmbedLayerNormalization"],
)
def test_a_table_stays_in_halves(nodes):
    graph = f"g (int32[1,2] ids) => (half[1,2,8] y) {{ {nodes} }}"
    model = typed_model(graph, "float16", table=normal(500, 8), gain=normal(8))
    feeds = {"ids": np.int32([[7, 499]])}
    outputs, steps = profiled(model, feeds)
    assert_same(outputs, run_onnxruntime(model, feeds), 2e-3)
    tables = [step["input_type_shape"][0] for step in steps if step["kernel"] == "Gather"]
    assert tables[0] == {"float16": [500, 8]}
    assert set(converted_sizes(steps)) == {16}


def test_a_compiled_file_keeps_folded_digits(tmp_path):
    graph = "g (half[1] x) => (half[1] y) { sum = Add(large, small) y = Sub(sum, x) }"
    model = typed_model(graph, "float16", large=[4096.0], small=[0.5])
    epkit.compile(model.SerializeToString(), tmp_path / "model.epkit", providers=["cpu"])
    with epkit.InferenceSession(tmp_path / "model.epkit", providers=["cpu"]) as session:
        assert session.run(None, {"x": np.float16([4096])})[0].item() == 0.5
