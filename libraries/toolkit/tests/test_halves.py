"""float16 between providers, and as `widen_halves` shows it to one."""

import numpy as np
import pytest

import epkit
from core.tests.support import Host, model, registered
from epkit._planning.digest import digest_of
from epkit._planning.rewriting import hold_constants
from epkit.sdk.toolkit import widen_halves


def folded_partition(small):
    """Of a model that subtracts 4096 + `small`, which is 4096 in float16."""
    text = f"""g (float16[1] x) => (float16[1] y) <float a = {{4096}}, float b = {{{small}}}> {{
        large = Cast<to=10>(a) small = Cast<to=10>(b) sum = Add(large, small) y = Sub(x, sum) }}"""
    with registered(host=(host := Host())):
        epkit.InferenceSession(model(text), providers=["host"]).close()
    return host.compiled[-1]


def subtrahend(graph):
    (node,) = (node for node in graph.nodes if node.op == "Sub")
    return node.inputs[1].constant


def test_a_provider_sees_folded_halves_until_it_widens_them():
    partition = folded_partition(0.5)
    np.testing.assert_array_equal(subtrahend(partition), np.float16(4096), strict=True)
    for graph in (partition, hold_constants(partition)):
        wide = subtrahend(widen_halves(graph))
        np.testing.assert_array_equal(wide, np.float32(4096.5), strict=True)


def test_cached_partitions_are_told_apart_by_their_folded_digits():
    first, again, other = (digest_of(folded_partition(small)) for small in (0.5, 0.5, 0.25))
    assert first == again != other


def test_added_casts_have_the_names_of_the_nodes_they_serve():
    partition = folded_partition(0.5)
    wide = widen_halves(partition)
    assert [node.op for node in wide.nodes] == ["Cast", "Sub", "Cast"]
    assert {node.name for node in wide.nodes} == {partition.nodes[0].name}
    assert (wide.inputs, wide.outputs) == (partition.inputs, partition.outputs)


@pytest.mark.parametrize("provider", ["cpu", "reference"])
def test_another_provider_gets_and_gives_halves(provider):
    """It infers no types, so only the Add's other input shows that its result is float16."""
    text = """g (float16[1] x) => (float16[1] y) {
        r = Sqrt(x) copy = test.Copy(r) large = Mul(x, x) sum = Add(copy, large) y = Sqrt(sum) }"""
    given = []
    host = Host({"test.Copy"}, kernels={"test.Copy": lambda x: given.append(x.dtype) or x.copy()})
    with (
        registered(host=host),
        epkit.InferenceSession(model(text), providers=["host", provider]) as session,
    ):
        (y,) = session.run(None, {"x": np.float16([100])})
    assert given == [np.float16]
    np.testing.assert_array_equal(y, np.float16([np.sqrt(10010)]), strict=True)
