from pathlib import Path

from epkit_tools import conformance


def failures_of(report):
    return [f"{result.case.name}: {result.explanation}" for result in report.failures]


def test_the_simulator_passes_the_kit():
    """`epkit test qnn:emulate=true` also runs the expanded cases and the odd shapes."""
    with conformance.Runner("qnn", {"emulate": True}) as runner:
        report = runner.report(conformance.cases(suites=["node", "model", "contract"]))
    assert failures_of(report) == []
    on_nodes = [result for result in report.results if result.case.suite == "node"]
    passed = [result.case for result in on_nodes if result.verdict == "passed"]
    assert len(passed) >= 1007
    assert len({case.operator for case in passed}) >= 149
    assert report.counts["known_failures"] <= 25


def test_the_simulator_saturates_and_scales_quantized_groups():
    """The part of the suite `fusion` in which HTP's optimiser has to be held back."""
    chosen = conformance.cases(names=["fusion_qdq_conv_relu", "fusion_qdq_*_bias_*"])
    with conformance.Runner("qnn", {"emulate": True}) as runner:
        report = runner.report(chosen)
    assert failures_of(report) == []
    assert report.counts["passed"] == len(report.results) > 10


def test_the_cpu_backend_passes_the_kit(cpu_backend):
    known = Path(__file__).with_name("cpu_backend_failures.toml")
    with conformance.Runner(*cpu_backend, known_failures=known) as runner:
        report = runner.report(conformance.cases(suites=["node"]))
    assert failures_of(report) == []
    assert report.counts["passed"] >= 800
