"""Rewrites of steps: they happen where they should, and never change a result."""

import numpy as np
import pytest
from cpu_testing import check_rewrite, examples, graph_model, normal, text_model
from hypothesis import given, strategies as st
from onnx import numpy_helper
from onnx.helper import make_node

WEIGHTS = {
    "w": normal(4, 4),
    "f": normal(4, 4, 3, 3) / 6,
    "row": normal(4, seed=1),
    "column": normal(4, 1),
    "planes": np.abs(normal(4, 1, 1)) + 0.5,
    "positive": np.abs(normal(4, seed=2)) + 0.5,
    "deep": normal(1, 1, 1, 1, 4),
    "huge": np.float32(1e30),
}


def kernels_for(body, outputs="float y", x=(2, 4, 4, 4), z=(2, 4, 4, 4)):
    feeds = {"x": normal(*x), "z": normal(*z, seed=3)}
    inputs = ", ".join(f"float[{','.join('?' * a.ndim)}] {name}" for name, a in feeds.items())
    model = text_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", 17)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(a), n) for n, a in WEIGHTS.items()
    )
    return check_rewrite(model, feeds)


@pytest.mark.parametrize(
    ("followers", "left"),
    [
        ("b = Add (row, a)  c = Mul (b, row)  d = Add (c, z)  y = Relu (d)", []),
        ("b = Div (a, positive)  c = Sub (b, row)  y = Tanh (c)", []),
        ("y = Add (a, column)", []),
        ("y = Add (a, deep)", []),
        ("y = Mul (a, deep)", ["Mul"]),
        ("y = Mul (a, column)", ["Mul"]),
        ("y = Mul (a, huge)", ["Mul"]),
        ("y = Sub (row, a)", ["Sub"]),
        ("y = Div (row, a)", ["Div"]),
        ("y = Add (a, a)", ["Add"]),
        ("b = Relu (a)  y = Add (b, row)", ["Add"]),
        ("b = Add (a, z)  y = Mul (b, row)", ["Mul"]),
        ("b = Add (a, z)  y = Add (b, x)", ["Add"]),
        ("b = Relu (a)  y = Add (a, b)", ["Activate", "Add"]),
        ("y = BatchNormalization (a, row, row, row, positive)", ["ChannelAffine"]),
    ],
)
def test_what_a_product_absorbs(followers, left):
    assert kernels_for(f"a = MatMul (x, w)  {followers}") == ["MatMul", *left]


def test_a_product_that_is_an_output_absorbs_nothing():
    assert kernels_for("a = MatMul (x, w)  y = Relu (a)", "float y, float a") == [
        "MatMul",
        "Activate",
    ]


@pytest.mark.parametrize(("x", "z"), [((3, 4), (2, 3, 4)), ((2, 3, 4), (3, 1)), ((1, 4), (0, 4))])
def test_a_residual_may_turn_out_to_broadcast(x, z):
    assert kernels_for("a = MatMul (x, w)  b = Add (a, z)  y = Tanh (b)", x=x, z=z) == ["MatMul"]


def test_a_residual_that_is_also_the_operand_is_not_overwritten():
    assert kernels_for("n = Neg (x)  a = MatMul (n, w)  y = Add (a, n)") == ["Neg", "MatMul"]


@pytest.mark.parametrize(
    ("perm", "kernels"),
    [("0, 1, 3, 2", ["MatMul"]), ("0, 2, 3, 1", ["Transpose", "MatMul"]), ("0, 1, 2, 3", None)],
)
@pytest.mark.parametrize("operands", ["t, z", "z, t", "t, w"])
def test_only_a_swap_of_the_matrix_axes_goes_into_a_product(perm, kernels, operands):
    found = kernels_for(f"t = Transpose <perm = [{perm}]> (x)  y = MatMul ({operands})")
    assert found == (kernels or ["Transpose", "MatMul"])


def _constant(name, values, dtype="int64"):
    shape = f"[{len(values)}]" if isinstance(values, list) else ""
    return f"{name} = Constant <value = {dtype}{shape} {{{str(values).strip('[]')}}}> ()  "


