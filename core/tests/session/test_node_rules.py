"""Keeping nodes off a provider that would take them: vetoes, pins and exclusions."""

import pickle

import pytest

import epkit
from core.tests.support import Accelerator, Flaky, Host, floats, model
from epkit import sdk

X = {"x": floats(1, -2)}
CHAIN = model("""
    chain (float[n] x) => (float[n] y) {
        ["block/first"] a = Abs (x)
        ["block/second"] b = Exp (a)
        [cut] c = Neg (b)
        [last] y = Abs (c)
    }""")


class Choosy(Host):
    def __init__(self, verdict, **traits):
        super().__init__(["Abs", "Exp"], **traits)
        self.verdict = verdict

    @sdk.hookimpl
    def epkit_veto(self, partition):
        return self.verdict(partition)


def on_chip(session):
    return [node.name for node in session.placement.nodes if node.provider == "chip"]


def options_with(*rules):
    options = epkit.SessionOptions()
    for method, provider, chosen in rules:
        getattr(options, method)(provider, **chosen)
    return options


def test_a_vetoed_partition_goes_to_the_next_provider_uncompiled(register):
    chip = register("chip", Choosy(lambda part: "too small" if len(part.nodes) < 2 else None))
    session = epkit.InferenceSession(CHAIN, providers=["chip", "cpu"], strict=True)
    assert on_chip(session) == ["block/first", "block/second"]
    assert len(session.placement.partitions) == 2
    assert len(chip.compiled) == 1
    assert session.placement.node("last").refusals == (
        epkit.Declined("chip", "it vetoed the partition: too small"),
    )
    assert session.run(None, X)[0] == pytest.approx([2.7182817, 7.389056])


def test_a_provider_that_vetoes_everything_is_idle(register):
    register("chip", Choosy(lambda partition: "not today"))
    with pytest.warns(epkit.FallbackWarning, match="took none.*not today"):
        epkit.InferenceSession(CHAIN, providers=["chip", "cpu"])


def test_a_veto_can_depend_on_concrete_shapes(register):
    def verdict(partition):
        return "too short" if partition.inputs[0].shape == (1,) else None

    register("chip", Choosy(verdict, static_shapes=True))
    session = epkit.InferenceSession(CHAIN, providers=["chip", "cpu"])
    session.run(None, X)
    assert session.last_run.providers == ("chip", "cpu")
    with pytest.warns(epkit.FallbackWarning, match="too short"):
        session.run(None, {"x": floats(1)})
    assert session.last_run.providers == ("cpu",)


@pytest.mark.parametrize("verdict", [True, False, ""])
def test_a_veto_needs_a_reason(register, verdict):
    register("chip", Choosy(lambda partition: verdict))
    with pytest.raises(epkit.ProviderError, match="epkit_veto must give a reason"):
        epkit.InferenceSession(CHAIN, providers=["chip", "cpu"])


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([("exclude_nodes", "chip", {"ops": ["Abs"]})], ["block/second", "cut"]),
        ([("exclude_nodes", "chip", {"names": ["block/*"]})], ["cut", "last"]),
        ([("exclude_nodes", "cpu", {"ops": ["Abs", "Softmax", "com.microsoft.Gelu"]})], None),
        (
            [("pin_nodes", "CPUExecutionProvider", {"names": ["cut"], "ops": ["Exp"]})],
            ["block/first", "last"],
        ),
        (
            [("pin_nodes", "cpu", {"names": ["*"]}), ("pin_nodes", "chip", {"names": ["cut"]})],
            ["cut"],
        ),
    ],
)
def test_pins_and_exclusions(register, rules, expected):
    register("chip", Host())
    session = epkit.InferenceSession(CHAIN, options_with(*rules), ["chip", "cpu"], strict=True)
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert on_chip(each) == (expected or [node.name for node in CHAIN.graph.node])


def test_the_placement_names_the_pin_and_the_cache_knows_of_it():
    source, providers = CHAIN.SerializeToString(), ["cpu", "reference"]
    assert epkit.InferenceSession(source, None, providers).placement.counts == {"cpu": 4}
    options = options_with(("pin_nodes", "reference", {"names": ["cut"]}))
    node = epkit.InferenceSession(source, options, providers).placement.node("cut")
    assert node.provider == "reference"
    assert node.refusals == (epkit.Declined("cpu", "it is pinned to 'reference'"),)


