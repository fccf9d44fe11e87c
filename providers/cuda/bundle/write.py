"""Add to a folder of our wheels all else that a GPU machine without a network needs.

The folder then holds `run.py`, the project's files in `source/`, and `wheels/`.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

_ROOT = Path(__file__).parents[3]
_MAX_BYTES = 50_000_000
# They come with torch. NVRTC alone would not fit.
_ALREADY_THERE = {"cuda-bindings", "numpy", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"}
_UNUSED = {"epkit-etw", "epkit-ort", "epkit-qnn", "epkit-vitisai"}
_TEST_TOOLS = ["onnx==1.24.*"]  # The kit's cases come from onnx, and are counted for this release.
_PLATFORMS = ["manylinux_2_28_x86_64", "manylinux2014_x86_64", "manylinux2010_x86_64"]


def _remove(wheels: Path, names: set[str]) -> None:
    for wheel in wheels.glob("*.whl"):
        if parse_wheel_filename(wheel.name)[0] in names:
            wheel.unlink()


def _needs_of(wheel: Path, python: str) -> Iterator[str]:
    """What one of our wheels needs, with its extra `cuda`, from others than us and torch."""
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    for requirement in map(Requirement, metadata.PathDistribution(info).requires or ()):
        name, marker = canonicalize_name(requirement.name), requirement.marker
        applies = marker is None or marker.evaluate({"extra": "cuda", "python_version": python})
        if applies and not name.startswith("epkit") and name not in _ALREADY_THERE:
            yield f"{name}{requirement.specifier}"


def _download_dependencies(wheels: Path, python: str) -> None:
    needs = {need for wheel in wheels.glob("*.whl") for need in _needs_of(wheel, python)}
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(wheels)]
    target = [f"--python-version={python}", *(f"--platform={each}" for each in _PLATFORMS)]
    subprocess.run([*command, *target, "--only-binary=:all:", *needs, *_TEST_TOOLS], check=True)
    _remove(wheels, _ALREADY_THERE)


def _copy_sources(into: Path) -> None:
    """The tests and the benchmarks, as they are in the working tree."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=_ROOT, text=True).split("\0"):
        if (source := _ROOT / name).is_file():
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, into / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it has our wheels in `wheels/`")
    parser.add_argument("python", metavar="3.X", help="the version that they are for")
    options = parser.parse_args()
    wheels = options.folder / "wheels"
    _remove(wheels, _UNUSED)
    _download_dependencies(wheels, options.python)
    _copy_sources(options.folder / "source")
    shutil.copy(Path(__file__).with_name("run.py"), options.folder)

    size = sum(path.stat().st_size for path in options.folder.rglob("*") if path.is_file())
    print(f"{options.folder} has {size / 1e6:.1f} MB. Copy it, and run `python3 run.py` in it.")
    if size > _MAX_BYTES:
        sys.exit(f"That is over its limit of {_MAX_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
