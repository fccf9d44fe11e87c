"""Wherever a provider is named, the path of its Python file will do."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import epkit
from tests.systems import ON_WINDOWS

PROVIDER = """
import dataclasses
import epkit_toolkit as toolkit
from epkit import sdk
from sibling_kernels import negate

@dataclasses.dataclass
class Options:
    times: float = 1

table = toolkit.SupportTable({"Neg": negate}, opset=21)

@sdk.hookimpl
def epkit_describe():
    return sdk.Description(api_version=1, options=Options)

@sdk.hookimpl
def epkit_open(options):
    return options

@sdk.hookimpl
def epkit_capability(graph, nodes):
    return table.claims(graph, nodes)

@sdk.hookimpl
def epkit_compile(partition, state):
    return toolkit.StepList(partition, table, state=state)

@sdk.hookimpl
def epkit_load(data, state):
    return toolkit.StepList.load(data, table, state=state)
"""
KERNELS = """
def negate(x, *, state):
    from sibling_sign import SIGN
    return SIGN * state.times * x
"""
FILE = "./chip/my provider.py"


@pytest.fixture
def model(cli, model_file, monkeypatch):
    Path("chip").mkdir()
    Path(FILE).write_text(PROVIDER)
    Path("chip/sibling_kernels.py").write_text(KERNELS)
    Path("chip/sibling_sign.py").write_text("SIGN = -1")
    np.save("x.npy", np.float32([1, 2]))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield model_file("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    forget()


def forget():
    if "My_providerExecutionProvider" in epkit.get_all_providers():
        epkit.unregister_provider("my_provider")
    for name in ("my provider", "sibling_kernels", "sibling_sign"):
        sys.modules.pop(name, None)


def python_m_epkit(*arguments):
    command = [sys.executable, "-B", "-m", "epkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_commands_take_a_file_with_options_and_siblings(cli, model):
    done = cli("run", model, "-p", f"{FILE}:times=3", "-i", "x=x.npy", "--strict", "-o", "y.npz")
    assert (done.status, np.load("y.npz")["y"].tolist()) == (0, [-3, -6])
    assert "my_provider" in cli("explain", model, "-p", FILE, "--pin", f"{FILE}:op=Neg").out
    assert cli("run", model, "-p", FILE, "-o", FILE).is_one_error("is the input")


def test_child_processes_find_the_file_too(cli, model):
    assert cli("test", FILE, "--op", "Neg").status == 0
    assert cli("verify", model, "-p", FILE, "-p", "cpu").status == 0
    assert cli("verify", model, "-p", f"{FILE}:times=2", "-p", "cpu").status == 1
    (diagnosis,) = cli("doctor", "-p", FILE, "--json").json["providers"]
    assert (diagnosis["name"], diagnosis["computes"]) == ("my_provider", True)


def test_python_m_epkit_exec_passes_it_on_to_a_program_that_changes_folder(model):
    Path("program.py").write_text(
        "import os, numpy as np, onnxruntime; os.chdir('chip')\n"
        f"session = onnxruntime.InferenceSession({str(model)!r})\n"
        "print(session.run(None, {'x': np.float32([1, 2])})[0])"
    )
    assert python_m_epkit("exec", "-p", f"{FILE}:times=2", "program.py") == "[-2. -4.]\n"


def test_a_path_may_hold_the_signs_that_otherwise_start_options(cli, model, monkeypatch):
    folder = Path("chip").rename("b=c" if ON_WINDOWS else "a:b=c")  # There the drive has the colon.
    provider = os.path.abspath(folder / "my provider.py") + ":times=3"
    assert cli("run", model, "-p", provider, "--strict").status == 0
    monkeypatch.setenv("EPKIT_PROVIDERS", f"{provider},cpu")
    with epkit.InferenceSession(model) as session:
        assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-3, -6]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("absent.py", None, ["there is no provider file 'absent.py'"]),
        ("typo.py", "\ndef f(:", ["SyntaxError", "typo.py, line 2"]),
        ("raises.py", "\n\nimport absent", ["No module named 'absent' (raises.py, line 3)"]),
        ("leaves.py", "raise SystemExit(3)", ["SystemExit: 3"]),
        ("hookless.py", "", ["lacks the hook epkit_capability"]),
    ],
)
def test_a_bad_file_is_one_clear_error(cli, model, name, text, words):
    if text is not None:
        Path(name).write_text(text)
    assert cli("run", model, "-p", name).is_one_error(*words)


@pytest.mark.parametrize(("file", "name"), [("cpu.py", "cpu_file"), ("json.py", "json")])
def test_a_file_may_have_the_name_of_a_provider_or_of_a_module(model, file, name):
    path = Path(FILE).rename(Path("chip", file))
    report = json.loads(python_m_epkit("explain", model, "-p", path, "--json", "--strict"))
    assert report["counts"] == {name: 1}
    python_m_epkit("test", path, "-k", "test_neg")


def test_two_folders_cannot_silently_share_a_name(cli, model):
    Path("other").mkdir()
    for name in ("my provider.py", "second.py"):
        Path("other", name).write_text(PROVIDER)
    Path("other/sibling_kernels.py").write_text(KERNELS)
    for other in ("other/my provider.py", "other/second.py"):
        done = cli("run", model, "-p", FILE, "-p", other)
        assert done.is_one_error("'sibling_kernels' is already")


def test_stored_files_never_lead_to_an_import(model):
    with epkit.InferenceSession(model, providers=[FILE]) as session:
        pickled = pickle.dumps(session)
    epkit.compile(model, "model.epkit", providers=[FILE])
    with epkit.InferenceSession("model.epkit", providers=[os.path.abspath(FILE)]) as session:
        assert session.placement.counts == {"my_provider": 1}

    # A file whose provider has a name that is also a path.
    epkit.register_provider("trap.py", epkit.provider_status(FILE).plugin)
    epkit.compile(model, "trap.epkit", providers=["trap.py"])
    epkit.unregister_provider("trap.py")
    Path("trap.py").write_text("open('sprung', 'w')")
    forget()
    with pytest.warns(epkit.errors.FallbackWarning, match="'my_provider' cannot be used"):
        pickle.loads(pickled)
    with pytest.raises(epkit.Error, match="my_provider"):
        epkit.InferenceSession("model.epkit", strict=True)
    with pytest.raises(epkit.InvalidModel, match="names a Python file"):
        epkit.InferenceSession("trap.epkit")
    assert "my provider" not in sys.modules
    assert not Path("sprung").exists()