def test_a_compiled_file_keeps_its_pins(register, tmp_path):
    register("chip", Host())
    options = options_with(("pin_nodes", "cpu", {"ops": ["Abs"]}))
    with pytest.warns(epkit.CompileWarning, match="offers no bytes"):
        epkit.compile(CHAIN, tmp_path / "m.epkit", providers=["chip", "cpu"], sess_options=options)
    for given in (None, options):
        session = epkit.InferenceSession(tmp_path / "m.epkit", given)
        assert on_chip(session) == ["block/second", "cut"]
    more = options_with(("exclude_nodes", "chip", {"names": ["cut"]}))
    with pytest.warns(epkit.CompileWarning, match="other pins"):
        assert on_chip(epkit.InferenceSession(tmp_path / "m.epkit", more)) == ["block/second"]


def test_a_rule_reaches_into_bodies():
    branches = model("""
        choose (bool c, float[2] x) => (float[2] y) {
            [branch] y = If (c) <
                then_branch = yes () => (float[2] a) { [inner] a = Abs (x) },
                else_branch = no () => (float[2] b) { [other] b = Neg (x) }>
        }""")
    options = options_with(("pin_nodes", "reference", {"names": ["inner"]}))
    placement = epkit.InferenceSession(branches, options, ["cpu", "reference"]).placement
    assert placement.node("inner").provider == "reference"
    assert placement.node("other").provider == "cpu"


def test_a_rule_on_a_function_covers_its_body(register):
    register("chip", Host(["Abs", "HardSigmoid", "Mul"]))
    source = model("f (float[2] x) => (float[2] y) { a = Abs (x) [r] y = HardSwish (a) }")
    assert epkit.InferenceSession(source, None, ["chip", "cpu"]).placement.counts == {"chip": 2}
    for op in ("HardSwish", "HardSigmoid"):
        options = options_with(("exclude_nodes", "chip", {"ops": [op]}))
        placement = epkit.InferenceSession(source, options, ["chip", "cpu"]).placement
        assert placement.node("r").provider == "cpu"


def test_a_node_that_its_pinned_provider_refuses_is_an_error(register):
    register("chip", Host(["Abs"]))
    options = options_with(("pin_nodes", "chip", {"ops": ["Neg"]}))
    with pytest.raises(epkit.UnsupportedModel, match="chip: no kernel; cpu: it is pinned to"):
        epkit.InferenceSession(CHAIN, options, ["chip", "cpu"])


def test_a_pin_does_not_stop_a_failover(register):
    chip = register("chip", Flaky())
    options = options_with(("pin_nodes", "chip", {"ops": ["Neg"]}))
    session = epkit.InferenceSession(CHAIN, options, ["chip", "cpu"])
    chip.fault = epkit.DeviceError
    with pytest.warns(epkit.FallbackWarning, match="device failure"):
        session.run(None, X)
    assert session.last_run.providers == ("cpu",)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (("pin_nodes", "cpu", {"names": ["lst"]}), r"no node 'lst' \(did you mean 'last'"),
        (("exclude_nodes", "cpu", {"ops": ["abs"]}), r"no operator 'abs' \(did you mean 'Abs'"),
        (("exclude_nodes", "cpu", {"ops": ["\ud800"]}), "no operator"),
        (("pin_nodes", "chip", {"names": ["cut"]}), "not among the session's providers"),
        (("pin_nodes", "cpo", {"names": ["cut"]}), "there is no provider 'cpo'"),
        (("pin_nodes", "cpu", {"names": "cut"}), "names must be a list of texts"),
        (("pin_nodes", "cpu", {"ops": [3]}), "ops must be a list of texts"),
        (("pin_nodes", "cpu", {}), "give the names or the ops"),
    ],
)
def test_a_rule_that_means_nothing_is_refused(register, rule, message):
    register("chip", Accelerator())
    with pytest.raises(epkit.InvalidOption, match=message):
        epkit.InferenceSession(CHAIN, options_with(rule), ["cpu"])
