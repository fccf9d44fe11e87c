"""The last commit installs outside its checkout by each documented route, and then works."""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.test_minimal_install import RUN_ON_REFERENCE

ROOT = Path(__file__).parents[2]

ALWAYS = {"cpu", "reference"}
OPTIONAL = {"cuda", "ort", "qnn", "vitisai"}
EXTRAS = {
    "": set(),
    "cuda": {"cuda"},
    "cuda12": {"cuda"},
    "ort": {"ort"},
    "ort-bare": {"ort"},
    "qnn": {"qnn"},
    "vitisai": {"vitisai"},
    "all": OPTIONAL,
}

# With no GPU, this is what shows that the package holds its kernels and finds the right headers.
COMPILE_FOR_CUDA = """
from epkit_cuda._compiler import kernels, nvrtc
source = next(each.source for each in kernels.catalog() if each.name == "gemm")
assert nvrtc.compile_all([source], 80)[source].image.startswith(b"\\x7fELF")
"""

# The DPU takes only scales that are powers of two, which none of the doctor's cases has.
POOL_ON_THE_DPU = """
import epkit, numpy as np, onnx
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["" : 21]>
g (float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) <float scale = {0.25}, int8 zero = {0}> {
    steps = QuantizeLinear (x, scale, zero)
    values = DequantizeLinear (steps, scale, zero)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (values)
    pooled_steps = QuantizeLinear (pooled, scale, zero)
    y = DequantizeLinear (pooled_steps, scale, zero)
}''')
session = epkit.InferenceSession(model, providers=[("vitisai", {"emulate": True})])
(y,) = session.run(None, {"x": np.arange(16, dtype="f").reshape(1, 1, 4, 4)})
assert "vitisai" in session.last_run.providers and y.ravel().tolist() == [5, 7, 13, 15]
"""

USE_THE_STAND_IN = """
import glob, importlib.metadata, onnxruntime
libraries = glob.glob(f"{onnxruntime.__path__[0]}/capi/libonnxruntime.so*")
print(importlib.metadata.version("onnxruntime"), len(libraries))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A virtual environment that starts empty."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
        self.folder = folder
        self.python = folder / "bin" / "python"

    def run(self, program, *arguments):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder)

    def pip(self, *arguments):
        run(sys.executable, "-m", "pip", "--python", self.python, *arguments, cwd=self.folder)

    def diagnose(self, *arguments):
        report = json.loads(self.run("epkit", "doctor", "--json", *arguments))
        return {provider["name"]: provider for provider in report["providers"]}

    def assert_has(self, wanted):
        """These providers and no others are installed, and each works as far as it can here."""
        found = self.diagnose()
        assert {name for name in found if found[name]["installed"]} == wanted
        assert all(found[name]["loads"] for name in wanted)
        assert all(found[name]["computes"] for name in wanted & ALWAYS)
        assert all(f"[{name}]" in found[name]["remedy"] for name in OPTIONAL - wanted)
        if "ort" in wanted:  # The bare extra leaves onnxruntime to the user.
            has_runtime = any(self.folder.glob("lib/*/site-packages/onnxruntime"))
            assert (
                found["ort"]["computes"] if has_runtime else "pip install" in found["ort"]["remedy"]
            )
        if "qnn" in wanted:
            assert self.diagnose("-p", "qnn:emulate=true")["qnn"]["computes"]
        if "vitisai" in wanted:
            self.run("python", "-c", POOL_ON_THE_DPU)
        if "cuda" in wanted:
            self.run("python", "-c", COMPILE_FOR_CUDA)
        assert " are right (9" in self.run("epkit", "demo")
        assert self.run("epkit", "exec", "-c", USE_THE_STAND_IN) == "1.32.0 1\n"


@pytest.fixture(scope="module", autouse=True)
def _compile_once(tmp_path_factory):
    """Every build gets the same relative paths, so that ccache knows its files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("SKBUILD_BUILD_DIR", "../../build/{name}")
        patch.setenv("CCACHE_BASEDIR", tempfile.gettempdir())
        patch.setenv("CCACHE_NOHASHDIR", "1")
        patch.setenv("UV_CACHE_DIR", str(cache := tmp_path_factory.mktemp("uv-cache")))
        yield
    shutil.rmtree(cache)


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "venv")
    shutil.rmtree(tmp_path)  # They take up to a gigabyte each.


