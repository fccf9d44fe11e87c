"""onnxruntime's lesser options: those that are honoured, and those that are refused."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import epkit
from core.tests.support import floats, model
from tests.systems import ON_WINDOWS

DATA_NAME = "session.optimized_model_external_initializers_file_name"


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weighty():
    """Has a weight in an initializer, in a Constant and in a branch, and adds them to its input."""
    made = model("""g (float[2] x) => (float[2] y) <bool yes = {1}> {
        b = Constant <value = float[1] {0}> ()
        c = If (yes) <then_branch = t () => (float[2] z) { z = Identity (w) },
                      else_branch = e () => (float[2] z) { z = Identity (x) }>
        y = Sum (x, a, b, c)
    }""")
    constant, choice, _ = made.graph.node
    made.graph.initializer.append(from_array(floats(1, 2), "a"))
    constant.attribute[0].t.CopyFrom(from_array(floats(10, 20), "b"))
    choice.attribute[0].g.initializer.append(from_array(floats(100, 200), "w"))
    return made


def save_weighty(files):
    """Into the folder `source`, with its weights in that many files of their own."""
    Path("source").mkdir()
    onnx.save(
        weighty(),
        "source/model.onnx",
        save_as_external_data=files > 0,
        all_tensors_to_one_file=files == 1,
        location="weights",
        size_threshold=0,
        convert_attribute=True,
    )
    assert len(os.listdir("source")) == 1 + files
    return "source/model.onnx"


def assert_adds_the_weights(source, options=None):
    with epkit.InferenceSession(source, options) as session:
        assert session.run(None, {"x": floats(0.5, 0)})[0].tolist() == [111.5, 222]


@pytest.mark.parametrize("source", [weighty(), weighty().SerializeToString()], ids=type)
def test_the_optimized_model_can_be_opened_with_the_same_options(source):
    options = epkit.SessionOptions(optimized_model_filepath="optimized.onnx")
    assert_adds_the_weights(source, options)
    assert_adds_the_weights("optimized.onnx", options)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("files", [0, 1, 3])
def test_the_optimized_model_is_onnx_that_outlives_its_source(files, is_compiled):
    source = save_weighty(files)
    if is_compiled:
        epkit.compile(source, source := "source/model.epkit")
    assert_adds_the_weights(source, epkit.SessionOptions(optimized_model_filepath="copy.onnx"))
    shutil.rmtree("source")
    assert len(os.listdir()) == 1 + files
    assert_adds_the_weights("copy.onnx")
    assert_adds_the_weights(onnx.load("copy.onnx"))


def test_the_optimized_models_data_takes_the_name_that_is_asked_for():
    options = epkit.SessionOptions(optimized_model_filepath="copy.onnx")
    options.add_session_config_entry(DATA_NAME, "copy.bin")
    assert_adds_the_weights(save_weighty(1), options)
    assert sorted(os.listdir()) == ["copy.bin", "copy.onnx", "source"]
    assert_adds_the_weights("copy.onnx")


@pytest.mark.parametrize(
    ("output", "data_name", "words"),
    [
        ("absent/copy.onnx", "", "No such file"),
        ("copy.ort", "", "only onnxruntime writes"),
        ("source/weights", "", "part of the source model"),
        ("source/copy.onnx", "model.onnx", "part of the source model"),
        ("source/copy.onnx", "../copy.bin", "another file in its folder"),
        ("copy.onnx", "copy.onnx", "another file in its folder"),
    ],
)
def test_an_optimized_model_that_cannot_be_written_is_an_error(output, data_name, words):
    source, options = save_weighty(1), epkit.SessionOptions(optimized_model_filepath=output)
    options.add_session_config_entry(DATA_NAME, data_name)
    with pytest.raises(epkit.InvalidOption, match=f"optimized_model_filepath .*{words}"):
        epkit.InferenceSession(source, options)
    assert sorted(path.name for path in Path().rglob("*")) == ["model.onnx", "source", "weights"]
    assert_adds_the_weights(source)


def denoted():
    made = model("g (float[n, ?, 3] x) => (float[?, ?, 3] y) { y = Neg (x) }")
    dims = made.graph.input[0].type.tensor_type.shape.dim
    for dim, denotation in zip(dims, ["DATA_BATCH", "Data_Time", "DATA_CHANNEL"], strict=True):
        dim.denotation = denotation
    return made.SerializeToString()


def overriding(**sizes):
    options = epkit.SessionOptions()
    for denotation, size in sizes.items():
        options.add_free_dimension_override_by_denotation(denotation, size)
    return options


def test_dimensions_are_fixed_by_their_denotation():
    """The sessions share a cache, in which none may find another's plan."""
    for sizes, shape in [
        ({"DATA_FEATURE": 9}, ["n", None, 3]),
        ({"data_batch": 2, "DATA_TIME": 5, "DATA_CHANNEL": 3}, [2, 5, 3]),
        ({"DATA_BATCH": 4}, [4, None, 3]),
    ]:
        session = epkit.InferenceSession(denoted(), overriding(**sizes))
        assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == shape
    assert session.run(None, {"x": np.ones((4, 1, 3), np.float32)})[0].sum() == -12
    with pytest.raises(epkit.InvalidInput, match="'x'"):
        session.run(None, {"x": np.ones((2, 1, 3), np.float32)})


