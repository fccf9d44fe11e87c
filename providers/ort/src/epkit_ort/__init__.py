"""The provider `ort`: partitions go to the real onnxruntime, and so to any provider that it has.

onnxruntime is loaded only when a device is asked for, and onnx only to compile.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from epkit import sdk
from epkit_ort import _accelerators, _library, _logs
from epkit_ort._backend import Backend
from epkit_ort._executable import Executable
from epkit_ort._model import Model
from epkit_ort._options import Options

__all__: list[str] = []


@sdk.hookimpl
def epkit_describe() -> sdk.Description:
    return sdk.Description(
        api_version=1,
        options=Options,
        concurrent=True,
        survives_fork=False,
        quick_compile=True,  # What is stored is the model, which onnxruntime compiles again.
        listed=False,
    )


@sdk.hookimpl
def epkit_traits(options: Options) -> Mapping[str, Any]:
    return {"static_shapes": options.static_shapes}


@sdk.hookimpl
def epkit_devices(options: Options) -> Sequence[sdk.Device] | sdk.Unavailable:
    if missing := _library.unavailable():
        return missing
    found = _accelerators.find(options)
    return found if isinstance(found, sdk.Unavailable) else [_accelerators.device_of(found)]


@sdk.hookimpl
def epkit_substitutes(wanted: Sequence[str]) -> Iterable[str]:
    return () if _library.unavailable() else _accelerators.on_offer(wanted)


@sdk.hookimpl
def epkit_open(options: Options, settings: sdk.Settings) -> Backend:
    accelerators = _accelerators.find(options)
    assert not isinstance(accelerators, sdk.Unavailable)
    return Backend(accelerators, options, settings)


@sdk.hookimpl
def epkit_infer(node: sdk.Node, state: Backend) -> Sequence[sdk.ValueType | None] | None:
    return state.trials().output_types(node)


@sdk.hookimpl
def epkit_capability(
    graph: sdk.Graph, nodes: Sequence[sdk.Node], state: Backend
) -> Iterable[sdk.Claim | sdk.Refusal]:
    reasons = [state.trials().refusal(node, graph.opsets) for node in nodes]
    is_alone = len(nodes) == len(graph.nodes) and not any(reasons)
    return [
        sdk.Claim(node, tag=is_alone) if reason is None else sdk.Refusal(node, reason)
        for node, reason in zip(nodes, reasons, strict=True)
    ]


@sdk.hookimpl
def epkit_compile(partition: sdk.Partition, state: Backend) -> sdk.Executable:
    from epkit_ort._export import model_of

    is_alone = all(claim.tag for claim in partition.claims)
    model = model_of(partition, is_alone=is_alone, needs_digest=bool(state.accelerators))
    return Executable(model, state)


@sdk.hookimpl
def epkit_load(data: memoryview, state: Backend) -> sdk.Executable:
    model, runs_on = Model.from_bytes(data)
    executable = Executable(model, state)
    if executable.runs_on != runs_on:
        raise sdk.CompileError("onnxruntime now shares the nodes out in another way")
    return executable


@sdk.hookimpl
def epkit_profile(level: sdk.ProfileLevel, state: Backend) -> None:
    state.is_profiling = level >= sdk.ProfileLevel.KERNELS


@sdk.hookimpl
def epkit_log(level: int) -> None:
    _logs.set_level(level)
