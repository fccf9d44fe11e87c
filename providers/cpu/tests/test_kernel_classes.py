"""The kernels' classes agree with the native kernels and with ONNX, or else there is an error."""

import numpy as np
import onnx
import pytest

import epkit
from epkit.sdk import Node, Value
from epkit_cpu import _kernels as kernels, _native, _registry
from epkit_cpu._assembly import assemble
from epkit_cpu._kernel import BY_NAME
from epkit_cpu._steps import Routine, Step

X, Y, Z = (Value.of(name, np.zeros((2, 2), np.float32)) for name in "xyz")

# Their lowerings call `from_node` too.
NEARLY_DIRECT = {
    *("Attention", "AveragePool", "CastLike", "Conv", "ConvTranspose", "DequantizePacked"),
    *("Einsum", "FeatureVectorizer", "GlobalLpPool", "GridSample", "IsInf", "LayerNormalization"),
    *("Loop", "LpPool", "LRN", "MaxPool", "Normalizer", "RandomNormal", "RandomNormalLike"),
    *("RandomUniform", "RandomUniformLike", "Resize", "RMSNormalization", "RoiAlign"),
    *("SequenceMap", "TfIdfVectorizer"),
}


def construct(kernel):
    result = Value("result", None)
    assemble(Routine((), (result,), [Step(kernel, [result], ("node",))]), nested=False)


def test_every_native_kernel_has_a_class_and_no_other_does():
    described = [name for name, kind in BY_NAME.items() if not kind.__subclasses__()]
    assert sorted(described) == sorted(_native.kernel_names())


def test_operands_are_names_for_positions():
    conv = kernels.Conv(X, Y)
    assert (conv.x, conv.weights, conv.bias, conv.residual) == (X, Y, None, None)
    twin = conv.copy()
    twin.residual, twin.group = Z, 2
    assert (twin.inputs, twin.attributes()["group"]) == ([X, Y, None, Z], 2)
    assert (conv.inputs, conv.attributes()["group"]) == ([X, Y], 1)
    assert kernels.Conv(X, weights=Y, residual=Z).inputs == twin.inputs

    concat = kernels.Concat([X, Y], axis=0)
    assert concat.inputs == concat.parts == [X, Y]
    concat.parts = [Z]
    assert concat.inputs == [Z]


def test_a_misspelt_attribute_is_an_error():
    construct(kernels.Flatten(X, axis=0))
    with pytest.raises(TypeError, match="Flatten has no attribute 'axes'"):
        kernels.Flatten(X, axes=0)
    with pytest.raises(epkit.CompileError, match="Flatten has no attribute 'axes'"):
        kernels.Flatten.from_node(Node("node", "Flatten", "", 21, (X,), (), {"axes": 0}))
    flatten = kernels.Flatten(X)
    flatten.axes = 0
    with pytest.raises(RuntimeError, match="Flatten does not read the attribute 'axes'"):
        construct(flatten)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (kernels.Flatten(X), "axis"),
        (kernels.Trilu(X), "upper"),
        (kernels.Transpose(X), "perm"),
        (kernels.MatMul(X, Y), "alpha"),
        (kernels.Normalizer(X), "norm"),
    ],
)
def test_native_kernels_have_no_defaults_of_their_own(kernel, name):
    construct(kernel)
    setattr(kernel, name, None)
    with pytest.raises(epkit.InvalidModel, match=f"the attribute '{name}' is missing"):
        construct(kernel)


def test_kernels_know_the_attributes_of_their_operators_in_every_opset():
    checked = set()
    for schema in onnx.defs.get_all_schemas_with_history():
        name, version = schema.name, schema.since_version
        operator = _registry.all_operators().get(f"{schema.domain}.{name}".lstrip("."))
        if operator is None or name not in BY_NAME or (operator.refuse and version < 7):
            continue
        if operator.lower is _registry.lower_directly or name in NEARLY_DIRECT:
            attributes = dict.fromkeys(schema.attributes, 0)
            node = Node(f"{name}-{version}", name, schema.domain, version, (), (), attributes)
            BY_NAME[name].from_node(node, ())
            checked.add(name)
    assert checked > NEARLY_DIRECT
