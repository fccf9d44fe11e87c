"""The last commit installs outside its checkout by each documented route, and the demo runs.

Every route compiles the CPU provider, so this takes a while without ccache.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    return tmp_path / "clone"


@pytest.fixture
def scripts(tmp_path):
    """The `bin` folder of an empty virtual environment."""
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    return tmp_path / "venv" / "bin"


def assert_works_without(clone, scripts):
    shutil.rmtree(clone)
    assert " are right (9" in run(scripts / "epkit", "demo", cwd=clone.parent)
    report = json.loads(run(scripts / "epkit", "doctor", "--json", cwd=clone.parent))
    computing = {provider["name"] for provider in report["providers"] if provider["computes"]}
    assert computing >= {"cpu", "reference"}


def test_wheels(clone, scripts):
    run("make", "wheels", f"PYTHON={sys.executable}", "VENV=.venv", cwd=clone)
    wheels = shutil.move(clone / "dist", clone.parent)
    shutil.rmtree(clone)
    clone.mkdir()
    run(scripts / "pip", "install", "--find-links", wheels, "epkit[all]", cwd=clone.parent)
    assert_works_without(clone, scripts)


def test_git_url(clone, scripts):
    requirement = f"epkit[all] @ git+file://localhost{clone}"
    run(scripts / "pip", "install", requirement, cwd=clone.parent)
    assert_works_without(clone, scripts)


def test_checkout_with_uv(clone, scripts):
    run(scripts / "pip", "install", "uv", cwd=clone.parent)
    run(scripts / "uv", "pip", "install", "--python", scripts / "python", ".[all]", cwd=clone)
    assert_works_without(clone, scripts)
