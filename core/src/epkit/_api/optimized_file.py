"""`SessionOptions.optimized_model_filepath`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from epkit._api.options import GraphOptimizationLevel, SessionOptions

if TYPE_CHECKING:
    from pathlib import Path

_PORTABLE = (GraphOptimizationLevel.ORT_ENABLE_BASIC, GraphOptimizationLevel.ORT_ENABLE_EXTENDED)

simplify: Callable[[list[Path], Iterable[str]], None] | None = None
"""Rewrites a model's files, given the optimizers to leave out. The stand-in may set it."""


def write(model: str | bytes | None, options: SessionOptions, disabled: Iterable[str]) -> None:
    """Only the levels by which programs ask onnxruntime for a portable file are simplified."""
    from epkit._artifacts.model_copy import write_model_copy  # Slow: it imports onnx.

    edit = options._weights.edit(options._config, seeded=False)
    files = write_model_copy(model, edit, options.optimized_model_filepath, options._config)
    if files and simplify is not None and options.graph_optimization_level in _PORTABLE:
        simplify(files, disabled)
