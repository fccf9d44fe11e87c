"""MatMul, Gemm and the convolutions against oracles, with sizes aimed at the edges of tiles."""

import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_node,
    examples,
    node_model,
    normal,
    run_cpu,
    run_node,
    run_onnxruntime,
)
from hypothesis import given, strategies as st

import epkit

# Around the tile's 6 rows, the vector widths, the panel widths and the blocks of depth.
ROWS = st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 49, 290])
COLUMNS = st.sampled_from([0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 130])
DEPTHS = st.sampled_from([0, 1, 3, 4, 5, 16, 37, 384, 385, 800])
BATCHES = st.sampled_from(
    [((), ()), ((3,), ()), ((), (2,)), ((5,), (5,)), ((2, 1), (3,)), ((0,), ())]
)
WEIGHTS = st.sampled_from([(), (1,)])


@examples(150)
@given(ROWS, COLUMNS, DEPTHS, BATCHES, WEIGHTS)
def test_matmul(rows, columns, depth, batches, constant):
    a, b = normal(*batches[0], rows, depth), normal(*batches[1], depth, columns, seed=1)
    (y,) = run_node("MatMul", a, b, constant=constant)
    assert_same(y, (a.astype(float) @ b).astype(np.float32), 1e-4)


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(
    ("left", "right"), [((5,), (5,)), ((5,), (5, 3)), ((2, 3, 5), (5,)), ((5,), (2, 5, 3))]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int32, np.uint64])
def test_matmul_of_vectors_in_every_type(left, right, dtype, constant):
    a, b = (np.abs(normal(*shape) * 3).round().astype(dtype) for shape in (left, right))
    assert_same(run_node("MatMul", a, b, constant=constant), [a @ b])


@examples(80)
@given(ROWS, COLUMNS, DEPTHS, st.data())
def test_gemm(rows, columns, depth, data):
    trans_a, trans_b = data.draw(st.booleans()), data.draw(st.booleans())
    alpha, beta = (data.draw(st.sampled_from([1.0, 0.0, -0.5])) for _ in range(2))
    c_shape = data.draw(st.sampled_from([(), (columns,), (1, columns), (rows, 1), (rows, columns)]))
    a, b, c = normal(rows, depth), normal(depth, columns, seed=1), normal(*c_shape, seed=2)
    (y,) = run_node(
        "Gemm",
        *(a.T if trans_a else a, b.T if trans_b else b, c),
        constant=data.draw(st.sampled_from([(), (1,), (1, 2)])),
        alpha=alpha,
        beta=beta,
        transA=trans_a,
        transB=trans_b,
    )
    assert_same(y, (alpha * a.astype(float) @ b + beta * c).astype(np.float32), 1e-4)


@st.composite
def windows(draw):
    """Spatial sizes, a kernel, and attributes under which the kernel fits."""
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    kernel, dilations = per_axis(1, 4), per_axis(1, 2)
    attributes = {"strides": per_axis(1, 3)}
    if auto_pad := draw(st.sampled_from([None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"])):
        attributes["auto_pad"], dilations = auto_pad, [1] * rank
    else:
        attributes |= {"pads": per_axis(0, 2) + per_axis(0, 2), "dilations": dilations}
    extra = per_axis(1, 12 // rank + 2)
    sizes = [(k - 1) * d + more for k, d, more in zip(kernel, dilations, extra, strict=True)]
    return sizes, kernel, attributes


# (groups, inputs per group, outputs per group)
GROUPINGS = st.sampled_from(
    [(1, 1, 1), (1, 3, 17), (1, 50, 8), (2, 5, 3), (6, 2, 2), (4, 1, 2), (7, 1, 1), (75, 1, 1)]
)


@examples(150)
@given(windows(), GROUPINGS, st.integers(1, 2), st.booleans(), st.sampled_from([(), (1, 2)]))
def test_conv(window, grouping, batch, has_bias, constant):
    (sizes, kernel, attributes), (groups, inputs, outputs) = window, grouping
    x, weights = normal(batch, groups * inputs, *sizes), normal(groups * outputs, inputs, *kernel)
    bias = normal(groups * outputs) if has_bias else None
    check_node(
        "Conv", x, weights, bias, constant=constant, group=groups, tolerance=2e-4, **attributes
    )


@examples(40)
@given(
    st.sampled_from([(16, 16), (17, 35), (64, 24), (40, 130), (390, 170), (390, 17)]),
    st.tuples(st.integers(3, 30), st.integers(3, 30)),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
    st.integers(1, 2),
)
def test_winograd_conv(channels, sizes, pads, batch):
    inputs, outputs = channels
    x, weights = normal(batch, inputs, *sizes), normal(outputs, inputs, 3, 3) / (3 * inputs**0.5)
    check_node("Conv", x, weights, normal(outputs), constant=(1, 2), pads=pads, tolerance=5e-5)


@examples(25)
@given(
    st.sampled_from([(1, 16), (1, 70), (2, 17)]),
    st.integers(1, 7),
    st.integers(1, 9),
    st.integers(1, 2),
)
def test_long_one_dimensional_conv(grouping, kernel, dilation, stride):
    groups, inputs = grouping
    x, weights = normal(2, groups * inputs, 1500), normal(groups * 9, inputs, kernel)
    window = {"dilations": [dilation], "strides": [stride], "pads": [kernel, 1], "group": groups}
    check_node("Conv", x, weights, constant=(1,), tolerance=2e-4, **window)


@examples(80)
@given(windows(), GROUPINGS, st.integers(1, 2), st.sampled_from([(), (1, 2)]))
def test_conv_transpose(window, grouping, batch, constant):
    (sizes, kernel, attributes), (groups, inputs, outputs) = window, grouping
    if "auto_pad" in attributes:  # onnxruntime does not stretch a kernel shorter than the stride.
        attributes["strides"] = list(map(min, attributes["strides"], kernel))
    else:
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    x = normal(batch, groups * inputs, *(size + 4 for size in sizes))
    weights, bias = normal(groups * inputs, outputs, *kernel), normal(groups * outputs)
    attributes |= {"constant": constant, "group": groups}
    check_node("ConvTranspose", x, weights, bias, tolerance=2e-4, **attributes)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float16, 1e-2)])
def test_convolution_in_other_types(op, dtype, tolerance):
    arrays = [normal(2, 4, 6, 5), normal(4, 2, 3, 2), normal(4)]
    attributes = {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 1], "constant": (1,)}
    (expected,) = run_onnxruntime(*node_model(op, *arrays, **attributes))
    actual = run_node(op, *(array.astype(dtype) for array in arrays), **attributes)
    assert_same(actual, [expected.astype(dtype)], tolerance)


