"""epkit's provider for Qualcomm's QNN: the Hexagon NPU, its simulator, and QNN's CPU backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import epkit_toolkit
from epkit.sdk import (
    Claim,
    Description,
    Device,
    DeviceError,
    Executable,
    Graph,
    Node,
    Partition,
    Refusal,
    Settings,
    Unavailable,
    hookimpl,
)
from epkit_qnn import _backend, _libraries, _storage
from epkit_qnn._decomposed import DECOMPOSED
from epkit_qnn._executable import QnnExecutable
from epkit_qnn._options import IGNORED, SOCS, Options, soc_name
from epkit_qnn._session import Session

__all__: list[str] = []

# Left to itself, the simulator models a chip that cannot compile most float operators.
_SIMULATED_SOC = SOCS["SM8650"]


@hookimpl
def epkit_describe() -> Description:
    return Description(
        api_version=1,
        options=Options,
        ignored_options=IGNORED,
        precision="float16",
        static_shapes=True,
        survives_fork=False,
    )


def _soc_for(options: Options) -> int:
    return options.soc_number or (_SIMULATED_SOC if _libraries.has_simulator() else 0)


@hookimpl
def epkit_devices(options: Options) -> Sequence[Device] | Unavailable:
    library = _libraries.find_library(options)
    if isinstance(library, Unavailable):
        return library
    if not library.is_htp:
        return [Device("QNN CPU backend", identity=f"CPU {library.release}", precision="model")]
    soc = _soc_for(options)
    name = f"Hexagon NPU of {soc_name(soc)}" if soc else "Hexagon NPU"
    identity = f"HTP {library.release} soc {soc}"
    if _libraries.has_npu():
        return [Device(name, identity=identity, kind="npu")]
    if _libraries.has_simulator():
        return [
            Device(name, identity=identity, kind="npu", emulated=True),
            Device(name, identity=identity, kind="npu", present=False),
        ]
    return Unavailable(
        "this machine has no Hexagon NPU, and Qualcomm's simulator is only for x86-64",
        "on a Snapdragon, load the fastrpc driver",
    )


@hookimpl
def epkit_open(options: Options, settings: Settings) -> Session:
    library = _libraries.find_library(options)
    if isinstance(library, Unavailable):
        raise DeviceError(library.cause)
    soc = _soc_for(options) if library.is_htp else 0
    return Session(_backend.open_backend(library, soc), options, settings)


@hookimpl
def epkit_capability(
    graph: Graph, nodes: Sequence[Node], state: Session
) -> Iterator[Claim | Refusal]:
    from epkit_qnn._capability import judge  # A start from the cache needs no lowering.

    return judge(state.backend, graph, nodes, fuse=state.fuse)


@hookimpl
def epkit_decompose(node: Node) -> Graph | None:
    return epkit_toolkit.decompose(node) if node.op in DECOMPOSED else None


@hookimpl
def epkit_compile(partition: Partition, state: Session) -> Executable:
    from epkit_qnn._compiler import compile_partition

    return compile_partition(partition, state)


@hookimpl
def epkit_load(data: memoryview, state: Session) -> Executable:
    interface, binary = _storage.unpack(data, state.backend.target)
    return QnnExecutable(state, state.restore(binary, interface) if binary else None, interface)


@hookimpl
def epkit_log(level: int) -> None:
    _backend.set_log_level(level)
