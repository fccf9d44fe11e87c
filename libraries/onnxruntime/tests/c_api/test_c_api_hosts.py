"""The library inside a program that has no Python of its own: host.cpp."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import epkit
import epkit_onnxruntime
from benchmarks.plugin_hosts import complaints
from tests.systems import ON_WINDOWS, needs_fork, not_on_windows

LIBRARY = Path(epkit_onnxruntime.get_c_library_path())
SLOTS = Path(__file__).parents[2] / "native/abi/slots.inc"

SHOWS_ADDRESSES = """
import numpy as np
from epkit import sdk

@sdk.hookimpl
def epkit_capability(nodes):
    return map(sdk.Claim, nodes)

class Rectifier:
    direct_outputs = {0}
    in_place_outputs = {0: 0}

    def __call__(self, inputs, context):
        y = np.maximum(inputs[0], 0, out=context.output_buffers.get(0))
        print(hex(inputs[0].ctypes.data), hex(y.ctypes.data))
        return [y]

@sdk.hookimpl
def epkit_compile(partition):
    return Rectifier()
"""

SHOWS_THREADS = """
from epkit import sdk

@sdk.hookimpl
def epkit_capability(nodes, settings):
    print("threads", settings.threads)
    return map(sdk.Claim, nodes)

@sdk.hookimpl
def epkit_compile(partition):
    return lambda inputs, context: [inputs[0].clip(0)]
"""

# Calls each slot with nothing but zeros, and prints the status.
CALLS_EVERY_SLOT = """
import ctypes as c, sys
library = c.CDLL(sys.argv[1])
library.OrtGetApiBase.restype = c.POINTER(c.CFUNCTYPE(c.POINTER(c.c_void_p), c.c_uint32))
get_api = library.OrtGetApiBase()[0]
assert not get_api(33)
api = get_api(32)
def call(index, result=c.c_void_p, first=0):
    return c.CFUNCTYPE(result, *[c.c_void_p] * 12)(api[index])(first, *[0] * 11)
for index, kind in enumerate(sys.argv[2]):
    status = call(index)
    if kind == "s" and index:
        print(index, call(1, c.c_int, status), call(2, c.c_char_p, status).decode())