@pytest.mark.parametrize(
    ("op", "x", "weights", "attributes"),
    [
        ("Gemm", (7, 300), (300, 24), {}),
        ("Conv", (1, 24, 9, 9), (24, 24, 3, 5), {}),
        ("Conv", (1, 24, 20, 20), (24, 1, 15, 15), {"group": 24}),
        ("ConvTranspose", (1, 1, 20, 20), (1, 24, 15, 15), {}),
    ],
)
def test_a_large_bias_does_not_swallow_small_products(op, x, weights, attributes):
    # Each product is less than half of the last place of 1, but their sum is many such places.
    operands = np.full(x, 2.0**-26, np.float32), np.ones(weights, np.float32)
    (sums,) = run_node(op, *operands, constant=[1], **attributes)
    (actual,) = run_node(op, *operands, np.ones(24, np.float32), constant=[1, 2], **attributes)
    assert actual.max() > 1
    np.testing.assert_array_equal(actual, sums + 1)


def test_conv_over_no_channels_is_its_bias():
    (y,) = run_node("Conv", normal(1, 0, 4, 4), normal(2, 0, 3, 3), np.float32([1, 2]))
    assert_same(y, np.float32([1, 2]).repeat(4).reshape(1, 2, 2, 2))


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "cause"),
    [
        ("MatMul", [(2, 3), (4, 5)], {}, "cannot multiply"),
        ("MatMul", [(2, 2, 3), (3, 3, 5)], {}, "do not broadcast"),
        ("Conv", [(1, 3, 5, 5), (2, 4, 3, 3)], {}, "has 3 channels"),
        ("Conv", [(1, 3, 2, 5), (2, 3, 3, 3)], {}, "does not fit"),
        ("Conv", [(1, 3, 5, 5), (2, 3, 3, 3), (3,)], {}, "bias has the shape"),
        ("Conv", [(1, 3, 5, 5), (2, 3, 3, 3)], {"strides": [0, 1]}, "strides"),
        ("Conv", [(1, 3, 5, 5), (2, 1, 3, 3)], {"group": 3}, "3 groups"),
        ("ConvTranspose", [(1, 3, 2, 2), (3, 1, 2, 2)], {"pads": [9] * 4}, "pads are larger"),
    ],
)
def test_bad_operands_name_the_cause(op, shapes, attributes, cause):
    model, feeds = node_model(op, *(normal(*shape) for shape in shapes), **attributes)
    with pytest.raises(epkit.Error, match=cause):
        run_cpu(model, feeds)


@pytest.mark.parametrize("columns", [80, 200, 1000])
def test_the_number_of_threads_changes_no_bit_of_one_row(columns):
    model, feeds = node_model("MatMul", normal(1, 700), normal(700, columns), constant=[1])
    np.testing.assert_equal(run_cpu(model, feeds, threads=1), run_cpu(model, feeds, threads=2))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("rows", "columns"), [(64, 531), (331, 531), (1100, 531), (331, 250)])
def test_large_weights_are_divided_among_threads_with_any_number_of_rows(rows, columns, threads):
    x, weights = normal(rows, 800), normal(800, columns)
    (y,) = run_cpu(*node_model("MatMul", x, weights, constant=[1]), threads=threads)
    np.testing.assert_allclose(y, x.astype("f8") @ weights, atol=1e-3)
