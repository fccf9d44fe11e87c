"""Models that optimum's command exports."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.rewrites import save_as_float16


def export(folder: Path, repository: str, *options: str) -> None:
    """optimum needs an older transformers, so the Makefile installs both in a folder apart."""
    subprocess.run(
        [sys.executable, "-m", "optimum.exporters.onnx", *options, "--model", repository, folder],
        env=os.environ | {"PYTHONPATH": str(Path(sys.prefix, "optimum"))},
        stdout=sys.stderr,
        check=True,
    )


def one_file(path: Path, repository: str, filename: str, *options: str) -> None:
    """A decoder's first step and its later ones stay in separate files."""
    folder = path.with_name("exported")
    export(folder, repository, "--no-post-process", *options)
    (folder / filename).replace(path)


def in_float16(path: Path, repository: str, *options: str) -> None:
    """By onnxruntime's converter."""
    one_file(path, repository, "model.onnx", *options)
    save_as_float16(path, path)
