"""A Hugging Face checkpoint, exported to ONNX by onnxruntime-genai's builder or by optimum."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.builders import optimum_exports


def download(repository: str) -> Path:
    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def with_genai(folder: Path, repository: str, precision: str) -> None:
    run_genai_builder(folder, download(repository), precision)


def run_genai_builder(folder: Path, checkpoint: Path, precision: str) -> None:
    """What its command does with the default options, without importing torch for each model."""
    from onnxruntime_genai.models import builder

    with tempfile.TemporaryDirectory() as cache, contextlib.redirect_stdout(sys.stderr):
        # The builder deletes its cache folder when it is done.
        arguments = (None, str(checkpoint), str(folder), precision, "cpu", f"{cache}/builder")
        options = builder.parse_extra_options(*arguments, ["hf_token=false"])
        builder.create_model(*arguments, **options)


def with_optimum(folder: Path, repository: str) -> None:
    optimum_exports.export(folder, str(download(repository)), "--task=text-generation-with-past")
