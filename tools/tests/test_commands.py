"""`epkit demo`, `doctor`, `run` and `bench`, and what all commands share."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from epkit_tools._timing import measure_in_turns
from tests.systems import CRASH

ADD = "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Add (a, b) }"


def test_demo(cli):
    done = cli("demo", "-p", "reference")
    assert (done.status, done.err) == (0, "")
    right, _, total = done.out.partition(" are right")[0].split()[-3:]
    assert int(right) / int(total) > 0.95
    assert "Conv" in done.out
    assert "reference" in done.out


def test_help_imports_nothing_slow():
    code = "import sys, epkit_tools.cli as c; c.main(['--help']); print(sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]
    assert "'epkit_tools.cli'" in modules
    assert "'onnx'" not in modules
    assert "'epkit_cpu'" not in modules


def test_names_that_the_consoles_encoding_lacks_are_escaped(cli, model_file):
    model = onnx.load(model_file(ADD))
    model.graph.output[0].name = model.graph.node[0].output[0] = "жé"
    Path("模型").mkdir()
    onnx.save(model, "模型/m.onnx")
    command = [sys.executable, "-m", "epkit_tools", "run", "模型/m.onnx", "-p", "reference"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp437"})
    assert "\\u0436é" in printed.decode("cp437")


def test_run_takes_feeds_from_both_kinds_of_file(cli, model_file):
    np.savez("feeds.npz", a=np.float32([[1, 2]]))
    np.save("b.npy", np.float32([[10, np.inf]]))
    arguments = ["--inputs", "feeds.npz", "-i", "b=b.npy", "-o", "out.npz", "--json"]
    report = cli("run", model_file(ADD), "-p", "reference", *arguments).json
    assert report == {
        "providers": ["reference"],
        "outputs": {"y": {"dtype": "float32", "shape": [1, 2], "values": [[11, "inf"]]}},
    }
    assert np.load("out.npz")["y"].tolist() == [[11, np.inf]]


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [([], 1), (["--shape", "n=5"], 5), (["--shape", "a=3,2", "--shape", "b=3x2"], 3)],
)
def test_made_up_feeds(cli, model_file, arguments, rows):
    done = cli("run", model_file(ADD), "-p", "reference", *arguments)
    assert f"float32[{rows}, 2]" in done.out
    assert f"made-up feeds: a float32[{rows}, 2]" in done.err


def test_outputs_of_unusual_types(cli, model_file):
    model = model_file("""g (string[1] s, float16[1] h) => (string[1] file, seq(float16[1]) all) {
        file = Identity (s)
        all = SequenceConstruct (h)
    }""")
    outputs = cli("run", model, "-p", "reference", "--json").json["outputs"]
    assert outputs["file"]["values"] == ["text"]
    assert outputs["all"][0]["dtype"] == "float16"
    assert cli("run", model, "-p", "reference", "-o", "out.npz").is_one_error("'all' is no tensor")
    assert cli("run", model, "-p", "reference", "--fetch", "file", "-o", "out.npz").status == 0
    assert np.load("out.npz")["file"].tolist() == ["text"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-p", "refrence"], "did you mean 'reference'"),
        (["-p", "cpu:threads"], "expected KEY=VALUE"),
        (["-p", ":a=b"], "names no provider"),
        (["--shape", "m=3"], "there are a, b, n"),
        (["--shape", "a=-1,2"], "expected sizes"),
        (["--shape", "n=1,2"], "one size"),
        (["--shape", "n=99999999999"], "too large"),
        (["--shape", "a=1,3"], "'a'"),
        (["-i", "a=absent.npy"], "absent.npy: No such file"),
        (["-i", "a=model.onnx"], "not a .npy"),
        (["-i", "a=objects.npy"], "Python objects"),
        (["-i", "a=a.npy"], "'b'"),
        (["--inputs", "a.npy"], "-i NAME=a.npy"),
        (["--fetch", "z"], "'z'"),
        (["-o", "absent/out.npz"], "No such file"),
        (["--threads", "-1"], "--threads"),
        (["--frobnicate"], "--frobnicate"),
    ],
)
def test_a_users_error_is_one_line(cli, model_file, arguments, words):
    np.save("a.npy", np.float32([[1, 2]]))
    np.save("objects.npy", np.array([{}]))
    assert cli("run", model_file(ADD), "-p", "reference", *arguments).is_one_error(words)


def test_missing_model(cli):
    assert cli("run", "absent.onnx").is_one_error("absent.onnx")


@pytest.mark.filterwarnings("default::epkit.errors.FallbackWarning")
def test_a_fallback_is_one_warning_or_with_strict_an_error(cli, model_file):
    arguments = ["run", model_file(ADD), "-p", "AbsentExecutionProvider", "-p", "reference"]
    done = cli(*arguments)
    assert done.status == 0
    assert done.err.startswith("warning: provider 'absent'")
    assert cli(*arguments, "--strict").is_one_error("absent")


def test_names_stay_text(cli, model_file, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[bold]x[/nope] :smile: \x1b]0;title\x07\n\u202e"
    model = onnx.load(model_file(ADD))
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    onnx.save(model, "named.onnx")
    shown = r"[bold]x[/nope] :smile: \x1b]0;title\x07\n\u202e"
    assert shown in cli("run", "named.onnx", "-p", "reference").out
    assert "\x1b]" not in cli("run", name).err


def test_bench(cli, model_file):
    report = cli("bench", model_file(ADD), "-p", "reference", "--seconds", "0", "--json").json
    times = report["seconds"]
    assert (report["providers"], report["runs"]) == (["reference"], 3)
    assert 0 < times["fastest"] <= times["median"] <= times["p90"]


def test_bench_of_two_lists(cli, model_file):
    arguments = model_file(ADD), "-p", "reference", "--against", "cpu", "--seconds", "0"
    report = cli("bench", *arguments, "--json").json
    other = report["against"]
    assert (report["providers"], other["providers"], other["runs"]) == (["reference"], ["cpu"], 3)
    assert report["ratio"] == report["seconds"]["median"] / other["seconds"]["median"]
    assert " as long as cpu." in cli("bench", *arguments).out


def test_each_turn_of_a_bench_waits_for_the_threads_of_the_last(monkeypatch):
    used, spinning, calls = [0], [], []

    def sleep(seconds):
        used[0] += spinning.pop() if spinning else 0

    def leaves_a_thread_spinning():
        calls.append("first")
        spinning[:] = [0.02, 0.02]

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "process_time", lambda: used[0])
    sides = leaves_a_thread_spinning, lambda: calls.append("disturbed" if spinning else "second")
    measure_in_turns(sides, seconds=0)
    assert [name for name, _ in itertools.groupby(calls)] == ["first", "second"] * 4


@pytest.mark.usefixtures("flawed_installed")
@pytest.mark.parametrize(
    ("flaw", "steps", "words"),
    [
        ("", [True, "test card", True], ""),
        ("no_device", [True, None, None], "plug one in"),
        ("probe_aborts", [False, None, None], "Abort"),
        ("off_by_one", [True, "test card", False], "values are wrong"),
        ("segfaults", [True, "test card", False], CRASH),
    ],
)
def test_doctor_says_how_far_a_provider_gets(cli, flaw, steps, words):
    done = cli("doctor", "-p", f"flawed:flaw={flaw}", "--json")
    (found,) = done.json["providers"]
    assert [found["loads"], found["device"], found["computes"]] == steps
    assert words in f"{found['cause']} {found['remedy']}"
    assert done.status == bool(flaw)


def test_doctor_goes_on_past_a_provider_that_does_not_import(cli, flawed_installed):
    Path(flawed_installed, "flawed_provider.py").write_text("import libvendor")
    done = cli("doctor", "-p", "flawed", "-p", "reference")
    rows = {line.split()[0]: line.split() for line in done.out.splitlines() if line}
    assert done.status == 1
    assert rows["flawed"][-3:] == ["no", "-", "-"]
    assert rows["reference"][-1] == "yes"
    assert "libvendor" in done.out
