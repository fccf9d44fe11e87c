"""What a provider may opt into: decompositions, shapes on the host, and traits by options."""

import dataclasses

import numpy as np
import pytest

import epkit
from core.tests.support import Accelerator, GeneralPath, Host, floats, model
from epkit import sdk
from epkit_toolkit import compute_shape_arithmetic

X = {"x": floats(1, -2)}
SUBTRACT = model("f (float[n] x) => (float[n] y) { [e] e = Exp (x) [minus] y = Sub (e, x) }")


def spelt(node, *steps):
    """A graph of `(op, *positions)` steps over the node's inputs and the results so far."""
    values, nodes = list(node.inputs), []
    for op, *positions in steps:
        name = f"{node.name}/{op}"
        inputs = tuple(values[position] for position in positions)
        values.append(sdk.Value(name))
        nodes.append(sdk.Node(name, op, "", 13, inputs, (values[-1],), {}))
    return sdk.Graph(node.name, node.inputs, (values[-1],), tuple(nodes), {"": 18})


class Decomposing(Host):
    def __init__(self, ops, rewrites, **traits):
        super().__init__(ops, **traits)
        self.rewrites = rewrites

    @sdk.hookimpl
    def epkit_decompose(self, node):
        return self.rewrites[node.op](node) if node.op in self.rewrites else None


AS_A_SUM = {"Sub": lambda node: spelt(node, ("Neg", 1), ("Add", 0, 2))}


@pytest.mark.parametrize("static_shapes", [False, True])
def test_a_refused_node_is_offered_in_parts(register, static_shapes):
    register("chip", Decomposing(["Exp", "Neg", "Add"], AS_A_SUM, static_shapes=static_shapes))
    session = epkit.InferenceSession(SUBTRACT, providers=["chip"], strict=True)
    assert session.run(None, X)[0] == pytest.approx(np.exp(X["x"]) - X["x"])
    assert session.placement.counts == {"chip": 2}
    assert [node.origin for node in session.placement.nodes] == [None, "minus", "minus"]


def test_the_next_provider_gets_the_node_whole_unless_all_parts_are_taken(register):
    register("chip", Decomposing(["Exp", "Add"], AS_A_SUM))
    node = epkit.InferenceSession(SUBTRACT, providers=["chip", "cpu"]).placement.node("minus")
    assert (node.provider, node.refusals[0].reason) == ("cpu", "no kernel")


def test_the_reason_names_the_part_that_was_refused(register):
    chip = register("chip", Decomposing([], AS_A_SUM))
    chip.judge = lambda graph, node: (
        sdk.Claim(node) if node.op in ("Exp", "Add") else sdk.Refusal(node, f"lacks {node.op}")
    )
    node = epkit.InferenceSession(SUBTRACT, providers=["chip", "cpu"]).placement.node("minus")
    assert node.refusals[0].reason == "lacks Sub; in its decomposition, Neg: lacks Neg"


def test_an_excluded_node_is_not_offered_in_parts(register):
    register("chip", Decomposing(["Exp", "Neg", "Add"], AS_A_SUM))
    options = epkit.SessionOptions()
    options.exclude_nodes("chip", ops=["Sub"])
    session = epkit.InferenceSession(SUBTRACT, options, ["chip", "cpu"])
    assert session.placement.node("minus").provider == "cpu"


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda node: spelt(node, ("Sub", 0, 1)), "decompositions lead to each other"),
        (lambda node: [node], "is a list, not a Graph"),
        (lambda node: dataclasses.replace(spelt(node), outputs=()), "has 0 outputs"),
        (lambda node: dataclasses.replace(spelt(node), outputs=(sdk.Value("v"),)), "reads 'v'"),
        (lambda node: spelt(node, ("Less", 0, 1), ("Add", 0, 2)), "is not valid"),
    ],
)
def test_a_bad_decomposition_is_the_error_of_its_provider(register, rewrite, message):
    register("chip", Decomposing(["Exp", "Add"], {"Sub": rewrite}))
    with pytest.raises(epkit.ProviderError, match=message) as caught:
        epkit.InferenceSession(SUBTRACT, providers=["chip", "cpu"])
    assert caught.value.provider == "chip"


FLATTEN = model("""
    f (float[n, 2] x) => (float[m] y) <int64[1] zero = {0}, int64[1] two = {2}> {
        [first] a = Abs (x)
        [shape] s = Shape (a)
        [rows] r = Gather (s, zero)
        [size] t = Mul (r, two)
        [flat] b = Reshape (a, t)
        [last] y = Neg (b)
    }""")


class WithHostNodes(Host):
    def __init__(self, ops, **traits):
        super().__init__(ops, host_shape_arithmetic=True, **traits)

    def compute(self, partition, inputs):
        values = dict(zip(partition.inputs, inputs, strict=True))
        for node in partition.nodes:
            arguments = [values.get(each, each.constant) for each in node.inputs]
            if node.op == "Shape":
                values[node.output()] = np.array(arguments[0].shape)
            elif node in partition.host_nodes:
                values[node.output()] = compute_shape_arithmetic(node, arguments)
            else:
                values[node.output()] = self.kernels[node.op](*arguments)
        return [values[output] for output in partition.outputs]


