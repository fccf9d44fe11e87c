"""The thread pool at the size of a large server. `make races` runs this under TSan too."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs a C++ compiler")


@pytest.fixture(scope="module")
def program(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("many_cores") / "check"
    ours, shared = HERE.parent / "native", pytestconfig.rootpath / "native"
    layer = ["linux", "cgroups", *(["x86"] if platform.machine() == "x86_64" else [])]
    sources = [
        HERE / "many_cores.cpp",
        *(ours / f"runtime/{name}.cpp" for name in ("team", "thread_pool")),
        *(shared / f"platform/{name}.cpp" for name in layer),
    ]
    sanitizer = ["-fsanitize=thread"] if "TSAN_OPTIONS" in os.environ else []
    command = ["c++", "-std=c++20", "-pthread", *sanitizer, "-I", ours, "-I", shared, *sources]
    subprocess.run([*command, "-o", path], check=True, env=os.environ | {"LD_PRELOAD": ""})
    return path


@pytest.mark.parametrize("check", ["sharing", "late helpers", "indices"])
def test_a_pool_of_64(program, check):
    subprocess.run([program, check], check=True, env=os.environ | {"LD_PRELOAD": ""})
