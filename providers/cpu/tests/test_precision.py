"""The option `precision`: which nodes it reduces, what the user is told, and what is stored."""

import logging

import numpy as np
import pytest
from bfloat16_testing import (
    BFLOAT16,
    bfloat16_session,
    compiled_size,
    model_of,
    rounded,
    use_method,
)
from cpu_testing import assert_restored, cpu_session, node_model, normal, text_model

import epkit
from epkit_cpu import _bfloat16, _native
from epkit_tools import cli

X = {"x": normal(5, 64)}
DENSE = model_of(["h = MatMul (x, w)", "y = Softmax (h)"], X, w=normal(64, 48))


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    with use_method(monkeypatch, "portable"):
        yield


@pytest.fixture
def processor(monkeypatch):
    """Pretends that the processor has bfloat16 instructions, fast ones, or none."""

    def pretend(has, fast=False):
        monkeypatch.delenv("EPKIT_CPU_BFLOAT16", raising=False)
        monkeypatch.setattr(_native, "has_bfloat16", lambda: has)
        monkeypatch.setattr(_native, "has_fast_bfloat16", lambda: fast)
        _bfloat16.support.cache_clear()

    return pretend


def reduced(session):
    return {node.name for node in session.placement.nodes if node.precision == "bfloat16"}


def relative_error(model, feeds):
    (y,), (exact,) = (
        opened(model).run(None, feeds)[:1] for opened in (bfloat16_session, cpu_session)
    )
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


def test_it_is_opt_in():
    for provider in ["cpu", ("cpu", {"precision": "float32"})]:
        session = epkit.InferenceSession(DENSE, providers=[provider])
        assert not reduced(session)
        assert not session.placement.caveats
    for name in ("cpu", "CPUExecutionProvider"):
        session = epkit.InferenceSession(DENSE, None, [name], [{"precision": "bfloat16"}])
        assert reduced(session) == {"h"}


def test_bad_values_are_named(monkeypatch):
    with pytest.raises(epkit.InvalidOption, match="one of 'float32', 'bfloat16', not 'float16'"):
        epkit.InferenceSession(DENSE, providers=[("cpu", {"precision": "float16"})])
    with use_method(monkeypatch, "amx"), pytest.raises(epkit.Error, match="BFLOAT16 is 'amx'"):
        bfloat16_session(DENSE)


def test_without_the_instructions_nothing_changes_and_that_is_said(processor, caplog):
    processor(has=False)
    source = DENSE.SerializeToString()
    for _ in ("compiled", "from the cache"):
        caplog.clear()
        with caplog.at_level(logging.WARNING), bfloat16_session(source) as session:
            assert not reduced(session)
            assert "arithmetic stay float32" in session.placement.caveats[0]
            assert "arithmetic stay float32" in caplog.text
            np.testing.assert_equal(session.run(None, X), cpu_session(DENSE).run(None, X))


def test_slow_instructions_leave_only_the_weights_reduced(processor):
    processor(has=True, fast=False)
    nodes = ["h = MatMul (x, w)", "t = Transpose (h)", "y = MatMul (h, t)"]
    session = bfloat16_session(model_of(nodes, X, w=normal(64, 48)))
    assert reduced(session) == {"h"}
    assert "arithmetic stays float32" in session.placement.caveats[0]


