"""Programs that list onnxruntime's own providers. This is checked only against a mock."""

import json
import pickle

import numpy as np
import onnx
import pytest
from ort_mock import CPU, VendorBuild
from ort_models import WEIGHT, X, backends, check_layers, layers

import epkit
from epkit_ort import _library
from epkit_tools import cli

TENSORRT, MIGRAPHX = "TensorrtExecutionProvider", "MIGraphXExecutionProvider"
VITIS = "VitisAIExecutionProvider"
RYZEN_AI = {"config_file": "vaip.json", "cache_dir": "cache", "target": "X2", "opt_level": 3}


@pytest.fixture
def build(monkeypatch):
    takes = {TENSORRT: {"MatMul"}, MIGRAPHX: {"MatMul", "Tanh"}, VITIS: {"MatMul", "Relu"}}
    mock = VendorBuild(_library.load(), takes)
    monkeypatch.setattr(_library, "load", lambda: mock)
    return mock


def test_tensorrt_is_served_with_its_options(build):
    options = {"trt_fp16_enable": True, "trt_max_workspace_size": 1 << 30}
    session = epkit.InferenceSession(layers(), providers=[(TENSORRT, options), CPU])
    check_layers(session)
    passed = {"trt_fp16_enable": "True", "trt_max_workspace_size": "1073741824"}
    assert [each.passed for each in build.opened] == [{TENSORRT: passed, CPU: {}}]
    assert session.get_providers() == [TENSORRT, CPU]
    assert session.placement.counts == {"ort": 3}
    assert backends(session) == {"product": TENSORRT, "squash": CPU, "rectify": CPU}
    assert session.placement.node("product").precision == "float16"
    groups = session.get_provider_graph_assignment_info()
    assert {each.ep_name: len(each.get_nodes()) for each in groups} == {TENSORRT: 1, CPU: 2}

    given = session.get_provider_options()
    session.set_providers(list(given), list(given.values()))
    assert build.opened[-1].passed[TENSORRT] == passed | {"trt_fp16_enable": "1"}
    assert pickle.loads(pickle.dumps(session)).get_providers() == [TENSORRT, CPU]


def test_several_share_one_of_onnxruntimes_sessions(build):
    providers = [(TENSORRT, {"device_id": 0}), (MIGRAPHX, {"device_id": 1}), CPU]
    session = epkit.InferenceSession(layers(), providers=providers)
    (opened,) = build.opened
    assert list(opened.passed.items()) == [
        (TENSORRT, {"device_id": "0"}),
        (MIGRAPHX, {"device_id": "1"}),
        (CPU, {}),
    ]
    assert session.get_providers() == [TENSORRT, MIGRAPHX, CPU]
    assert backends(session) == {"product": TENSORRT, "squash": MIGRAPHX, "rectify": CPU}


def test_one_of_ours_that_works_is_not_replaced(build):
    build.takes["ReferenceExecutionProvider"] = {"MatMul"}
    session = epkit.InferenceSession(layers(), providers=["ReferenceExecutionProvider"])
    assert session.placement.counts == {"reference": 3}
    assert not build.opened

    # Behind a provider that is handed over, it could get nothing, so onnxruntime's is used too.
    epkit.InferenceSession(layers(), providers=[TENSORRT, "ReferenceExecutionProvider"])
    assert list(build.opened[0].passed) == [TENSORRT, "ReferenceExecutionProvider", CPU]


def test_listing_ort_as_well_changes_nothing(build):
    session = epkit.InferenceSession(layers(), providers=["ort", TENSORRT, CPU])
    assert session.get_providers() == [TENSORRT, CPU]


def test_the_environment_passes_options(build, monkeypatch):
    monkeypatch.setenv("EPKIT_PROVIDERS", "ort:provider=tensorrt+migraphx,migraphx.device_id=1,cpu")
    session = epkit.InferenceSession(layers())
    assert build.opened[0].passed == {TENSORRT: {}, MIGRAPHX: {"device_id": "1"}, CPU: {}}
    assert session.get_providers() == ["OrtExecutionProvider", CPU]


def test_programs_can_pick_from_the_available_providers(build):
    available = epkit.get_available_providers()
    assert available.index(TENSORRT) < available.index(VITIS) < available.index(CPU)
    assert "OrtExecutionProvider" not in available
    assert set(available) <= set(epkit.get_all_providers())
    check_layers(epkit.InferenceSession(layers(), providers=available))
    assert epkit.InferenceSession(layers()).placement.counts == {"cpu": 3}


def test_ryzen_ai_gets_its_options_and_its_profiler_is_switched(build):
    pytest.importorskip("epkit_vitisai")
    session = epkit.InferenceSession(layers(), providers=[VITIS], provider_options=[RYZEN_AI])
    assert backends(session) == {"product": VITIS, "squash": CPU, "rectify": VITIS}
    check_layers(session)
    with session.profile():
        check_layers(session)
    check_layers(session)
    plain = {key: str(value) for key, value in RYZEN_AI.items()}
    assert [(each.options.enable_profiling, each.passed[VITIS]) for each in build.opened] == [
        (False, plain),
        (True, plain | {"ai_analyzer_profiling": "True"}),
        (False, plain),
    ]


