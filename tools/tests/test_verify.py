"""`epkit verify`."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
from epkit_tools._verify import rounding
from epkit_tools._verify.differences import Limit, difference
from epkit_tools._verify.pieces import narrowed
from tests.systems import CRASH

CHAIN = """g (float[4, 8] x) => (float[4, 8] y) {
    [a] first = Tanh (x)
    [b] second = Exp (first)
    [c] third = Add (second, first)
    [d] fourth = Relu (third)
    [e] y = Mul (fourth, fourth)
}"""
BLOCK = """g (float[1, 2, n, 4] x, float[1, 1, 1, n] mask) => (float[1, 2, n, 4] y)
<float epsilon = {1e-12}, float two = {2}, int64[1] last = {-1},
 float[2, 2, 1, 1] w = {1, -2, 3, 1}> {
    [transpose] key = Transpose <perm = [0, 1, 3, 2]> (x)
    [scores] scores = MatMul (x, key)
    [mask] masked = Add (scores, mask)
    [softmax] weights = Softmax (masked)
    [mix] mixed = MatMul (weights, x)
    [mean] mean = ReduceMean (mixed, last)
    [center] centered = Sub (mixed, mean)
    [square] squares = Pow (centered, two)
    [variance] variance = ReduceMean (squares, last)
    [epsilon] safe = Add (variance, epsilon)
    [root] deviation = Sqrt (safe)
    [divide] normal = Div (centered, deviation)
    [conv] convolved = Conv (normal, w)
    [relu] y = Relu (convolved)
}"""
WARM = """g (float[2] x) => (float[2] y) {
    [a] first = Neg (x)  [b] second = Exp (first)  [c] third = Tanh (second)  [d] y = Abs (third)
}"""
FUSING = str(Path(__file__).with_name("fusing.py"))
MICROSOFT = '"" : 21, "com.microsoft" : 1'


@pytest.fixture
def verify(cli, model_file, flawed_installed):
    """Verifies `flawed`, or `fusing`, with the reference provider behind it and as the judge."""

    def run(provider, model, *more, trusted="reference"):
        path = model if isinstance(model, Path) else model_file(model)
        providers = [
            "-p",
            provider.replace("fusing", FUSING, 1),
            "-p",
            "reference",
            "--trusted",
            trusted,
        ]
        return cli("verify", path, *providers, *more)

    return run


def with_weights(path, **weights):
    model = onnx.load(path)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    onnx.save(model, path, save_as_external_data=True, location="weights")
    return path


def reasons(report):
    return {node: each["reason"] for each in report["not_compared"] for node in each["nodes"]}


def test_agreement_says_what_was_compared(verify):
    done = verify("flawed", CHAIN, "--json")
    report = done.json
    assert (done.status, report["agrees"], report["first_divergence"]) == (0, True, None)
    assert (report["providers"], report["trusted"]) == (["flawed", "reference"], ["reference"])
    assert report["compared"] == {"flawed": 2}
    assert reasons(report) == dict.fromkeys("abe", "the same provider ran it on both sides")


def test_names_each_wrong_node_with_its_own_error(verify):
    done = verify("flawed:flaw=rounds", CHAIN, "--json")
    found = done.json["first_divergence"]
    assert (done.status, found["node"], found["op"], found["provider"]) == (1, "c", "Add", "flawed")
    errors = {each["node"]: each["relative_error"] for each in done.json["divergences"]}
    assert errors == pytest.approx({"c": 0.002, "d": 0.002}, rel=0.01)


def test_tolerance_follows_the_precision_unless_given(verify):
    assert verify("flawed:flaw=rounds_and_admits", CHAIN).status == 0
    done = verify("flawed:flaw=rounds_and_admits", CHAIN, "--tolerance", "1e-3")
    assert done.status == 1
    assert "First node that diverges: c (Add) on flawed" in done.out


def test_finds_a_fusion_that_nothing_announces(verify):
    found = verify("flawed:flaw=fuses_wrongly", CHAIN, "--json").json["first_divergence"]
    assert (found["node"], found["nodes"], found["when_fused"]) == ("d", ["c", "d"], True)


@pytest.mark.parametrize(
    ("fault", "nodes"),
    [
        ("drops_mask", ["mask", "softmax"]),
        ("fixes_epsilon", ["epsilon", "root"]),
        ("drops_activation", ["conv", "relu"]),
    ],
)
def test_names_the_nodes_of_a_wrong_fusion(verify, fault, nodes):
    np.save("mask.npy", np.float32([[[[0, 0, -1e4]]]]))
    report = verify(
        f"fusing:fault={fault}", BLOCK, "-i", "mask=mask.npy", "--shape", "n=3", "--json"
    )
    (found,) = report.json["divergences"]
    assert (report.status, found["nodes"], found["when_fused"]) == (1, nodes, True)


def test_nodes_that_are_only_taken_together(verify):
    done = verify("fusing:takes=pairs,fault=takes_tanh_for_sigmoid", WARM, "--json")
    assert done.json["compared"] == {"fusing": 2}
    assert done.json["first_divergence"]["nodes"] == ["b", "c"]


def test_goes_into_branches_and_loops(verify):
    text = """g (float[2] x, bool flag) => (float[2] y) <int64 count = {3}> {
        y = If (flag) <
            then_branch = t () => (float[2] a) {
                start = Neg (x)
                a = Loop (count, flag, start) <
                    body = l (int64 i, bool go, float[2] s) => (bool on, float[2] r) {
                        on = Identity (go)  sum = Add (s, x)  [culprit] r = Tanh (sum) }> },
            else_branch = e () => (float[2] b) { b = Tanh (x) }> }"""
    found = verify("fusing:fault=takes_tanh_for_sigmoid", text, "--json").json["first_divergence"]
    assert (found["nodes"], found["provider"]) == (["culprit"], "fusing")


def test_a_model_that_magnifies_rounding_is_not_blamed_on_a_fusion(verify):
    text = """g (float[64] x) => (float[64] y) <float rate = {30000}> {
        [phase] phase = Mul (x, rate)  [wave] y = Sin (phase) }"""
    done = verify("fusing:fault=rounds_factors_down", text, "--json")
    found = done.json["first_divergence"]
    assert (done.status, found["nodes"]) == (1, ["phase", "wave"])
    assert (found["ill_conditioned"], found["when_fused"]) == (True, False)


@pytest.fixture
def quantized(model_file):
    """Layers whose exact sums are often ties, which the two sides are free to round otherwise."""
    rng, layers = np.random.default_rng(0), range(6)
    body = "".join(
        f"""x{i} = DequantizeLinear (q{i}, step, zero)
        w{i} = DequantizeLinear (codes{i}, small)
        [product{i}] p{i} = MatMul (x{i}, w{i})
        q{i + 1} = QuantizeLinear (p{i}, step, zero) """
        for i in layers
    )
    path = model_file(f"""g (float[64, 64] x) => (float[64, 64] y)
        <float step = {{0.03}}, float small = {{0.1}}, uint8 zero = {{128}}> {{
        q0 = QuantizeLinear (x, step, zero) {body} y = DequantizeLinear (q6, step, zero) }}""")
    weights = {f"codes{i}": rng.integers(-2, 3, (64, 64), np.int8) for i in layers}
    return with_weights(path, **weights)


def test_rounding_another_way_is_no_divergence(cli, quantized):
    report = cli("verify", quantized, "-p", "cpu", "--json").json
    (output,) = report["outputs"]
    assert (report["agrees"], report["compared"]) == (True, {"cpu": 26})
    assert output["relative_error"] > 10 * output["tolerance"]
    assert 0 < output["steps"] <= 1


def test_a_wrong_quantized_group_is_judged_in_steps(verify, quantized):
    found = verify("fusing:fault=misreads_output_scale", quantized, "--json").json["divergences"]
    assert [each["node"] for each in found] == [f"product{i}" for i in range(6)]
    assert all(each["steps"] > 1 for each in found)


def test_int8_activations_of_a_low_bit_product(cli, verify, model_file):
    text = """g (float[4, 128] x) => (float[4, 32] y) {
        [product] y = com.microsoft.MatMulNBits
            <K = 128, N = 32, block_size = 32, accuracy_level = 4> (x, codes, scales) }"""
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 256, (32, 4, 16), np.uint8), rng.random((32, 4), np.float32)
    path = with_weights(model_file(text, MICROSOFT), codes=codes, scales=scales)
    right = cli("verify", path, "-p", "cpu", "--json").json
    assert (right["agrees"], right["trusted"]) == (True, ["reference-decomposed"])
    assert right["outputs"][0]["relative_error"] > 1e-4
    wrong = verify("fusing:fault=misreads_block_scales", path, "--json", trusted="cpu").json
    assert (wrong["first_divergence"]["node"], wrong["first_divergence"]["steps"] > 1) == (
        "product",
        True,
    )


def test_control_flow_sequences_functions_and_chance_in_a_compiled_file(cli, model_file):
    text = """g (float[3] x, bool flag) => (float[3] y, float[3] noisy) <float two = {2}> {
        [fold] four = Mul (two, two)
        [call] called = local.Twice (x)
        [pack] both = SequenceConstruct (x, called)
        [branch] chosen = If (flag) <
            then_branch = t () => (float[3] a) {
                first = Constant <value_int = 1> ()  a = SequenceAt (both, first) },
            else_branch = e () => (float[3] b) { b = Neg (x) }>
        [scale] y = Mul (chosen, four)
        [draw] noise = RandomNormalLike (x)
        [add] noisy = Add (noise, y)
    }
    <domain: "local", opset_import: ["" : 21]> Twice (a) => (b) { b = Add (a, a) }"""
    path = model_file(text, '"" : 21, "local" : 1')
    epkit.compile(path, "model.epkit", providers=["cpu", "reference"])
    report = cli("verify", "model.epkit", "--json").json
    assert (report["agrees"], report["compared"]) == (True, {"cpu": 5})
    assert reasons(report) == {"fold": "it was folded into a constant", "draw": "it is random"}
    assert [output["agrees"] for output in report["outputs"]] == [True, None]


def test_static_shapes_fold_the_arithmetic_on_shapes(verify):
    text = """g (float[n] x) => (float[n] y) {
        [size] size = Size (x)  [cast] count = Cast <to = 1> (size)
        [mean] part = Div (x, count)  [tanh] y = Tanh (part) }"""
    provider = "fusing:takes=static,fault=takes_tanh_for_sigmoid"
    report = verify(provider, text, "--shape", "n=3", "--json").json
    assert (report["compared"], set(reasons(report))) == ({"fusing": 2}, {"size", "cast"})
    assert report["first_divergence"]["nodes"] == ["tanh"]


def test_a_provider_is_not_verified_against_itself(cli, model_file):
    done = cli("verify", model_file(CHAIN), "-p", "cpu", "--trusted", "cpu")
    assert done.status == 1
    assert "Nothing that cpu computed was compared" in done.out
    assert "agrees" not in done.out


def test_a_provider_that_ran_nothing_is_not_verified(verify):
    done = verify("flawed", WARM)
    assert done.status == 1
    assert done.err.splitlines()[-1] == "error: flawed ran no node, so nothing is verified"


def test_a_segfault_is_reported_with_its_node(verify):
    done = verify("fusing:fault=segfaults", WARM)
    assert done.status == 1
    assert f"fusing crashed or hung while running: the process ended ({CRASH}" in done.out
    assert "It does so on: c (Tanh) on fusing, in partition fusing#0" in done.out


@pytest.mark.parametrize(
    ("provider", "stage", "cause", "node"),
    [
        ("fusing:fault=aborts_compiling", "compiling", "Aborted", "c"),
        ("flawed:flaw=probe_aborts", "compiling", "Aborted", None),
    ],
)
def test_an_abort_is_reported(verify, provider, stage, cause, node):
    done = verify(provider, WARM, "--json")
    crash = done.json["crash"]
    assert (done.status, done.json["agrees"], crash["stage"]) == (1, False, stage)
    assert cause in crash["cause"]
    assert (crash["place"] and crash["place"]["node"]) == node


def test_a_hang_is_reported(verify):
    done = verify(
        "flawed:flaw=hangs", "g (float[2] x) => (float[2] y) { y = Relu (x) }", "--timeout", "2"
    )
    assert done.status == 1
    assert "no answer within 2 s" in done.out


def test_a_device_error_is_not_hidden_by_a_failover(verify):
    assert verify("fusing:fault=overheats", WARM).is_one_error("fusing", "too hot")


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, epkit.sdk.DataType.FLOAT8E4M3FN.numpy])
def test_codes_may_move_by_one_step_but_not_most_of_them(dtype):
    rng = np.random.default_rng(0)
    codes = rng.integers(20, 100, 4096).astype(dtype)
    once = rounding.shaken_codes(codes, rng)
    assert difference("q", once, codes, Limit(None), is_code=True).steps == 1
    assert difference("q", once, codes, Limit(None), is_code=True).agrees
    assert not difference("q", once, codes, Limit(1e-4), is_code=True).agrees
    assert not difference("q", codes[::-1], codes, Limit(None), is_code=True).agrees


def test_truncating_in_place_of_rounding_is_wrong():
    exact = np.random.default_rng(0).uniform(10, 200, 4096)
    found = difference("q", np.uint8(exact), np.uint8(exact.round()), Limit(None), is_code=True)
    assert (found.steps, found.agrees) == (1, False)


def test_large_integers_must_be_equal():
    assert not difference("i", np.int64([2**60 + 1]), np.int64([2**60]), Limit(None)).agrees


@pytest.mark.parametrize("guilty", [{0}, {4999}, {2499, 2500}, {1200, 1207, 1230}])
def test_narrowing_thousands_of_nodes_takes_few_trials(guilty):
    trials = []

    def fails(piece):
        trials.append(len(piece))
        return guilty <= set(piece)

    assert set(narrowed(tuple(range(5000)), fails)) == guilty
    assert sum(trials) < 10 * 5000
