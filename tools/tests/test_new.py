"""What `epkit new` writes installs with pip and passes its own tests, untouched."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("flags", [[], ["--native"]], ids=["python", "native"])
def test_the_package_installs_and_passes_its_tests(cli, flags):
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

    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "my-chip"],
        env={**os.environ, "PYTHONPATH": os.path.abspath("site")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) > 30
    assert any(Path("site/epkit_my_chip").glob("_native*")) == bool(flags)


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
    ],
)
def test_bad_name_writes_nothing(cli, name, words):
    Path("mine").mkdir()
    assert cli("new", name).is_one_error(words)
    assert list(Path().rglob("*")) == [Path("mine")]
