"""How each runtime runs a case. All get TF32 when epkit does, and CUDA graphs where they can.

Results stay on the GPU, and each step is waited for.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch

import epkit
from benchmarks.gpu.case import Case, Setting

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Step: TypeAlias = Callable[[int], Any]
"""Runs the step of that number, and gives its result: a torch tensor or an `OrtValue`."""


def contenders(case: Case, setting: Setting) -> dict[str, Callable[[], Step]]:
    """What opens the case on each runtime that this machine has."""
    found: dict[str, Callable[[Case, Setting], Step]] = {"epkit": _epkit, "torch": _torch_eager}
    if case.has_fixed_shapes and not setting.is_rehearsal:
        found["torch, graph"] = _TorchGraph
    found["torch.compile"] = _torch_compiled
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            found["onnxruntime"] = _onnxruntime
    return {name: partial(open_case, case, setting) for name, open_case in found.items()}


def reference(case: Case) -> Step:
    """torch in float32 on the CPU."""
    network = case.network()
    return lambda step: network(*map(torch.from_numpy, case.feeds(step).values()))


def _tensors(case: Case, setting: Setting, step: int) -> list[Any]:
    """A step's feeds on the host, with images in the setting's type."""
    tensors = map(torch.from_numpy, case.feeds(step).values())
    return [each.to(setting.dtype) if each.is_floating_point() else each for each in tensors]


def _torch_network(case: Case, setting: Setting) -> Any:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = setting.uses_tf32
    network = case.network().to(setting.torch_device, setting.dtype)
    has_images = any(each.dim() == 4 for each in _tensors(case, setting, 0))
    return network.to(memory_format=torch.channels_last) if has_images else network


def _torch_steps(case: Case, setting: Setting, call: Callable[..., Any]) -> Step:
    def upload(step: int) -> list[Any]:
        return [each.to(setting.torch_device) for each in _tensors(case, setting, step)]

    fixed = upload(0) if case.has_fixed_feeds else None

    def run(step: int) -> Any:
        result = call(*fixed or upload(step))
        if not setting.is_rehearsal:
            torch.cuda.synchronize()
        return result

    return run


def _torch_eager(case: Case, setting: Setting) -> Step:
    return _torch_steps(case, setting, _torch_network(case, setting))


def _torch_compiled(case: Case, setting: Setting) -> Step:
    torch.compiler.reset()
    options: dict[str, Any] = {"dynamic": not case.has_fixed_shapes}
    if setting.is_rehearsal:
        options["backend"] = "eager"  # It traces all the same, and generates no code.
    elif case.has_fixed_shapes:
        options["mode"] = "reduce-overhead"  # With CUDA graphs.
    return _torch_steps(case, setting, torch.compile(_torch_network(case, setting), **options))


class _TorchGraph:
    """torch's own kernels, captured once. The graph does not keep the weights alive; this does."""

    def __init__(self, case: Case, setting: Setting) -> None:
        self._case, self._setting = case, setting
        self._network = _torch_network(case, setting)
        self._inputs = [each.cuda() for each in _tensors(case, setting, 0)]
        # torch wants its libraries to have run, on a side stream, before a capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self._network(*self._inputs)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = self._network(*self._inputs)

    def __call__(self, step: int) -> Any:
        if not self._case.has_fixed_feeds:
            feeds = _tensors(self._case, self._setting, step)
            for target, source in zip(self._inputs, feeds, strict=True):
                target.copy_(source)
        self._graph.replay()
        torch.cuda.synchronize()
        return self._result


def _epkit(case: Case, setting: Setting) -> Step:
    providers = [("cuda", {"use_tf32": setting.uses_tf32})]
    session = epkit.InferenceSession(case.model, providers=providers, strict=True)
    return _bound_steps(case, setting, session, epkit.OrtValue)


def _onnxruntime(case: Case, setting: Setting) -> Step:
    import onnxruntime

    options = {"use_tf32": int(setting.uses_tf32), "enable_cuda_graph": int(case.has_fixed_shapes)}
    providers = [("CUDAExecutionProvider", options)]
    session = onnxruntime.InferenceSession(case.model, providers=providers)
    return _bound_steps(case, setting, session, onnxruntime.OrtValue)


def _bound_steps(case: Case, setting: Setting, session: Any, values: Any) -> Step:
    """With fixed shapes all buffers stay where they are, as onnxruntime's graphs need."""
    binding = session.io_binding()
    buffers = {}

    def bind_input(name: str, array: Any) -> None:
        buffers[name] = values.ortvalue_from_numpy(array, "cuda", 0)
        binding.bind_ortvalue_input(name, buffers[name])

    def arrays(step: int) -> list[tuple[str, Any]]:
        converted = (each.numpy() for each in _tensors(case, setting, step))
        return list(zip(names, converted, strict=True))

    names = list(case.feeds(0))
    for name, array in arrays(0):
        bind_input(name, array)
    binding.bind_output("output", "cuda")
    for name, cache in case.caches.items():
        bind_input(f"past.{name}", cache)
        binding.bind_ortvalue_output(f"present.{name}", buffers[f"past.{name}"])

    def run_with_new_shapes(step: int) -> Any:
        for name, array in arrays(step):
            bind_input(name, array)
        binding.bind_output("output", "cuda")
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    result = run_with_new_shapes(0)
    if not case.has_fixed_shapes:
        return run_with_new_shapes
    binding.bind_ortvalue_output("output", result)

    def run(step: int) -> Any:
        if not case.has_fixed_feeds:
            for name, array in arrays(step):
                buffers[name].update_inplace(array)
        session.run_with_iobinding(binding)
        return result

    return run
