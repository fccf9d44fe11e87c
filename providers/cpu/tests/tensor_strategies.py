"""Hypothesis strategies for tensors and their axes."""

import numpy as np
from hypothesis import strategies as st

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
NUMBERS = [np.float32, np.float64, np.float16, *INTEGERS]
# One of each size, and strings: all that moving elements can tell apart.
MOVABLE = [np.float32, np.int64, np.bool_, np.float16, np.complex128, object]


def shapes(min_rank=0, max_rank=4, min_size=0):
    sizes = st.sampled_from([size for size in (2, 3, 1, 4, 5, 1, 2, 0) if size >= min_size])
    return st.lists(sizes, min_size=min_rank, max_size=max_rank).map(tuple)


def filled(shape, dtype, seed=0):
    """Small whole numbers, which every type holds exactly and which often repeat."""
    low = 0 if np.dtype(dtype).kind in "ub" else -9
    numbers = np.asarray(np.random.default_rng([seed, *shape]).integers(low, 10, shape))
    if dtype is object:
        return numbers.astype(str).astype(object)
    return np.asarray(numbers % 2 if dtype is np.bool_ else numbers).astype(dtype)


def tensors(dtypes=MOVABLE, **limits):
    return st.builds(filled, shapes(**limits), st.sampled_from(dtypes), st.integers(0, 9))


def axes(rank):
    return st.integers(-rank, rank - 1)


@st.composite
def axis_lists(draw, rank, min_size=0):
    """Different axes in any order, some counted from the back."""
    chosen = draw(st.permutations(range(rank)))[: draw(st.integers(min_size, rank))]
    return [axis - rank * draw(st.booleans()) for axis in chosen]


@st.composite
def broadcastable(draw, count):
    shape = draw(shapes())
    tails = [shape[draw(st.integers(0, len(shape))) :] for _ in range(count)]
    return [tuple(draw(st.sampled_from([size, size, 1])) for size in tail) for tail in tails]


def ints(*values):
    return np.array(values, np.int64)
