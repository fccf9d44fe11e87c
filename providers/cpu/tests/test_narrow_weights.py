"""Weights that float16 or bfloat16 holds exactly are stored so, and the results stay the same."""

import ml_dtypes
import numpy as np
import pytest
from cpu_testing import assert_same, node_model, normal, run_node

import epkit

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
    def compiled_size(w):
        model, _ = node_model("MatMul", normal(1, 256), w, constant=[1])
        epkit.compile(model, tmp_path / "model.epk", providers=["cpu"])
        return (tmp_path / "model.epk").stat().st_size

    wide, narrow = normal(256, 512), weights_of(dtype, 256, 512)
    assert compiled_size(wide) - compiled_size(narrow) == pytest.approx(wide.nbytes / 2, rel=0.01)
