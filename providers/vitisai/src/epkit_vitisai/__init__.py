"""The AMD Vitis AI provider: power-of-two quantized models on a DPU, or on its emulator.

The package is also installed where AMD's libraries are absent, so the hooks import the modules that
need them only after `epkit_devices` has found them.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from epkit.sdk import (
    Claim,
    Description,
    Device,
    Executable,
    Graph,
    Node,
    Partition,
    Refusal,
    Unavailable,
    hookimpl,
    reraise_interruption,
)
from epkit_vitisai._options import IGNORED_OPTIONS, Options

if TYPE_CHECKING:
    from epkit_vitisai._backend import Backend

__all__: list[str] = []

_INSTALL = (
    "run `apt-get install libvart-dev libxir-dev libunilog-dev libtarget-factory-dev "
    "libprotobuf-dev`, then install epkit-vitisai again, with `--force-reinstall --no-cache-dir`"
)


def _missing_libraries() -> Unavailable | None:
    if sys.platform != "linux":
        remedy = 'for a Ryzen AI NPU, install "epkit[ort-bare]" beside AMD\'s onnxruntime'
        return Unavailable("this provider is for DPUs on Linux", remedy)
    try:
        importlib.import_module("epkit_vitisai._native")
    except ModuleNotFoundError:
        return Unavailable("it was built without AMD's XIR and VART libraries", _INSTALL)
    except ImportError as error:
        reraise_interruption()
        return Unavailable(f"AMD's libraries cannot be loaded: {error}", _INSTALL)
    return None


@hookimpl
def epkit_describe() -> Description:
    return Description(
        api_version=1,
        options=Options,
        ignored_options=IGNORED_OPTIONS,
        precision="int8",
        static_shapes=True,
        survives_fork=False,
    )


@hookimpl
def epkit_devices(options: Options) -> Sequence[Device] | Unavailable:
    if unavailable := options.meant_for_amds_provider() or _missing_libraries():
        return unavailable
    from epkit_vitisai._board import list_devices

    return list_devices(options.target)


@hookimpl
def epkit_open(options: Options, device: Device) -> Backend:
    from epkit_vitisai._backend import Backend

    return Backend(options, device)


@hookimpl
def epkit_capability(
    graph: Graph, nodes: Sequence[Node], state: Backend
) -> Iterable[Claim | Refusal]:
    return state.capability(graph, nodes)


@hookimpl
def epkit_compile(partition: Partition, state: Backend) -> Executable:
    return state.compile(partition)


@hookimpl
def epkit_load(data: memoryview, state: Backend) -> Executable:
    return state.load(data)


@hookimpl
def epkit_log(level: int) -> None:
    if not _missing_libraries():
        from epkit_vitisai._messages import set_level

        set_level(level)
