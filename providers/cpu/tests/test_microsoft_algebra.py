"""com.microsoft's linear algebra, against onnxruntime."""

import numpy as np
import pytest
from cpu_testing import normal
from microsoft_testing import assert_fails, check, run


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize("rows", [1, 5])
def test_distances(metric, dtype, tolerance, constant, rows):
    points = normal(rows, 7, dtype=dtype), normal(19, 7, dtype=dtype)
    check("CDist", *points, metric=metric, constant=constant, tolerance=tolerance)


def test_the_distance_of_a_point_from_itself_is_not_nan():
    points = normal(40, 9)
    (distances,) = run("CDist", points, points, metric="euclidean")
    assert (np.diag(distances) < 1e-2).all()


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("CDist", (normal(2, 3), normal(2, 4)), {}, "cannot multiply"),
        ("CDist", (normal(2, 2, 3), normal(2, 3)), {}, "A must have the shape"),
        ("CDist", (normal(2, 3), normal(2, 3)), {"metric": "cosine"}, "without optim='cdist'"),
    ],
)
def test_bad_input(op_type, inputs, attributes, cause):
    assert_fails(cause, op_type, *inputs, **attributes)
