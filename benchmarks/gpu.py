"""Time the CUDA provider beside torch, and beside onnxruntime-gpu if that is installed.

All runtimes get one network, with feeds and results on the GPU, and each run is waited for. The
weights are random, which does not change the time.
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import io
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import epkit
from benchmarks import feeds
from benchmarks.agreement import relative_error

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_TOLERANCES = {"float16": 2e-2, "float32": 1e-4}
_TURNS, _RUNS_PER_TURN = 7, 30


class _FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Any, names: list[str]) -> None:
        super().__init__()
        self.network = network
        self.names = names

    def forward(self, *inputs: Any) -> Any:
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


def _minilm(attention: str) -> Any:
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    config = transformers.BertConfig(**sizes, num_attention_heads=12, attn_implementation=attention)
    return transformers.BertModel(config, add_pooling_layer=False)


def _resnet50(attention: str) -> Any:
    """Its batch norms are fitted to the weights, so that activations stay within float16."""
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # Weak branches keep a random network from amplifying its rounding errors.
            torch.nn.init.constant_(layer.weight, 0.1 if ".layer.2." in name else 1.0)
    network.train()(torch.from_numpy(feeds.images(4, seed=10)["pixel_values"]))
    return network


_NETWORKS: dict[str, tuple[Callable[[str], Any], Callable[[int], feeds.Feeds]]] = {
    "minilm": (_minilm, feeds.sentences),
    "resnet50": (_resnet50, feeds.images),
}


def _build(name: str, attention: str, input_names: list[str]) -> Any:
    torch.manual_seed(0)
    return _FirstOutput(_NETWORKS[name][0](attention), input_names).eval()


def _bound(runtime: Any, session: Any, arrays: feeds.Feeds) -> Callable[[], Any]:
    binding = session.io_binding()
    values = [runtime.OrtValue.ortvalue_from_numpy(each, "cuda", 0) for each in arrays.values()]
    binding.bind_output("output", "cuda")

    def run() -> Any:
        for name, value in zip(arrays, values, strict=True):
            binding.bind_ortvalue_input(name, value)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    return run


def _contenders(name: str, precision: str, tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """torch uses its fused attention, and the others get the pattern that it exports without."""
    dtype, names = getattr(torch, precision), list(tensors)
    inputs = tuple(x.to("cuda", dtype if x.is_floating_point() else None) for x in tensors.values())
    eager = _build(name, "sdpa", names).to("cuda", dtype, memory_format=torch.channels_last)

    def run_torch() -> Any:
        result = eager(*inputs)
        torch.cuda.synchronize()
        return result

    yield "torch", run_torch

    file, plain = io.BytesIO(), _build(name, "eager", names).to("cuda", dtype)
    labels = {"input_names": names, "output_names": ["output"]}
    torch.onnx.export(plain, copy.deepcopy(inputs), file, **labels, opset_version=17, dynamo=False)
    model = file.getvalue()
    arrays = {key: each.cpu().numpy() for key, each in zip(names, inputs, strict=True)}
    yield (
        "epkit",
        _bound(epkit, epkit.InferenceSession(model, providers=["cuda"], strict=True), arrays),
    )

    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers = [("CUDAExecutionProvider", {"use_tf32": 0})]
            session = onnxruntime.InferenceSession(model, providers=providers)
            yield "onnxruntime", _bound(onnxruntime, session, arrays)


def _milliseconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for _ in range(_RUNS_PER_TURN):
        run()
    return (time.perf_counter() - start) * 1000 / _RUNS_PER_TURN


def _compare(name: str, precision: str, batch: int) -> bool:
    """Prints a line for each runtime. False if one disagrees with torch in float32."""
    tensors = {key: torch.from_numpy(each) for key, each in _NETWORKS[name][1](batch).items()}
    expected = _build(name, "eager", list(tensors))(*tensors.values()).numpy()
    runs = dict(_contenders(name, precision, tensors))
    turns = [{key: _milliseconds(run) for key, run in runs.items()} for _ in range(1 + _TURNS)]
    medians = {key: statistics.median(turn[key] for turn in turns[1:]) for key in runs}
    errors = []
    for key, run in runs.items():
        result = (run().cpu() if key == "torch" else run()).numpy().astype(expected.dtype)
        errors.append(relative_error([result], [expected]))
        print(
            f"{name:9} {precision} batch {batch:<3} {key:12} {medians[key]:8.3f} ms"
            f"  {medians['torch'] / medians[key]:5.2f}x torch's speed  error {errors[-1]:.1e}"
        )
    return max(errors) <= _TOLERANCES[precision]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_NETWORKS, default=list(_NETWORKS))
    parser.add_argument("--precision", nargs="+", choices=_TOLERANCES, default=list(_TOLERANCES))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU, and only a real one gives timings")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with torch.no_grad():
        agreed = [
            _compare(name, precision, batch)
            for name in arguments.models
            for precision in arguments.precision
            for batch in arguments.batch
        ]
    if not all(agreed):
        raise SystemExit("a runtime's results are too far from torch's in float32")


if __name__ == "__main__":
    main()
