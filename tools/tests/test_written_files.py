"""No command writes over one of its inputs, or leaves part of a file."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
from epkit_platform import programs
from epkit_toolkit import whole_file
from tests.systems import HAS_SYMLINKS, needs_modes

FEEDS = ["--inputs", "feeds.npz", "-i", "x=x.npy"]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs O_TMPFILE and /proc")


@pytest.fixture(autouse=True)
def _inputs(cli, model_file):
    model = onnx.load(model_file("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f"), "w"))
    Path("data").mkdir()
    onnx.save(model, "model.onnx", save_as_external_data=True, location="data/weights")
    np.save("x.npy", np.ones((1, 64), "f"))
    np.savez("feeds.npz", x=np.ones((1, 64), "f"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def names_of(path):
    """The path, and a link of each kind to it."""
    os.link(path, "hard")
    if not HAS_SYMLINKS:
        return [path, "hard"]
    os.symlink(path, "soft")
    return [path, "soft", "hard"]


@pytest.mark.parametrize(
    ("command", "target"),
    [
        (command, target)
        for command, feeds in [
            (["run", "model.onnx", *FEEDS, "-o"], ["feeds.npz", "x.npy"]),
            (["profile", "model.onnx", *FEEDS, "-o"], ["feeds.npz", "x.npy"]),
            (["explain", "model.onnx", "-p", "cpu:use_arena=x.npy", "--html"], ["x.npy"]),
            (["compile", "model.onnx", "-p", "cpu:use_arena=x.npy", "-o"], ["x.npy"]),
            (["trace", os.getpid, "--seconds", "0", "-o"], []),
        ]
        for target in ["model.onnx", "data/weights", *feeds]
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_input_is_refused_as_the_output(cli, command, target):
    names, before = names_of(target), contents()
    arguments = [each() if callable(each) else each for each in command]
    with epkit.InferenceSession("model.onnx"):
        for name in names:
            assert cli(*arguments, name).is_one_error(str(Path(name)), "name another file")
    assert contents() == before


@pytest.mark.parametrize("target", ["app.py", "model.onnx", "trace.json"])
def test_exec_spares_what_the_program_may_read(cli, target, monkeypatch):
    monkeypatch.setattr(programs, "become", lambda *_: pytest.fail("the program was started"))
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)  # Other tests import it.
    Path("app.py").write_text("print('hello')")
    Path("trace.json").write_text("[]")
    names, before = names_of(target), contents()
    for name in names:
        assert cli("exec", "--profile", name, "app.py", "--read=trace.json").is_one_error(name)
    assert contents() == before


@pytest.mark.parametrize("target", ["chip.py", "known_failures.toml", "listed.toml"])
def test_the_table_of_operators_spares_the_provider_and_its_list(cli, target):
    shutil.copy(Path(__file__).with_name("flawed_provider.py"), "chip.py")
    Path(target if target.endswith(".toml") else "unused").write_text("version = 1")
    listed = ["--known-failures", target] if target == "listed.toml" else []
    before = Path(target).read_bytes()
    done = cli("test", "chip.py", "-k", "test_ad[d]", *listed, "--table", target)
    assert done.is_one_error(target, "name another file")
    assert Path(target).read_bytes() == before


@pytest.mark.parametrize("target", ["model.onnx", "data/weights"])
def test_profiles_and_the_optimized_model_spare_the_model(target):
    names, before = names_of(target), contents()
    for _ in ("compiled", "from the cache"):
        with epkit.InferenceSession("model.onnx") as session:
            for name in names:
                with pytest.raises(epkit.ProfileError, match="session's inputs"):
                    session.profile(name).end()
                with pytest.raises(epkit.ProfileError, match="session's inputs"):
                    session.profile().save(name)
    for name in names:
        options = epkit.SessionOptions(optimized_model_filepath=name)
        if target == "model.onnx":  # It is its own copy.
            epkit.InferenceSession("model.onnx", options)
        else:
            with pytest.raises(epkit.InvalidOption, match="part of the source model"):
                epkit.InferenceSession("model.onnx", options)
    assert contents() == before


@needs_modes
def test_an_earlier_output_is_replaced_through_its_link_and_stays_private(cli):
    Path("old.npz").touch(0o600)
    os.symlink("old.npz", "link.npz")
    assert cli("run", "model.onnx", *FEEDS, "-o", "link.npz").status == 0
    assert np.load("old.npz")["y"].sum() == 64
    assert Path("old.npz").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_whole_file_is_the_old_one_until_it_is_finished(monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    before = contents()
    with pytest.raises(ZeroDivisionError), whole_file("x.npy") as file:
        file.writelines(b"%f" % (1 / number) for number in (1, 0))
    assert contents() == before
    with whole_file("x.npy") as file:
        file.write(b"new")
    assert contents() == before | {Path("x.npy"): b"new"}


@needs_linux
def test_a_pipe_is_written_directly():
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb"):
        with whole_file(f"/dev/fd/{writing}") as file:
            file.write(b"new")
        assert source.read(3) == b"new"


@needs_linux
@pytest.mark.parametrize("number", [signal.SIGTERM, 9])
def test_a_killed_compile_leaves_nothing(number):
    Path("model.epkit").write_text("the old file")
    before = contents()
    script = f"""if True:
        import os
        from epkit._artifacts.container import Writer
        from epkit_tools.cli import main

        Writer.finish = lambda *_: os.kill(os.getpid(), {int(number)})
        main(["compile", "model.onnx", "-p", "cpu"])"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -number
    assert contents() == before
