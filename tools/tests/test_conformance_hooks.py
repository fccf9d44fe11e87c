"""The kit is fair to a provider that decomposes, vetoes, or has traits that depend on options."""

import contextlib

import numpy as np
import pytest

from core.tests.support import KERNELS, Host, model, registered
from epkit import sdk
from epkit_tools.conformance import Case, Example, Outcome, cases
from epkit_tools.conformance._case import Contents
from epkit_tools.conformance._examiner import Examiner
from epkit_tools.conformance._results import NotPassed
from epkit_tools.conformance._rules import RULES, check_rule


def case_named(name):
    return next(case for case in cases(names=[name]) if case.name == name)


def case_of(text, x, y):
    contents = Contents(model(text).SerializeToString(), [Example({"x": x}, {"y": y})])
    return Case("own", "node", "", lambda: contents)


def outcome_of(provider, case):
    with registered(chip=provider), contextlib.closing(Examiner("chip", {})) as examiner:
        try:
            if case.name in RULES:
                check_rule(case.name, examiner, [case_named("test_sub")])
            else:
                examiner.examine(case)
        except NotPassed as failure:
            return failure.outcome, failure.detail
    return Outcome.PASSED, ""


class Decomposing(Host):
    """Spells `a - b` as `a + negation(b)`."""

    negation = "Neg"

    def is_subtraction(self, node):
        return node.op == "Sub"

    @sdk.hookimpl
    def epkit_decompose(self, node):
        if not self.is_subtraction(node):
            return None
        a, b = node.inputs
        negated, total = sdk.Value(f"{node.name}/negated"), sdk.Value(f"{node.name}/total")
        nodes = (
            sdk.Node(f"{node.name}/negate", self.negation, "", 13, (b,), (negated,), {}),
            sdk.Node(f"{node.name}/add", "Add", "", 14, (a, negated), (total,), {}),
        )
        return sdk.Graph(node.name, (a, b), (total,), nodes, {"": 18})


def test_a_node_taken_in_parts_passes():
    assert outcome_of(Decomposing(["Add", "Neg"]), case_named("test_sub")) == (Outcome.PASSED, "")


def test_a_wrong_decomposition_fails():
    provider = Decomposing(["Add", "Abs"])
    provider.negation = "Abs"
    assert outcome_of(provider, case_named("test_sub"))[0] is Outcome.WRONG


def test_a_decomposition_that_is_not_taken_whole_is_declined_with_both_reasons():
    found = outcome_of(Decomposing(["Add"]), case_named("test_sub"))
    assert found == (Outcome.DECLINED, "not claimed; Sub: no kernel; Neg: no kernel")


def test_a_node_taken_in_parts_is_no_reason_for_declining():
    x = np.ones(2, np.float32)
    case = case_of(
        "g (float[2] x) => (float[2] y) { e = Exp (x) y = Sub (e, x) }", x, np.exp(x) - x
    )
    found = outcome_of(Decomposing(["Add", "Neg"]), case)
    assert found == (Outcome.DECLINED, "not claimed; Exp: no kernel")


def test_an_operator_of_an_unknown_domain_must_not_be_decomposed():
    provider, rule = Decomposing(["Add", "Neg"]), case_named("contract_unknown_domain")
    assert outcome_of(provider, rule) == (Outcome.PASSED, "")
    provider.is_subtraction = lambda node: node.op_type == "Sub"
    assert "it decomposed epkit.unknown.Sub" in outcome_of(provider, rule)[1]


def test_a_veto_declines_the_case_and_says_why():
    class Vetoing(Host):
        @sdk.hookimpl
        def epkit_veto(self):
            return "too little work"

    found = outcome_of(Vetoing(), case_named("test_add"))
    assert found == (Outcome.DECLINED, "not claimed; it vetoed a partition: too little work")


@pytest.mark.parametrize(("precision", "outcome"), [("model", "wrong"), ("float16", "passed")])
def test_a_precision_among_the_traits_brings_its_tolerance(precision, outcome):
    class Rounding(Host):
        @sdk.hookimpl
        def epkit_traits(self):
            return {"precision": precision}

    provider = Rounding(kernels={"Add": lambda a, b: (a + b) * np.float32(1.002)})
    assert outcome_of(provider, case_named("test_add"))[0] == outcome


def test_shape_arithmetic_on_the_host_is_part_of_a_pass_but_no_pass_by_itself():
    kernels = {"Shape": lambda x: np.array(x.shape)}
    provider = Host(KERNELS, kernels=kernels, host_shape_arithmetic=True)
    x = np.ones((2, 3), np.float32)
    text = "g (float[m, n] x) => (float[m, n] y) { s = Shape (x) y = Reshape (x, s) }"
    assert outcome_of(provider, case_of(text, x, x)) == (Outcome.PASSED, "")
    alone = case_of("g (float[m, n] x) => (int64[2] y) { y = Shape (x) }", x, np.array([2, 3]))
    assert outcome_of(provider, alone)[0] is Outcome.DECLINED


def test_a_run_without_cases_of_single_operators_counts_none(cli):
    assert "Distinct operators" not in cli("test", "reference", "--seeds", "0").out
