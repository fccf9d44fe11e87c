"""How each runtime opens a model: on the CPU, with given threads, at the model's own precision.

With `bfloat16`, epkit and OpenVINO are asked to compute in that. onnxruntime stays as it is.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.feeds import Feeds

Run: TypeAlias = Callable[[], Sequence[Any]]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def import_runtime(name: str) -> str:
    """Import all that opening a model will, so that it is not timed. Gives the version."""
    for package in map(importlib.import_module, _IMPORTED_ON_DEMAND.get(name, ())):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    return str(importlib.import_module(name).__version__)


def bfloat16_caveat(runtime: str) -> str:
    """How a runtime that is asked for bfloat16 falls short of it here; empty if it does not."""
    if runtime == "epkit":
        import epkit_cpu

        devices: Any = epkit_cpu.epkit_devices(epkit_cpu.Options(precision="bfloat16"))
        return str(devices[0].caveat)
    if runtime == "openvino":
        import openvino

        able = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return "" if able else "it has no bfloat16 on this processor, and computes in float32"
    return "it is not asked for bfloat16, and computes in float32"


def open_epkit(path: Path | bytes, feeds: Feeds, threads: int, bfloat16: bool = False) -> Run:
    session = epkit_session(
        path, threads, ("cpu", {"precision": "bfloat16"}) if bfloat16 else "cpu"
    )
    return lambda: session.run(None, feeds)


def open_onnxruntime(path: Path, feeds: Feeds, threads: int, bfloat16: bool = False) -> Run:
    session = onnxruntime_session(path, threads, exact=False)
    return lambda: session.run(None, feeds)


def open_openvino(path: Path, feeds: Feeds, threads: int, bfloat16: bool = False) -> Run:
    request = openvino_model(path, feeds, threads, bfloat16=bfloat16).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def openvino_model(
    path: Path, feeds: Feeds, threads: int, *, hint: str = "LATENCY", bfloat16: bool = False
) -> Any:
    """OpenVINO is told the shapes, since it is much faster with static ones."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: openvino.PartialShape(array.shape) for name, array in feeds.items()})
    settings = {
        "PERFORMANCE_HINT": hint,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        # Left alone, it lowers the precision where the processor has bfloat16 or VNNI.
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    return core.compile_model(model, "CPU", settings)


def epkit_session(model: Path | bytes, threads: int = 0, provider: Any = "cpu") -> Any:
    import epkit

    options = epkit.SessionOptions()
    options.intra_op_num_threads = threads
    return epkit.InferenceSession(model, options, providers=[provider], strict=True)


def onnxruntime_session(
    model: Path | bytes, threads: int = 0, *, exact: bool = True, fuse_qdq: bool = True
) -> Any:
    """Without VNNI, onnxruntime lets int8 products saturate unless it is asked to be `exact`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not fuse_qdq:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


RUNTIMES = {"epkit": open_epkit, "onnxruntime": open_onnxruntime, "openvino": open_openvino}
_IMPORTED_ON_DEMAND = {"epkit": ("epkit", "epkit_cpu")}
