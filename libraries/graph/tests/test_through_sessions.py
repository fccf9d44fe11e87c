"""Untidy models just work, and bad files get one clear error, as users meet them."""

import numpy as np
import onnx
import pytest
from onnx import helper

import epkit
from epkit_graph.ir.limits import MAX_NESTING
from libraries.graph.tests.models import nested_ifs, parse

X = np.float32([1, -2, 3])
WEIGHT = np.arange(30_000, dtype=np.float32).reshape(-1, 3)


@pytest.fixture(params=["cpu", "reference"])
def open_session(request):
    return lambda model: epkit.InferenceSession(model, providers=[request.param], strict=True)


def test_unsorted_nodes_bad_names_unused_imports_and_stale_types(open_session):
    model = parse("""g (float[n] x) => (float[7,7] y) <int64[2,2] a, float[1] b, float[1] gone> {
        y = Mul (b, b)
        b = Add (a, x)
        a = Relu (x)
        unused = local.Mystery (x)
    }""")
    model.graph.node[0].name = model.graph.node[1].name = "twice"
    model.opset_import.add(domain="com.example.unused", version=12345)
    model.opset_import.add(domain="ai.onnx.ml", version=99)
    session = open_session(model.SerializeToString())
    assert session.run(None, {"x": X})[0].tolist() == [4, 4, 36]


def test_an_empty_permutation_is_the_default_one(open_session):
    model = parse("g (float[n,3] x) => (y) { y = Transpose (x) }")
    model.graph.node[0].attribute.add(name="perm", type=onnx.AttributeProto.INTS)
    session = open_session(model)
    assert session.get_outputs()[0].shape == [3, "n"]
    np.testing.assert_array_equal(session.run(None, {"x": WEIGHT[:2]})[0], WEIGHT[:2].T)


def test_a_listed_initializer_can_be_overridden(open_session):
    text = "g (float[3] x, float[3] w) => (float[3] y) { d = Add (w, w)\n y = Add (x, d) }"
    session = open_session(parse(text, w=X))
    assert [each.name for each in session.get_inputs()] == ["x"]
    for feeds, expected in [({}, 3 * X), ({"w": -X}, -X), ({}, 3 * X)]:
        np.testing.assert_array_equal(session.run(None, {"x": X, **feeds})[0], expected)


def test_outputs_that_are_inputs_constants_or_repeated_belong_to_the_caller(open_session):
    text = """g (float[3] x) => (float[3] x, float[3] w, float[3] k, float[3] y, float[3] y) {
        k = Add (w, w)
        y = Add (x, k)
    }"""
    session, feed = open_session(parse(text, w=X)), X.copy()
    for _ in range(2):
        outputs = session.run(None, {"x": feed})
        np.testing.assert_array_equal(outputs, [X, X, 2 * X, 3 * X, 3 * X])
        for output in outputs:
            output[:] = 0


def test_external_data_under_a_non_ascii_path(open_session, tmp_path):
    path = tmp_path / "模型 ü" / "модель.onnx"
    path.parent.mkdir()
    model = parse("g (float[3] x) => (float[n,3] y) { y = Add (x, w) }", w=WEIGHT)
    onnx.save(model, path, save_as_external_data=True, location="данные")
    session = open_session(path)
    (path.parent / "данные").write_bytes(b"overwritten")
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + WEIGHT)


def test_the_models_own_functions(open_session):
    session = open_session(
        parse("""g (float[3] x) => (float[3] y) { t = local.Twice (x)\n y = local.Twice (t) }
            <domain: "local", opset_import: ["" : 18]> Twice (a) => (b) { b = Add (a, a) }""")
    )
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 4 * X)


def test_a_bad_constant_in_a_branch_matters_only_when_it_is_taken(open_session):
    text = """g (bool c, float[3] x) => (float[n] y) {
        y = If (c) <then_branch = a () => (float[n] t) { t = Gather (w, far) },
                    else_branch = b () => (float[n] e) { e = Add (x, x) }>
    }"""
    session = open_session(parse(text, w=X, far=[99]))
    with pytest.raises(epkit.Error, match="Gather"):
        session.run(None, {"c": np.array(True), "x": X})
    np.testing.assert_array_equal(session.run(None, {"c": np.array(False), "x": X})[0], 2 * X)


def test_nesting_at_the_limit_runs(open_session):
    session = open_session(nested_ifs(MAX_NESTING))
    assert session.run(None, {"c": np.array(True), "x": X[:1]})[0].tolist() == [-1]


def test_a_size_that_cannot_be_allocated_leaves_the_session_usable(open_session):
    session = open_session(parse("g (int64[2] s) => (float[a,b] y) { y = ConstantOfShape (s) }"))
    for size in (2**24, 2**40, -1):
        with pytest.raises(epkit.Error):
            session.run(None, {"s": np.int64([size, size])})
    assert session.run(None, {"s": np.int64([1, 2])})[0].tolist() == [[0, 0]]


def precompiled():
    model = parse("g (float[3] x) => (float[3] y) {}")
    model.graph.node.append(helper.make_node("EPContext", ["x"], ["y"], domain="com.microsoft"))
    return model.SerializeToString()


_WHOLE = parse("g (float[3] x) => (float[n,3] y) { y = Add (x, w) }", w=WEIGHT).SerializeToString()
BAD_FILES = {
    "empty": (b"", "is empty"),
    "truncated": (_WHOLE[:50_000], "truncated: 50000 bytes of at least"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    "html": (b"\n\n<!DOCTYPE html><html></html>", "HTML.*Download it again"),
    "ort": (b"\x14\0\0\0ORTM" + bytes(100), r"\.ort format.*Load the \.onnx model"),
    "precompiled": (precompiled(), r"EPContext.*Load the \.onnx model"),
    "checkpoint": (b"PK\x03\x04" + bytes(100), "archive"),
    "zeros": (bytes(100_000), "not a whole ONNX model"),
    "no graph": (onnx.ModelProto(ir_version=10).SerializeToString(), "holds no graph"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_files(tmp_path, kind):
    data, message = BAD_FILES[kind]
    (tmp_path / "m.onnx").write_bytes(data)
    for source in (data, tmp_path / "m.onnx"):
        with pytest.raises(epkit.Error, match=message):
            epkit.InferenceSession(source)


def test_what_is_no_model_file_at_all(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx does not exist"):
        epkit.InferenceSession(tmp_path / "absent.onnx")
    for source, message in [(tmp_path, "a folder"), ("a\0b", "name of a file"), (7, "not int")]:
        with pytest.raises(epkit.Error, match=message):
            epkit.InferenceSession(source)
