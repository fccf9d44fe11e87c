"""Random graphs with random claims."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import epkit
from core.tests.support import KERNELS, Accelerator, Host, floats, model, registered
from epkit import sdk

pytestmark = pytest.mark.filterwarnings("ignore::epkit.FallbackWarning")

ORDER = ["first", "second", "third", "rest"]


@dataclass
class Case:
    """Node `i` is named `n{i}` and computes `v{i}`. Source -1 is the input."""

    nodes: list[tuple[str, list[int]]]
    outputs: list[int]
    claims: list[list[list[int]]]
    accelerated: list[bool]

    def model(self):
        def name(index):
            return "x" if index < 0 else f"v{index}"

        body = "\n".join(
            f"[n{index}] v{index} = {op}({', '.join(map(name, sources))})"
            for index, (op, sources) in enumerate(self.nodes)
        )
        outputs = ", ".join(f"float[N] v{index}" for index in self.outputs)
        return model(f"g (float[N] x) => ({outputs}) {{ {body} }}")

    def expected(self, x):
        values = {-1: x}
        for index, (op, sources) in enumerate(self.nodes):
            values[index] = KERNELS[op](*(values[source] for source in sources))
        return [values[index] for index in self.outputs]

    def edges(self):
        return [(s, i) for i, (_, sources) in enumerate(self.nodes) for s in sources if s >= 0]

    def providers(self):
        providers = {"rest": Host()}
        for name, groups, accelerated in zip(ORDER, self.claims, self.accelerated, strict=False):
            providers[name] = Accelerator() if accelerated else Host()
            providers[name].answer = claiming(groups)
        return providers


def claiming(groups):
    def answer(graph, nodes):
        by_name = {node.name: node for node in graph.nodes}
        for group in groups:
            if all(f"n{index}" in by_name for index in group):
                yield sdk.Claim(*(by_name[f"n{index}"] for index in group), tag=group)

    return answer


@st.composite
def cases(draw, largest_group):
    count = draw(st.integers(1, 14))
    nodes = []
    for index in range(count):
        op = draw(st.sampled_from(["Add", "Sub", "Neg", "Abs"]))
        source = st.integers(max(-1, index - 4), index - 1) | st.integers(-1, index - 1)
        nodes.append((op, [draw(source) for _ in range(KERNELS[op].nin)]))
    read = {source for _, sources in nodes for source in sources}
    outputs = [i for i in range(count) if i not in read or draw(st.integers(0, 5)) == 0]
    group = st.lists(st.integers(0, count - 1), min_size=1, max_size=largest_group, unique=True)
    claims = [draw(st.lists(group, min_size=1, max_size=count)) for _ in range(3)]
    return Case(nodes, outputs, claims, [True, draw(st.booleans()), draw(st.booleans())])


def reaches(edges, start, goal, *, directly=True):
    frontier = {b for a, b in edges if a == start and (directly or b != goal)}
    seen = set()
    while frontier:
        seen |= frontier
        frontier = {b for a, b in edges if a in frontier} - seen
    return goal in seen


def contracted(edges, groups):
    leader = {index: group[0] for group in groups for index in group}
    pairs = ((leader.get(a, a), leader.get(b, b)) for a, b in edges)
    return {(a, b) for a, b in pairs if a != b}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(cases(largest_group=3))
def test_any_claims_give_acyclic_partitions_and_the_unpartitioned_result(case):
    providers = case.providers()
    with registered(**providers), epkit.InferenceSession(case.model(), None, ORDER) as session:
        for x in (floats(1, -2, 3), floats(5), floats(-1, 2, 7)):
            np.testing.assert_array_equal(session.run(None, {"x": x}), case.expected(x))
        placement = session.placement

    assert sorted(node.name for node in placement.nodes) == sorted(
        f"n{index}" for index in range(len(case.nodes))
    )
    known = {"x"}
    for partition in placement.partitions:
        assert known.issuperset(partition.inputs)
        known.update(partition.outputs)

    place = {int(node.name[1:]): ORDER.index(node.provider) for node in placement.nodes}
    for rank, groups in enumerate(case.claims):
        claimed = {index for group in groups for index in group}
        assert {index for index in place if place[index] == rank} <= claimed
        assert all(place[group[0]] <= rank for group in groups if len(group) == 1)

    for provider in providers.values():
        for partition in provider.compiled:
            assert {n for claim in partition.claims for n in claim.nodes} == set(partition.nodes)
        assert provider.counts["close executable"] == len(provider.compiled)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(cases(largest_group=1))
def test_priority_holds_partitions_are_largest_and_copies_are_as_reported(case):
    providers = case.providers()
    with registered(**providers), epkit.InferenceSession(case.model(), None, ORDER) as session:
        session.run(None, {"x": floats(1, 2)})
        placement = session.placement
        assert session.last_run.providers == tuple(placement.counts)

    for node in placement.nodes:
        ranks = (rank for rank, groups in enumerate(case.claims) if [int(node.name[1:])] in groups)
        rank = next(ranks, len(case.claims))
        assert node.provider == ORDER[rank]
        assert [refusal.provider for refusal in node.refusals] == ORDER[:rank]

    groups = [[int(name[1:]) for name in each.nodes] for each in placement.partitions]
    edges = contracted(case.edges(), groups)
    for later, second in enumerate(placement.partitions):
        for earlier, first in enumerate(placement.partitions[:later]):
            if first.provider == second.provider:  # Merging the two would make a cycle.
                assert reaches(edges, groups[earlier][0], groups[later][0], directly=False)

    for name, provider in providers.items():
        assert provider.counts["upload"] == sum(c.target == name for c in placement.copies)
        assert provider.counts["download"] == sum(c.source == name for c in placement.copies)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(cases(largest_group=3))
def test_groups_are_all_kept_unless_they_form_a_cycle(case):
    groups = []
    for group in case.claims[0]:
        if not any(set(group) & set(other) for other in groups):
            groups.append(group)
    first = Host()
    first.answer = claiming(groups)
    with registered(first=first, rest=Host()):
        epkit.InferenceSession(case.model(), None, ["first", "rest"]).close()
    kept = [claim.tag for partition in first.compiled for claim in partition.claims]

    def is_cyclic(chosen):
        edges = contracted(case.edges(), chosen)
        return any(reaches(edges, group[0], group[0]) for group in chosen)

    assert not is_cyclic(kept)
    assert (sorted(kept) != sorted(groups)) == is_cyclic(groups)


def place(register, case):
    for name, provider in case.providers().items():
        register(name, provider)
    session = epkit.InferenceSession(case.model(), None, [*ORDER[: len(case.claims)], "rest"])
    np.testing.assert_array_equal(session.run(None, {"x": floats(3)}), case.expected(floats(3)))
    return session.placement


def test_a_reentered_group_is_dropped_and_harms_no_group_on_its_path(register):
    chain = [("Neg", [index - 1]) for index in range(4)]
    placement = place(register, Case(chain, [3], [[[0, 3], [1, 2], [0]]], [False]))
    assert [node.provider for node in placement.nodes] == ["first", "first", "first", "rest"]
    assert "a path leaves" in placement.node("n3").refusals[0].reason


def test_of_two_groups_that_need_each_other_the_earlier_provider_keeps_its_own(register):
    crossed = [("Neg", [-1]), ("Abs", [-1]), ("Neg", [1]), ("Abs", [0])]
    placement = place(register, Case(crossed, [2, 3], [[[0, 2]], [[1, 3]]], [False, False]))
    assert placement.counts == {"first": 2, "rest": 2}


def test_a_node_joins_the_partition_of_its_consumer(register):
    nodes = [("Abs", [-1]), ("Neg", [-1]), ("Neg", [1]), ("Add", [0, 2])]
    placement = place(register, Case(nodes, [3], [[[0], [1], [3]]], [False]))
    assert [each.nodes for each in placement.partitions] == [("n1",), ("n2",), ("n0", "n3")]


def test_a_chain_far_longer_than_the_recursion_limit(register):
    chain = [("Neg", [index - 1]) for index in range(3000)]
    pairs = [[index, index + 1] for index in range(0, 3000, 3)]
    placement = place(register, Case(chain, [2999], [pairs], [False]))
    assert placement.counts == {"first": 2000, "rest": 1000}
    assert len(placement.partitions) == 2000