@pytest.mark.parametrize(
    ("pads", "pad", "conv", "absorbed"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 3], "Pad (a, p)", "<strides = [2, 2]>", True),
        ([0, 0, 1, 0, 0, 0, 0, 2], "Pad (a, p, zero)", "<pads = [1, 2, 0, 1]>", True),
        ([0, 0, 0, 0, 0, 0, 0, 0], "Pad (a, p)", "", True),
        ([0, 0, 0, 0, 0, 0, 1, 1], "Pad (a, p)", '<auto_pad = "VALID">', True),
        ([0, 0, 1, 1, 0, 0, 1, 1], "Pad (a, p, one)", "", False),
        ([0, 0, 1, 1, 0, 0, 1, 1], 'Pad <mode = "edge"> (a, p)', "", False),
        ([0, 0, 1, 1, 0, 0, 1, 1], "Pad (a, p)", '<auto_pad = "SAME_UPPER">', False),
        ([0, 0, -1, 1, 0, 0, 1, 1], "Pad (a, p)", "", False),
        ([1, 0, 1, 1, 0, 0, 1, 1], "Pad (a, p)", "", False),
        ([0, 1, 1, 1, 0, -1, 1, 1], "Pad (a, p)", "", False),
    ],
)
def test_only_zeros_around_an_image_go_into_a_convolution(pads, pad, conv, absorbed):
    body = _constant("p", pads) + _constant("zero", 0, "float") + _constant("one", 1, "float")
    body += f"a = Conv (x, f)  b = {pad}  y = Conv {conv} (b, f)"
    assert ("Pad" not in kernels_for(body, x=(2, 4, 7, 8))) == absorbed


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("g = HardSigmoid <alpha = 0.1666667, beta = 0.5> (a)  y = Mul (g, a)", True),
        ("s = Add (a, three)  g = Clip (s, zero, six)  m = Mul (a, g)  y = Div (m, six)", True),
        ("s = Add (three, a)  g = Clip (s, zero, six)  m = Div (g, six)  y = Mul (a, m)", True),
        ("s = Add (a, three)  g = Clip (s, zero, six)  m = Mul (g, a)  y = Mul (sixth, m)", True),
        ("g = HardSigmoid (a)  y = Mul (g, a)", False),
        ("g = HardSigmoid <alpha = 0.1666667, beta = 0.5> (x)  y = Mul (g, a)", False),
        ("s = Add (a, three)  g = Clip (s, zero, six)  y = Mul (a, g)", False),
        ("s = Add (x, three)  g = Clip (s, zero, six)  m = Mul (a, g)  y = Div (m, six)", False),
        ("s = Add (a, row)  g = Clip (s, zero, six)  m = Mul (a, g)  y = Div (m, six)", False),
        ("s = Add (a, three)  g = Clip (s, zero, three)  m = Mul (a, g)  y = Div (m, six)", False),
        ("s = Add (a, three)  g = Clip (s, zero, six)  m = Mul (a, g)  y = Div (six, m)", False),
        ("s = Add (a, three)  g = Clip (s, zero, six)  m = Mul (a, g)  y = Div (m, zero)", False),
    ],
)
def test_hard_swish_that_is_spelt_out(body, fused):
    numbers = {"zero": 0, "three": 3, "six": 6, "sixth": 0.16666667}
    constants = "".join(_constant(name, number, "float") for name, number in numbers.items())
    assert (kernels_for(f"{constants} a = MatMul (x, w)  {body}") == ["MatMul"]) == fused


def test_a_residual_block_is_two_steps_between_two_transposes():
    body = """
        a = Conv <pads = [1, 1, 1, 1]> (x, f)  b = BatchNormalization (a, row, row, row, positive)
        c = Relu (b)  d = Conv <pads = [1, 1, 1, 1]> (c, f, row)  e = Mul (d, planes)
        g = Add (e, x)  y = Relu (g)"""
    assert kernels_for(body) == ["Transpose", "Conv", "Conv", "Transpose"]


