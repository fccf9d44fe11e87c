"""Gathering, scattering and selecting by indices that are known at run time."""

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import direct, lowers

_COMPLEX = (DataType.COMPLEX64, DataType.COMPLEX128)


def complex_elements(node: Node) -> str | None:
    """Refuses a node that would have to compare complex numbers."""
    return "no comparison of complex elements" if required(node, 0).dtype in _COMPLEX else None


def _unreducible(node: Node) -> str | None:
    dtype = required(node, 0).dtype
    if node.attributes.get("reduction", "none") != "none" and dtype in (DataType.STRING, *_COMPLEX):
        return f"no reduction of {dtype} elements"
    return None


direct("Gather", "GatherElements", "GatherND", "Compress", "ReverseSequence")
direct("Scatter", "ScatterElements", "ScatterND", "TensorScatter", refuse=_unreducible)


@lowers("NonZero", refuse=complex_elements)
def _non_zero(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    if x.dtype is DataType.STRING:
        blank = builder.op(kernels.Equal(x, constant("", DataType.STRING)), dtype=DataType.BOOL)
        x = builder.op(kernels.Not(blank))
    builder.op(kernels.NonZero(builder.cast(x, DataType.BOOL)), into=node.output())
