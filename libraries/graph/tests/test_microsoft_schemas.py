"""The schemas of com.microsoft's operators, against onnxruntime's and through sessions."""

import importlib

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

import epkit
from epkit import sdk
from epkit_graph.ops.microsoft.table import SCHEMAS
from epkit_toolkit import attributes_of, unknown_features
from libraries.graph.tests.models import parse, refined

THEIRS = {each.name: each for each in get_all_operator_schema() if each.domain == "com.microsoft"}


def node(op_type, inputs=(), **attributes):
    return sdk.Node("n", op_type, "com.microsoft", 1, tuple(inputs), (), attributes)


def gelu(attributes):
    return parse(f"g (float[2] x) => (float[2] y) {{ y = com.microsoft.Gelu <{attributes}> (x) }}")


@pytest.mark.parametrize("op_type", SCHEMAS)
def test_a_schema_accepts_what_onnxruntimes_does(op_type):
    ours, theirs = SCHEMAS[op_type], THEIRS[op_type]
    for name, formal in zip(ours.input_names, theirs.inputs, strict=True):
        assert name.endswith("?") or formal.option.name != "Optional"
        assert name.endswith("...") == (formal.option.name == "Variadic")
    assert set(ours.required) == {name for name, each in theirs.attributes.items() if each.required}
    for name, attribute in theirs.attributes.items():
        assert ours.kinds[name].name == attribute.type.name
        default = onnx.AttributeProto.FromString(attribute._default_value)
        if default.type:
            value = onnx.helper.get_attribute_value(default)
            stated = onnx.helper.make_attribute(name, ours.defaults[name])
            assert onnx.helper.get_attribute_value(stated) == value
    assert len(ours.outputs(node(op_type))) == len(theirs.outputs)


@pytest.mark.parametrize(
    ("module", "operators_of"),
    [
        ("cpu", lambda registry: registry.all_operators()),
        ("cuda", lambda registry: registry.operators.entries),
        ("qnn", lambda registry: registry.lowerings.entries),
    ],
)
def test_every_operator_that_a_provider_runs_has_a_schema(module, operators_of):
    pytest.importorskip(f"epkit_{module}")
    entries = operators_of(importlib.import_module(f"epkit_{module}._registry"))
    op_types = {op.removeprefix("com.microsoft.") for op in entries if "microsoft" in op}
    assert op_types
    assert op_types <= SCHEMAS.keys()


def test_what_a_provider_does_not_know_is_a_reason_to_refuse():
    x = sdk.Value("x")
    assert "unknown attribute 'speed'" in unknown_features(node("Gelu", speed=0))
    assert "more inputs" in unknown_features(node("Gelu", [x, x]))
    assert "causal" in unknown_features(node("GroupQueryAttention", causal=0))
    assert unknown_features(node("GroupQueryAttention", causal=0), supported=["causal"]) is None
    assert unknown_features(node("GroupQueryAttention", causal=1, k_quant_type="NONE")) is None
    assert unknown_features(node("Gelu", [x, None], _note="mine")) is None
    assert unknown_features(node("QLinearConcat", [x] * 8)) is None
    assert unknown_features(node("HasNoSchema", speed=1)) is None


def test_defaults_are_given_on_request():
    assert attributes_of(node("QuickGelu")) == {"alpha": 1.702}
    assert attributes_of(node("QuickGelu", alpha=1.0)) == {"alpha": 1.0}


def test_types_are_inferred_without_a_provider():
    graph = refined("""g (float[n, 4] x, float[4] s) => (y, total) {
        y, "", "", total = com.microsoft.SkipLayerNormalization (x, x, s)
    }""")
    expected = sdk.TensorType(sdk.DataType.FLOAT, ("n", 4))
    assert [value.type for value in graph.outputs] == [expected, expected]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("BiasGelu (x)", r"needs input 1 \(B\)"),
        ("QuickGelu <alpha = 1> (x)", "'alpha' is not a float"),
        ("FusedConv <pads = 1> (x, x)", "'pads' is not a list of integers"),
        ("MultiHeadAttention (x)", "'num_heads' is missing"),
    ],
)
def test_a_node_that_breaks_its_schema_is_invalid(call, cause):
    with pytest.raises(epkit.InvalidModel, match=f"node 'odd'.*{cause}"):
        refined(f"g (float[2] x) => (y) {{ [odd] y = com.microsoft.{call} }}")


def test_an_unknown_attribute_is_never_ignored():
    with pytest.raises(epkit.UnsupportedModel, match=r"cpu: [^;]*unknown attribute 'speed'"):
        epkit.InferenceSession(gelu("speed = 0"), providers=["cpu"])
    with epkit.InferenceSession(gelu("_note = 1"), providers=["cpu"]) as session:
        (y,) = session.run(None, {"x": np.float32([0, 1])})
    np.testing.assert_allclose(y, [0, 0.841345], atol=1e-5)
