"""Builds wheels that need no compiler to install: `python -m native.wheels --help`.

It runs on Linux, and needs micromamba and the dependency group `wheels`.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from native.wheels.commands import ROOT, pip, python
from native.wheels.targets import TARGETS, Target

PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
NATIVE = ["libraries/onnxruntime", "providers/cpu", "providers/qnn"]
PURE = [
    ".",
    "core",
    "libraries/diagnostics",
    "libraries/etw",
    "libraries/graph",
    "libraries/toolkit",
    "providers/cuda",
    "providers/ort",
    "providers/reference",
    "tools",
]
VITIS_AI = "providers/vitisai"


def build(project: Path, into: Path, settings: dict[str, object]) -> None:
    """With the tools of this environment, whose paths stay the same from build to build."""
    options = [f"--config-settings={key}={value}" for key, value in settings.items()]
    pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", into, *options, project)


def build_native(
    project: Path, target: Target, version: str, into: Path, defines: dict[str, object]
) -> None:
    # One folder serves every Python, so what does not include Python's headers is compiled once.
    kind = defines.get("CMAKE_BUILD_TYPE", "Release")
    folder = target.folder / str(kind).lower() / project.name
    all_defines = target.cmake_variables(version) | defines
    settings = {f"cmake.define.{name}": value for name, value in all_defines.items()}
    settings |= {
        "build-dir": folder,
        "cmake.build-type": kind,
        "cmake.python-hints": "false",
        "cmake.define.CMAKE_TOOLCHAIN_FILE": Path(__file__).with_name("toolchain.cmake"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        build(project, Path(scratch), settings)
        # The build backend names a wheel after the Python that runs it.
        tag = "cp" + version.replace(".", "")
        tags = ["--python-tag", tag, "--abi-tag", tag, "--platform-tag", target.tag]
        python("wheel", "tags", "--remove", *tags, *Path(scratch).glob("*.whl"))
        (wheel,) = Path(scratch).glob("*.whl")
        shutil.move(audited := target.audit(wheel), into / audited.name)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m native.wheels", description=__doc__)
    parser.add_argument("--into", type=Path, default=ROOT / "dist", metavar="FOLDER")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--pythons", nargs="+", default=PYTHONS, metavar="3.X")
    parser.add_argument(
        "--only", nargs="+", type=Path, metavar="PROJECT", help="just these native projects"
    )
    parser.add_argument(
        "--define", action="append", default=[], metavar="NAME=VALUE", help="a variable for CMake"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    into = arguments.into.resolve()
    into.mkdir(parents=True, exist_ok=True)
    defines: dict[str, object] = dict(each.split("=", 1) for each in arguments.define)
    os.environ["EPKIT_RELEASE"] = "1"

    for name in arguments.targets:
        for version in arguments.pythons:
            for project in arguments.only or [ROOT / folder for folder in NATIVE]:
                print(f"Building {project.name} for Python {version} on {name}", flush=True)
                build_native(project.resolve(), TARGETS[name], version, into, defines)
    if arguments.only:
        return
    pip("wheel", "--no-deps", "--wheel-dir", into, *(ROOT / folder for folder in PURE))
    # It links AMD's libraries, so its native wheel suits only machines like this one. All others
    # get its Python part alone, which says what is missing.
    build(ROOT / VITIS_AI, into, {"wheel.cmake": "false"})
    if "linux" in arguments.targets and "{}.{}".format(*sys.version_info) in arguments.pythons:
        build(ROOT / VITIS_AI, into, {"build-dir": TARGETS["linux"].folder / "vitisai"})


if __name__ == "__main__":
    main()
