"""What is claimed computes as a DPU would, and what is refused says why."""

import numpy as np
import onnx
import pytest

import epkit
from epkit.errors import FallbackWarning, InvalidOption
from providers.vitisai.tests import qdq

SHAPE = (2, 4, 9, 8)


def reshaped(net, *shape):
    return net.layer("Reshape", net.x, net.constant(np.array(shape)), fix_point=3)


LAYERS = {
    "conv": lambda n: n.conv(n.x, 5, 4, 3, 2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]),
    "conv with leftover": lambda n: n.conv(n.x, 3, 4, 2, 3, strides=[3, 4], then="Relu"),
    "conv same upper": lambda n: n.conv(n.x, 3, 4, 2, 4, auto_pad="SAME_UPPER", then="LeakyRelu"),
    "conv same lower": lambda n: n.conv(n.x, 3, 4, 2, 4, auto_pad="SAME_LOWER", then="Relu6"),
    "conv without bias": lambda n: n.layer("Conv", n.x, n.weights(19, 4, 1, 1)),
    "depthwise": lambda n: n.conv(
        n.x, 4, 1, 3, 2, group=4, strides=[1, 2], pads=[1] * 4, then="Relu6"
    ),
    "transposed": lambda n: n.conv(n.x, 4, 3, 2, 2, op="ConvTranspose", strides=[2, 2]),
    "transposed and padded": lambda n: n.conv(
        n.x,
        4,
        5,
        3,
        4,
        op="ConvTranspose",
        strides=[2, 3],
        pads=[1, 2, 1, 1],
        output_padding=[1, 0],
    ),
    "max pool": lambda n: n.layer(
        "MaxPool", n.x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    ),
    "max pool floor": lambda n: n.layer("MaxPool", n.x, kernel_shape=[2, 3], strides=[2, 2]),
    "max pool ceil": lambda n: n.layer(
        "MaxPool", n.x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1
    ),
    "global max pool": lambda n: n.layer("GlobalMaxPool", n.x),
    "average 2x2": lambda n: n.layer("AveragePool", n.x, kernel_shape=[2, 2], strides=[2, 2]),
    "average 3x3": lambda n: n.layer(
        "AveragePool", n.x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1, then=63 / 64
    ),
    "add": lambda n: n.layer(
        "Add", n.x, n.conv(n.x, 4, 4, 1, 1, fix_point=5), then="Relu", fix_point=3
    ),
    "square": lambda n: n.layer("Mul", n.x, n.x),
    "hard sigmoid": lambda n: n.layer(
        "HardSigmoid", n.x, alpha=1 / 6, then=6 * 2731 / 2**14, fix_point=7
    ),
    "concat channels": lambda n: n.layer(
        "Concat", n.x, n.conv(n.x, 3, 4, 1, 1, fix_point=5), axis=1
    ),
    "concat columns": lambda n: n.layer("Concat", n.x, n.x, axis=-1),
    "reshape to image": lambda n: reshaped(n, 2, 6, 16, 3),
    "reshape to rows": lambda n: reshaped(n, 0, 12, -1),
    "gemm": lambda n: n.layer(
        "Gemm", reshaped(n, 2, -1), n.weights(6, 288), n.weights(6), transB=1, fix_point=2
    ),
    "matmul": lambda n: n.layer("MatMul", n.layer("Flatten", n.x), n.weights(288, 6), fix_point=2),
}

REFUSALS = {
    "stride is 9, outside DPUCZDX8G_ISA1_B4096's limit of 1-8": lambda n: n.conv(
        n.x, 2, 4, 1, 1, strides=[9, 1]
    ),
    "kernel size is 17": lambda n: n.conv(n.x, 2, 4, 17, 1, pads=[4, 0, 4, 0]),
    "padding is 1, outside the limit of 0 to 0": lambda n: n.conv(n.x, 2, 4, 1, 1, pads=[1] * 4),
    "output channels is 4097": lambda n: n.conv(n.x, 4097, 4, 1, 1),
    "one group, or one for each channel": lambda n: n.conv(n.x, 4, 2, 1, 1, group=2),
    "cannot fuse leaky-relu into depthwise": lambda n: n.conv(
        n.x, 4, 1, 1, 1, group=4, then="LeakyRelu"
    ),
    "ReLU6 is not known to stop at 6": lambda n: n.conv(n.x, 4, 4, 1, 1, then="Relu6", fix_point=3),
    "products to its output is -1": lambda n: n.conv(n.x, 4, 4, 1, 1, fix_point=13),
    "powers of two": lambda n: n.conv(n.x, 4, 4, 1, 1, fix_point=3.5),
    "uint8 with 128": lambda n: n.fix(n.node("Add", n.x, n.x), 3, zero_point=7),
    "0.984375 times the true one": lambda n: n.layer("AveragePool", n.x, kernel_shape=[3, 3]),
    "count_include_pad=1": lambda n: n.layer("AveragePool", n.x, kernel_shape=[2, 2], pads=[1] * 4),
    "alpha of 1/6": lambda n: n.layer("HardSigmoid", n.x, fix_point=7),
    "batch axis": lambda n: n.layer("Concat", n.x, n.x, axis=0),
    "only as weights": lambda n: n.layer("Add", n.x, n.weights(*SHAPE)),
    "not offloaded": lambda n: n.layer("Tanh", n.x),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, tmp_path):
    net = qdq.Net(*SHAPE)
    model = net.model(LAYERS[name](net))
    session = qdq.emulated(model, export_dir=str(tmp_path))  # XIR checks the export's shapes.
    assert qdq.left_to_others(session) == ["QuantizeLinear", "DequantizeLinear"]
    qdq.assert_as_on_a_dpu(session, model, qdq.feeds(*SHAPE))


