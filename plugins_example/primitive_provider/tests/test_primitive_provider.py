from pathlib import Path

import epkit_primitive
from epkit_tools import conformance


def test_it_passes_1200_node_cases_and_fails_none():
    with conformance.Runner("primitive") as runner:
        report = runner.report(conformance.cases(suites=["node", "model", "contract"]))
    assert [f"{each.case.name}: {each.explanation}" for each in report.failures] == []
    passed = [each.case.suite for each in report.results if each.verdict == "passed"]
    assert passed.count("node") >= 1200


def test_it_stays_short():
    assert len(Path(epkit_primitive.__file__).read_text().splitlines()) <= 160
