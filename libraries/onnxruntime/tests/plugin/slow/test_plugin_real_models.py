"""Real models, in whichever onnxruntime Python finds."""

import numpy as np
import onnx
import pytest

import epkit
from benchmarks import feeds as generators
from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.catalog import MODELS
from benchmarks.plugin_hosts import groups_of, open_inside
from benchmarks.prepare import prepare
from core.tests.support import Host, floats, model
from libraries.onnxruntime.tests.plugin.hosting import (
    THEIR_CPU,
    inside,
    placed,
    write_readme_provider,
)


@pytest.fixture(params=["python", "c"])
def host(request, onnxruntime, plug, c_host, capfd):
    """Runs a model on a provider. Gives the results and the groups, if nothing fell back."""

    def run(registered, name, path, feeds, options=None):
        if request.param == "c":
            order = [each.name for each in onnxruntime.InferenceSession(path).get_inputs()]
            outcome = c_host.run(registered, path, [feeds[each] for each in order], options=options)
            assert outcome.status == 0, outcome.stdout + outcome.stderr
            results, groups, log = outcome.outputs, outcome.groups, outcome.stdout
        else:
            plug(registered)
            session = open_inside(str(path), {name: options or {}})
            results, groups = session.run(None, feeds), groups_of(session)
            log = capfd.readouterr().err
        assert "in onnxruntime): provider" not in log
        return results, groups

    return run


@pytest.fixture(scope="module")
def rectifier(tmp_path_factory):
    path = str(write_readme_provider(tmp_path_factory.mktemp("readme")))
    epkit.provider_status(path)
    yield path
    epkit.unregister_provider("rectifier")


def ops_of(groups, provider):
    return [op for name, ops in groups if name == provider for op in ops]


def expected_of(onnxruntime, path, feeds):
    return onnxruntime.InferenceSession(path, providers=[THEIR_CPU]).run(None, feeds)


@pytest.mark.parametrize("name", ["minilm", "resnet50", "piper"])
def test_cpu_takes_the_whole_model(onnxruntime, host, name):
    path, feeds = prepare(MODELS[name]), MODELS[name].feeds(1)
    results, groups = host("cpu", "cpu", path, feeds)
    assert relative_error(results, expected_of(onnxruntime, path, feeds)) < TOLERANCE
    assert [provider for provider, _ in groups] == ["cpu"]


@pytest.mark.parametrize("name", ["minilm", "resnet50", "piper"])
def test_the_readmes_provider_takes_every_relu(onnxruntime, host, rectifier, name):
    """MiniLM has none."""
    path, feeds = prepare(MODELS[name]), MODELS[name].feeds(1)
    results, groups = host(rectifier, "rectifier", path, feeds)
    assert relative_error(results, expected_of(onnxruntime, path, feeds)) < TOLERANCE
    count = sum(node.op_type == "Relu" for node in onnx.load(path).graph.node)
    assert ops_of(groups, "rectifier").count("Relu") == count
    assert "Relu" not in ops_of(groups, THEIR_CPU)


def test_qnns_simulator_takes_minilm(onnxruntime, host):
    path, feeds = prepare(MODELS["minilm"]), generators.sentences(2, 7)
    (states,), groups = host("qnn", "qnn", path, feeds, {"emulate": "true"})
    assert [provider for provider, _ in groups] == ["qnn"]
    assert 0 < relative_error([states], expected_of(onnxruntime, path, feeds)) < 0.02


@pytest.mark.parametrize("name", ["minilm", "piper"])
def test_a_provider_with_scattered_operators_gets_them_all(onnxruntime, plug, name):
    chip = Host(["Add", "Mul", "Relu"])
    plug(chip=chip)
    path, feeds = prepare(MODELS[name]), MODELS[name].feeds(1)
    session = open_inside(str(path), {"chip": {}})
    results = session.run(None, feeds)
    assert relative_error(results, expected_of(onnxruntime, path, feeds)) < TOLERANCE
    assert chip.ops.isdisjoint(ops_of(groups_of(session), THEIR_CPU))
    assert chip.counts["run"] == len(placed(session)["chip"]) > 10


def test_a_group_with_over_2_gib_of_weights(plug, tmp_path):
    plug(chip=Host(["Gather", "Add"], kernels={"Gather": lambda table, at: table[at]}))
    rows = 300 << 20
    proto = model("""g (int64[2] at) => (float[2] y) {
        p = Gather(a, at)  q = Gather(b, at)  y = Add(p, q) }""")
    for value, name in enumerate("ab", 1):
        with open(tmp_path / name, "wb") as file:
            file.seek(4 * (rows - 1))
            file.write(floats(value).tobytes())
        tensor = proto.graph.initializer.add(name=name, data_type=1, dims=[rows], data_location=1)
        tensor.external_data.add(key="location", value=name)
    onnx.save(proto, tmp_path / "large.onnx")
    session = inside(str(tmp_path / "large.onnx"), "chip")
    assert session.run(None, {"at": np.array([0, rows - 1])})[0].tolist() == [0, 3]
    assert placed(session) == {"chip": ["Add Gather Gather"]}
