import itertools
import json
import re

import onnx
import pytest

from epkit_tools.cli import main
from tests.diagnostics.support import chain, named

PROVIDERS = ["-p", "chip", "-p", "plain"]


@pytest.fixture
def model(chip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(["Relu", "Abs", "Neg", "Abs", "Tanh"]), "model.onnx")
    return "model.onnx"


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_explain_shows_partitions_copies_and_refusals_by_reason(model, capsys):
    assert main(["explain", model, *PROVIDERS]) == 0
    lines = rows(capsys.readouterr().out)
    assert lines[0] == "model.onnx: nodes: 2 on chip, 3 on plain"
    assert any(line.endswith("plain model 2 Abs, Tanh") for line in lines)
    assert "after abs1 host chip n x 16 B" in lines
    assert "chip 2 it has no Abs unit abs1, abs3" in lines
    assert "chip 1 it has no Tanh unit tanh4" in lines


def test_explain_as_json(model, capsys):
    assert main(["explain", model, *PROVIDERS, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["counts"] == {"chip": 2, "plain": 3}
    assert (len(report["partitions"]), len(report["copies"])) == (4, 4)


def test_explain_works_out_the_sizes_of_copies(model, capsys):
    assert main(["explain", model, *PROVIDERS, "--shape", "n=1024"]) == 0
    assert "after abs1 host chip 16.0 KiB" in rows(capsys.readouterr().out)
    assert main(["explain", model, *PROVIDERS, "--shape", "x=2,4", "--json"]) == 0
    assert [copy["bytes"] for copy in json.loads(capsys.readouterr().out)["copies"]] == [32] * 4


def test_explain_flags_the_provider_that_fragments_the_model(model, capsys):
    assert main(["explain", model, *PROVIDERS]) == 0
    assert "fragmented" not in capsys.readouterr().out
    onnx.save(chain(["Relu", "Abs", "Abs", "Neg", "Tanh"] * 3), model)
    assert main(["explain", model, *PROVIDERS]) == 0
    (flag,) = [line for line in rows(capsys.readouterr().out) if line.startswith("fragmented")]
    assert "provider 'chip' has 6 nodes in 6 partitions, cut by 6 Abs, 2 Tanh." in flag


def test_explain_measures_each_partition_against_the_next_provider(model, capsys):
    assert main(["explain", model, *PROVIDERS, "--measure", "--json"]) == 0
    timings = json.loads(capsys.readouterr().out)["timings"]
    assert [(each["nodes"], each["rivals"]) for each in timings] == [
        (["relu0"], ["plain"]),
        (["abs1"], ["cpu"]),
        (["neg2"], ["plain"]),
        (["abs3", "tanh4"], ["cpu"]),
    ]
    assert all(each["seconds"] > 0 and each["rival_seconds"] > 0 for each in timings)
    assert main(["explain", model, *PROVIDERS, "--measure", "--pin", "chip:op=Neg"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"chip#0 .* plain .*x as (slow|fast)\n", output)
    assert re.search(r"chip#2 .* nobody\n", output)
    assert main(["explain", model, "-p", "cpu", "--measure"]) == 0
    assert "Nothing was measured" in capsys.readouterr().out


def test_explain_shows_what_the_fastest_policy_moves(model, chip, capsys, monkeypatch):
    # Time passes only in the chip's calls, and a little at each look at the clock.
    ticks = itertools.count()
    monkeypatch.setattr("epkit._runtime.timing.perf_counter", lambda: next(ticks) / 1000)
    chip.vendor_log = lambda level, message: next(ticks)
    assert main(["explain", model, *PROVIDERS, "--fastest"]) == 0
    lines = rows(capsys.readouterr().out)
    assert lines[0] == "model.onnx: nodes: 5 on plain"
    assert any(line.startswith("chip relu0 alone, with its copies, it takes") for line in lines)


def test_explain_takes_pins_and_exclusions(model, capsys):
    rules = ["--pin", "chip:name=neg*", "--exclude", "chip:op=Relu", "--exclude", "chip:op=Neg"]
    assert main(["explain", model, *PROVIDERS, *rules]) == 0
    assert "chip 1 the session's options exclude it relu0" in rows(capsys.readouterr().out)
    assert main(["explain", model, *PROVIDERS, "--pin", "chip=Relu"]) != 0
    assert "expected PROVIDER:name=NAME or PROVIDER:op=OP" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["run"], ["bench", "--seconds", "0", "--against", "chip"]])
@pytest.mark.filterwarnings("ignore::epkit.FallbackWarning")
def test_other_commands_take_pins_too(model, capsys, command):
    assert main([*command, model, *PROVIDERS, "--pin", "plain:name=*", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["providers"] == ["plain"]
    assert "against" not in report or report["against"]["providers"] == ["chip", "cpu"]


def test_explain_reports_a_fallback_once(model, capsys):
    assert main(["explain", model, "-p", "AbsentExecutionProvider", "-p", "plain"]) == 0
    captured = capsys.readouterr()
    assert captured.out.count("fallback: provider 'absent'") == 1
    assert captured.err == ""


def test_explain_works_on_a_model_that_cannot_run(model, tmp_path, capsys):
    proto = chain(["Relu", "Odd", "Gelu"])
    for node, domain in zip(proto.graph.node[1:], ["test", "com.microsoft"], strict=True):
        node.domain = domain
        proto.opset_import.add(domain=domain, version=1)
    onnx.save(proto, model)
    assert main(["explain", model, "-p", "chip", "--html", "page.html"]) == 0
    output = capsys.readouterr().out
    assert "cannot run: no provider takes test.Odd" in output
    assert "1 on chip" in output
    assert "Gelu" not in output
    assert "no provider takes test.Odd" in (tmp_path / "page.html").read_text()

    assert main(["explain", model, "-p", "chip", "--json", "--strict"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [each["nodes"] for each in report["obstacles"]] == [["odd1"]]
    assert report["blocked"] == ["gelu2"]


def test_explain_spells_out_terminal_escapes(model, capsys):
    onnx.save(chain(["Relu", "Abs"], ["a", "\x1b[2J[bold]"]), model)
    assert main(["explain", model, *PROVIDERS]) == 0
    output = capsys.readouterr().out
    assert "\\x1b[2J[bold]" in output
    assert "\x1b" not in output


def test_profile_writes_a_trace_and_summarises_it_again(model, tmp_path, capsys):
    assert main(["profile", model, *PROVIDERS, "--runs", "4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["runs"] == 4
    assert {(op["name"], op["provider"], op["calls"]) for op in report["operators"]} == {
        ("Relu", "chip", 4),
        ("Neg", "chip", 4),
    }
    assert {total["name"] for total in report["providers"]} == {"chip", "plain"}
    events = json.loads((tmp_path / "model.trace.json").read_text())
    assert len(named(events, "model_run")) == 5
    assert named(events, "session_initialization")

    assert main(["profile", "model.trace.json", "--warmup", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == report
    assert main(["profile", "model.trace.json"]) == 0
    lines = rows(capsys.readouterr().out)
    assert lines[0].startswith("5 runs")
    assert "No kernel was timed on plain." in lines


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["profile", "absent.json"], "No such file"),
        (["profile", "model.onnx", "-o", "model.onnx"], "is the input"),
        (["profile", "model.onnx", "-o", "absent/trace.json"], "no such folder"),
        (["explain", "model.onnx", "--html", "model.onnx"], "is the input"),
        (["explain", "model.onnx", *PROVIDERS, "--html", "absent/page.html"], "No such file"),
        (["trace", "1", "--level", "loud"], "'loud' is not one of"),
    ],
)
def test_a_mistake_is_one_message(model, capsys, arguments, reason):
    assert main(arguments) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert reason in message
    assert onnx.load(model).graph.name == "chain"


@pytest.mark.parametrize("name", ["trace.json", "trace.txt"])
def test_a_trace_may_have_a_byte_order_mark(tmp_path, capsys, name):
    run = {"cat": "Session", "name": "model_run", "ph": "X", "ts": 0, "dur": 5}
    (tmp_path / name).write_text(json.dumps([run, run]), "utf-8-sig")
    assert main(["profile", str(tmp_path / name), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"] == 2
