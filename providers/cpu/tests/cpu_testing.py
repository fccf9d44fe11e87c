"""Building small models, and running them on the CPU provider and on the oracles."""

import os

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, settings
from onnx import helper, numpy_helper

import epkit
from epkit._artifacts.plan_cache import MAX_MODEL_BYTES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

IR_VERSION = 10
OPSETS = {"": 22, "ai.onnx.ml": 5, "com.microsoft": 1}


def examples(count):
    """Settings for a property test that is seeded and quick."""
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def normal(*shape, dtype=np.float32, seed=0):
    """Random values that depend on the shape and the seed alone."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def graph_model(nodes, feeds, constants=None, *, outputs=("y",), opset=None, static=False):
    """A model of `nodes`. Its inputs have known ranks, but known sizes only if `static`."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            array.shape if static else [None] * array.ndim,
        )
        for name, array in feeds.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(a), n) for n, a in (constants or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", inputs, results, initializers)
    opsets = OPSETS | ({"": opset} if opset else {})
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def node_model(op, *inputs, outputs=1, constant=(), opset=None, **attributes):
    """A one-node model and its feeds. `constant` lists the inputs that become initializers."""
    domain, _, op_type = op.rpartition(".")
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    constants = {names[index]: arrays.pop(names[index]) for index in constant if names[index]}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    return graph_model([node], arrays, constants, outputs=results, opset=opset), arrays


def text_model(graph, opset=OPSETS[""]):
    """A model from a graph in ONNX's text syntax."""
    imports = ", ".join(f'"{name}" : {version}' for name, version in (OPSETS | {"": opset}).items())
    return onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]>{graph}")


def cpu_session(model, *, optimize=True, threads=0):
    options = epkit.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    return epkit.InferenceSession(model, options, providers=["cpu"], strict=True)


def run_cpu(model, feeds, **settings):
    """A model with weights is also run as the cache restores it, which must change no bit."""
    has_weights = isinstance(model, onnx.ModelProto) and model.graph.initializer
    source = model.SerializeToString() if has_weights else model
    with cpu_session(source, **settings) as session:
        outputs = session.run(None, feeds)
    if has_weights:
        with cpu_session(source, **settings) as restored:
            assert_restored(restored, source)
            np.testing.assert_equal(restored.run(None, feeds), outputs)
    return outputs


def assert_restored(session, source):
    """The session came from the cache, unless the model is too large or has nothing to compute."""
    if session.placement.partitions and len(source) <= MAX_MODEL_BYTES:
        planner = session._InferenceSession__model._planner
        assert planner is None, "the model was loaded and compiled again"


def run_onnxruntime(model, feeds):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # On Arm, KleidiAI rounds the input of a 4-bit product by whole rows, not by blocks.
    options.add_session_config_entry("mlas.disable_kleidiai", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_reference(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feeds)


def assert_same(actual, expected, tolerance=1e-5):
    """Equal types and shapes; floats within `tolerance` * (1 + |expected|), all else exactly."""
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted, tolerance)
        return
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" in expected.dtype.name:
        wide = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def run_node(op, *inputs, **options):
    return run_cpu(*node_model(op, *inputs, **options))


def check_node(op, *inputs, oracle=run_onnxruntime, tolerance=1e-5, **options):
    """Compare one node on the CPU provider with an oracle."""
    model, feeds = node_model(op, *inputs, **options)
    assert_same(run_cpu(model, feeds), oracle(model, feeds), tolerance)


def check_rewrite(model, feeds, tolerance=1e-4):
    """Compare the optimised run with the plain one and onnxruntime's. Gives the kernels it used."""
    expected = run_onnxruntime(model, feeds)
    assert_same(run_cpu(model, feeds, optimize=False), expected, tolerance)
    with cpu_session(model) as session, session.profile() as profile:
        assert_same(session.run(None, feeds), expected, tolerance)
    return [event["args"]["kernel"] for event in profile.events if event.get("cat") == "Node"]
