"""The real onnxruntime, where it is installed beneath the stand-in."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from epkit._events import core_logger
from epkit_graph.support.interruptions import reraise_interruption

if TYPE_CHECKING:
    from pathlib import Path

_EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
_DATA_NAME = "session.optimized_model_external_initializers_file_name"
_FATAL = 4


def folder() -> str | None:
    """The real package's folder. No stand-in has the subpackage by which it is known."""
    candidates = (os.path.abspath(os.path.join(entry, "onnxruntime")) for entry in sys.path)
    return next((each for each in candidates if os.path.isdir(f"{each}/quantization")), None)


def not_installed(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"{name} is part of the real onnxruntime, which is not installed. epkit stands in for "
        "onnxruntime here, and has only its runtime. Remedy: `pip install onnxruntime`; the "
        "sessions stay on epkit.",
        name="onnxruntime",
    )


@functools.cache
def extension() -> ModuleType:
    """The real extension module, for the work of its tools that is not running a model."""
    real = folder()
    spec = real and importlib.machinery.PathFinder.find_spec(_EXTENSION, [f"{real}/capi"])
    if not spec or spec.loader is None:
        raise not_installed("The packing of low-bit weights")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ours = importlib.import_module(_EXTENSION)
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules[_EXTENSION] = ours  # The extensions of older releases put themselves there.
    return module


def simplify(files: list[Path], disabled_optimizers: Iterable[str]) -> None:
    """Apply onnxruntime's basic rewrites to a model, which is followed by its external data.

    Its quantizers count on them: they take a Constant node for an activation, and do not fold
    batch norms. The rewrites give standard operators only, and the model is not run.
    """
    import tempfile

    model, *data = files
    try:
        runtime = extension()
        with tempfile.TemporaryDirectory(dir=model.parent) as scratch:
            options = runtime.SessionOptions()
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = os.path.join(scratch, model.name)
            options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
            if data:
                options.add_session_config_entry(_DATA_NAME, data[0].name)
            session = runtime.InferenceSession(options, str(model), True, False)
            session.initialize_session(["CPUExecutionProvider"], [{}], set(disabled_optimizers))
            del session
            written = os.listdir(scratch)
            for file in reversed(files):
                if file.name in written:
                    os.replace(os.path.join(scratch, file.name), file)
                else:
                    file.unlink()
    except Exception as error:  # onnxruntime's errors have no root of their own.
        reraise_interruption()
        core_logger.warning("%s is written as it is, since onnxruntime fails: %s", model, error)
