"""The benchmark harness, on its smallest model."""

import json
import re

import numpy as np
import pytest

from benchmarks import publish, report, run, serving
from benchmarks.agreement import relative_error
from benchmarks.catalog import MODELS
from benchmarks.measurement import Measurement
from benchmarks.prepare import prepare
from benchmarks.report import Row

BRIEFLY = ["mlp", "--turns", "2", "--seconds", "0", "--threads", "1"]


@pytest.fixture(autouse=True)
def _empty_model_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EPKIT_MODELS", str(tmp_path))


def test_a_run_times_and_checks_each_runtime(tmp_path, capsys):
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.svg"
    outputs = ["--json", str(figures), "--chart", str(chart)]
    assert run.main([*BRIEFLY, "--runtimes", "epkit", "onnxruntime", *outputs]) == 0
    row = json.loads(figures.read_text())["sections"][0]["models"]["mlp"]
    ours, theirs = row["runtimes"]["epkit"], row["runtimes"]["onnxruntime"]
    assert row["speed"] == theirs["median"] / ours["median"]
    assert f">{row['speed']:.2f}x<" in chart.read_text()
    assert len(ours["turns"]) == 2
    assert ours["error"] < 1e-4
    (recorded,) = report.from_json(json.loads(figures.read_text()))
    assert "| MLP 64-32-1, one row" in report.times_table(recorded)
    assert report.times_table(recorded) in capsys.readouterr().out


def test_the_pages_show_the_recorded_result():
    stale = [path for path, text in publish.published().items() if path.read_text("utf-8") != text]
    assert stale == [], "run `make figures`"


def test_serving_reports_each_number_of_callers(capsys):
    prepare(MODELS["mlp"])
    briefly = ["--turns", "1", "--seconds", "0", "--peers", "onnxruntime"]
    serving.main(["mlp", "--callers", "1", "4", *briefly])
    rows = re.findall(
        r"^\| MLP[^|]*\| +(\d+) \|(?:[^|]*/s, [^|]*\|){2}", capsys.readouterr().out, re.M
    )
    assert rows == ["1", "4"]


def test_a_run_in_bfloat16_says_who_does_without(monkeypatch, capsys):
    monkeypatch.setenv("EPKIT_CPU_ISA", "baseline")
    runtimes = ["--runtimes", "epkit", "onnxruntime"]
    assert run.main([*BRIEFLY, *runtimes, "--precision", "bfloat16"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"\*\*epkit: .*arithmetic stay float32", printed)
    assert "**onnxruntime: it is not asked for bfloat16" in printed


def test_a_runtime_that_fails_fails_the_run(monkeypatch, capsys):
    monkeypatch.setenv("EPKIT_PROVIDERS", "misspelt")
    assert run.main([*BRIEFLY, "--runtimes", "epkit"]) == 1
    assert "epkit failed on mlp" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [[3, 4.01], [3, np.nan], [[3, 4]]])
def test_a_wrong_answer_is_a_problem(wrong):
    error = relative_error([np.float32(wrong)], [np.float32([3, 4])])
    row = Row(MODELS["mlp"], {"epkit": Measurement(error=error, tolerance=1e-4)})
    assert "epkit disagrees" in next(row.problems())
