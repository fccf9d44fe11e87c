"""Sessions give back their memory, threads and descriptors, however they begin and end."""

import itertools
import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import epkit
from core.tests.support import model
from tests.soak.usage import MIB, assert_flat, usage

WIDTH = 768  # Weights of 2.25 MiB, which is enough to be mapped from a stored file.
WEIGHTS = np.random.default_rng(0).integers(-3, 4, (WIDTH, WIDTH)).astype(np.float32)
X = WEIGHTS[:32]
EXPECTED = np.maximum(X @ WEIGHTS, 0)


@pytest.fixture
def beginnings(tmp_path):
    proto = model(f"g (float[n, {WIDTH}] x) => (float[n, m] y) {{ s = MatMul(x, w)  y = Relu(s) }}")
    proto.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    data, path, compiled = proto.SerializeToString(), tmp_path / "m.onnx", tmp_path / "m.epkit"
    onnx.save(proto, path, save_as_external_data=True)
    epkit.compile(path, compiled, providers=["cpu"])
    uncached = epkit.SessionOptions(enable_compile_cache=False)
    profiled = epkit.SessionOptions(enable_profiling=True, profile_file_prefix=f"{tmp_path}/trace")
    pickled = pickle.dumps(epkit.InferenceSession(path))
    return [
        lambda: epkit.InferenceSession(path),
        lambda: epkit.InferenceSession(path, uncached),
        lambda: epkit.InferenceSession(data, uncached),
        lambda: epkit.InferenceSession(path, profiled),
        lambda: epkit.InferenceSession(compiled),
        lambda: epkit.InferenceSession(compiled, providers=["reference", "cpu"]),
        lambda: pickle.loads(pickled),
    ]


def use(begin, close):
    session = begin()
    assert np.array_equal(session.run(None, {"x": X})[0], EXPECTED)
    with pytest.raises(epkit.InvalidOption):
        session.set_providers([("cpu", {"no_such_option": 1})])
    if close:  # Or else it is merely dropped.
        session.close()


@pytest.mark.filterwarnings("ignore::epkit.CompileWarning")
def test_a_thousand_sessions(beginnings):
    lives = itertools.cycle(itertools.product(beginnings, [True, False]))
    for life in itertools.islice(lives, 100):
        use(*life)
    before = usage()
    for life in itertools.islice(lives, 1000):
        use(*life)
    assert_flat(before, usage(), 8 * MIB)
