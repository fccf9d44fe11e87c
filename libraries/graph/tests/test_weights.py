"""Weights are read rightly, late, and from nowhere but the model's own files."""

import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings, strategies as st
from onnx import TensorProto, helper, numpy_helper

from epkit.errors import Error, InvalidModel, ModelNotFound, SessionClosed
from epkit_graph.infer.refine import refine
from epkit_graph.ir.types import DataType
from epkit_graph.load import wire
from epkit_graph.load.model import load_model
from epkit_graph.load.storage import MemoryStorage
from epkit_platform import absolute, count_descriptors
from libraries.graph.tests.models import holding, parse
from tests.systems import (
    HAS_SYMLINKS,
    ON_WINDOWS,
    needs_symlinks,
    not_on_windows,
    not_on_wine,
    only_on_windows,
)

LARGE = np.arange(wire.LARGE_BYTES, dtype=np.float32)
_NEEDS_FIFOS = not_on_windows("Windows has no pipes among its files")


def constant_of(source):
    return load_model(source).graph.outputs[0].constant


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def external(location, shape=LARGE.shape, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return holding(tensor)


@pytest.mark.parametrize("count", [0, 7, 70_001])
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "dtype", [each for each in DataType if each is not DataType.STRING], ids=str
)
def test_every_type_reads_as_onnx_reads_it(dtype, raw, count):
    array = np.random.default_rng(0).integers(0, 2, count).astype(np.float32).astype(dtype.numpy)
    tensor = numpy_helper.from_array(array, "w")
    if not raw:
        tensor = helper.make_tensor("w", dtype, [count], array)
    found = constant_of(holding(tensor).SerializeToString())
    assert (found.dtype, found.shape) == (dtype.numpy, (count,))
    assert found.tobytes() == numpy_helper.to_array(tensor).tobytes()
    assert found.flags.aligned
    assert not found.flags.writeable


def test_strings_are_objects_and_keep_every_character():
    tensor = TensorProto(name="w", data_type=TensorProto.STRING, dims=[2, 1])
    tensor.string_data.extend(["naïve".encode(), b"end\0"])
    found = constant_of(holding(tensor))
    assert found.dtype == object
    assert found.tolist() == [["naïve"], ["end\0"]]


def test_any_nonzero_byte_is_true():
    tensor = TensorProto(name="w", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\1\7")
    assert constant_of(holding(tensor)).tobytes() == b"\0\1\1"


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_become_dense(indices):
    model = parse("g () => (float[2,3] w) {}")
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    assert constant_of(model).tolist() == [[0, 7, 0], [0, 0, 9]]
    model.graph.sparse_initializer[0].dims[0] = 1
    with pytest.raises(InvalidModel, match="index lies outside"):
        load_model(model)


def test_large_tensors_are_cut_out_wherever_they_are():
    model = parse("""g (bool c) => (float[n] y, float[n] z) {
        z = Constant <value = float {0}> ()
        y = If (c) <then_branch = a () => (float[n] t) {}, else_branch = b () => (float[n] w) {}>
    }""")
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, LARGE.shape, LARGE))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(LARGE + 1))
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(LARGE + 2, "t"))
    data = model.SerializeToString()
    assert len(wire.skeleton(MemoryStorage(data))) < 1000

    graph = load_model(data).graph
    then_branch, else_branch = graph.nodes[0].bodies()
    for offset, value in enumerate([*else_branch.outputs, graph.outputs[1], *then_branch.outputs]):
        np.testing.assert_array_equal(value.constant, LARGE + offset)


