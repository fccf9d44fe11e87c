"""Branches and loops whose bodies run natively; sequences and optional values."""

from typing import Any

from epkit.sdk import Graph, Node, Value
from epkit_cpu._builder import Builder
from epkit_cpu._registry import direct, lowers

_FIRST_SCAN_WITHOUT_BATCHES = 9

direct("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt")
direct("SequenceLength", "SplitToSequence", "ConcatFromSequence")
direct("OptionalHasElement", "OptionalGetElement")


@lowers("Optional")
def _optional(builder: Builder, node: Node) -> None:
    # An optional value is the value itself, or nothing.
    builder.emit("Identity", [node.input(0)], node.outputs)


@lowers("If")
def _if(builder: Builder, node: Node) -> None:
    then_branch, else_branch = node.attributes["then_branch"], node.attributes["else_branch"]
    builder.emit(
        "If",
        [node.input(0), *then_branch.captures, *else_branch.captures],
        node.outputs,
        then_branch=builder.body(then_branch),
        else_branch=builder.body(else_branch),
    )


@lowers("Loop")
def _loop(builder: Builder, node: Node) -> None:
    # Exporters declare these as scalars or as lists of one.
    shapes = [(1,) * (value.rank or 0) for value in node.attributes["body"].inputs[:2]]
    declared = dict(zip(("counter_shape", "condition_shape"), shapes, strict=False))
    inputs = (node.input(0), node.input(1), *node.inputs[2:])
    _emit_with_body(builder, "Loop", node, inputs, **declared)


@lowers("Scan")
def _scan(builder: Builder, node: Node) -> None:
    kernel = "Scan" if node.version >= _FIRST_SCAN_WITHOUT_BATCHES else "BatchedScan"
    _emit_with_body(builder, kernel, node, node.inputs)


@lowers("SequenceMap")
def _sequence_map(builder: Builder, node: Node) -> None:
    _emit_with_body(builder, "SequenceMap", node, node.inputs)


def _emit_with_body(
    builder: Builder, kernel: str, node: Node, inputs: tuple[Value | None, ...], **attributes: Any
) -> None:
    body: Graph = node.attributes["body"]
    attributes |= node.attributes
    attributes |= {"body": builder.body(body), "captures": len(body.captures)}
    for index, output in enumerate(body.outputs):
        if output.dtype:
            sizes = [size if isinstance(size, int) else 0 for size in output.shape or ()]
            attributes |= {f"dtype_{index}": int(output.dtype), f"shape_{index}": sizes}
    builder.emit(kernel, [*inputs, *body.captures], node.outputs, **attributes)
