"""Our own providers go through the same kit as anyone's."""

import importlib.util
from pathlib import Path

import pytest

import epkit
from epkit_tools import conformance
from epkit_tools.conformance import Outcome

OPERATOR_TABLE = Path(__file__).parents[1] / "docs" / "operators.md"
GENERATED = ("shapes_", "model_", "fusion_", "empty_")


def run_kit(provider):
    with conformance.Runner(provider) as runner:
        return runner.report()


@pytest.fixture(scope="module")
def cpu():
    return run_kit("cpu")


@pytest.fixture(scope="module")
def node_results(cpu):
    return [result for result in cpu.results if result.case.suite in ("node", "expanded")]


def describe(results):
    return [f"{result.case.name}: {result.outcome}: {result.explanation}" for result in results]


def test_reference_fails_only_as_listed():
    assert describe(run_kit("reference").failures) == []


def test_reference_passes_generated_graphs():
    with conformance.Runner("reference") as runner:
        report = runner.report(conformance.cases(seeds=range(100)))
    others = [result for result in report.results if result.verdict != "passed"]
    assert describe(result for result in others if result.outcome is not Outcome.DECLINED) == []
    assert len(others) <= 2, describe(others)


def test_cpu_fails_only_as_listed(cpu):
    assert describe(cpu.failures) == []


def test_cpu_has_a_reason_for_each_node_case_it_does_not_pass(node_results):
    assert describe(r for r in node_results if r.verdict != "passed" and not r.reason) == []


def test_cpu_excuses_no_crash_and_no_broken_claim(cpu):
    assert {result.listed_as for result in cpu.results} <= {None, Outcome.DECLINED, Outcome.WRONG}


def test_cpu_passes_every_generated_case(cpu):
    generated = (result for result in cpu.results if result.case.name.startswith(GENERATED))
    assert describe(result for result in generated if result.verdict != "passed") == []


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs onnxruntime")
def test_cpu_passes_generated_graphs_beside_onnxruntime():
    """`make graphs` tries 20,000."""
    with conformance.Runner("cpu", oracle="onnxruntime") as runner:
        report = runner.report(conformance.cases(seeds=range(500)))
    assert describe(result for result in report.results if result.verdict != "passed") == []
    assert sum(bool(result.detail) for result in report.results) < 30, "it is overruled too often"


def test_share_of_node_cases_on_cpu_alone(node_results):
    assert sum(result.verdict == "passed" for result in node_results) >= 0.93 * len(node_results)


@pytest.mark.filterwarnings("ignore::epkit.errors.FallbackWarning")
def test_share_of_node_cases_with_reference_behind_cpu(node_results):
    """Only what cpu declined can end differently now. It is then right, or refused clearly."""
    passed = sum(result.verdict == "passed" for result in node_results)
    wrong = []
    for case in (result.case for result in node_results if result.verdict == "declined"):
        (example,) = case.examples
        try:
            session = epkit.InferenceSession(case.model, providers=["cpu", "reference"])
        except epkit.UnsupportedModel:
            continue
        with session:
            if found := case.mismatch(example, session.run(None, example.feeds)):
                wrong.append(f"{case.name}: {found}")
        passed += not found
    assert wrong == []
    assert passed >= 0.97 * len(node_results)


def test_operator_table_is_current(cpu):
    kits_part, _, _ = OPERATOR_TABLE.read_text().partition("\n## com.microsoft")
    assert kits_part == conformance.operator_table(cpu), "run `make operators`"
