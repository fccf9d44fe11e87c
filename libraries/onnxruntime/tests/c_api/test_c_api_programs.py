"""Programs that were built for onnxruntime, under `epkit exec`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import epkit
import epkit_onnxruntime
from benchmarks.plugin_hosts import onnxruntime_library
from epkit.diagnostics import read_trace
from epkit_platform import library_name
from tests.systems import ON_WINDOWS, not_on_windows

EXAMPLE = Path(__file__).parents[4] / "examples/c_service"


@pytest.fixture(scope="module")
def tour(build, onnxruntime_cpp):
    if ON_WINDOWS:
        return build("tour", onnxruntime_library())
    return build("tour", onnxruntime_cpp / "lib/libonnxruntime.so")


def test_a_cpp_program_prints_what_it_does_on_onnxruntime(run, tour, tmp_path):
    theirs, ours = run(tour), run(tour, under=["--profile", tmp_path / "trace.json"])
    assert "standing in" in ours.stderr
    assert "standing in" not in theirs.stderr
    assert theirs.stdout.endswith("the end\n")
    assert ours.stdout.splitlines() == theirs.stdout.splitlines()
    assert any(event["name"] == "model_run" for event in read_trace(tmp_path / "trace.json"))


def test_the_flags_of_exec_reach_a_native_program(run, tour):
    done = run(tour, under=["--strict", "-p", "AbsentExecutionProvider"], status=1)
    assert "provider 'absent' cannot be used" in done.stderr


@not_on_windows("it needs a POSIX shell")
def test_a_program_on_the_path_gets_its_arguments_signals_and_status(run):
    script = 'echo "$0 $1"; grep SigIgn /proc/$$/status; exit 3'
    plain, under = (run("sh", "-c", script, "a b", "-p", under=u, status=3) for u in (None, []))
    assert under.stdout == plain.stdout
    assert under.stdout.startswith("a b -p\n")


@not_on_windows("Windows has no program named echo")
def test_a_plain_exec_tells_a_native_program_from_a_script(run):
    assert run(sys.executable, "-m", "epkit_tools", "exec", "/bin/echo", "hi").stdout == "hi\n"


def test_the_stand_in_has_the_library_where_genai_looks(run):
    program = """if True:
        import ctypes, glob, importlib.util, sys
        folder = importlib.util.find_spec("onnxruntime").submodule_search_locations[0]
        library = ctypes.CDLL(glob.glob(f"{folder}/capi/{sys.argv[1]}*")[0])
        library.EpkitSetStrict.restype = ctypes.POINTER(ctypes.c_int)
        print(library.EpkitSetStrict(None, 1)[0])"""
    invalid_argument = "2\n"  # Only the second library says so, which this copy must have found.
    assert run("-c", program, library_name("onnxruntime"), under=[]).stdout == invalid_argument


def test_the_built_stand_in_has_its_metadata(run):
    program = "import importlib.metadata as m; print(m.distribution('onnxruntime').locate_file(''))"
    assert run("-c", program, under=[]).stdout.endswith("on-path\n")


class Service:
    """The example, built as its README says."""

    def __init__(self, folder, headers):
        subprocess.run([sys.executable, "-B", EXAMPLE / "flaky.py"], cwd=folder, check=True)
        variables = dict(os.environ)
        if ON_WINDOWS:
            program = Path(os.environ["EPKIT_TEST_PROGRAMS"], "c_service/service.exe")
            variables["EPKIT_PYTHON"] = sys.executable
        else:
            program = self._build(folder, headers)
        command = [program, "model.onnx", EXAMPLE / "flaky.py", "profile.json"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, cwd=folder, env=variables, text=True, **pipes)
        self.runs = 0

    @staticmethod
    def _build(folder, headers):
        defines = {"epkit_DIR": epkit_onnxruntime.get_cmake_dir(), "CMAKE_INCLUDE_PATH": headers}
        defines["CMAKE_C_FLAGS"] = "-Wall -Wextra -Werror"
        configure = ["-S", EXAMPLE, "-B", ".", *(f"-D{key}={x}" for key, x in defines.items())]
        for arguments in (configure, ["--build", "."]):
            subprocess.run([sys.executable, "-m", "cmake", *arguments], cwd=folder, check=True)
        return folder / "service"

    def ask(self, number):
        """The lines up to the answer."""
        print(number, file=self.process.stdin, flush=True)
        self.runs += 1
        lines = []
        while not lines or not lines[-1].startswith("answer"):
            lines.append(self.process.stdout.readline().rstrip())
            assert lines[-1], self.process.stderr.read()
        return lines


@pytest.mark.timeout(120)
def test_the_example_learns_of_a_failure_and_a_recovery(onnxruntime_cpp, tmp_path):
    service = Service(tmp_path, onnxruntime_cpp / "include")
    with service.process as process:
        assert service.ask(-1) == ["answer 0 from flaky"]

        (tmp_path / "unplugged").touch()
        told, answer = service.ask(2)
        assert told.startswith("failover of flaky: ")
        assert "the device does not answer" in told
        assert answer == "answer 2 from cpu, as a fallback"
        assert service.ask(2) == [answer]

        trace = ["trace", str(process.pid), "--seconds", "0.2", "--json"]
        printed = subprocess.check_output([sys.executable, "-m", "epkit_tools", *trace], text=True)
        assert "the device does not answer" in printed
        assert "model.onnx" in printed

        (tmp_path / "unplugged").unlink()
        lines = []
        while "answer 3 from flaky" not in lines:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.1)  # The device is tried again after a delay.
            lines += service.ask(3)
        assert lines.count("recovered of flaky: provider 'flaky' works again") == 1
        _, errors = process.communicate()

    assert process.returncode == 0
    assert errors.count("FallbackWarning") == 1
    events = json.loads((tmp_path / "profile.json").read_text())
    assert sum(event["name"] == "model_run" for event in events) == service.runs
    assert process.pid not in [each.pid for each in epkit.diagnostics.processes()]
