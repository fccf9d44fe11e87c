"""The rewrites that matter to language models: merged products and tied embeddings."""

import ml_dtypes
import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_rewrite,
    graph_model,
    normal,
    run_cpu,
    run_onnxruntime,
)
from onnx.helper import make_node
from quantized_testing import codes

import epkit

DEPTH, BLOCK = 96, 32


def low_bit(name, columns, *, bits=4, zeros=False, bias=False, level=0, scales=np.float32):
    """A MatMulNBits that writes `name`, and its constants."""
    blocks, seed = DEPTH // BLOCK, sum(name.encode())
    random = np.random.default_rng(seed)
    constants = {
        f"{name}_w": random.integers(
            256, size=(columns, blocks, BLOCK * bits // 8), dtype=np.uint8
        ),
        f"{name}_s": normal(columns, blocks, dtype=scales, seed=seed).astype(np.float32) / 2**bits,
    }
    if zeros:
        constants[f"{name}_z"] = codes(columns, -(-blocks * bits // 8))
    if bias:
        constants[f"{name}_b"] = normal(columns, seed=seed)
    inputs = ["x", *(f"{name}_{part}" for part in "wszgb")]
    node = make_node(
        "MatMulNBits",
        [each if each in ("x", *constants) else "" for each in inputs],
        [name],
        domain="com.microsoft",
        K=DEPTH,
        N=columns,
        bits=bits,
        block_size=BLOCK,
        accuracy_level=level,
    )
    return node, constants


def kernels_of(products, nodes, outputs, rows=5):
    """The input is whole, with 127 in each block, so that rounding it to int8 loses nothing."""
    x = np.round(normal(1, rows, DEPTH) * 20)
    x[..., ::BLOCK] = 127
    feeds = {"x": x / 128}
    constants = {name: array for _, each in products for name, array in each.items()}
    model = graph_model([node for node, _ in products] + nodes, feeds, constants, outputs=outputs)
    run_cpu(model, feeds)
    return check_rewrite(model, feeds)


SWIGLU = [
    make_node("Sigmoid", ["gate"], ["sigmoid"]),
    make_node("Mul", ["gate", "sigmoid"], ["swish"]),
    make_node("Mul", ["up", "swish"], ["y"]),
]
FORMS = [
    {},
    {"level": 4},
    {"scales": np.float16},
    {"level": 4, "scales": np.float16},
    {"level": 4, "scales": ml_dtypes.bfloat16},
    {"level": 4, "zeros": True, "bias": True},
    {"level": 4, "bits": 8, "zeros": True},
    {"bits": 2, "bias": True},
]


@pytest.mark.parametrize("rows", [1, 4, 9, 200])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_gate_and_its_up_projection_are_one_step(form, rows):
    products = [low_bit(name, 150, **form) for name in ("gate", "up")]
    assert kernels_of(products, SWIGLU, ["y"], rows) == ["GatedLowBitMatMul"]


@pytest.mark.parametrize("rows", [0, 1, 4, 9, 200])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_queries_keys_and_values_are_one_step(form, rows):
    products = [low_bit(name, size, **form) for name, size in {"q": 150, "k": 1, "v": 64}.items()]
    assert kernels_of(products, [], ["q", "k", "v"], rows) == ["MergedLowBitMatMul"]


@pytest.mark.parametrize(
    ("up", "outputs"),
    [
        (low_bit("up", 150), ["y", "up"]),
        (low_bit("up", 150), ["y", "swish"]),
        (low_bit("up", 1), ["y"]),
        (low_bit("up", 150, bits=8), ["y"]),
        (low_bit("up", 150, level=4), ["y"]),
    ],
    ids=["up is read", "the gate is read", "broadcast", "other bits", "other accuracy"],
)
def test_what_only_looks_like_a_gate_is_not_fused(up, outputs):
    assert "GatedLowBitMatMul" not in kernels_of([low_bit("gate", 150), up], SWIGLU, outputs)


VOCABULARY = 1003
TOKENS = {"ids": np.int64([[0, 17, VOCABULARY - 1], [-1, 500, 17]])}
TABLE = normal(VOCABULARY, 400)


def float_model(head, constants):
    nodes = [make_node("Gather", ["table", "ids"], ["x"]), *head]
    return graph_model(nodes, TOKENS, {"table": TABLE, **constants}, outputs=["x", "y"])


def compiled_size(model, tmp_path):
    epkit.compile(model, tmp_path / "model.epk", providers=["cpu"])
    return (tmp_path / "model.epk").stat().st_size


TIED_HEADS = {
    "transposed": (
        [make_node("Transpose", ["table"], ["w"]), make_node("MatMul", ["x", "w"], ["y"])],
        {},
    ),
    "copied": ([make_node("MatMul", ["x", "w"], ["y"])], {"w": TABLE.T}),
}


@pytest.mark.parametrize("head", TIED_HEADS.values(), ids=TIED_HEADS)
def test_a_tied_table_of_floats_is_read_from_the_packed_weights(head):
    model = float_model(*head)
    assert check_rewrite(model, TOKENS, tolerance=1e-3) == ["GatherColumns", "MatMul"]
    np.testing.assert_array_equal(run_cpu(model, TOKENS)[0], TABLE[TOKENS["ids"]])
    with pytest.raises(epkit.errors.InvalidInput, match=str(VOCABULARY)):
        run_cpu(model, {"ids": np.int64([[VOCABULARY]])})


def test_a_table_that_differs_in_one_element_is_not_tied():
    weights = TABLE.T.copy()
    weights[-1, -1] += 1
    model = float_model([make_node("MatMul", ["x", "w"], ["y"])], {"w": weights})
    assert check_rewrite(model, TOKENS, tolerance=1e-3) == ["Gather", "MatMul"]


def test_a_tied_table_is_stored_once(tmp_path):
    """A compiled file holds the model too, so it is compared with that of an untied twin."""
    head = [make_node("MatMul", ["x", "w"], ["y"])]
    tied, untied = (
        compiled_size(float_model(head, {"w": weights}), tmp_path)
        for weights in (TABLE.T, -TABLE.T)
    )
    assert untied - tied == pytest.approx(TABLE.nbytes, rel=0.01)


@pytest.mark.parametrize("same_scales", [True, False])
@pytest.mark.parametrize(
    "form", [{"scales": np.float16}, {"zeros": True}, {"bits": 8, "zeros": True}], ids=str
)
def test_a_tied_table_in_low_bits(form, same_scales):
    product, constants = low_bit("y", VOCABULARY, **form)
    constants["table"] = constants["y_w"].reshape(VOCABULARY, -1)
    constants["scales"] = constants["y_s"] * np.float32(1 if same_scales else 2)
    gather = make_node(
        "GatherBlockQuantized",
        ["table", "ids", "scales", *(["y_z"] if "y_z" in constants else [])],
        ["x"],
        domain="com.microsoft",
        bits=form.get("bits", 4),
        block_size=BLOCK,
    )
    model = graph_model([gather, product], TOKENS, constants, outputs=["x", "y"])
    lookup = "GatherLowBitColumns" if same_scales else "GatherBlockQuantized"
    assert check_rewrite(model, TOKENS) == [lookup, "LowBitMatMul"]
    assert_same(run_cpu(model, TOKENS), run_onnxruntime(model, TOKENS), 1e-4)
    outside, _ = run_cpu(model, {"ids": np.int64([[VOCABULARY, -VOCABULARY - 1]])})
    assert not outside.any()
