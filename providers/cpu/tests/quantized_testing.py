"""Random quantized tensors, and exact arithmetic on them."""

import numpy as np
from hypothesis import strategies as st

byte_types = st.sampled_from([np.uint8, np.int8])


def codes(*shape, dtype=np.uint8, seed=0, spread=None):
    """Over the whole range; or, with `spread`, normal around its middle, as trained weights are."""
    rng = np.random.default_rng([seed, *shape])
    limits = np.iinfo(dtype)
    if spread is None:
        return np.asarray(rng.integers(limits.min, limits.max, shape, endpoint=True), dtype)
    values = rng.normal((limits.min + limits.max + 1) / 2, spread, shape)
    return np.asarray(values.round().clip(limits.min, limits.max), dtype)


def scales(*shape, seed=0, around=0.02):
    values = np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, shape) * around
    return np.asarray(values, np.float32)


def middle(dtype):
    return np.array(128 if dtype == np.uint8 else 0, dtype)


def assert_nearly_same_codes(actual, expected, share=0.01):
    """Rounding may differ where a value is all but a tie."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    differences = np.abs(actual.astype(int) - expected.astype(int))
    assert differences.max(initial=0) <= 1
    assert np.count_nonzero(differences) <= 1 + share * actual.size