def test_loading_and_refining_read_no_large_weight(tmp_path):
    weight = np.arange(2**21, dtype=np.float32).reshape(1024, 2048)
    text = "g () => (float[a,b] y) { t = Transpose (w)\n i = Identity (t)\n y = Reshape (i, s) }"
    path = save(parse(text, w=weight, s=np.int64([-1, 2])), tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        graph = refine(load_model(path).graph)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 8
    np.testing.assert_array_equal(graph.outputs[0].constant, weight.T.reshape(-1, 2))


def test_a_file_over_2_gb_loads(tmp_path):
    def header(number, length):
        groups = [(length >> shift) & 0x7F | 0x80 for shift in range(0, 35, 7)]
        return bytes([number << 3 | 2, *groups, 0])

    size = 3 << 30
    tensor = TensorProto(name="huge", data_type=TensorProto.UINT8, dims=[size]).SerializeToString()
    start = tensor + header(9, size)
    start = header(5, len(start) + size) + start
    path = tmp_path / "m.onnx"
    with path.open("wb") as file:  # Protobuf merges the two graphs. The hole takes no room on disk.
        file.write(header(7, len(start) + size) + start)
        file.seek(size, os.SEEK_CUR)
        model = holding(numpy_helper.from_array(LARGE, "w"))
        model.graph.output.add(name="huge")
        file.write(model.SerializeToString())
    beyond, huge = load_model(path).graph.outputs
    assert huge.shape == (size,)
    np.testing.assert_array_equal(beyond.constant, LARGE)


def test_a_proto_is_neither_changed_nor_relied_on():
    proto = holding(numpy_helper.from_array(LARGE, "w"))
    before = proto.SerializeToString()
    model = load_model(proto)
    assert proto.SerializeToString() == before
    proto.graph.initializer[0].raw_data = bytes(LARGE.nbytes)
    np.testing.assert_array_equal(model.graph.outputs[0].constant, LARGE)


def test_a_bytearray_may_change_afterwards():
    data = bytearray(holding(numpy_helper.from_array(LARGE, "w")).SerializeToString())
    model = load_model(data)
    data[:] = bytes(len(data))
    np.testing.assert_array_equal(model.graph.outputs[0].constant, LARGE)


@pytest.mark.parametrize("replacement", [LARGE + 1, LARGE[:10]], ids=["same size", "shorter"])
def test_an_overwritten_file_is_an_error_not_other_weights(tmp_path, replacement):
    path = save(holding(numpy_helper.from_array(LARGE, "w")), tmp_path / "m.onnx")
    os.utime(path, (0, 0))
    held, unread = (load_model(path).graph.outputs[0] for _ in range(2))
    array = held.constant
    save(holding(numpy_helper.from_array(replacement, "w")), path)
    np.testing.assert_array_equal(array, LARGE)
    with pytest.raises(InvalidModel, match="has changed since the model was loaded"):
        _ = unread.constant


def test_weights_outlive_their_file_until_the_model_is_closed(tmp_path):
    path = save(holding(numpy_helper.from_array(LARGE, "w")), tmp_path / "m.onnx")
    model = load_model(path)
    path.unlink()
    np.testing.assert_array_equal(model.graph.outputs[0].constant, LARGE)
    model.close()
    with pytest.raises(SessionClosed):
        _ = model.graph.outputs[0].constant


@pytest.mark.parametrize("entries", [{"offset": 3}, {"offset": 3, "length": LARGE.nbytes}])
def test_external_data_at_any_offset(tmp_path, entries):
    path = save(external("sub/w.bin", **entries), tmp_path / "модель.onnx")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/w.bin").write_bytes(b"..." + LARGE.tobytes() + b"...")
    found = constant_of(path)
    np.testing.assert_array_equal(found, LARGE)
    assert found.ctypes.data % 64 == 0


@not_on_wine("Wine cannot resolve the links in a path of over 260 characters")
def test_external_data_whose_path_is_long_although_the_models_is_not(tmp_path):
    location = "/".join(["данные" * 10] * 5)
    os.makedirs(absolute((tmp_path / location).parent))
    with open(absolute(tmp_path / location), "wb") as file:
        file.write(LARGE.tobytes())
    np.testing.assert_array_equal(constant_of(save(external(location), tmp_path / "m.onnx")), LARGE)


def test_a_file_for_each_tensor_does_not_exhaust_descriptors(tmp_path):
    weights = {f"w{index}": LARGE + index for index in range(100)}
    proto = parse(f"g () => ({', '.join(f'float[n] {name}' for name in weights)}) {{}}", **weights)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = count_descriptors()
    model = load_model(tmp_path / "m.onnx")
    assert count_descriptors() - before < 50
    assert [value.constant[0] for value in model.graph.outputs] == list(range(100))


@needs_symlinks
@pytest.mark.parametrize("shared", [False, True])
def test_external_data_in_a_hub_cache(tmp_path, shared):
    blobs, snapshot = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/0a1b/onnx"
    save(external("model.onnx_data"), blobs / "aa")
    (blobs / "bb").write_bytes(LARGE.tobytes())
    if shared:
        (tmp_path / "blobs/cc").mkdir(parents=True)
        (blobs / "bb").rename(tmp_path / "blobs/cc/ccdd")
        (blobs / "bb").symlink_to("../../blobs/cc/ccdd")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bb")
    np.testing.assert_array_equal(constant_of(snapshot / "model.onnx"), LARGE)


@pytest.mark.parametrize(
    "location",
    [
        *("../w.bin", "sub/../../w.bin", "{tmp}/w.bin"),
        *(pytest.param(each, marks=needs_symlinks) for each in ("link", "up/w.bin")),
        *(
            pytest.param(each, marks=only_on_windows)
            for each in (r"..\w.bin", "{tmp.drive}w.bin", r"\w.bin", r"\\?\{tmp}\w.bin")
        ),
    ],
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(LARGE.tobytes())
    path = save(external(location.format(tmp=tmp_path)), tmp_path / "model/m.onnx")
    (path.parent / "sub").mkdir()
    if HAS_SYMLINKS:
        (path.parent / "link").symlink_to(tmp_path / "w.bin")
        (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(InvalidModel, match="outside the model's folder"):
        load_model(path)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (external("w.bin", offset=1), InvalidModel, "past the end"),
        (external("w.bin", offset=-4), InvalidModel, "past the end"),
        (external("w.bin", length=2**70), InvalidModel, "past the end"),
        (external("w.bin", length=8), InvalidModel, "it has 8 bytes"),
        (external("w.bin", offset="x"), InvalidModel, "no number"),
        (external("w.bin", shape=[2**40, 2**40]), InvalidModel, "too large"),
        (external("absent.bin"), ModelNotFound, "absent.bin does not exist"),
        (external(""), InvalidModel, "names no file"),
        (external("."), InvalidModel, "a folder"),
        pytest.param(external("pipe"), InvalidModel, "not a regular file", marks=_NEEDS_FIFOS),
        pytest.param(external("NUL"), InvalidModel, "names no file", marks=only_on_windows),
        pytest.param(external("w.bin:more"), InvalidModel, "names no file", marks=only_on_windows),
    ],
)
def test_bad_external_data(tmp_path, model, error, message):
    (tmp_path / "w.bin").write_bytes(LARGE.tobytes())
    if not ON_WINDOWS:
        os.mkfifo(tmp_path / "pipe")
    with pytest.raises(error, match=f"tensor 'w'.*{message}") as caught:
        load_model(save(model, tmp_path / "m.onnx"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_external_data_needs_a_folder(tmp_path):
    (tmp_path / "w.bin").write_bytes(LARGE.tobytes())
    with pytest.raises(InvalidModel, match="Pass the model's path"):
        load_model(external("w.bin"))
    model = load_model(external("w.bin"), data_folder=tmp_path)
    np.testing.assert_array_equal(model.graph.outputs[0].constant, LARGE)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "it has 8 bytes, but float.3. takes 12"),
        ({"dims": [3], "float_data": [1, 2]}, "it has 8 bytes"),
        ({"dims": [3], "raw_data": LARGE.tobytes()}, "takes 12"),
        ({"dims": [-1]}, "negative size"),
        ({"dims": [2**62, 4, 0]}, "too large"),
        ({"dims": [1] * 65, "float_data": [1]}, "limit is 64"),
        ({"data_type": 99}, "99 is not the number of an element type"),
        ({"data_type": 8, "dims": [2], "string_data": [b"a"]}, "do not fill"),
        ({"data_type": 6, "dims": LARGE.shape, "float_data": LARGE}, "cannot hold int32"),
    ],
)
def test_bad_tensors(fields, message):
    model = holding(TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, **fields}))
    with pytest.raises(InvalidModel, match=message):
        load_model(model.SerializeToString())


