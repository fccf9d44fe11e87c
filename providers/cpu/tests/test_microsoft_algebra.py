"""com.microsoft's linear algebra, against onnxruntime."""

import numpy as np
import pytest
from cpu_testing import assert_same, node_model, normal, run_cpu
from microsoft_testing import assert_fails, check, run
from onnx import helper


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
    ("dtype", "tolerance"), [(np.float16, 2e-2), (np.float32, 1e-4), (np.float64, 1e-10)]
)
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (2, 3, 5, 5), (0, 2, 2)])
def test_inverse(dtype, tolerance, shape):
    # The large elements are off the diagonal, so rows must be exchanged.
    x = normal(*shape) + 5 * np.eye(shape[-1])[::-1]
    check("Inverse", x.astype(dtype), tolerance=tolerance)


def test_a_singular_matrix_spoils_only_its_own_inverse():
    (y,) = run("Inverse", np.float32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]]))
    assert not np.isfinite(y[0]).any()
    np.testing.assert_array_equal(y[1], [[0.5, 0], [0, 0.25]])


@pytest.mark.parametrize(
    ("left", "right"), [((3, 4), (4, 5)), ((2, 3, 4), (2, 4, 1)), ((4,), (4, 2))]
)
def test_product_of_words(left, right):
    a, b = (np.int16(normal(*shape) * 4000) for shape in (left, right))
    check("MatMulInteger16", a, b, constant=[1])


@pytest.mark.parametrize("flip", [0, 1])
def test_a_sparse_matrix_is_fed_as_a_dense_one(flip):
    onnxruntime = pytest.importorskip("onnxruntime")
    a, b = np.maximum(normal(4, 4), 0), normal(4, 4, seed=1)
    options = {"alpha": 0.5, "transA": flip, "transB": flip}
    model, feeds = node_model("com.microsoft.SparseToDenseMatMul", a, b, **options)
    model.graph.input[0].CopyFrom(helper.make_sparse_tensor_value_info("x0", 1, a.shape))

    device = onnxruntime.OrtDevice.make("cpu", 0)
    values, places = a[a != 0], np.ascontiguousarray(np.argwhere(a))
    sparse = onnxruntime.SparseTensor.sparse_coo_from_numpy(a.shape, values, places, device)
    given = {
        "x0": onnxruntime.OrtValue.ort_value_from_sparse_tensor(sparse),
        "x1": onnxruntime.OrtValue.ortvalue_from_numpy(b),
    }
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (expected,) = session.run_with_ort_values(["y0"], given)
    assert_same(run_cpu(model, feeds), [expected.numpy()])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("SparseToDenseMatMul", ([[1]], [[1]]), {"alpha": 0.5}, "alpha must be 1"),
        ("Inverse", (normal(2, 3),), {}, "square"),
        ("Inverse", (np.eye(2, dtype=np.int32),), {}, "int32"),
        ("MatMulInteger16", (normal(2, 2), normal(2, 2)), {}, "use MatMul"),
        ("CDist", (normal(2, 3), normal(2, 4)), {}, "cannot multiply"),
        ("CDist", (normal(2, 2, 3), normal(2, 3)), {}, "A must have the shape"),
        ("CDist", (normal(2, 3), normal(2, 3)), {"metric": "cosine"}, "without optim='cdist'"),
    ],
)
def test_bad_input(op_type, inputs, attributes, cause):
    assert_fails(cause, op_type, *inputs, **attributes)