"""


@pytest.fixture(scope="module")
def host(build):
    return build("host", LIBRARY)


def runs_in(trace):
    return sum(event["name"] == "model_run" for event in json.loads(trace.read_text()))


@pytest.mark.parametrize("task", ["threads", "release_in_flight"])
def test_threads(run, host, task):
    done = run(host, task)
    assert done.stdout + done.stderr == ""


def test_a_thousand_sessions_and_threads_leave_nothing_behind(run, host):
    has_quarantine = "asan" in os.environ.get("LD_PRELOAD", "")
    assert int(run(host, "sessions").stdout) < (64_000 if has_quarantine else 1_500)


def test_exit_with_runs_in_flight(run, host, tmp_path):
    done = run(host, "exit_in_flight", tmp_path / "trace.json")
    assert set(done.stdout.splitlines()) <= {"1 the process is exiting"}
    assert done.stderr == ""
    assert runs_in(tmp_path / "trace.json") >= 200


@pytest.mark.parametrize("locale", ["C.UTF-8", ""])
def test_the_locale_and_the_signal_handlers_stay(run, host, models, tmp_path, locale):
    model = shutil.copy(models / "relu.onnx", tmp_path / "größe 模型.onnx")
    compiles = {"EPKIT_CACHE_DIR": tmp_path / "cache"}  # That imports the most.
    run(host, "undisturbed", model, LANG=locale, LC_ALL="", LC_CTYPE="", **compiles)


@needs_fork
def test_a_forked_child_is_turned_away(run, host):
    assert "cannot be used after a fork" in run(host, "forked").stdout


def test_no_tensor_is_copied_on_the_way_in_or_out(run, host, tmp_path):
    (tmp_path / "shows.py").write_text(SHOWS_ADDRESSES)
    lines = run(host, "addresses", tmp_path / "shows.py").stdout.splitlines()
    assert len(lines) == 4
    assert lines[:2] == lines[2:]  # The provider's come first, since C buffers its own.


def test_logs_follow_the_severity_but_a_fallback_is_always_told(run, host):
    done = run(host, "logs")
    *earlier, placed, warned = done.stdout.splitlines()
    assert all(line.startswith("log 1 ") and "placed" not in line for line in earlier)
    assert re.fullmatch("log 1 epkit mine placed '.*relu.onnx': {'cpu': 1}", placed)
    assert warned.startswith("log 2 epkit mine FallbackWarning: provider 'snpe' cannot be used")
    assert complaints(done.stderr).startswith("[WARNING epkit] FallbackWarning: provider 'snpe'")


def test_shared_threads_a_sessions_log_and_cuda_reach_the_session(run, host, tmp_path):
    (tmp_path / "threads.py").write_text(SHOWS_THREADS)
    lines = run(host, "settings", tmp_path / "threads.py", CUDA_VISIBLE_DEVICES="").stdout
    assert lines.count("threads 3\n") == 1
    assert "snpe" not in lines
    assert lines.count("session FallbackWarning: provider 'cuda' cannot be used") == 1


def test_the_placement_the_callback_and_strict_mode(run, host):
    placement, told, refused = run(host, "strict_and_placement").stdout.splitlines()
    assert epkit.Placement.from_dict(json.loads(placement)).counts == {"reference": 1}
    assert told == "unusable snpe"
    assert refused.startswith("1 provider 'snpe' cannot be used")


def test_a_session_is_profiled_twice(run, host, tmp_path):
    run(host, "profiles", tmp_path / "trace")
    assert [runs_in(tmp_path / f"trace{number}") for number in (1, 2)] == [1, 2]


def test_mistakes_give_a_status(run, host):
    expected = [
        "2 the array of inputs holds a null pointer",
        "2 the array of input names holds a null pointer",
        "2 the array of outputs is null",
        "2 the input 'x' is given twice",
        "2 the index 1 is out of range, as there are 1",
        "2 argument 3 of SessionGetInputName is null",
        "2 no tensor has the shape [1099511627776, 1099511627776]",
        "2 a tensor has at most 64 dimensions",
        "1 cannot allocate 4503599627370496 bytes",
        "9 epkit's C API has no tensors of the element type 25",
        "2 a tensor of the shape [1] needs 4 bytes, and got 0",
        '9 epkit\'s C API has no tensors in the memory "Cuda"',
        "2 the index 1 is out of range",
        "2 the tensor does not hold strings",
        "2 the value is neither a sequence nor a map",
        "2 a map's keys must be strings or int64",
        "10 ",
        "3 the file ",
        "2 no run of this session has succeeded on this thread",
        "9 epkit stands in for onnxruntime here, and lacks CreateCustomOpDomain",
    ]
    lines = run(host, "mistakes").stdout.splitlines()
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_every_slot_survives_nulls_and_a_missing_one_gives_its_name(run):
    declared = re.sub("//.*", "", SLOTS.read_text())
    slots = re.findall(r"\b(SLOT|PLAIN_SLOT|UNUSED|UNUSED_PLAIN)\((\w+)", declared)
    slots += [("UNUSED", f"slot {index} of OrtApi") for index in range(len(slots), 430)]
    kinds = "".join("p" if "PLAIN" in macro else "s" for macro, _ in slots)
    lines = run(sys.executable, "-c", CALLS_EVERY_SLOT, LIBRARY, kinds).stdout.splitlines()
    assert len(lines) == kinds.count("s") - 1
    for index, code, message in (line.split(" ", 2) for line in lines):
        macro, name = slots[int(index)]
        if macro == "UNUSED" or code == "9":
            assert (code, message.rpartition("lacks ")[2]) == ("9", name)
        elif name != "ReleaseAvailableProviders":
            assert (code, message[-7:]) == ("2", "is null"), name


def test_an_interruption_reaches_a_host_that_is_python(run, tmp_path):
    (tmp_path / "slow.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    program = f"""if True:
        import ctypes as c, time
        library = c.CDLL({str(LIBRARY)!r})
        library.OrtGetApiBase.restype = c.POINTER(c.CFUNCTYPE(c.POINTER(c.c_void_p), c.c_uint32))
        api, options = library.OrtGetApiBase()[0](24), c.c_void_p()
        create, append = (c.CFUNCTYPE(c.c_void_p, *[c.c_void_p] * 5)(api[i]) for i in (10, 216))
        create(c.byref(options), 0, 0, 0, 0)
        try:
            append(options, {os.fsencode(tmp_path / "slow.py")!r}, 0, 0, 0)
            time.sleep(0)
        except KeyboardInterrupt:
            print("interrupted")"""
    assert run(sys.executable, "-c", program).stdout == "interrupted\n"


@not_on_windows("every Python there has its library")
def test_without_libpython_the_first_call_and_the_doctor_give_the_remedy(run, host, tmp_path):
    python = tmp_path / "bin/python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    first_call = run(host, "once", status=1, EPKIT_PYTHON=python).stdout
    assert first_call.startswith("1 epkit runs Python inside this program, but")
    assert "Remedy: install it (`apt install libpython3." in first_call

    doctor = f"""if True:
        import sys
        from epkit_tools import cli
        sys.executable = {str(python)!r}
        sys.argv[1:] = ["doctor", "-p", "reference", "--json"]
        cli.main()"""
    said = json.loads(run(sys.executable, "-c", doctor).stdout)["c_api"]
    assert said == {"works": False, "cause": first_call[2:-1]}


def test_a_python_without_epkit_gives_the_remedy(run, host, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "--copies", tmp_path / "empty")
    python = tmp_path / "empty" / Path(sys.executable).relative_to(sys.prefix)
    done = run(host, "once", status=1, EPKIT_PYTHON=python, PYTHONPATH="")
    assert "No module named 'epkit_onnxruntime'" in done.stdout
    assert "set EPKIT_PYTHON" in done.stdout


@not_on_windows("only some users can make links")
def test_a_link_to_the_library_works(run, host, tmp_path):
    (tmp_path / LIBRARY.name).symlink_to(LIBRARY)
    run(host, "once", LD_PRELOAD=f"{os.environ.get('LD_PRELOAD', '')} {tmp_path / LIBRARY.name}")


def test_a_copy_of_the_library_needs_a_python_that_has_the_same(run, host, tmp_path):
    copy, program = shutil.copy(LIBRARY, tmp_path), shutil.copy(host, tmp_path)
    # Windows looks beside the program first.
    first = {} if ON_WINDOWS else {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {copy}"}
    assert "make a link to it instead" in run(program, "once", status=1, **first).stdout
    run(program, "once", EPKIT_PYTHON=sys.executable, **first)
    with open(copy, "ab") as file:
        file.write(b"of another build")
    refused = run(program, "once", status=1, EPKIT_PYTHON=sys.executable, **first)
    assert "the very same file" in refused.stdout
