import concurrent.futures
import copy
import multiprocessing
import pickle

import onnx
import pytest

import epkit
from core.tests.cache.providers import Storing, affine
from core.tests.support import floats, model
from tests.systems import needs_fork

X = {"x": floats(1, 2)}


def test_a_session_pickles_as_its_recipe(register, tmp_path, monkeypatch):
    register("chip", Storing())
    monkeypatch.chdir(tmp_path)
    proto = model(affine())
    proto.doc_string = "long " * 10_000
    onnx.save(proto, "model.onnx")
    options = epkit.SessionOptions(intra_op_num_threads=1)
    options.add_free_dimension_override_by_name("n", 2)
    session = epkit.InferenceSession("model.onnx", options, ["reference"], strict=True)
    session.set_providers([("chip", {"level": 2})])
    session.disable_fallback()
    pickled = pickle.dumps(session)
    assert len(pickled) < 2000

    monkeypatch.chdir("/")
    twin = pickle.loads(pickled)
    session.close()
    assert twin.run(None, X)[0].tolist() == [3, 5]
    assert twin.get_session_options() == options
    assert twin.get_provider_options()["ChipExecutionProvider"] == {"level": "2", "clock": "0"}
    assert (twin._InferenceSession__context.strict, twin._enable_fallback) == (True, False)
    with pytest.raises(epkit.SessionClosed):
        pickle.dumps(session)


def test_later_changes_to_a_model_in_memory_do_not_reach_the_copy():
    proto = model(affine())
    data = bytearray(proto.SerializeToString())
    sessions = [epkit.InferenceSession(each, providers=["reference"]) for each in (proto, data)]
    proto.Clear()
    data.clear()
    for session in sessions:
        assert copy.deepcopy(session).run(None, X)[0].tolist() == [3, 5]


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_sessions_work_in_process_pools(method):
    session = epkit.InferenceSession(model(affine()).SerializeToString())
    context = multiprocessing.get_context(method)
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        results = list(pool.map(session.run, [None] * 2, [X, {"x": floats(3)}]))
        assert [each[0].tolist() for each in results] == [[3, 5], [7]]
        with pytest.raises(epkit.InvalidInput, match="lack"):
            pool.submit(session.run, None, {}).result()
