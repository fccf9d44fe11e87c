"""Builds the Windows wheels, installs them into a Windows CPython on Wine, and tests them there.

Arguments that it does not know go to pytest, in place of the usual choice of tests.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from native.wheels.commands import ROOT, pip, python, run
from native.wheels.targets import WINDOWS_X64

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("EPKIT_WINDOWS", ROOT / "build/windows")).resolve()
WHEELS, VENV, PROGRAMS = FOLDER / "wheels", FOLDER / "venv", FOLDER / "programs"
PYTHON = "3.11"  # As in set_up.sh.

ONNXRUNTIME_INCLUDE = ROOT / "build/onnxruntime-cpp/include"
BRIDGES = VENV / "Lib/site-packages/epkit_onnxruntime"
BASIC_PROJECTS = ["core", "tools", "providers/cpu", "providers/reference", "providers/ort[ort]"]
LARGE_PROJECTS = ["providers/cuda[cuda]", "providers/qnn"]
EXAMPLES = ["numpy_provider", "primitive_provider"]


def step(title):
    print(f"== {title}", flush=True)


def on_windows(path):
    return f"Z:{path}".replace("/", "\\")


def windows_python(*arguments):
    return [HERE / "wine", on_windows(VENV / "Scripts/python.exe"), *arguments]


def install(*arguments):
    found = ["--no-index", "--find-links", on_windows(WHEELS)]
    run(*windows_python("-m", "pip", "--isolated", "install", *found, *arguments))


def build_wheels(*arguments, target="windows-x64"):
    chosen = ["--targets", target, "--pythons", PYTHON, "--define", "EPKIT_WERROR=ON"]
    python("native.wheels", "--into", WHEELS, *chosen, *arguments)


def install_epkit(is_short):
    step("Setting up Wine")
    libraries = [path.parent for path in ROOT.glob("libraries/*/pyproject.toml")]
    run(HERE / "set_up.sh", *libraries, *BASIC_PROJECTS, *([] if is_short else LARGE_PROJECTS))
    for folder in (WHEELS, VENV):
        shutil.rmtree(folder, ignore_errors=True)
    step("Building the wheels")
    build_wheels(*(["--define", "CMAKE_BUILD_TYPE=Debug"] if is_short else []))
    step("Installing them")
    sharing = ["--system-site-packages", "--without-pip"]
    run(HERE / "wine", "python", "-m", "venv", *sharing, on_windows(VENV))
    install("epkit[ort]" if is_short else "epkit[all]")


def install_examples():
    """What `epkit new` writes stays off the path, where every other test would find it."""
    python("epkit_tools", "new", "chip", "--native", cwd=PROGRAMS)
    build_wheels("--only", PROGRAMS / "chip", ROOT / "plugins_example/native_provider")
    pip("wheel", "--no-deps", "-w", WHEELS, *(ROOT / "plugins_example" / each for each in EXAMPLES))
    install("--no-deps", "--target", on_windows(PROGRAMS / "chip/installed"), "epkit-chip")
    install("epkit-numpy", "epkit-primitive", "epkit-toychip")


def compile_program(source, output, *flags):
    compiler, standard = ("cc", "c17") if source.endswith(".c") else ("c++", "c++20")
    headers = ONNXRUNTIME_INCLUDE / "onnxruntime/core/session"
    includes = ["-isystem", headers, "-I", BRIDGES / "include"]
    checks = [f"-std=gnu{standard[1:]}", "-Wall", "-Werror"]
    command = [WINDOWS_X64.tools() / compiler, *checks, *includes, ROOT / source, *flags]
    # In a folder above its own, Zig would compile its libraries again.
    run(*command, "-o", output, cwd=PROGRAMS)


def build_c_example():
    variables = WINDOWS_X64.cmake_variables(PYTHON) | {
        "CMAKE_TOOLCHAIN_FILE": ROOT / "native/wheels/toolchain.cmake",
        "CMAKE_INCLUDE_PATH": ONNXRUNTIME_INCLUDE,
        "epkit_DIR": BRIDGES / "lib/cmake/epkit",
    }
    defines = [f"-D{name}={value}" for name, value in variables.items()]
    python("cmake", "-S", ROOT / "examples/c_service", "-B", PROGRAMS / "c_service", *defines)
    python("cmake", "--build", PROGRAMS / "c_service")


def build_programs(is_short):
    """Those that the tests compile for themselves on Linux."""
    library, tests = BRIDGES / "lib/onnxruntime.lib", "libraries/onnxruntime/tests/c_api"
    compile_program("libraries/etw/tests/advapi32_stand_in.cpp", "etw_stand_in.dll", "-shared")
    build_c_example()
    if not is_short:
        compile_program(f"{tests}/host.cpp", "host.exe", library, "-municode")
        compile_program(f"{tests}/tour.cpp", "tour.exe", library)
        compile_program("benchmarks/plugin_host.c", "plugin_host.exe")


def record_node_cases_on_linux():
    command = [sys.executable, "-m", "epkit_tools", "test", "cpu", "--suite", "node", "--json"]
    (PROGRAMS / "node_cases_on_linux.json").write_bytes(subprocess.check_output(command))


def run_pytest(arguments):
    from benchmarks.catalog import model_folder

    variables = {
        "EPKIT_ETW_STAND_IN": on_windows(PROGRAMS / "etw_stand_in.dll"),
        "EPKIT_MODELS": on_windows(model_folder()),
        "EPKIT_TEST_PROGRAMS": on_windows(PROGRAMS),
        "WINEPATH": on_windows(VENV / "Scripts"),
        "CI": "true",  # Whatever is missing is then a failure.
    }
    report = FOLDER / "report.xml"
    report.unlink(missing_ok=True)
    options = ["-q", "-rfEs", "-p", "no:cacheprovider", f"--junitxml={on_windows(report)}"]
    command = windows_python("-m", "pytest", *options, *arguments)
    status = subprocess.call(command, env=os.environ | variables)
    # To Wine, a process that Linux has killed has ended with 0.
    return status if report.exists() else "pytest was killed before it had finished"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--short", action="store_true", help="unoptimised, and a few tests")
    parser.add_argument("--install-only", action="store_true", help="run no test")
    parser.add_argument("--tests-only", action="store_true", help="on what the last run built")
    given, for_pytest = parser.parse_known_args()
    os.chdir(ROOT)
    if not given.tests_only:
        install_epkit(given.short)
        if given.install_only:
            return 0
        step("Building the tests' programs")
        shutil.rmtree(PROGRAMS, ignore_errors=True)
        PROGRAMS.mkdir()
        build_programs(given.short)
        if not given.short:
            install_examples()
            record_node_cases_on_linux()
            step("Building the wheels for Arm64, which Wine cannot run")
            build_wheels(target="windows-arm64")
    step("Testing")
    return run_pytest(
        for_pytest or [f"@{HERE.relative_to(ROOT)}/{'short' if given.short else 'all'}.txt"]
    )


if __name__ == "__main__":
    sys.exit(main())
