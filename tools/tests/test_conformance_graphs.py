"""The suite `graphs` makes valid graphs, raises no false alarm, and catches planted faults."""

import contextlib
import functools
import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
from epkit_tools.conformance import Outcome, Result, cases
from epkit_tools.conformance._examiner import Examiner
from epkit_tools.conformance._graphs import oracle
from epkit_tools.conformance._graphs.case import graph_case
from epkit_tools.conformance._graphs.evaluation import STRICT
from epkit_tools.conformance._graphs.examination import examine_graph
from epkit_tools.conformance._known_failures import KnownFailures
from epkit_tools.conformance._results import NotPassed

MISFUSING = Path(__file__).with_name("misfusing_provider.py")
SEEDS = range(600)


@functools.cache
def expectation_of(seed):
    return graph_case(seed).expectation


def seeds_with(*words):
    """Those whose summary or operators have all the words. The others would only take time."""
    for seed in SEEDS:
        expectation = expectation_of(seed)
        text = " ".join([expectation.summary, *(node.op for node, _ in expectation.graph.nodes)])
        if all(word in text for word in words):
            yield seed


def first_failure(seeds, second_oracle=None, **options):
    with contextlib.ExitStack() as cleanup:
        examiner = cleanup.enter_context(contextlib.closing(Examiner(str(MISFUSING), options)))
        cleanup.callback(epkit.unregister_provider, "misfusing_provider")
        for seed in seeds:
            try:
                examine_graph(examiner, graph_case(seed), second_oracle)
            except NotPassed as failure:
                return seed, failure
    return None, None


def test_graphs_are_valid_and_the_same_each_time():
    for seed in SEEDS[:100]:
        onnx.checker.check_model(expectation_of(seed).model, full_check=True)
    assert [graph_case(seed).model for seed in SEEDS[:10]] == [
        expectation_of(seed).model for seed in SEEDS[:10]
    ]


def test_bounds_are_narrow():
    widths = []
    for seed in itertools.islice(seeds_with("float32"), 80):
        bounds = expectation_of(seed).bounds(0, expectation_of(seed).graph.outputs[-1], STRICT)
        if bounds.is_finite and bounds.magnitude.any():
            widths.append(np.median(bounds.high - bounds.low) / bounds.magnitude.mean())
    assert len(widths) > 70
    assert np.median(widths) < 1e-4
    assert np.quantile(widths, 0.9) < 2e-3


def test_graphs_run_only_when_asked_for():
    """So a provider's tests that name no suite keep their cases, and their time."""

    def suites_of(**filters):
        return {case.suite for case in cases(**filters)}

    assert "graphs" not in suites_of() | suites_of(names=["*"])
    assert suites_of(suites=["graphs"]) == suites_of(seeds=[7]) == {"graphs"}
    assert suites_of(suites=["model"], seeds=[7]) == {"model", "graphs"}


def test_a_graph_is_a_case_like_any_other():
    (case,) = cases(suites=["graphs"], seeds=[next(seeds_with("float32", "Tanh"))])
    example = case.examples[0]
    right = list(example.outputs.values())
    assert case.mismatch(example, right) is None
    nudged = [output * np.float32(1.002) for output in right]
    assert "values are wrong" in case.mismatch(example, nudged)
    assert case.mismatch(example, nudged, ["float16"]) is None


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("ignores_operand_order", ["layer", "Sub"]),
        ("ignores_padding_mode", ["padded_layer"]),
        ("ignores_softmax_axis", ["Softmax", "MatMul"]),
        ("assumes_epsilon", ["Sqrt"]),
        ("rounds_gelu_factor", ["Erf"]),
        ("drops_nan_guard", ["IsNaN"]),
        ("makes_lowest_infinite", ["float32", "attention"]),
        ("ignores_zero_point_of_weights", ["Integer"]),
    ],
)
def test_a_planted_fault_is_caught(fault, words):
    seed, failure = first_failure(seeds_with(*words), fault=fault)
    assert failure.outcome is Outcome.WRONG
    assert failure.detail.startswith("optimised: feeds")
    assert first_failure([seed]) == (None, None)


@pytest.mark.parametrize("run", ["unoptimised", "reloaded"])
def test_a_fault_of_one_run_alone_is_caught(run):
    _, failure = first_failure(seeds_with("Erf"), fault="rounds_gelu_factor", run=run)
    assert failure.detail.startswith(f"{run}: feeds")


def test_a_run_that_was_not_loaded_does_not_count_as_reloaded():
    _, failure = first_failure([0], stores=False)
    assert "compiled again, not loaded" in failure.detail


def test_onnxruntime_sets_a_higher_standard_for_halves():
    pytest.importorskip("onnxruntime")
    seeds = seeds_with("float16", "Mul", "Add")
    seed, failure = first_failure(seeds, oracle.OnnxRuntime(), fault="rounds_halves")
    assert "ONNX allows that, but onnxruntime does as expected" in failure.detail
    assert first_failure([seed], fault="rounds_halves") == (None, None)


class MistakenOracle:
    def __init__(self, wrong_when):
        self.wrong_when = wrong_when

    def answers(self, expectation, optimize):
        error = int(optimize in self.wrong_when)
        return [[y + error for y in expectation.outputs(n).values()] for n in range(2)]


@pytest.mark.parametrize(
    ("wrong_when", "witness"),
    [([True], "itself without its optimiser"), ([True, False], "onnx.reference")],
)
def test_the_oracle_is_called_wrong_only_with_a_witness(wrong_when, witness):
    expectation = expectation_of(next(seeds_with("float32", "dense")))
    assert oracle.Opinion(MistakenOracle([]), expectation).note == ""
    assert f"as {witness} shows" in oracle.Opinion(MistakenOracle(wrong_when), expectation).note


def test_bounds_that_nobody_keeps_to_are_a_failure(monkeypatch):
    mistaken = MistakenOracle([True, False])
    monkeypatch.setattr(oracle, "_by_reference", lambda each: mistaken.answers(each, False))
    with pytest.raises(NotPassed, match="nothing confirms"):
        oracle.Opinion(mistaken, expectation_of(next(seeds_with("float32", "dense"))))


def test_a_failure_can_be_rerun_alone_and_saved(cli):
    seed, _ = first_failure(seeds_with("Erf"), fault="rounds_gelu_factor")
    sound = next(seed for seed in SEEDS if b"Erf" not in expectation_of(seed).model)
    provider = f"{MISFUSING}:fault=rounds_gelu_factor"
    arguments = ["--seeds", f"{seed},{sound}", "--save", "out", "--jobs", 2]
    done = cli("test", provider, *arguments)
    assert done.status == 1
    assert f"--seeds {seed} " in done.out
    assert [path.name for path in Path("out").glob("*.onnx")] == [f"graph_{seed}.onnx"]
    feeds = f"out/graph_{seed}.feeds1.npz"
    assert cli("run", f"out/graph_{seed}.onnx", "--inputs", feeds).status == 0


def test_a_list_of_known_failures_names_graphs_only_in_full(tmp_path):
    (tmp_path / "list").write_text("""
        version = 1
        [[failure]]
        cases = ["*1", "graph_5000"]
        outcome = "wrong"
        reason = "Why."
    """)
    known = KnownFailures(tmp_path / "list", ["test_1"])
    assert known.judge(Result(graph_case(1), Outcome.PASSED)).verdict == "passed"
    assert known.judge(Result(graph_case(5000), Outcome.WRONG)).verdict == "known_failures"
