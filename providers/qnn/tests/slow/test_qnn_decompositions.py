"""The toolkit's own cases, for each operator that QNN takes through a decomposition."""

import pytest
from qnn_testing import assert_agrees

from epkit_qnn._decomposed import DECOMPOSED
from libraries.toolkit.tests.decompositions import microsoft_cases, standard_cases

CASES = [each for each in (*standard_cases.CASES, *microsoft_cases.CASES) if each.op in DECOMPOSED]


def test_each_operator_has_a_case():
    assert {case.op for case in CASES} == DECOMPOSED


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_runs_on_qnn_alone_and_is_right(case):
    assert_agrees(*case.model(static=True), tolerance=0.02)
