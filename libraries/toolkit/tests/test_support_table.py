"""What a support table takes, why it refuses the rest, and the page that says so."""

import functools
import importlib

import numpy as np
import pytest

from epkit.sdk import DataType
from epkit_toolkit import SupportTable
from libraries.toolkit.tests.tabled import Tabled, graph_of, noise, session_on

INPUTS = "float[1,2,5,5] x, float[2,2,3,3] w, float[2] b, int64[2] i, double[2] d, float[2,3] m"
CONSTANTS = "<float[2] k = {1, 2}, int64[1] one = {1}>"


def refusal(body, kernel, opset=21, table=None, **limits):
    (node,) = graph_of(f"g ({INPUTS}) => (y) {CONSTANTS} {{ {body} }}", opset).nodes
    supported = SupportTable(**{"opset": 21, **(table or {})})
    supported.add(node.op, kernel, **limits)
    return supported.refusal(node)


def one(x): ...
def two(x, y): ...
def many(*operands): ...


def odd(sizes):
    """Odd on every axis."""
    return all(size % 2 for size in sizes)


@pytest.mark.parametrize(
    ("body", "kernel", "limits", "reason"),
    [
        ("y = Relu(b)", one, {}, None),
        ("y = Relu(d)", one, {}, "input 0 (X) of Relu must be float, not double"),
        ("y = Relu(d)", one, {"types": [DataType.DOUBLE]}, None),
        ("y = Cast<to = 11>(b)", one, {}, "output 0 (output) of Cast must be float, not double"),
        ("y = Gather(b, i)", two, {}, None),
        ("y = Less(b, b)", two, {}, None),
        ("y = Pow(b, i)", two, {}, "input 1 (Y) of Pow must be float, not int64"),
        (
            "y = Gather(b, i)",
            two,
            {"input_types": {1: [DataType.INT32]}},
            "input 1 (indices) of Gather must be int32, not int64",
        ),
        ("y = Relu(x)", one, {"ranks": [1, 2]}, "a rank that is 1 or 2, not 4"),
        ("y = Add(x, x)", two, {"ranks": {1: range(4)}}, "input 1 (B) of Add must have a rank"),
        ("y = Add(b, b)", two, {"constant": [1]}, "input 1 (B) of Add must be a constant"),
        ("y = Add(b, k)", two, {"constant": [1]}, None),
        # Inputs and outputs that nothing mentions.
        ("y = Conv(x, w, b)", two, {}, "input 2 (B) of Conv is not supported"),
        ("y = Conv(x, w)", lambda x, w, b: 0, {}, "input 2 (B) of Conv must be given"),
        ('y = Clip(b, "", "")', one, {}, None),
        ("y = Max(b, b, b)", np.maximum, {}, "input 2 (data_0) of Max is not supported"),
        ("y = Max(b, b, b)", many, {}, None),
        ("y = Conv(x, w, b)", divmod, {}, "input 2 (B) of Conv is not supported"),
        ("y, z = MaxPool<kernel_shape = [1, 1]>(x)", one, {}, "output 1 (Indices) of MaxPool is"),
        # Attributes that nothing mentions.
        ("y = Gelu(b)", one, {}, None),
        ('y = Gelu<approximate = "tanh">(b)', one, {}, "must be 'none', not 'tanh'"),
        ("y = LayerNormalization<epsilon = 1e-12>(b, b)", two, {}, "must be 1e-05, not 1e-12"),
        ("y = Transpose<perm = [0, 1]>(m)", one, {}, "the attribute perm of Transpose is not"),
        (
            "y = Conv<kernel_shape = [3, 3], pads = [0, 0, 0, 0], strides = [1, 1]>(x, w)",
            two,
            {},
            None,
        ),
        ("y = Conv<strides = [1, 2]>(x, w)", two, {}, "strides of Conv must be 1, not (1, 2)"),
        ("y = com.microsoft.QuickGelu<alpha = 2.0>(b)", one, {}, "must be 1.702, not 2"),
        ("y = com.microsoft.Gelu<novel = 1>(b)", one, {}, "novel of com.microsoft.Gelu is not"),
        ("y = Elu<alpha = 2.0>(b)", functools.partial(lambda x, *, alpha: 0, alpha=1), {}, "be 1,"),
        # Attributes that the kernel or a limit mentions.
        ('y = Gelu<approximate = "tanh">(b)', lambda x, *, approximate: 0, {}, None),
        ("y = Conv<strides = [1, 2]>(x, w)", two, {"attributes": ["strides"]}, None),
        ("y = Conv<strides = [1, 2]>(x, w)", two, {"attributes": {"strides": [1, 2]}}, None),
        ("y = Conv<strides = [3, 1]>(x, w)", two, {"attributes": {"strides": [1, 2]}}, "1 or 2,"),
        ("y = Conv<strides = [2, 1]>(x, w)", two, {"attributes": {"strides": (1, 2)}}, "(1, 2),"),
        ("y = Conv<strides = [2, 1]>(x, w)", two, {"attributes": {"strides": odd}}, "be odd on"),
        ("y = Elu<alpha = 0.1>(b)", one, {"attributes": {"alpha": 0.1}}, None),
        ("y = Elu(b)", one, {"attributes": {"alpha": 0.1}}, "must be 0.1, not 1"),
        ("y = Relu(b)", one, {"refuse": lambda node: "it is Monday"}, "it is Monday"),
        ("y = Relu(b)", one, {"table": {"opset": 13}}, "version 14 of Relu is newer than"),
        ("y = Relu(x)", one, {"table": {"max_rank": 3}}, "a rank that is from 0 to 3, not 4"),
    ],
)
def test_a_node_is_taken_or_refused_with_its_reason(body, kernel, limits, reason):
    found = refusal(body, kernel, **limits)
    assert found is None if reason is None else reason in found