def test_a_vendors_cache_can_tell_weights_apart(build):
    for weight in (WEIGHT, WEIGHT, -WEIGHT):
        epkit.InferenceSession(layers(weight), providers=[(VITIS, {"cache_key": "mine"})])
    keys = [each.passed[VITIS]["cache_key"] for each in build.opened]
    names = [onnx.load_from_string(each.model).graph.name for each in build.opened]
    assert keys[0].startswith("mine")
    assert keys[0] == keys[1] != keys[2]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize("provider", [TENSORRT, (VITIS, RYZEN_AI), (VITIS, {"xclbin": "1x4"})])
def test_without_such_a_build_the_warning_names_the_remedy(provider):
    pytest.importorskip("epkit_vitisai")
    with pytest.warns(epkit.FallbackWarning, match="build of onnxruntime.*provider 'ort'"):
        session = epkit.InferenceSession(layers(), providers=[provider, CPU])
    assert session.get_providers() == [CPU]


def test_a_request_for_an_emulator_is_not_handed_over(build):
    with pytest.warns(epkit.FallbackWarning, match="'tensorrt' cannot be used"):
        epkit.InferenceSession(layers(), providers=[(TENSORRT, {"emulate": True}), CPU])


def test_an_accelerator_that_took_nothing_is_a_fallback(build, tmp_path):
    build.takes[TENSORRT] = set()
    onnx.save(layers(), path := tmp_path / "m.onnx")
    for _ in ("compiled", "from the cache"):
        with pytest.warns(epkit.FallbackWarning, match=f"on {CPU}, because {TENSORRT} took none"):
            check_layers(epkit.InferenceSession(path, providers=[TENSORRT, CPU]))
        with pytest.raises(epkit.FallbackError, match="took none"):
            epkit.InferenceSession(path, providers=[TENSORRT, CPU], strict=True)
    epkit.InferenceSession(path, providers=[MIGRAPHX, TENSORRT, CPU], strict=True)


def test_a_provider_that_onnxruntime_drops_is_a_fallback(build):
    build.broken.add(TENSORRT)
    with pytest.warns(epkit.FallbackWarning, match=f"could not start {TENSORRT}"):
        session = epkit.InferenceSession(layers(), providers=[TENSORRT, CPU])
    assert session.placement.counts == {"cpu": 3}


def test_the_placement_survives_the_cache_unless_it_has_changed(build, tmp_path, caplog):
    onnx.save(layers(), path := tmp_path / "m.onnx")
    first = epkit.InferenceSession(path, providers=[TENSORRT, CPU])
    with caplog.at_level("INFO", "epkit"):
        second = epkit.InferenceSession(path, providers=[TENSORRT, CPU])
    assert "comes from the compile cache" in caplog.text
    assert second.placement == first.placement
    check_layers(second)

    build.takes[TENSORRT] = {"Relu"}
    third = epkit.InferenceSession(path, providers=[TENSORRT, CPU])
    assert backends(third) == {"product": CPU, "squash": CPU, "rectify": TENSORRT}


def test_explain_shows_the_backends(build, tmp_path, capsys):
    onnx.save(layers(), path := tmp_path / "m.onnx")
    assert cli.main(["explain", str(path), "-p", "ort:provider=tensorrt"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["ort", TENSORRT, "1", "MatMul"] in rows
    assert ["ort", CPU, "2", "Tanh,", "Relu"] in rows
    cli.main(["explain", str(path), "-p", "ort:provider=tensorrt", "--json"])
    assert json.loads(capsys.readouterr().out)["nodes"][0]["runs_on"] == TENSORRT


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("EPFail", "TensorRT EP failed to enqueue"),
        ("Fail", "CUDA failure 700: an illegal memory access was encountered"),
        ("Fail", "while running TRTKernel_0 node. Name:'TRTKernel_0' Status Message: no"),
    ],
)
def test_a_failing_accelerator_fails_over(build, kind, text):
    session = epkit.InferenceSession(layers(), providers=[TENSORRT, CPU])
    build.failure = getattr(build, kind)(text)
    with pytest.warns(epkit.FallbackWarning, match="had a device failure"):
        check_layers(session)
    assert session.last_run.providers == ("cpu",)


def test_static_shapes_compile_for_each_shape(build):
    providers = [("ort", {"provider": "tensorrt", "static_shapes": True})]
    session = epkit.InferenceSession(layers(), providers=providers)
    for rows in (1, 2, 1):
        session.run(None, {"x": np.array(X[:rows])})
    inputs = (onnx.load_from_string(each.model).graph.input[0] for each in build.opened)
    assert [each.type.tensor_type.shape.dim[0].dim_value for each in inputs] == [1, 2]
