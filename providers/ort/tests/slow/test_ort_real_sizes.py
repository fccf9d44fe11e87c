"""MiniLM on the WebGPU plugin (`make webgpu`), and a model of over 2 GB (`make check-ort`)."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
from ort_mock import CPU
from ort_models import parse

import epkit
from benchmarks.catalog import MODELS

WEBGPU = "WebGpuExecutionProvider"


def test_minilm_on_webgpu():
    model = MODELS["minilm"]
    feeds = model.feeds(1, length=16)
    (expected,) = epkit.InferenceSession(model.path).run(None, feeds)
    for providers in ([("ort", {"provider": "webgpu"})], [WEBGPU, CPU]):
        session = epkit.InferenceSession(model.path, providers=providers, strict=True)
        with session.profile() as profile:
            (result,) = session.run(None, feeds)
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert len(session.placement.partitions) == 1

        nodes = session.placement.nodes
        counts = Counter(node.runs_on for node in nodes)
        assert counts[WEBGPU] > counts[CPU] > 0
        assert {node.runs_on for node in nodes if node.op in ("MatMul", "Softmax")} == {WEBGPU}
        kernels = [event["args"] for event in profile.events if event.get("cat") == "Node"]
        assert {each["details"]["runs_on"] for each in kernels} == {WEBGPU, CPU}
    assert session.get_providers() == [WEBGPU, CPU]


OPEN_AND_RUN = """
import resource, sys, numpy, epkit
session = epkit.InferenceSession(sys.argv[1], providers=["ort"], strict=True)
(y,) = session.run(None, {"x": numpy.ones((1, 8192), "f")})
resident = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
print(y[0, 0], resident, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def test_a_model_of_over_2_gb(tmp_path):
    count, size = 9, 8192
    products = " ".join(f"v{i + 1} = MatMul(v{i}, w{i})" for i in range(count))
    model = parse(f"""g (float[1,{size}] x) => (float[1,{size}] v{count}) {{
        v0 = Neg(x) {products} }}""")
    with open(tmp_path / "weights", "wb") as file:
        for i in range(count):
            weight = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[size, size])
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights")
            weight.external_data.add(key="offset", value=str(file.tell()))
            np.full((size, size), (i + 1) / size, "f").tofile(file)
        total = file.tell()
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    try:
        output = subprocess.check_output([sys.executable, "-c", OPEN_AND_RUN, tmp_path / "m.onnx"])
    finally:
        (tmp_path / "weights").unlink()
    result, resident, peak = map(float, output.split())
    assert total > 2**31
    np.testing.assert_allclose(result, -np.prod(range(1, count + 1)), rtol=1e-3)
    assert resident < 1.2 * total
    assert peak < 2.3 * total
