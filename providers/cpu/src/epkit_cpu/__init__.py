"""epkit's CPU provider: Python compiles a partition into a flat program, and C++ runs it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Literal

from epkit.sdk import (
    Claim,
    Description,
    Device,
    Executable,
    Graph,
    Node,
    Partition,
    Refusal,
    Settings,
    Unavailable,
    hookimpl,
)
from epkit_cpu import _bfloat16, _native, _saving
from epkit_cpu._executable import CpuExecutable
from epkit_toolkit import architecture

__all__: list[str] = []


@dataclasses.dataclass(frozen=True)
class Options:
    """`precision` set to `"bfloat16"` gives up digits for speed and memory."""

    precision: Literal["float32", "bfloat16"] | None = None


@hookimpl
def epkit_describe() -> Description:
    return Description(
        api_version=1,
        options=Options,
        ignored_options=frozenset(
            {"arena_extend_strategy", "device_id", "enable_cpu_mem_arena", "use_arena"}
        ),
        concurrent=True,
        quick_compile=True,
    )


@functools.cache
def _choose_device() -> Device | Unavailable:
    """Chosen once per process, because packed weights depend on the instruction set."""
    usable = _native.instruction_sets()
    chosen = os.environ.get("EPKIT_CPU_ISA", "").strip().lower() or usable[0]
    if chosen not in usable:
        return Unavailable(
            f"EPKIT_CPU_ISA is {chosen!r}, which this processor cannot run",
            f"unset it, or choose from: {', '.join(usable)}",
        )
    _native.select_instruction_set(chosen)
    identity = f"{architecture()} {chosen}, build {_native.build_id().hex()}"
    return Device(f"{architecture()} ({chosen})", identity=identity)


@hookimpl
def epkit_devices(options: Options) -> Sequence[Device] | Unavailable:
    device = _choose_device()
    if isinstance(device, Unavailable):
        return device
    if options.precision != "bfloat16":
        return [device]
    support = _bfloat16.support()
    if isinstance(support, Unavailable):
        return support
    identity = f"{device.identity}, bfloat16 by {support.method or 'nothing'}"
    return [Device(device.name, identity=identity, caveat=support.caveat)]


@hookimpl
def epkit_open(settings: Settings) -> _native.Workspace:
    threads = min(settings.threads, _native.pool_size())
    flush_subnormals = settings.config.get("session.set_denormal_as_zero") == "1"
    return _native.Workspace(threads, settings.keep_memory, flush_subnormals)


@hookimpl
def epkit_capability(
    graph: Graph, nodes: Sequence[Node], options: Options, settings: Settings
) -> Iterator[Claim | Refusal]:
    from epkit_cpu._reduction import reduced_names
    from epkit_cpu._registry import refusal_of

    method = _bfloat16.method_for(options.precision, settings)
    reduced = reduced_names(graph, method, optimize=settings.optimize) if method else {}
    for node in nodes:
        if (reason := refusal_of(node)) is not None:
            yield Refusal(node, reason)
        elif node in reduced:
            yield Claim(node, tag=reduced[node], precision="bfloat16")
        else:
            yield Claim(node)


@hookimpl
def epkit_compile(
    partition: Partition,
    options: Options,
    device: Device,
    settings: Settings,
    state: _native.Workspace,
) -> Executable:
    # Imported here, because a start from the cache does not need the compiler.
    from epkit_cpu._compiler import compile_graph
    from epkit_cpu._reduction import Reduction

    tags = [claim.tag for claim in partition.claims if isinstance(claim.tag, set)]
    reduction = Reduction(
        _bfloat16.method_for(options.precision, settings), frozenset().union(*tags)
    )
    program, recipe = compile_graph(partition, reduction, optimize=settings.optimize)
    return CpuExecutable(program, state, functools.partial(_saving.save, recipe, device.identity))


@hookimpl
def epkit_load(data: memoryview, device: Device, state: _native.Workspace) -> Executable:
    return CpuExecutable(_saving.load(data, device.identity), state, save=None)
