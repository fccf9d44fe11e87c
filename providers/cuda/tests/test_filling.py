"""Each tile is reached, and small problems are cut up to fill the GPU, whichever GPU this is."""

import numpy as np
import pytest
from cpu_testing import assert_same, graph_model, node_model, normal, run_cpu, run_reference
from cuda_testing import FLOATS, check_node, cuda_session, low_bit_weights, run_cuda
from onnx.helper import make_node

H100 = 132
ARITHMETICS = [*((dtype, False) for dtype in FLOATS), (np.float32, True)]
arithmetics = pytest.mark.parametrize(("dtype", "use_tf32"), ARITHMETICS)
tiled_kernels = pytest.mark.parametrize("kernel", ["gemm", "gemm_low_bit", "convolution"])


def product(kernel, rows, columns, depth, dtype):
    """A node with a bias, for `check_node`. A convolution has 3 taps, which share the depth."""
    bias = normal(columns, dtype=dtype)
    weights = (normal(columns, depth) / np.sqrt(depth)).astype(dtype)
    if kernel == "convolution":
        image, filters = normal(1, depth // 3, rows, dtype=dtype), weights.reshape(columns, -1, 3)
        return ("Conv", image, filters, bias), {"pads": [1, 1], "constant": [1, 2]}
    x = normal(rows, depth, dtype=dtype)
    if kernel == "gemm":
        return ("Gemm", x, weights, bias), {"transB": 1, "constant": [1, 2]}
    operands, attributes = low_bit_weights(depth, columns, dtype=dtype, zero_points=True)
    inputs = ("com.microsoft.MatMulNBits", x, *operands, None, bias)
    return inputs, {"constant": [1, 2, 3, 5], **attributes}


def blocks_of(inputs, attributes, *, tolerance=None, **options):
    """Checks a node's result, and gives the blocks that each of its kernels launched."""
    blocks = {}
    check_node(*inputs, **attributes, tolerance=tolerance, options={"blocks": blocks, **options})
    return blocks


@arithmetics
@tiled_kernels
@pytest.mark.parametrize(("multiprocessors", "tiles"), [(2, 2), (3, 6)], ids=["large", "small"])
def test_every_tile(plan_for, multiprocessors, tiles, kernel, dtype, use_tf32):
    plan_for(multiprocessors)
    node = product(kernel, 130, 72, 48, dtype)
    assert blocks_of(*node, use_tf32=use_tf32, tolerance=use_tf32 and 4e-3)[kernel] == tiles


@arithmetics
@tiled_kernels
@pytest.mark.parametrize("columns", [16, 5])
def test_a_deep_product_with_few_tiles_is_sliced(plan_for, columns, kernel, dtype, use_tf32):
    plan_for(4)
    node = product(kernel, 10, columns, 552, dtype)  # Neither its steps nor its slices are even.
    blocks = blocks_of(*node, use_tf32=use_tf32, tolerance=use_tf32 and 4e-3)
    assert (blocks[kernel], blocks["add_slices"]) == (4, 1)


def test_a_slice_of_a_convolution_can_start_at_any_tap(plan_for):
    plan_for(H100)
    inputs = ("Conv", normal(1, 72, 5, 4), normal(8, 72, 3, 3) / 25)
    assert blocks_of(inputs, {"pads": [1] * 4})["convolution"] == 8


def test_each_batch_has_its_own_slices(plan_for):
    plan_for(H100)
    assert blocks_of(("MatMul", normal(3, 9, 130), normal(3, 130, 7) / 11), {})["gemm"] == 6


@pytest.mark.parametrize(("multiprocessors", "depth"), [(1, 600), (H100, 100)])
def test_no_slices_if_the_gpu_is_full_or_the_product_shallow(plan_for, multiprocessors, depth):
    plan_for(multiprocessors)
    assert blocks_of(*product("gemm", 10, 8, depth, np.float32)) == {"gemm": 1}


def test_slices_keep_the_epilogue(plan_for):
    plan_for(H100)
    nodes = [
        make_node("Gemm", ["x", "w", "b"], ["product"], alpha=0.1),
        make_node("Add", ["product", "r"], ["sum"]),
        make_node("Relu", ["sum"], ["y"]),
    ]
    feeds = {"x": normal(9, 256), "r": normal(9, 8)}
    model = graph_model(nodes, feeds, {"w": normal(256, 8), "b": normal(8)})
    outputs, kernels = run_cuda(model, feeds)
    assert_same(outputs, run_cpu(model, feeds))
    assert kernels == {"gemm": 1, "add_slices": 1}


def heads(queries, keys, dtype, batch=1):
    query = normal(batch, 2, queries, 24, dtype=dtype)
    return query, *(normal(batch, 1, keys, 24, dtype=dtype, seed=seed) for seed in (1, 2))


@pytest.mark.parametrize(
    "inputs",
    [
        ("MatMul", normal(9, 600), normal(600, 8)),
        ("Attention", *heads(1, 1030, np.float32)),
    ],
    ids=["product", "attention"],
)
def test_the_order_of_blocks_changes_no_bit(plan_for, stand_in, inputs):
    plan_for(H100)
    model, feeds = node_model(*inputs, opset=25)
    with cuda_session(model) as session:
        first = session.run(None, feeds)
        stand_in.run_backwards()
        np.testing.assert_equal(session.run(None, feeds), first)


def attention_blocks(*inputs, **attributes):
    options = {"oracle": run_reference, "opset": 25, **attributes}
    blocks = blocks_of(("Attention", *inputs), options)
    return blocks.get("attention_scalar") or blocks["attention_tensor"], "attention_merge" in blocks


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("queries", "keys", "slices"), [(1, 511, 1), (1, 1027, 4), (3, 513, 2)])
def test_attention_is_sliced_over_many_keys(plan_for, queries, keys, slices, dtype):
    plan_for(H100)
    assert attention_blocks(*heads(queries, keys, dtype)) == (2 * slices, slices > 1)