@pytest.fixture(scope="module")
def uv(tmp_path_factory):
    tools = Environment(tmp_path_factory.mktemp("uv") / "venv")
    tools.pip("install", "uv")
    return tools.folder / "bin" / "uv"


@pytest.fixture(params=["pip", "uv"])
def install(request, environment):
    def with_pip(*arguments):
        environment.pip("install", "--no-compile", *arguments)

    def with_uv(*arguments):
        program, python = request.getfixturevalue("uv"), environment.python
        run(program, "pip", "install", "--python", python, *arguments, cwd=environment.folder)

    return with_pip if request.param == "pip" else with_uv


def clone_into(folder):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    return folder / "clone"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """One for all the tests, so that uv builds it once. It is bare, so nothing runs from it."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "clone", "--quiet", "--bare", ROOT, "epkit.git", cwd=folder)
    return folder / "epkit.git"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    clone = clone_into(tmp_path_factory.mktemp("wheels"))
    chosen = ["WHEEL_TARGETS=linux", "WHEEL_PYTHONS={}.{}".format(*sys.version_info)]
    run("make", "wheels", f"PYTHON={sys.executable}", "VENV=.venv", *chosen, cwd=clone)
    built = shutil.move(clone / "dist", clone.parent)
    shutil.rmtree(clone)
    return built


def epkit_with(extra):
    return f"epkit[{extra}]" if extra else "epkit"


@pytest.mark.parametrize("extra", EXTRAS)
def test_from_wheels(environment, install, wheels, extra):
    install("--find-links", wheels, epkit_with(extra))
    environment.pip("check")
    environment.assert_has(ALWAYS | EXTRAS[extra])


@pytest.mark.parametrize("extra", EXTRAS)
def test_from_a_git_url(environment, install, repository, extra):
    install(f"{epkit_with(extra)} @ git+file://localhost{repository}")
    environment.assert_has(ALWAYS | EXTRAS[extra])


def test_from_a_checkout(environment, install, tmp_path):
    clone = clone_into(tmp_path)
    install(clone)
    shutil.rmtree(clone)
    environment.assert_has(ALWAYS)
    command = [environment.python, "-c", "import epkit; print(*epkit.get_all_providers())"]
    known = run(*command, cwd=environment.folder).split()
    assert {"CUDAExecutionProvider", "QNNExecutionProvider", "VitisAIExecutionProvider"} < {*known}


def test_a_new_native_provider_builds_in_isolation(environment, install, wheels):
    install("--find-links", wheels, "epkit")
    environment.run("epkit", "new", "chip", "--native")
    install("./chip")
    assert environment.diagnose("-p", "chip")["chip"]["computes"]


@pytest.mark.parametrize(
    ("project", "shared"),
    [
        ("providers/cpu", {"epkit/gil.h", "platform/platform.cmake"}),
        ("providers/qnn", {"epkit/gil.h", "platform/platform.cmake"}),
        ("providers/vitisai", {"epkit/gil.h"}),
        ("libraries/onnxruntime", {"platform/platform.cmake"}),
    ],
)
def test_a_source_distribution_has_the_native_code_that_is_shared(uv, tmp_path, project, shared):
    folder = clone_into(tmp_path) / project
    run(uv, "build", "--sdist", "--out-dir", tmp_path, folder, cwd=tmp_path)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        assert shared <= {path.partition("/native/")[2] for path in archive.getnames()}


def test_removing_one_provider_leaves_the_rest_working(environment, wheels):
    environment.pip("install", "--no-compile", "--find-links", wheels, "epkit[all]")
    for name in sorted(ALWAYS | OPTIONAL):
        environment.pip("uninstall", "--yes", f"epkit-{name}")
        environment.assert_has((ALWAYS | OPTIONAL) - {name})
        environment.pip("install", "--no-index", "--find-links", wheels, f"epkit-{name}")


def test_core_the_graph_library_and_reference_are_enough(environment, wheels):
    environment.pip("install", "--no-compile", "--find-links", wheels, "epkit-reference")
    installed = {
        path.name.partition("-")[0] for path in environment.folder.rglob("epkit*.dist-info")
    }
    assert installed == {"epkit_core", "epkit_graph", "epkit_reference"}
    environment.pip("check")
    environment.run("python", "-c", RUN_ON_REFERENCE)