@pytest.mark.parametrize("seed", range(40))
def test_random_window(seed, tmp_path):
    random = np.random.default_rng(seed)
    kernel, strides, dilations = random.integers(1, 4, (3, 2)).tolist()
    pads = random.integers(0, kernel * 2).tolist()
    channels = int(random.integers(1, 20))
    shape = (1, channels, *random.integers(7, 12, 2).tolist())
    net, window = qdq.Net(*shape), {"strides": strides, "pads": pads}
    if seed % 4 == 0:
        result = net.layer("MaxPool", net.x, kernel_shape=kernel, ceil_mode=seed % 3 % 2, **window)
    else:
        weights, kind = [
            ((5, channels), {}),
            ((channels, 1), {"group": channels}),
            ((channels, 5), {"op": "ConvTranspose"}),
        ][seed % 4 - 1]
        result = net.conv(net.x, *weights, *kernel, dilations=dilations, **window, **kind)
    model = net.model(result)
    session = qdq.emulated(model, export_dir=str(tmp_path))
    qdq.assert_as_on_a_dpu(session, model, qdq.feeds(*shape))


@pytest.mark.parametrize("reason", REFUSALS)
def test_refusal(reason):
    net = qdq.Net(*SHAPE)
    with pytest.warns(FallbackWarning):
        session = qdq.emulated(net.model(REFUSALS[reason](net)))
    assert any(reason in each.reason for each in session.placement.refusals)


def test_limits_are_those_of_the_target():
    net = qdq.Net(1, 2064, 1, 1)
    model = net.model(net.conv(net.x, 2, 2064, 1, 1))
    assert qdq.dpu_partitions(qdq.emulated(model, target="0x101000016010407")) == 1
    with pytest.warns(FallbackWarning, match="is 2064, outside the limit of 1 to 2048"):
        qdq.emulated(model, target="DPUCZDX8G_ISA1_B512")


def test_every_known_target_takes_a_convolution(amd_data):
    net = qdq.Net(*SHAPE)
    model = net.model(net.conv(net.x, 4, 4, 3, 3, then="Relu"))
    for target in (amd_data / "dpu_targets.txt").read_text().split()[::2]:
        assert qdq.dpu_partitions(qdq.emulated(model, target=target)) == 1


def test_float_model_is_told_how_to_quantize():
    net = qdq.Net(*SHAPE)
    net.nodes.clear()
    with pytest.warns(FallbackWarning, match="Quark's XINT8"):
        qdq.emulated(net.model(net.node("Add", "x", "x")))


def test_any_batch_through_several_subgraphs():
    model = qdq.branching_model()
    session = qdq.emulated(model)
    for batch in (1, 5):
        qdq.assert_as_on_a_dpu(session, model, qdq.feeds(batch, 3, 6, 5))
    assert [each.shape for each in session.run(None, qdq.feeds(0, 3, 6, 5))] == [
        (0, 7),
        (0, 4, 6, 5),
    ]


@pytest.mark.parametrize("zero_point", [0, 128])
def test_tensors_shared_with_the_cpu_and_between_partitions(zero_point):
    net = qdq.Net(*SHAPE)
    shared = net.fix(net.node("Add", net.x, net.x), 3, zero_point)
    detour = net.layer("Neg", net.conv(shared, 4, 4, 1, 1))
    model = net.model(net.layer("Add", detour, shared), net.layer("Abs", net.x))
    session = qdq.emulated(model)
    assert qdq.dpu_partitions(session) == 2
    qdq.assert_as_on_a_dpu(session, model, qdq.feeds(*SHAPE))


def test_profiling_starts_in_a_live_session():
    session, feeds = qdq.emulated(qdq.branching_model(1)), qdq.feeds(1, 3, 6, 5)
    session.run(None, feeds)
    with session.profile() as profile:
        session.run(None, feeds)
    session.run(None, feeds)
    spans = [
        (event["name"], details)
        for event in profile.events
        if "subgraph" in (details := event.get("args", {}).get("details", {}))
    ]
    phases = ["upload", "execute", "download"]
    assert [name for name, _ in spans] == [*phases, "host", *phases]
    assert spans[-2][1]["workload"] == 2 * 120 * 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "X2"}, "Ryzen AI NPUs are not covered"),
        ({"target": "0xff00000000000000"}, "has no DPU 0xff"),
        ({"cacheDir": "folder"}, "EPKIT_CACHE_DIR"),
        ({"cache_key": "key"}, "derives its cache keys"),
        ({"config_file": "vaip_config.json"}, "option `target`"),
    ],
)
def test_bad_option(options, message):
    with pytest.raises(InvalidOption, match=message):
        qdq.emulated(qdq.branching_model(1), **options)


@pytest.mark.parametrize("position", [1, -2])
def test_an_unknown_attribute_of_a_microsoft_conversion_is_refused(position):
    net = qdq.Net(*SHAPE)
    output = net.layer("MaxPool", net.x, kernel_shape=[2, 2])
    net.nodes[position].domain = "com.microsoft"
    net.nodes[position].attribute.append(onnx.helper.make_attribute("speed", 0))
    with pytest.raises(epkit.UnsupportedModel, match=r"vitisai: [^;]*unknown attribute 'speed'"):
        qdq.emulated(net.model(output))
