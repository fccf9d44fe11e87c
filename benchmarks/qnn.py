"""epkit's QNN provider beside onnxruntime's, on Qualcomm's simulator: `python -m benchmarks.qnn`.

The simulator says nothing about a device's speed. What carries over is the share of a model that
each offloads, and the time that it takes to be ready. Each figure comes from a new process.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import onnx

from benchmarks.catalog import MODELS, Model
from benchmarks.prepare import model_named, prepare
from benchmarks.runtimes import import_runtime

_SOC = "57"
_DEFAULT_MODELS = ("mobilenetv2", "resnet18-int8", "minilm")


def _open_epkit(path: Path) -> tuple[float, int, int]:
    """Gives the seconds, the nodes left to the CPU, and the number of partitions on QNN."""
    import_runtime("epkit")
    import epkit

    start = time.perf_counter()
    providers: list[Any] = [("qnn", {"emulate": True, "soc": _SOC}), "cpu"]
    with epkit.InferenceSession(path, providers=providers) as session:
        seconds, placement = time.perf_counter() - start, session.placement
    partitions = sum(partition.provider == "qnn" for partition in placement.partitions)
    return seconds, placement.counts.get("cpu", 0), partitions


def _open_onnxruntime(path: Path) -> tuple[float, int, int]:
    import onnxruntime
    import onnxruntime_qnn as plugin

    start = time.perf_counter()
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    devices = [
        each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()
    ]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = {
        "backend_path": plugin.get_qnn_htp_path(),
        "soc_model": _SOC,
        "offload_graph_io_quantization": "0",  # Else it leaves the first and last nodes on purpose.
    }
    options.add_provider_for_devices(devices, settings)
    session = onnxruntime.InferenceSession(path, options)
    seconds, groups = time.perf_counter() - start, session.get_provider_graph_assignment_info()
    left = [group for group in groups if group.ep_name != plugin.get_ep_name()]
    return seconds, sum(len(group.get_nodes()) for group in left), len(groups) - len(left)


def _with_fixed_shapes(model: Model, path: Path) -> int:
    """onnxruntime's provider takes nothing else. Gives the number of nodes."""
    proto, example = onnx.load(prepare(model)), model.feeds(1)
    for value in proto.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, example[value.name].shape, strict=True
        ):
            dim.dim_value = size
    onnx.save(proto, path)
    return sum(node.op_type != "Constant" for node in proto.graph.node)


def _measure(runtime: str, path: Path) -> Any:
    environment = {**os.environ, "EPKIT_CACHE_DIR": str(path.parent / "cache")}
    command = [sys.executable, "-m", "benchmarks.qnn", "--worker", runtime, str(path)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{runtime} failed on {path.name}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=model_named)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        runtime, path = arguments.worker
        print(json.dumps((_open_epkit if runtime == "epkit" else _open_onnxruntime)(Path(path))))
        return

    print("| Model | Runtime | Nodes left to the CPU | Offloaded | QNN partitions | Creation |")
    print("|---|---|--:|--:|--:|--:|")
    runs = {"onnxruntime": "onnxruntime", "epkit": "epkit", "epkit, from its cache": "epkit"}
    for model in arguments.models or [MODELS[name] for name in _DEFAULT_MODELS]:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, model.path.name)
            nodes = _with_fixed_shapes(model, path)
            for title, runtime in runs.items():
                seconds, left, partitions = _measure(runtime, path)
                cells = model.title, title, left, f"{1 - left / nodes:.1%}", partitions
                print("|", " | ".join(map(str, cells)), f"| {seconds:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