def test_old_versions_are_refused_where_they_meant_something_else():
    def softmax(x, *, axis): ...

    assert "from opset 13, and this is its version 11" in refusal("y = Softmax(x)", softmax, 11)
    assert refusal("y = Softmax<axis = 3>(x)", softmax, 11) is None
    assert refusal("y = Softmax(x)", softmax, 11, since=1) is None
    assert refusal("y = Relu(b)", one, 12, since=12) is None
    assert "from opset 13" in refusal("y = Relu(b)", one, 12, since=13)


def test_an_old_attribute_that_became_an_input_is_one():
    assert refusal("y = Squeeze<axes = [0]>(x)", two, 11) is None
    assert "input 1 (axes) of Squeeze is not" in refusal("y = Squeeze<axes = [0]>(x)", one, 11)


def test_an_attribute_that_an_old_version_lacks_has_its_default():
    def top(x, k, *, largest):
        order = np.argsort(-x if largest else x)[: k.item()]
        return x[order], order

    table = SupportTable(opset=21)
    table.add("TopK", top, outputs=2)
    with session_on(Tabled(table), "g (float[3] x) => (y, i) { y, i = TopK<k = 1>(x) }", 9) as run:
        assert run.placement.counts == {"tabled": 1}
        assert run.run(None, {"x": np.float32([1, 3, 2])}) == [3, 1]


def test_mistakes_in_the_table_are_named():
    with pytest.raises(TypeError, match="Softmax has no attribute 'dim'; it has axis"):
        refusal("y = Softmax(b)", lambda x, *, dim: 0)
    with pytest.raises(TypeError, match="'rank', which is not one of types"):
        SupportTable(opset=21).add("Relu", one, rank=4)
    with pytest.raises(RuntimeError, match="Relu has two"):
        SupportTable({"Relu": one}, opset=21).add(["Tanh", "Relu"], one)


def test_a_packages_modules_are_imported_at_the_first_use(tmp_path, monkeypatch):
    (tmp_path / "lazy_kernels").mkdir()
    (tmp_path / "lazy_kernels/__init__.py").write_text(
        "import epkit_toolkit\ntable = epkit_toolkit.SupportTable(opset=21, package=__name__)"
    )
    (tmp_path / "lazy_kernels/signs.py").write_text("from . import table\ntable.add('Abs', abs)")
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("lazy_kernels")
    assert not hasattr(package, "signs")
    assert package.table.ops == ["Abs"]


def test_with_static_shapes_core_supplies_an_input_that_must_be_constant():
    table = SupportTable(opset=21)
    table.add("Add", np.add, prepare={1: lambda node, array: array * 10})
    text = "g (float[2] x, float[2] w) => (y) { y = Add(x, w) }"
    with session_on(Tabled(table, static_shapes=True), text) as session:
        for w in (1, 2):
            (y,) = session.run(None, {"x": np.float32([0, 1]), "w": np.float32([w, w])})
            assert y.tolist() == [10 * w, 10 * w + 1]


def test_the_toolkits_fusions_are_claimed_where_the_table_has_their_kernel():
    table = SupportTable({"Swish": lambda x, *, alpha: x / (1 + np.exp(-alpha * x))}, opset=24)
    text = "g (float[4] x) => (y) { s = Sigmoid(x) y = Mul(x, s) }"
    with session_on(provider := Tabled(table), text) as session:
        (y,) = session.run(None, {"x": (x := noise(4))})
    assert [step.name for step in provider.compiled[0].steps] == ["Swish"]
    np.testing.assert_allclose(y, x / (1 + np.exp(-x)), rtol=1e-6)


def test_the_page_states_what_was_declared_and_what_follows_from_silence():
    table = SupportTable({"Max": np.maximum, "Softmax": one}, opset=21, max_rank=5)
    table.add("Conv", two, ranks=4, constant=[1], attributes={"strides": [1, 2], "pads": ...})
    assert table.markdown().splitlines()[2:] == [
        "| `Conv` | 1, 11 | float | no input 2 (B); the rank of input 0 (X) is 4; input 1 (W) is a "
        "constant; `auto_pad` is 'NOTSET'; `dilations` is 1; `group` is 1; `strides` is 1 or 2 |",
        "| `Max` | 1, 6, 8, 12, 13 | float | exactly 2 inputs |",
        "| `Softmax` | 13 | float | `axis` is -1; older versions along the last axis |",
        "",
        "Where no rank is stated, tensors have at most 5 axes.",
    ]
