"""Priority, fallbacks, folding, functions and custom operators."""

import json
import pickle
import re

import numpy as np
import pytest

import epkit
from core.tests.support import Accelerator, Host, floats, model
from epkit import sdk

SANDWICH = model("""g (float[N] x) => (float[N] y) {
    [neg] a = Neg(x)
    [abs] b = Abs(a)
    [add] y = Add(a, b)
}""")
X = {"x": floats(1, -2)}


def fail_with(error, op=None):
    def fail(partition):
        if op is None or any(node.op == op for node in partition.nodes):
            raise error

    return fail


def test_a_split_among_listed_providers_is_normal_and_explained(register):
    register("npu", Accelerator({"Neg", "Add"}, precision="float16"))
    register("host", Host())
    session = epkit.InferenceSession(SANDWICH, providers=["npu", "host"], strict=True)
    assert session.last_run is None
    assert session.run(None, X)[0].tolist() == [0, 4]
    assert session.last_run.providers == ("npu", "host")

    placement = session.placement
    assert placement.counts == {"npu": 2, "host": 1}
    assert [node.precision for node in placement.nodes] == ["float16", "model", "float16"]
    assert [each.name for each in placement.partitions] == ["npu#0", "host#1", "npu#2"]
    assert placement.refusals == (epkit.RefusalGroup("npu", "no kernel", ("abs",)),)
    assert [(copy.value, copy.target) for copy in placement.copies] == [
        ("x", "npu"),
        ("a", "host"),
        ("b", "npu"),
        ("y", "host"),
    ]
    assert epkit.Placement.from_dict(json.loads(placement.to_json())) == placement


def test_a_claim_carries_its_tag_and_precision(register):
    provider = register("npu", Host())
    provider.answer = lambda graph, nodes: [
        sdk.Claim(*nodes, nodes[0], tag="all", precision="int8")
    ]
    placement = epkit.InferenceSession(SANDWICH, providers=["npu"]).placement
    assert {node.precision for node in placement.nodes} == {"int8"}
    assert {node.group for node in placement.nodes} == {placement.nodes[0].name}
    assert [claim.tag for claim in provider.compiled[0].claims] == ["all"]


@pytest.mark.parametrize(
    ("ops", "providers", "kinds", "message"),
    [
        ((), ["npu", "cpu"], ["idle"], r"took none of the 3 nodes on offer \(Neg: no kernel"),
        (["Neg", "Add"], ["npu"], ["unlisted"], r"'cpu' was not listed, but runs 1 node \(Abs"),
        ((), ["npu"], ["idle", "unlisted"], "took none"),
    ],
)
def test_no_fallback_is_silent(register, ops, providers, kinds, message):
    provider = register("npu", Host(ops))
    with pytest.raises(epkit.FallbackError, match=message):
        epkit.InferenceSession(SANDWICH, providers=providers, strict=True)
    assert provider.log == ["open", "close state"]
    with pytest.warns(epkit.FallbackWarning, match=message) as caught:
        session = epkit.InferenceSession(SANDWICH, providers=providers)
    assert len(caught) == 1
    assert [each.kind for each in session.placement.fallbacks] == kinds
    assert session.run(None, X)[0].tolist() == [0, 4]


def test_a_listed_provider_that_is_offered_nothing_is_no_fallback(register):
    register("all", Host())
    register("none", Host(()))
    assert epkit.InferenceSession(SANDWICH, providers=["all", "none"]).placement.fallbacks == ()


def test_a_failed_compile_moves_its_partition_alone(register):
    first, second = register("first", Host({"Neg", "Add"})), register("second", Host())
    first.before_compile = fail_with(sdk.CompileError("too big", node="add"), "Add")
    with pytest.warns(epkit.FallbackWarning, match="compile node 'add': too big") as caught:
        session = epkit.InferenceSession(SANDWICH, providers=["first", "second"])
    assert len(caught) == 1
    assert session.run(None, X)[0].tolist() == [0, 4]
    assert [each.nodes for each in session.placement.partitions] == [("neg",), ("abs", "add")]
    assert session.placement.node("add").refusals[0].reason == "compile failed: too big"
    assert (len(first.compiled), len(second.compiled)) == (1, 1)


