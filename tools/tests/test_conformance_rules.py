"""The kit catches a provider that is broken on purpose, for each of its rules."""

import contextlib

import numpy as np
import pytest

from core.tests.support import Accelerator, registered
from epkit_tools.conformance import TOLERANCES, Outcome, Tolerance, cases, mismatch
from epkit_tools.conformance._examiner import Examiner
from epkit_tools.conformance._results import NotPassed
from epkit_tools.conformance._rules import RULES, check_rule


@pytest.fixture(scope="module")
def by_name():
    return {case.name: case for case in cases()}


@pytest.fixture
def outcome_of(by_name, flawed_installed):
    def examine(flaw, name):
        with contextlib.closing(Examiner("flawed", {"flaw": flaw})) as examiner:
            try:
                if name in RULES:
                    check_rule(name, examiner, [by_name["shapes_add_dynamic"]])
                else:
                    examiner.examine(by_name[name])
            except NotPassed as failure:
                return failure.outcome, failure.detail
        return Outcome.PASSED, ""

    return examine


@pytest.mark.parametrize(
    ("flaw", "case", "outcome", "words"),
    [
        ("off_by_one", "test_add", "wrong", "60 of 60 values are wrong"),
        ("wrong_type", "test_add", "wrong", "float64"),
        ("rounds", "test_add", "wrong", "values are wrong"),
        ("cannot_compile", "test_add", "compile_failed", "out of registers"),
        ("capability_raises", "test_add", "crashed", "KeyError"),
        ("fickle", "test_add", "wrong", "claimed different nodes"),
        ("changes_input", "test_add", "wrong", "changed the input 'x'"),
        ("returns_input", "test_add", "wrong", "shares with the input 'x'"),
        ("reuses_output", "test_add", "wrong", "earlier run"),
        ("frees_on_close", "test_add", "wrong", "close() changed an output"),
        ("close_raises", "test_add", "crashed", "busy"),
        ("trips_on_empty", "empty_add_dynamic", "crashed", "zero-size"),
        ("ignores_domain", "contract_unknown_domain", "wrong", "epkit.unknown.Add"),
        ("shares_scratch", "contract_concurrent_runs", "wrong", "shapes_add_dynamic"),
        ("loads_wrongly", "contract_save_and_load", "wrong", "values are wrong"),
        ("log_raises", "contract_live_log", "crashed", "no such level"),
        ("wall_clock", "contract_live_profile", "wrong", "clock"),
        ("ghost_node", "contract_live_profile", "wrong", "'ghost'"),
        ("leaks_threads", "contract_close", "wrong", "threads behind"),
    ],
)
def test_flaw_is_caught_where_the_sound_provider_passes(outcome_of, flaw, case, outcome, words):
    assert outcome_of("", case) == (Outcome.PASSED, "")
    found, detail = outcome_of(flaw, case)
    assert words in detail
    assert found == outcome


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("buffer_is_ignored", "did not return the buffer"),
        ("buffer_is_taken_for_zeros", "direct_outputs"),
        ("buffer_is_cleared_early", "in_place_outputs"),
        ("buffer_is_not_append_only", "append_only_outputs"),
    ],
)
def test_a_false_declaration_about_buffers_is_caught(outcome_of, flaw, words):
    assert outcome_of("buffer_is_written_rightly", "test_add") == (Outcome.PASSED, "")
    found, detail = outcome_of(flaw, "test_add")
    assert words in detail
    assert found == "wrong"


def test_a_declared_precision_brings_its_tolerance(outcome_of):
    assert outcome_of("rounds_and_admits", "test_add") == (Outcome.PASSED, "")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("test_sub", "Sub: only float Relu and Add"),
        ("test_constant", "nothing for it to run"),
        ("model_diamond_dynamic", "it ran a part, rightly"),
    ],
)
def test_what_the_provider_did_not_execute_is_no_pass(outcome_of, case, words):
    outcome, detail = outcome_of("", case)
    assert outcome is Outcome.DECLINED
    assert words in detail


def test_a_fallback_provider_does_not_hide_a_fault_in_a_model(outcome_of):
    assert outcome_of("off_by_one", "model_diamond_dynamic")[0] is Outcome.WRONG
    assert outcome_of("cannot_compile", "model_diamond_dynamic")[0] is Outcome.COMPILE_FAILED


def test_each_case_is_there_once(by_name):
    assert len(cases()) == len(by_name)
    assert {case.operator for case in cases(names=["test_celu_expanded"])} == {"Celu"}


@pytest.mark.parametrize(
    ("actual", "expected", "right"),
    [
        (np.float32([1.019]), np.float32([1]), True),
        (np.float32([1.021]), np.float32([1]), False),
        (np.float32([np.nan, np.inf]), np.float32([np.nan, np.inf]), True),
        (np.float32([np.nan]), np.float32([1]), False),
        (np.float32([-np.inf]), np.float32([np.inf]), False),
        (np.float32([1]), np.float32([[1]]), False),
        (np.int64([2**60 + 1]), np.int64([2**60]), False),
        (np.uint8([255]), np.uint8([0]), False),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([np.ones(1)], [np.ones(1), np.ones(1)], False),
        ([{"a": 0.5}], [{"a": 0.6}], False),
        (None, np.ones(1), False),
        (None, None, True),
    ],
)
def test_comparison_at_float16(actual, expected, right):
    assert TOLERANCES["float16"] == Tolerance(0.01, 0.01, steps=1)
    assert (mismatch(actual, expected, TOLERANCES["float16"]) is None) == right


class Scribbler(Accelerator):
    def compute(self, partition, inputs):
        outputs = super().compute(partition, inputs)
        inputs[0].data = bytes(len(inputs[0].data))
        return outputs


def test_a_provider_with_static_shapes_and_device_memory(by_name):
    with registered(npu=Accelerator()), contextlib.closing(Examiner("npu", {})) as examiner:
        for name in ("test_add", "shapes_matmul_dynamic", "empty_relu_dynamic"):
            examiner.examine(by_name[name])
        for rule in ("contract_unknown_domain", "contract_concurrent_runs", "contract_close"):
            check_rule(rule, examiner, [by_name["shapes_matmul_dynamic"]])
    with (
        registered(npu=Scribbler()),
        contextlib.closing(Examiner("npu", {})) as examiner,
        pytest.raises(NotPassed, match="changed the input 'x'"),
    ):
        examiner.examine(by_name["test_add"])
