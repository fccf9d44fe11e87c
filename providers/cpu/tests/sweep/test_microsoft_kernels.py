"""The kernels that only com.microsoft's operators use."""

import numpy as np
from sweep_testing import sweeps

ELEMENTS = 1 << 20
PRODUCTS = 1 << 25


@sweeps(PRODUCTS)
def test_codebook_product(trial, rows, depth, columns):
    count = depth * columns
    trial.check(
        f"y = com.microsoft.MatMulBnb4 <K = {depth}, N = {columns}, block_size = 64,"
        f"quant_type = {trial.pick(0, 1)}> (a, b, largest)",
        {"a": trial.floats(rows, depth)},
        {"b": trial.codes(-(-count // 2)), "largest": trial.floats(-(-count // 64))},
    )


@sweeps(ELEMENTS)
def test_product_with_uneven_groups(trial, depth, columns):
    blocks = -(-depth // 32)
    trial.check(
        f"y = com.microsoft.MatMulNBits <K = {depth}, N = {columns}, block_size = 32>"
        '(a, b, steps, "", groups)',
        {"a": trial.floats(3, depth)},
        {"b": trial.codes(columns, blocks, 16), "steps": trial.floats(columns, blocks)},
        groups=trial.integers(blocks, depth, dtype=np.int32),
    )
