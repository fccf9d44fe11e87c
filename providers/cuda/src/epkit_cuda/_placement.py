"""Which nodes the provider takes, and which of their values the host has to know.

The host queues all of a partition's kernels without waiting for any. So a value that decides a
shape must be computable on the host, from shapes, constants and the partition's inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from epkit.sdk import Claim, DataType, Graph, Node, Refusal, Value
from epkit_cuda._registry import operators, refusal_of
from epkit_toolkit import decompose, is_shape_arithmetic, operand, reads_only_a_shape

SMALL = 64
"""Arithmetic on up to this many known elements is cheaper on the host than as a launch."""

_PRODUCTS = frozenset(
    {"Conv", "ConvTranspose", "Gemm", "MatMul"}
    | {
        f"com.microsoft.{op}"
        for op in ("FusedMatMul", "MatMulNBits", "NhwcConv", "TransposeMatMul")
    }
)
_MAX_GROWTH = 8
"""A decomposition may make tensors this many times as large as the node's own."""
_DECIDES_SHAPE = "its result decides a shape, and waiting for it would stall the GPU"


def answer_offer(graph: Graph, nodes: Sequence[Node], use_tf32: bool) -> Iterator[Claim | Refusal]:
    reasons = {node: refusal_of(node) for node in nodes}
    needed = needed_on_host([node for node in graph.nodes if reasons.get(node, "") is None])
    for node, reason in reasons.items():
        if reason is None and not _computes_on_host(node) and needed.intersection(node.writes()):
            reason = _DECIDES_SHAPE
        if reason is not None:
            yield Refusal(node, reason)
        else:
            yield Claim(node, precision="tf32" if use_tf32 and _may_use_tf32(node) else None)


def simpler_form(node: Node) -> Graph | None:
    """The toolkit's decomposition of a node that has no kernel, unless the CPU would do better."""
    body = decompose(node) if refusal_of(node) else None
    if body is None:
        return None
    inner = _largest(value for each in body.nodes for value in each.writes())
    return body if inner <= _MAX_GROWTH * _largest([*node.reads(), *node.writes()]) else None


def _largest(values: Iterable[Value]) -> int:
    """The most elements that one of them has. A size that is not known yet counts as 1."""
    shapes = (value.shape or () for value in values)
    return max((math.prod(n for n in shape if isinstance(n, int)) for shape in shapes), default=1)


def measurements(nodes: Sequence[Node]) -> set[Value]:
    """The results of Shape and Size, and the few integers that follow from them and constants."""
    found: set[Value] = set()
    for node in nodes:
        variables = [value for value in node.reads() if not value.is_constant]
        follows = is_shape_arithmetic(node) and variables and found.issuperset(variables)
        if reads_only_a_shape(node) or (follows and all(map(_is_few_integers, node.writes()))):
            found.update(node.writes())
    return found


def _is_few_integers(value: Value) -> bool:
    is_known = value.shape is not None and all(isinstance(size, int) for size in value.shape)
    return (
        is_known and _largest([value]) <= SMALL and value.dtype in (DataType.INT32, DataType.INT64)
    )


def needed_on_host(nodes: Sequence[Node], wanted: Iterable[Value] = ()) -> set[Value]:
    """What decides the shapes within `nodes`, or the `wanted`. Nodes are in execution order."""
    needed = set(wanted)
    for node in reversed(nodes):
        on_host = operators.entries[node.op].on_host
        needed.update(filter(None, (operand(node, at) for at in on_host)))
        if _follows_its_inputs(node) and needed.intersection(node.writes()):
            needed.update(node.reads())
    return needed


def _follows_its_inputs(node: Node) -> bool:
    """Whether the host knows the results if it knows the inputs. Split only makes views."""
    return is_shape_arithmetic(node) or node.op == "Split"


def _computes_on_host(node: Node) -> bool:
    return reads_only_a_shape(node) or _follows_its_inputs(node)


def _may_use_tf32(node: Node) -> bool:
    first = node.input(0)
    multiplies = node.op in _PRODUCTS or node.op_type.endswith("Attention")
    return multiplies and first is not None and first.dtype is DataType.FLOAT