_INTACT = parse(
    """g (float[n] x, int64 count) => (float[n] y) {
        a = local.Scale <by = 2.0> (x)
        y = Loop (count, "", a) <body = b (int64 i, bool c, float[n] v) => (bool c, float[n] u) {
            s = Softmax <axis = 0> (w)
            u = Add (v, s)
        }>
    }
    <domain: "local", opset_import: ["" : 18]>
    Scale <by> (p) => (q) { k = Constant <value_float: float = @by> ()\n q = Mul (p, k) }""",
    w=np.zeros(wire.LARGE_BYTES // 4, np.float32),
).SerializeToString()
_OUTSIDE_THE_WEIGHT = [i for i in range(len(_INTACT)) if any(_INTACT[max(0, i - 2) : i + 2])]


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.dictionaries(st.sampled_from(_OUTSIDE_THE_WEIGHT), st.integers(0, 255), max_size=2))
def test_damaged_bytes_end_in_a_graph_or_an_error(changes):
    data = bytes(changes.get(index, byte) for index, byte in enumerate(_INTACT))
    try:
        model = load_model(data)
        graph = refine(model.graph, functions=model.functions)
    except Error:
        assert data != _INTACT
    else:
        names = [each.name for each in (*graph.inputs, *graph.outputs, *graph.nodes)]
        assert all(isinstance(name, str) for name in names)