def test_under_strict_a_failed_compile_is_an_error_and_leaks_nothing(register):
    first = register("first", Host({"Neg", "Add"}))
    first.before_compile = fail_with(sdk.CompileError("too big"), "Add")
    with pytest.raises(epkit.FallbackError, match="too big") as caught:
        epkit.InferenceSession(SANDWICH, providers=["first", "cpu"], strict=True)
    assert isinstance(caught.value.__cause__, epkit.CompileError)
    assert first.log == ["open", "close executable", "close state"]


def test_an_invalid_model_found_by_a_compile_is_not_fallen_back_from(register):
    register("first", Host()).before_compile = fail_with(sdk.InvalidModel("wild axis", node="abs"))
    with pytest.raises(epkit.InvalidModel, match="node 'abs' on provider 'first': wild axis"):
        epkit.InferenceSession(SANDWICH, providers=["first", "cpu"])


CUSTOM = model("g (float[N] x) => (float[N] y) { [odd] a = test.Triple(x) [neg] y = Neg(a) }")


def test_a_node_that_nobody_takes_is_named_with_every_reason(register):
    register("first", Host())
    with pytest.raises(
        epkit.UnsupportedModel, match=r"'odd'.*test\.Triple.*first: no kernel; cpu:"
    ):
        epkit.InferenceSession(CUSTOM, providers=["first"])


def refusal_of(text, *providers):
    proto = model(text)
    for domain in ("com.microsoft", "com.microsoft.nchwc"):
        proto.opset_import.add(domain=domain, version=1)
    with pytest.raises(epkit.UnsupportedModel) as raised:
        epkit.InferenceSession(proto, providers=[*providers, "cpu"])
    return raised.value


def test_only_the_causes_are_named_each_with_its_remedy():
    error = refusal_of("""g (float[2] x, bool c) => (float[2] y) {
        [first] n = Neg(x)
        [in] a = com.microsoft.nchwc.ReorderInput(n)
        [victim] b = com.microsoft.Gelu(a)
        [again] d = com.microsoft.nchwc.ReorderInput(b)
        y = If(c) <then_branch = t () => (p) {
            [inner] q = test.Triple(d)
            [late] p = com.microsoft.Gelu(q)
        }, else_branch = e () => (o) { o = Abs(x) }>
    }""")
    placement = error.placement
    assert [(each.op, each.nodes) for each in placement.obstacles] == [
        ("com.microsoft.nchwc.ReorderInput", ("in", "again")),
        ("test.Triple", ("inner",)),
    ]
    assert re.search(
        r"^node 'in'.*Remedy: load the original.*'inner'.*Remedy: export the model", str(error)
    )
    assert "Gelu" not in str(error)
    assert placement.blocked == ("victim", "late")
    assert [placement.node(name).provider for name in ("first", "in")] == ["cpu", None]
    assert epkit.Placement.from_dict(placement.to_dict()) == placement
    assert pickle.loads(pickle.dumps(error)).placement == placement


def test_a_type_that_nobody_infers_is_a_cause_of_its_own(register):
    register("first", Host(["test.Triple"]))
    text = "g (float[2] x) => (float[2] y) { a = test.Triple(x) [g] y = com.microsoft.Gelu(a) }"
    assert re.search(r"^node 'g'.*Remedy: declare the types", str(refusal_of(text, "first")))


def test_a_missing_provider_is_named_beside_the_node_that_it_might_take():
    text = "g (float[2] x) => (float[2] y) { y = test.Triple(x) }"
    assert "'absent' cannot be used" in str(refusal_of(text, "AbsentExecutionProvider"))


def test_a_custom_operator_is_inferred_and_run_by_its_provider(register):
    class Custom(Host):
        @sdk.hookimpl
        def epkit_infer(self, node):
            return [node.inputs[0].type] if node.op == "test.Triple" else None

    register("custom", Custom({"test.Triple"}, kernels={"test.Triple": lambda x: 3 * x}))
    session = epkit.InferenceSession(CUSTOM, providers=["custom", "cpu"], strict=True)
    assert session.run(None, X)[0].tolist() == [-3, 6]
    assert session.placement.counts == {"custom": 1, "cpu": 1}


