"""epkit's CUDA provider: Python traces a partition into kernel launches, which serve many sizes.

Listing providers imports this module, so slow imports are put off until a session opens.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from epkit.sdk import (
    Claim,
    Description,
    Device,
    DeviceMemory,
    Executable,
    Graph,
    Node,
    Partition,
    Refusal,
    Settings,
    Unavailable,
    hookimpl,
)
from epkit_cuda import _log
from epkit_cuda._discovery import find_device
from epkit_cuda._options import IGNORED_OPTIONS, Options

if TYPE_CHECKING:
    from epkit_cuda._device.workspace import Workspace

__all__: list[str] = []


@hookimpl
def epkit_describe() -> Description:
    return Description(
        api_version=1,
        options=Options,
        ignored_options=IGNORED_OPTIONS,
        concurrent=True,
        survives_fork=False,
    )


@hookimpl
def epkit_devices(options: Options) -> Sequence[Device] | Unavailable:
    device = find_device(options.device_id)
    return device if isinstance(device, Unavailable) else [device]


@hookimpl
def epkit_open(options: Options, device: Device, settings: Settings) -> Workspace:
    from epkit_cuda._device.workspace import Workspace

    return Workspace(device.index, options, settings.keep_memory)


@hookimpl
def epkit_memory(state: Workspace) -> DeviceMemory:
    from epkit_cuda._device.memory import CudaMemory

    return CudaMemory(state)


@hookimpl
def epkit_capability(
    graph: Graph, nodes: Sequence[Node], options: Options
) -> Iterator[Claim | Refusal]:
    from epkit_cuda._placement import answer_offer

    return answer_offer(graph, nodes, options.use_tf32)


@hookimpl
def epkit_decompose(node: Node) -> Graph | None:
    from epkit_cuda._placement import simpler_form

    return simpler_form(node)


@hookimpl
def epkit_compile(
    partition: Partition, options: Options, settings: Settings, state: Workspace
) -> Executable:
    from epkit_cuda._executable import CudaExecutable

    return CudaExecutable(partition, state, options, settings.optimize)


@hookimpl
def epkit_log(level: int) -> None:
    _log.logs_launches = level <= logging.DEBUG
