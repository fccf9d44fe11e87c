"""epkit's provider for Qualcomm's QNN: the Hexagon NPU, its simulator, and QNN's CPU backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import epkit_toolkit
from epkit.sdk import (
    Claim,
    CompileError,
    Description,
    Device,
    DeviceError,
    Executable,
    Graph,
    InvalidOption,
    Node,
    Partition,
    Refusal,
    Settings,
    Unavailable,
    hookimpl,
)
from epkit_qnn import _backend, _libraries, _storage
from epkit_qnn._chips import CHIPS, Chip
from epkit_qnn._decomposed import DECOMPOSED
from epkit_qnn._executable import QnnExecutable
from epkit_qnn._libraries import Library
from epkit_qnn._options import IGNORED, Options
from epkit_qnn._session import Session

__all__: list[str] = []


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


def _chip_for(options: Options, library: Library) -> Chip:
    if any(options.chip) or library.drives_npu:
        return options.chip
    # Left to itself, the simulator models a chip that cannot compile most float operators.
    return CHIPS["SC8480XP" if options.bfloat16 or options.extended_udma else "SM8650"]


@hookimpl
def epkit_devices(options: Options) -> Sequence[Device] | Unavailable:
    """The chip is asked what it is only when it is opened, after which a fork is not safe."""
    library = _libraries.find_library(options)
    if isinstance(library, Unavailable):
        return library
    if not library.is_htp:
        identity = f"CPU {library.release}"
        return [
            Device("QNN CPU backend", identity=identity, precision="model", caveat=options.caveat)
        ]
    chip = _chip_for(options, library)
    npu = Device(
        f"Hexagon NPU of {chip.name}" if chip.soc else "Hexagon NPU",
        identity=f"HTP {library.release} soc {chip.soc}",
        kind="npu",
        precision="bfloat16" if options.bfloat16 else None,
        caveat=options.caveat,
    )
    if library.host.obstacle is not None:
        return library.host.obstacle() or [npu]
    if not chip.soc:
        raise InvalidOption(f"no chip with {chip} is known by name, so give the option `soc`")
    return [replace(npu, emulated=True), replace(npu, present=False)]


@hookimpl
def epkit_open(options: Options, settings: Settings) -> Session:
    library = _libraries.find_library(options)
    if isinstance(library, Unavailable):
        raise DeviceError(library.cause)
    return Session(_backend.open_backend(library, _chip_for(options, library)), options, settings)


@hookimpl
def epkit_capability(
    graph: Graph, nodes: Sequence[Node], state: Session
) -> Iterator[Claim | Refusal]:
    from epkit_qnn._capability import judge  # A start from the cache needs no lowering.

    return judge(state, graph, nodes)


@hookimpl
def epkit_decompose(node: Node) -> Graph | None:
    return epkit_toolkit.decompose(node) if node.op in DECOMPOSED else None


@hookimpl
def epkit_compile(partition: Partition, state: Session) -> Executable:
    from epkit_qnn._compiler import compile_partition

    return compile_partition(partition, state)


@hookimpl
def epkit_load(data: memoryview, state: Session) -> Executable:
    chip, interface, binary = _storage.unpack(data, state.backend.target)
    if state.backend.drives_npu and not state.chip.runs_code_of(chip):
        raise CompileError(f"it was compiled for {chip}, and this is {state.chip}")
    return QnnExecutable(state, state.restore(binary, interface) if binary else None, interface)


@hookimpl
def epkit_log(level: int) -> None:
    _backend.set_log_level(level)