@pytest.mark.parametrize(("queries", "dtype"), [(1, np.float32), (2, np.float16)])
def test_slices_that_see_nothing(plan_for, queries, dtype):
    plan_for(H100)
    operands = heads(queries, 520, dtype, batch=3)
    lengths = np.array([1, 300, 0])
    assert attention_blocks(*operands, None, None, None, lengths, is_causal=1) == (12, True)
    visible = np.ones((3, 1, queries, 520), bool)
    visible[0, ..., :400] = visible[1] = False
    assert attention_blocks(*operands, visible) == (12, True)


def projections(kind, readers, *, columns=(16, 8, 8), rows=3):
    """Products of one input, the first two with biases, each read by an operator of its own."""
    nodes, constants = [], {"shape": np.array([rows, -1, 4])}
    for index, (reader, count) in enumerate(zip(readers, columns, strict=True)):
        operands, attributes = [normal(32, count, seed=index)], {}
        if kind == "MatMulNBits":
            operands, attributes = low_bit_weights(32, count, zero_points=True, seed=index)
            attributes["domain"] = "com.microsoft"
        own = {f"w{index}{at}": each for at, each in enumerate(operands)}
        constants |= {**own, f"b{index}": normal(count, seed=index)}
        nodes.append(make_node(kind, ["x", *own], [result := f"p{index}"], **attributes))
        if index < 2:
            nodes.append(make_node("Add", [f"b{index}", result], [result := f"s{index}"]))
        inputs = [result, "shape"] if reader == "Reshape" else [result]
        nodes.append(make_node(reader, inputs, [f"y{index}"]))
    feeds = {"x": normal(rows, 32)}
    return graph_model(
        nodes, feeds, constants, outputs=[f"y{at}" for at in range(len(columns))]
    ), feeds


def count_products(model, feeds, **options):
    outputs, kernels = run_cuda(model, feeds, **options)
    assert_same(outputs, run_cpu(model, feeds), 2e-5)
    return sum(count for name, count in kernels.items() if name.startswith("gem"))


@pytest.mark.parametrize("rows", [3, 10])
@pytest.mark.parametrize("kind", ["MatMul", "MatMulNBits"])
def test_products_of_one_input_are_joined(kind, rows):
    model, feeds = projections(kind, ["Reshape", "Sigmoid", "Reshape"], rows=rows)
    assert count_products(model, feeds) == 1
    assert count_products(model, feeds, optimize=False) == 3


def test_a_product_that_would_lose_by_it_is_not_joined():
    assert count_products(*projections("MatMul", ["Reshape", "Relu", "Reshape"])) == 2
    assert count_products(*projections("MatMul", ["Reshape"] * 3, columns=(4, 8, 8))) == 2
    assert count_products(*projections("MatMul", ["Reshape"] * 6, columns=[8] * 6)) == 2
