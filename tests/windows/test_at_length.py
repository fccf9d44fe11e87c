"""What takes too long for `make check-windows`, or needs what only `make test-windows` installs."""

import json
import os
import sys
from pathlib import Path

import epkit
from tests.installs.test_installs import COMPILE_FOR_CUDA
from tests.windows.test_installed import diagnose, output_of

PROGRAMS = Path(os.environ["EPKIT_TEST_PROGRAMS"])


def test_the_node_cases_that_pass_on_linux_pass():
    def passed(report):
        return {case["name"] for case in json.loads(report)["cases"] if case["outcome"] == "passed"}

    on_linux = passed((PROGRAMS / "node_cases_on_linux.json").read_bytes())
    assert len(on_linux) > 1000
    assert passed(output_of("epkit", "test", "cpu", "--suite", "node", "--json")) == on_linux


def test_nvrtc_compiles_a_kernel_of_the_cuda_wheel():
    output_of(sys.executable, "-c", COMPILE_FOR_CUDA)


def test_the_provider_for_dpus_points_to_ort():
    obstacle = epkit.provider_status("VitisAIExecutionProvider").unavailable
    assert obstacle.cause == "this provider is for DPUs on Linux"
    assert "epkit[ort-bare]" in obstacle.remedy


def test_a_new_native_provider_passes_its_own_tests():
    project = PROGRAMS / "chip"
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(project / "installed")}}
    assert diagnose("chip", **options)["computes"]
    assert " passed" in output_of(sys.executable, "-m", "pytest", "tests", **options)