def test_explain_lists_the_reduced_nodes_and_the_caveat(tmp_path, capsys):
    (tmp_path / "dense.onnx").write_bytes(DENSE.SerializeToString())
    assert cli.main(["explain", str(tmp_path / "dense.onnx"), "-p", "cpu:precision=bfloat16"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["cpu", "bfloat16", "1", "MatMul"] in lines
    assert any(line[:1] == ["caveat:"] and "emulated," in line for line in lines)


@pytest.mark.parametrize(
    ("on_arm", "precision", "method"),
    [(True, None, "instructions"), (True, "float32", None), (False, None, None)],
)
def test_onnxruntimes_entry_counts_on_arm(on_arm, precision, method, processor, monkeypatch):
    processor(has=True, fast=True)
    monkeypatch.setattr(_bfloat16, "on_arm", lambda: on_arm)
    options = epkit.SessionOptions()
    options.add_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16", "1")
    settings = epkit.sdk.Settings(config={"mlas.enable_gemm_fastmath_arm64_bfloat16": "1"})
    assert _bfloat16.method_for(precision, settings) == method
    if method is None:
        providers = [("cpu", {"precision": precision})]
        assert not reduced(epkit.InferenceSession(DENSE, options, providers))


IMAGE = {"x": normal(1, 32, 8, 8)}
CODES = np.ones((64, 48), np.int8)


@pytest.mark.parametrize(
    ("nodes", "feeds", "constants"),
    [
        (["y = MatMul (x, w)"], {"x": normal(5, 8)}, {"w": normal(8, 48)}),
        (["y = MatMul (x, w)"], X, {"w": normal(64, 2)}),
        (["y = MatMul (x, w)"], {"x": X["x"].astype(float)}, {"w": normal(64, 48, dtype=float)}),
        (['y = Einsum <equation = "ij,k->ijk"> (x, w)'], X, {"w": normal(48)}),
        (["y = Conv <group = 32> (x, w)"], IMAGE, {"w": normal(32, 1, 7, 7)}),
        (["h = MatMul (x, w)", "e = Abs (h)", "y = Ceil (e)"], X, {"w": normal(64, 48)}),
        (["h = MatMul (x, w)", "y, s, z = DynamicQuantizeLinear (h)"], X, {"w": normal(64, 48)}),
        (["h = MatMul (w, w)", "y = Add (x, h)"], {"x": normal(64)}, {"w": normal(64, 64)}),
        (
            ["w = DequantizeLinear (codes, step)", "y = MatMul (x, w)"],
            X,
            {"codes": CODES, "step": np.float32(0.1)},
        ),
    ],
    ids=[
        "shallow",
        "narrow",
        "double",
        "outer",
        "depthwise",
        "ceil",
        "codes",
        "folded",
        "integers",
    ],
)
def test_what_would_lose_much_or_gain_little_stays_as_it_is(nodes, feeds, constants):
    model = model_of(nodes, feeds, **constants)
    assert not reduced(bfloat16_session(model))
    assert relative_error(model, feeds) == 0


def test_a_rounded_shape_does_not_keep_its_tensor_in_float32():
    nodes = ["h = MatMul (x, w)", "size = Shape (h)", "real = Cast <to = 1> (size)"]
    nodes += ["whole = Floor (real)", "most = ReduceMax (whole)", "y = Mul (h, most)"]
    assert reduced(bfloat16_session(model_of(nodes, X, w=normal(64, 48)))) == {"h"}


def test_only_the_layers_from_a_vocoders_first_upsampling_on_are_reduced():
    up = "ConvTranspose <strides = [2]>"
    nodes = ["frames = Conv (x, w)", f"a = {up} (frames, w)", "b = Conv (a, w)", f"y = {up} (b, w)"]
    model = model_of(nodes, {"x": normal(1, 32, 9)}, w=normal(32, 32, 3))
    assert reduced(bfloat16_session(model)) == {"a", "b", "y"}


def test_winograd_in_float32_is_kept_where_it_is_faster():
    model = model_of(["y = Conv (x, w)"], IMAGE, w=normal(32, 32, 3, 3))
    assert bool(reduced(bfloat16_session(model))) == _bfloat16.on_arm()
    assert reduced(bfloat16_session(model, optimize=False)) == {"y"}


def _reducible_models():
    rows, heads = normal(1, 40, 64), normal(1, 2, 40, 32)
    spelt = ["t = Transpose <perm = [0, 1, 3, 2]> (x)", "s = MatMul (x, t)", "d = Div (s, root)"]
    spelt += ["p = Softmax (d)", "y = MatMul (p, x)"]
    yield model_of(spelt, {"x": heads}, root=np.float32(16)), {"x": heads}
    block = ["a = Conv (x, up)", "b = Conv <group = 64> (a, each)", "y = Conv (b, down)"]
    image = {"x": normal(1, 32, 30, 20)}
    shapes = {"up": (64, 32, 1, 1), "each": (64, 1, 3, 3), "down": (16, 64, 1, 1)}
    yield model_of(block, image, **{name: normal(*s) for name, s in shapes.items()}), image
    yield node_model("com.microsoft.MultiHeadAttention", rows, rows, rows, num_heads=2)
    weights = normal(64, 192) / 8, normal(192)
    yield node_model("com.microsoft.Attention", rows, *weights, constant=[1, 2], num_heads=2)
    lengths = np.int32([39]), np.int32(40)
    yield node_model(
        "com.microsoft.GroupQueryAttention",
        *(rows, rows, rows, None, None, *lengths),
        outputs=3,
        num_heads=2,
        kv_num_heads=2,
    )
    experts = normal(3, 32, 64), None, normal(3, 64, 32)
    yield node_model("com.microsoft.MoE", rows[0], normal(40, 3), *experts, constant=[2, 4], k=2)
    for op, gates in [("LSTM", 4), ("GRU", 3), ("RNN", 1)]:
        w, r = normal(1, gates * 48, 64) / 8, normal(1, gates * 48, 48) / 14
        yield node_model(op, normal(9, 2, 64), w, r, constant=[1, 2], hidden_size=48)
    loop = """g (float[64, 64] x) => (float[64, 64] y) {
        count = Constant <value_int = 2> ()
        y = Loop (count, , x) <body = b (int64 i, bool go, float[64, 64] a) => (bool on, next) {
            on = Identity (go)
            next = MatMul (a, x) }> }"""
    yield text_model(loop), {"x": normal(64, 64)}


@pytest.mark.parametrize(("model", "feeds"), list(_reducible_models()))
def test_what_the_placement_calls_reduced_is(model, feeds):
    assert reduced(bfloat16_session(model))
    assert 1e-4 < relative_error(model, feeds) < 1e-2


@pytest.mark.parametrize("method", ["weights", "portable"])
@pytest.mark.parametrize("tied", [False, True])
def test_weights_and_embeddings_take_half_the_room(tied, method, monkeypatch, tmp_path):
    table, ids = normal(2051, 513), {"x": np.int64([0, 2050, 77])}
    nodes = ["rows = Gather (table, x)", "y = Gemm <transB = 1> (rows, w)"]
    model = model_of(nodes, ids, table=table, w=table if tied else -table)
    model.graph.output.add(name="rows")
    with use_method(monkeypatch, method):
        size = compiled_size(model, BFLOAT16, tmp_path / "model.epkit")
        assert size == pytest.approx(table.nbytes / (2 if tied else 1), rel=0.06)
        session = epkit.InferenceSession(tmp_path / "model.epkit")
        assert reduced(session) == {"rows", "y"}
        np.testing.assert_array_equal(session.run(["rows"], ids)[0], rounded(table[ids["x"]]))


def test_the_cache_tells_precisions_and_methods_apart(monkeypatch):
    source = DENSE.SerializeToString()
    results = {"float32": cpu_session(source).run(None, X)[0].tobytes()}
    for method in ("weights", "portable"):
        with use_method(monkeypatch, method):
            results[method] = bfloat16_session(source).run(None, X)[0].tobytes()
            restored = bfloat16_session(source)
            assert_restored(restored, source)
            assert restored.run(None, X)[0].tobytes() == results[method]
    assert len(set(results.values())) == 3


def test_a_compiled_file_opens_on_a_processor_without_bfloat16(processor, tmp_path):
    epkit.compile(DENSE, tmp_path / "dense.epkit", providers=[BFLOAT16])
    processor(has=False)
    with pytest.warns(epkit.CompileWarning, match="bfloat16"):
        session = epkit.InferenceSession(tmp_path / "dense.epkit")
    assert not reduced(session)
    assert session.placement.caveats
    np.testing.assert_equal(session.run(None, X), cpu_session(DENSE).run(None, X))