FOLDABLE = model("""g (float[2] x) => (float[2] y) <float[2] w = {1, -2}> {
    [fold] c = Abs(w)
    [add] y = Add(x, c)
}""")


def test_constants_are_folded_by_a_fallback_provider_and_not_counted(register):
    register("adder", Host({"Add"}))
    session = epkit.InferenceSession(FOLDABLE, providers=["adder"], strict=True)
    assert session.placement.counts == {"adder": 1}
    assert session.run(None, X)[0].tolist() == [2, 0]


def test_nothing_is_folded_with_optimisation_off(register):
    register("host", Host())
    options = epkit.SessionOptions(graph_optimization_level=0)
    assert epkit.InferenceSession(FOLDABLE, options, ["host"]).placement.counts == {"host": 2}


FUNCTIONS = model("""g (float[N] x) => (float[N] y) { [call] y = test.Outer(x) }
<domain: "test", opset_import: ["": 18, "test": 1]>
Outer (p) => (q) { t = test.Inner(p) q = Add(t, p) }
<domain: "test", opset_import: ["": 18]>
Inner (p) => (q) { t = Neg(p) q = Abs(t) }
""")


def test_a_function_is_offered_whole_first(register):
    provider = register("whole", Host(kernels={"test.Outer": lambda x: np.abs(x) + x}))
    assert epkit.InferenceSession(FUNCTIONS, providers=["whole"]).run(None, X)[0].tolist() == [2, 0]
    assert [node.op for node in provider.compiled[0].nodes] == ["test.Outer"]


@pytest.mark.parametrize(
    ("inner", "reported"),
    [("too slow", "no kernel; in its function body, Abs: too slow"), ("no kernel", "no kernel")],
)
def test_an_expansion_is_kept_only_by_a_provider_that_takes_all_of_it(register, inner, reported):
    class Partly(Host):
        def judge(self, graph, node):
            return sdk.Refusal(node, inner) if node.op == "Abs" else super().judge(graph, node)

    register("partly", Partly({"Neg", "Add"}))
    register("fully", Host())
    with pytest.warns(epkit.FallbackWarning, match="'partly' took none"):
        session = epkit.InferenceSession(FUNCTIONS, providers=["partly", "fully"])
    assert session.run(None, X)[0].tolist() == [2, 0]
    assert session.placement.counts == {"fully": 1}
    assert [(n.op, n.origin) for n in session.placement.nodes] == [
        ("Neg", "call"),
        ("Abs", "call"),
        ("Add", "call"),
    ]
    (refusal,) = session.placement.refusals
    assert refusal.nodes == ("call",)
    assert refusal.reason == reported


def test_a_failed_compile_of_an_expansion_hands_on_the_whole_function(register):
    register("first", Host()).before_compile = fail_with(sdk.CompileError("no"))
    register("whole", Host({"test.Outer"}, kernels={"test.Outer": lambda x: np.abs(x) + x}))
    with pytest.warns(epkit.FallbackWarning, match="could not compile"):
        session = epkit.InferenceSession(FUNCTIONS, providers=["first", "whole"])
    assert [(node.op, node.provider) for node in session.placement.nodes] == [
        ("test.Outer", "whole")
    ]


def test_a_function_that_no_one_provider_takes_is_shared_out(register):
    mixed = model("""g (float[N] x) => (float[N] y) { y = test.Mixed(x) }
    <domain: "test", opset_import: ["": 18, "test": 1]>
    Mixed (p) => (q) { t = Neg(p) q = test.Triple(t) }""")
    register("custom", Host({"test.Triple"}, kernels={"test.Triple": lambda x: 3 * x}))
    register("host", Host())
    session = epkit.InferenceSession(mixed, providers=["custom", "host"], strict=True)
    assert session.run(None, X)[0].tolist() == [-3, 6]
    assert session.placement.counts == {"custom": 1, "host": 1}


def test_the_specifications_function_bodies_are_offered_too(register):
    register("parts", Host({"Abs", "Add", "Div", "Identity"}, kernels={"Div": np.divide}))
    softsign = model("g (float[N] x) => (float[N] y) { y = Softsign(x) }")
    session = epkit.InferenceSession(softsign, providers=["parts"], strict=True)
    assert session.run(None, {"x": floats(1, -3)})[0].tolist() == [0.5, -0.75]
