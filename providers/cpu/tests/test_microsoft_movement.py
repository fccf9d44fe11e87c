"""com.microsoft's operators that move elements, against onnxruntime."""

import numpy as np
import pytest
from cpu_testing import assert_same, normal
from microsoft_testing import assert_fails, check, run

X = normal(2, 3, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("SampleOp", (X,), {}),
        ("ExpandDims", (X, np.int32(-1)), {}),
        ("ExpandDims", (X.astype(np.float16), np.int32(1)), {"constant": [1]}),
        ("ExpandDims", (np.array(["a", "b"], object), np.int32(0)), {}),
        ("GatherND", (X, np.int32([[1, 2], [0, 0]])), {}),
        ("GatherND", (X > 0, np.int64([[[1]], [[0]]])), {"constant": [1]}),
        ("Pad", (X, [0, 1, 2, 0, -1, 1]), {}),
        ("Pad", (X, [[0, 1, 2, 0, 0, 1]], np.float32([7])), {"constant": [1]}),
        ("Pad", (X, [0, 1, 2, 0, 2, 1]), {"mode": "reflect"}),
        ("Pad", (X, [1, 1, 2, 0, 2, 1]), {"mode": "edge"}),
        ("Range", (np.int32(2), np.int32(9)), {}),
        ("Range", (np.int16([9]), np.int16([2]), np.int16([-3])), {}),
        ("Range", (np.float32(0.5), np.float32(3), np.float32(0.25)), {}),
        ("Range", (5, 1), {}),
        ("Trilu", (X,), {}),
        ("Trilu", (X, -1), {"upper": 0}),
        ("Unique", (np.float32([2, 1, 1, 3, 4, 3]),), {"outputs": 3}),
        ("Unique", (np.float32([]),), {"outputs": 3}),
        ("UnfoldTensor", (X,), {"size": 2}),
        ("UnfoldTensor", (X,), {"size": 3, "dim": 1}),
        ("UnfoldTensor", (normal(2, 11, 3, dtype=np.float64),), {"size": 4, "dim": -2, "step": 3}),
    ],
)
def test_agrees_with_onnxruntime(op_type, inputs, options):
    check(op_type, *inputs, **options)


def test_unfolding_with_a_huge_step_gives_one_window():
    assert_same(run("UnfoldTensor", X, size=2, dim=0, step=2**62), [np.moveaxis(X, 0, -1)[None]])


def test_an_exporters_note_is_ignored():
    assert_same(run("Trilu", X, _note=1), [np.triu(X)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "cause"),
    [
        ("ExpandDims", (X, np.int32(4)), {}, "axis"),
        ("ExpandDims", (X, np.int32([0, 1])), {}, "reshape"),
        ("GatherND", (X, np.int32([[2, 0]])), {}, "2"),
        ("Pad", (X, [1, 1]), {}, "pad"),
        ("Pad", (X, [0] * 6), {"mode": "mirror"}, "mirror"),
        ("Range", (0, 5, 0), {}, "step"),
        ("Range", ([0, 1], 5), {}, "reshape"),
        ("Unique", (X,), {}, "x must have the shape"),
        ("UnfoldTensor", (X,), {"size": 5}, "does not fit"),
        ("UnfoldTensor", (X,), {"size": 2, "step": 0}, "positive"),
        ("UnfoldTensor", (X,), {"size": 2, "dim": 3}, "axis"),
    ],
)
def test_bad_input(op_type, inputs, options, cause):
    assert_fails(cause, op_type, *inputs, **options)