def test_a_compiled_file_keeps_the_sizes_of_denotations():
    epkit.compile(denoted(), "model.epkit", sess_options=overriding(DATA_BATCH=2))
    assert epkit.InferenceSession("model.epkit").get_inputs()[0].shape == [2, None, 3]
    with pytest.warns(epkit.CompileWarning, match="other sizes"):
        session = epkit.InferenceSession("model.epkit", overriding(DATA_TIME=5))
    assert session.get_inputs()[0].shape == [2, 5, 3]


def test_a_denotation_cannot_change_a_size_that_is_fixed_already():
    with pytest.raises(epkit.InvalidOption, match="axis 2 of input 'x' has the size 3"):
        epkit.InferenceSession(denoted(), overriding(DATA_CHANNEL=1))
    options = overriding(DATA_BATCH=2)
    options.add_free_dimension_override_by_name("n", 7)
    with pytest.raises(epkit.InvalidOption, match="axis 0 of input 'x' has the size 7"):
        epkit.InferenceSession(denoted(), options)


def test_an_entry_that_is_not_set_raises_what_onnxruntime_does():
    with pytest.raises(RuntimeError, match="no session config entry 'a'"):
        epkit.SessionOptions().get_session_config_entry("a")
    with pytest.raises(RuntimeError, match="no run config entry 'a'"):
        epkit.RunOptions().get_run_config_entry("a")


def test_only_options_that_would_change_results_are_refused():
    options = epkit.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("optimization.enable_gelu_approximation", "0")
    with pytest.raises(epkit.InvalidOption, match="would change results"):
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")


@pytest.mark.parametrize("how", ["keep", "no arena", "shrink"])
def test_working_memory_is_really_given_back(how):
    def resident():
        if ON_WINDOWS:
            import win32process

            return win32process.GetProcessMemoryInfo(-1)["WorkingSetSize"]
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    wide = model("""g (float[1] x, int64[1] n) => (float[1] y) {
        many = Expand (x, n)
        y = ReduceMax (many)
    }""")
    options, run_options = epkit.SessionOptions(), epkit.RunOptions()
    options.enable_cpu_mem_arena = how != "no arena"
    if how == "shrink":
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with epkit.InferenceSession(wide, options, ["cpu"]) as session:
        before = resident()
        session.run(None, {"x": np.float32([1]), "n": np.int64([25_000_000])}, run_options)
        assert (resident() - before > 50e6) == (how == "keep")