@pytest.mark.parametrize("static_shapes", [False, True])
def test_shape_arithmetic_stays_in_the_partition_and_on_the_host(register, static_shapes):
    chip = WithHostNodes(["Abs", "Mul", "Reshape", "Neg"], static_shapes=static_shapes)
    register("chip", chip)
    session = epkit.InferenceSession(FLATTEN, providers=["chip"], strict=True)
    assert session.run(None, {"x": floats([1, -2], [3, 4])})[0].tolist() == [-1, -2, -3, -4]
    assert len(session.placement.partitions) == 1
    on_host = [node.name for node in session.placement.nodes if node.on_host]
    assert on_host == ["shape", "rows", "size"]
    (partition,) = chip.compiled
    assert {node.name for node in partition.host_nodes} == set(() if static_shapes else on_host)
    assert [claim.nodes[0].name for claim in partition.claims] == ["first", "flat", "last"]


def test_shape_arithmetic_that_serves_only_others_is_theirs(register):
    register("chip", WithHostNodes(["Neg"]))
    placement = epkit.InferenceSession(FLATTEN, providers=["chip", "cpu"]).placement
    assert placement.counts == {"chip": 1, "cpu": 5}


def test_shape_arithmetic_alone_does_not_hide_an_idle_provider(register):
    register("chip", WithHostNodes([]))
    with pytest.warns(epkit.FallbackWarning, match="took none"):
        epkit.InferenceSession(FLATTEN, providers=["chip", "cpu"])


@dataclasses.dataclass(frozen=True)
class Options:
    fixed: bool = False


class Adaptable(Host):
    def __init__(self, traits_for):
        super().__init__(options=Options)
        self.traits_for, self.settings = traits_for, None

    @sdk.hookimpl
    def epkit_traits(self, options):
        return self.traits_for(options)

    @sdk.hookimpl
    def epkit_capability(self, graph, nodes, settings):
        self.settings = settings
        return self.answer(graph, nodes)


@pytest.mark.parametrize("fixed", [False, True])
def test_traits_can_depend_on_options(register, fixed):
    traits = {"static_shapes": True, "precision": "float16"}
    register("chip", Adaptable(lambda options: traits if options.fixed else None))
    placement = epkit.InferenceSession(SUBTRACT, providers=[("chip", {"fixed": fixed})]).placement
    assert placement.partitions[0].per_shape == fixed
    assert placement.nodes[0].precision == ("float16" if fixed else "model")
    assert epkit.provider_status("chip", {"fixed": fixed}).description.static_shapes == fixed


@pytest.mark.parametrize(
    ("traits", "message"),
    [({"static_shape": True}, "did you mean 'static_shapes'"), (["concurrent"], "not a dict")],
)
def test_an_unknown_trait_is_the_error_of_its_provider(register, traits, message):
    register("chip", Adaptable(lambda options: traits))
    assert message in epkit.provider_status("chip").unavailable.cause
    with pytest.raises(epkit.ProviderError, match=message):
        epkit.InferenceSession(SUBTRACT, providers=["chip"])


def test_capability_sees_the_settings(register):
    chip = register("chip", Adaptable(lambda options: None))
    epkit.InferenceSession(SUBTRACT, epkit.SessionOptions(intra_op_num_threads=3), ["chip"])
    assert chip.settings.threads == 3


def test_a_dropped_claim_says_why_even_if_its_nodes_are_taken_singly(register):
    source = model("""
        f (float[2] x) => (float[2] y) {
            [a] a = Abs (x)
            [b] b = Exp (a)
            [c] c = Neg (b)
            [d] d = Add (b, c)
            [e] y = Mul (d, d)
        }""")

    def answer(graph, nodes):
        named = {node.name: node for node in graph.nodes}
        groups = ["ab", "bd", "ce", "de", "cd", "b", "c", "d", "e"]
        return [sdk.Claim(*map(named.get, group)) for group in groups]

    register("first", Host(["Abs"]))
    register("chip", Host()).answer = answer
    placement = epkit.InferenceSession(source, providers=["first", "chip"]).placement
    assert placement.counts == {"first": 1, "chip": 4}
    assert {claim.nodes: claim.reason for claim in placement.dropped_claims} == {
        ("a", "b"): "it was claimed together with a node that is not on offer: 'a'",
        ("b", "d"): "a path leaves its claimed group and comes back",
        ("c", "e"): "a path leaves its claimed group and comes back",
        ("c", "d"): "it was claimed together with a node that an earlier claim has: 'c'",
    }
    assert epkit.Placement.from_dict(placement.to_dict()) == placement


@pytest.mark.parametrize("kind", [Host, Accelerator])
@pytest.mark.parametrize("providers", [["chip"], ["chip", "cpu"]])
@pytest.mark.parametrize("run_options", [None, GeneralPath()])
@pytest.mark.parametrize("spoil", [np.ravel, np.transpose])
def test_a_result_of_the_wrong_shape_is_the_error_of_its_provider(
    register, kind, providers, run_options, spoil
):
    source = model("f (float[n, 3] x) => (float[n, 3] y) { a = Abs (x)  y = Neg (a) }")
    ops = ["Abs"] if "cpu" in providers else ["Abs", "Neg"]
    chip = register("chip", kind(ops))
    session = epkit.InferenceSession(source, providers=providers)
    feeds = {"x": np.ones((2, 3), np.float32)}
    session.run(None, feeds, run_options)
    chip.kernels["Abs"] = lambda x: spoil(x).copy()
    message = r"gave '[ay]' the shape \[(6|3, 2)\], not \[('n'|2), 3\]"
    with pytest.raises(epkit.ProviderError, match=message) as caught:
        session.run(None, feeds, run_options)
    assert caught.value.provider == "chip"
