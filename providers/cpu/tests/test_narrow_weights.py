"""Weights that float16 or bfloat16 holds exactly are stored so, and the results stay the same."""

import ml_dtypes
import numpy as np
import pytest
from bfloat16_testing import compiled_size, model_of
from cpu_testing import assert_same, node_model, normal, run_cpu, run_node

HALVES = [np.float16, ml_dtypes.bfloat16]


def weights_of(dtype, *shape):
    return (normal(*shape) / 20).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 7, 300])
@pytest.mark.parametrize(("depth", "columns"), [(64, 1024), (385, 171), (70_000, 1)])
def test_a_product_is_that_of_the_floats(depth, columns, rows, dtype):
    x, w = normal(rows, depth), weights_of(dtype, depth, columns)
    (y,) = run_node("MatMul", x, w, constant=[1])
    assert_same(y, (x.astype(float) @ w).astype(np.float32), 1e-4)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("odd_one", [1 + 2**-23, 1e-30, 70_000.5, np.inf, -0.0, 2**-24])
def test_no_weight_is_rounded(odd_one, dtype):
    w = weights_of(dtype, 256, 300)
    w[-1, -1] = odd_one
    last_row = np.float32([[0] * 255 + [1]])
    np.testing.assert_array_equal(run_node("MatMul", last_row, w, constant=[1])[0], w[-1:])


@pytest.mark.parametrize("dtype", HALVES)
def test_they_take_half_the_room(dtype, tmp_path):
    def size_with(w):
        model, _ = node_model("MatMul", normal(1, 256), w, constant=[1])
        return compiled_size(model, "cpu", tmp_path / "model.epk")

    wide, narrow = normal(256, 512), weights_of(dtype, 256, 512)
    assert size_with(wide) - size_with(narrow) == pytest.approx(wide.nbytes / 2, rel=0.01)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_scale_after_the_product_does_not_widen_them(dtype, tmp_path):
    w, scale = weights_of(dtype, 400, 203), normal(203)
    model = model_of(["p = MatMul (x, w)", "y = Mul (p, s)"], {"x": normal(1, 400)}, w=w, s=scale)
    assert compiled_size(model, "cpu", tmp_path / "model.epk") < 0.6 * w.nbytes
    for x in (normal(rows, 400) for rows in (1, 6, 50)):
        assert_same(run_cpu(model, {"x": x}), [np.float32(x.astype(float) @ w * scale)], 1e-4)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_tied_embedding_of_halves_is_held_once(dtype, tmp_path):
    table, ids = (normal(1000, 96) / 20).astype(dtype), {"x": np.int64([3, 999, -1000])}
    nodes = ["rows = Gather (table, x)", "t = Transpose (table)", "y = MatMul (rows, t)"]
    model = model_of(nodes, ids, table=table)
    assert compiled_size(model, "cpu", tmp_path / "model.epk") < 1.1 * table.nbytes
    wide = table.astype(float)
    assert_same(run_cpu(model, ids), [(wide[ids["x"]] @ wide.T).astype(dtype)], 2e-3)
