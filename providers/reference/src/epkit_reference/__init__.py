"""The last resort among epkit's providers: `onnx.reference`, one node at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from epkit.sdk import (
    Claim,
    Description,
    Executable,
    Node,
    Partition,
    Refusal,
    hookimpl,
    reraise_interruption,
)
from epkit_reference._corrections import corrected_kernel
from epkit_reference._faults import known_fault
from epkit_reference._kernels import NotImplementedHere
from epkit_reference._program import Program

__all__: list[str] = []


@hookimpl
def epkit_describe() -> Description:
    return Description(api_version=1, listed=False)


@hookimpl
def epkit_capability(nodes: Sequence[Node]) -> Iterator[Claim | Refusal]:
    for node in nodes:
        if node.op in ("If", "Loop", "Scan", "SequenceMap"):
            yield Refusal(node, "control flow is left to core, so that bodies can run elsewhere")
        elif fault := known_fault(node):
            yield Refusal(node, f"onnx.reference {fault}")
        else:
            try:
                yield Claim(node, tag=corrected_kernel(node))
            except NotImplementedHere as reason:
                reraise_interruption()
                yield Refusal(node, str(reason))


@hookimpl
def epkit_compile(partition: Partition) -> Executable:
    return Program(partition)
