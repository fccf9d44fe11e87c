"""The suite `fusion` as a part of the kit. test_planted_bugs.py shows what it catches."""

from pathlib import Path

import numpy as np
import pytest

from epkit_tools._errors import UsageError
from epkit_tools.conformance import Outcome, Result, cases
from epkit_tools.conformance._fusions import TYPICAL
from epkit_tools.conformance._graphs.expectation import Expectation
from epkit_tools.conformance._known_failures import KnownFailures

MISFUSING = Path(__file__).with_name("misfusing_provider.py")
FUSIONS = {case.name: case for case in cases(suites=["fusion"])}


def test_it_is_part_of_the_default_run():
    assert {case.name for case in cases()} >= FUSIONS.keys() >= set(TYPICAL)


def test_a_case_is_the_same_each_time():
    for case in map(FUSIONS.get, TYPICAL):
        again = Expectation(case.name, case.generate)
        assert again.model == case.model
        np.testing.assert_equal(again.feeds(1), case.examples[1].feeds)


def test_a_failure_can_be_rerun_alone_and_saved(cli):
    name = "fusion_attention_softmax_over_queries"
    done = cli("test", f"{MISFUSING}:fault=ignores_softmax_axis", "-k", name, "--save", "out")
    assert done.status == 1
    assert f"-k {name} --save" in done.out
    assert cli("run", f"out/{name}.onnx", "--inputs", f"out/{name}.feeds0.npz").status == 0


def test_a_known_failure_matches_a_fusion_only_if_it_says_so(tmp_path):
    def known(pattern):
        entry = f'cases = ["{pattern}"]\noutcome = "wrong"\nreason = "Why."'
        (tmp_path / "list").write_text(f"version = 1\n[[failure]]\n{entry}")
        return KnownFailures(tmp_path / "list", ["test_attention", *FUSIONS])

    case = FUSIONS["fusion_attention_mask"]
    assert known("*attention*").judge(Result(case, Outcome.PASSED)).verdict == "passed"
    assert known("fusion_att*").judge(Result(case, Outcome.WRONG)).verdict == "known_failures"
    with pytest.raises(UsageError, match="no case matches"):
        known("*_mask")
