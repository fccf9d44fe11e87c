"""What `epkit new` writes installs with pip and passes its own tests, untouched."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.systems import not_on_windows, only_on_windows

# The threads spend nearly all their time in the kernel. Python is made slow to exit, so that each
# comes back from it, and asks for the GIL, in the meantime.
EXIT_UNDER_DAEMON_THREADS = """
import threading, time
import numpy as np, onnx.parser
import epkit

header = '<ir_version: 10, opset_import: ["": 21]>'
model = onnx.parser.parse_model(header + "g (float[N] x) => (float[N] y) { y = Relu(x) }")
session = epkit.InferenceSession(model, providers=["my-chip"], strict=True)
feeds = {"x": np.ones(1 << 22, np.float32)}
running = threading.Barrier(4)

def work():
    session.run(None, feeds)
    running.wait()
    while True:
        session.run(None, feeds)

class SlowToFree:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)

for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
running.wait()
time.sleep(0.05)
time.freed_at_exit = SlowToFree()
"""


def python_with_the_package(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.path.abspath("site")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "flags",
    [[], pytest.param(["--native"], marks=not_on_windows("Wine has no C++ compiler"))],
    ids=["python", "native"],
)
def test_the_package_installs_passes_its_tests_and_exits_cleanly(cli, flags):
    assert cli("new", "my-chip", *flags).status == 0
    install = [
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "--target",
        "site",
        "./my-chip",
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)

    done = python_with_the_package("-m", "pytest", "-q", "my-chip")
    assert done.returncode == 0, done.stdout
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) > 30
    assert any(Path("site/epkit_my_chip").glob("_native*")) == bool(flags)

    page = python_with_the_package("-m", "epkit_my_chip").stdout
    assert "| `my-chip.AddRelu` |  | float | fuses `Relu(Add(a, b))` |" in page

    done = python_with_the_package("-c", EXIT_UNDER_DAEMON_THREADS)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../up", "cannot name"),
        ("Chip", "lower-case"),
        ("9lives", "starting with a letter"),
        ("reference", "taken"),
        ("tools", "taken"),
        ("chipexecutionprovider", "leave out"),
        ("mine", "already exists"),
        pytest.param("aux", "cannot name a folder", marks=only_on_windows),
    ],
)
def test_bad_name_writes_nothing(cli, name, words):
    Path("mine").mkdir()
    assert cli("new", name).is_one_error(words)
    assert list(Path().rglob("*")) == [Path("mine")]