def test_a_channels_last_model_needs_no_transpose():
    body = """
        t = Transpose <perm = [0, 3, 1, 2]> (x)  a = Conv (t, f)  b = Relu (a)
        y = Transpose <perm = [0, 2, 3, 1]> (b)"""
    assert kernels_for(body) == ["Conv"]


def test_a_row_vector_is_not_a_bias_per_channel():
    assert "Mul" in kernels_for("a = Conv <pads = [1, 1, 1, 1]> (x, f)  y = Mul (a, row)")


class RandomGraph:
    """Every value has the shape [2, 4, 4, 4], so a wrong axis shows only as a wrong answer."""

    def __init__(self, draw):
        self.draw = draw
        self.nodes, self.constants, self.values = [], {}, ["x"]

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def value(self):
        return self.pick(*reversed(self.values[-3:]))

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = array
        return name

    def random(self, *shape):
        return self.constant(normal(*shape, seed=len(self.constants)) / 3)

    def integers(self, *values):
        return self.constant(np.int64(values))

    def node(self, op, *inputs, **attributes):
        self.nodes.append(make_node(op, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x):
        size, group = self.pick(1, 3), self.pick(1, 2, 4)
        weights = self.random(4, 4 // group, size, size)
        return self.node("Conv", x, weights, self.random(4), group=group, pads=[size // 2] * 4)

    def pool(self, x):
        return self.node(
            self.pick("MaxPool", "AveragePool"), x, kernel_shape=[2, 1], pads=[1, 0, 0, 0]
        )

    def product(self, x):
        return self.node("MatMul", x, self.pick(self.random(4, 4), self.value()))

    def activation(self, x):
        return self.node(self.pick("Relu", "Tanh", "Sigmoid", "Neg", "Softmax", "Identity"), x)

    def arithmetic(self, x):
        shape = self.pick((), (4,), (4, 1), (4, 1, 1), (1, 4, 1, 1), (2, 1, 4, 4))
        other = self.pick(self.value(), self.random(*shape), "z")
        return self.node(self.pick("Add", "Mul", "Sub", "Max"), *self.pick((x, other), (other, x)))

    def batch_norm(self, x):
        variance = self.constant(np.float32([1, 2, 3, 4]))
        return self.node("BatchNormalization", x, *(self.random(4) for _ in range(3)), variance)

    def transpose(self, x):
        return self.node("Transpose", x, perm=[0, *self.draw(st.permutations([1, 2, 3]))])

    def reduce(self, x):
        axes = self.integers(*self.pick([1], [2, 3], [-1]))
        return self.node("Sub", x, self.node("ReduceMean", x, axes, keepdims=1))

    def grow_and_cut(self, x):
        axis = self.pick(1, 2, 3)
        one_hot = np.arange(4) == axis
        grown = self.pick(
            lambda: self.node("Concat", x, self.value(), axis=axis - 4),
            lambda: self.node("Pad", x, self.integers(*one_hot * 3, *one_hot)),
            lambda: self.node("Resize", x, "", self.constant(np.float32(one_hot + 1))),
        )()
        return self.node("Slice", grown, self.integers(1), self.integers(5), self.integers(axis))


@examples(200)
@given(st.data())
def test_random_graphs(data):
    graph = RandomGraph(data.draw)
    growers = ["conv", "conv", "pool", "product", "activation", "arithmetic", "arithmetic"]
    growers += ["batch_norm", "transpose", "reduce", "grow_and_cut"]
    for grower in ["conv", *data.draw(st.lists(st.sampled_from(growers), min_size=3, max_size=9))]:
        graph.values.append(getattr(graph, grower)(graph.value()))
    outputs = dict.fromkeys([graph.values[-1], graph.pick(*graph.values[1:])])
    feeds = {"x": normal(2, 4, 4, 4), "z": normal(4, 4)}
    model = graph_model(
        graph.nodes, feeds, graph.constants, outputs=outputs, static=graph.pick(0, 1)
    )
    check_rewrite(model, feeds)


@examples(60)
@given(st.data())
def test_separable_blocks(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    narrow, wide, kernel = pick(3, 16), pick(7, 40), pick(1, 3, 5)
    stride, dilation, first_kernel = pick(1, 2, 3), pick(1, 1, 2), pick(0, 1, 1, 3)
    keeps_size = stride == 1 and pick(True, False)
    pads = [kernel // 2 * dilation] * 4 if keeps_size else [pick(0, 1, 6) for _ in range(4)]
    window = {"group": wide, "strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads}
    feeds = {
        "x": normal(pick(1, 3), narrow if first_kernel else wide, pick(9, 14, 57), pick(9, 50))
    }
    channels = feeds["x"].shape[1]
    constants = {
        "expand": normal(wide, channels, first_kernel, first_kernel) / 4,
        "depthwise": normal(wide, 1, kernel, kernel) / kernel,
        "project": normal(channels, wide, 1, 1) / 6,
        "bias": normal(wide),
    }
    expansion = [
        make_node("Conv", ["x", "expand", "bias"], ["a"], pads=[first_kernel // 2] * 4),
        make_node("Relu", ["a"], ["b"]),
    ]
    nodes = [
        *(expansion if first_kernel else []),
        make_node("Conv", ["b" if first_kernel else "x", "depthwise", "bias"], ["c"], **window),
        make_node("HardSwish", ["c"], ["d"]),
        make_node("Conv", ["d", "project"], ["e"]),
        make_node("Add", ["e", "x"], ["y"]) if keeps_size else make_node("Tanh", ["e"], ["y"]),
    ]
    kernels = check_rewrite(graph_model(nodes, feeds, constants), feeds)
    assert kernels == ["Transpose", "SeparableBlock", "Transpose"]


@pytest.mark.parametrize(("project", "outputs"), [(3, ["y"]), (1, ["y", "a"])])
def test_separable_block_near_misses(project, outputs):
    nodes = [make_node("Conv", ["x", "d"], ["a"], group=4), make_node("Conv", ["a", "p"], ["y"])]
    feeds = {"x": normal(1, 4, 20, 20)}
    constants = {"d": normal(4, 1, 3, 3), "p": normal(4, 4, project, project)}
    assert (
        check_rewrite(graph_model(nodes, feeds, constants, outputs=outputs), feeds).count("Conv")
        == 2
    )


@pytest.mark.parametrize(
    ("side", "outputs", "fuses"), [(1, ["y"], True), (1, ["y", "a"], False), (3, ["y"], False)]
)
def test_a_block_may_end_at_its_depthwise_stage(side, outputs, fuses):
    """Not if that would cost the first stage Winograd's method."""
    nodes = [make_node("Conv", ["x", "e"], ["a"]), make_node("Conv", ["a", "d"], ["y"], group=16)]
    feeds = {"x": normal(1, 16, 20, 20)}
    constants = {"e": normal(16, 16, side, side) / 4, "d": normal(16, 1, 3, 3) / 3}
    kernels = check_rewrite(graph_model(nodes, feeds, constants, outputs=outputs), feeds)
    assert ("SeparableBlock" in kernels) == fuses


@pytest.mark.parametrize(
    ("source", "index", "target", "folds"),
    [
        ("x", 0, "size, rest", True),
        ("x", -4, "size, rest", True),
        ("x", 1, "rest, size", True),
        ("x", 0, "rest, size", False),
        ("z", 0, "size, rest", False),
    ],
)
def test_a_reshape_target_folds_only_where_sizes_stay_in_place(source, index, target, folds):
    body = f"""
        index = Constant <value_int = {index}> ()  first = Constant <value_ints = [0]> ()
        rest = Constant <value_ints = [-1]> ()  shape = Shape ({source})
        picked = Gather (shape, index)  size = Unsqueeze (picked, first)
        target = Concat <axis = 0> ({target})  y = Reshape <allowzero = 1> (x, target)"""
    assert kernels_for(body, z=(8, 1)) == ([] if folds else ["Shape", "Gather", "Concat"])
