"""Branches and loops whose bodies run natively; sequences and optional values."""

from epkit.sdk import Graph, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required
from epkit_cpu._registry import direct, lowers

_FIRST_SCAN_WITHOUT_BATCHES = 9

direct("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt")
direct("SequenceLength", "SplitToSequence", "ConcatFromSequence")
direct("OptionalHasElement", "OptionalGetElement")


@lowers("Optional")
def _optional(builder: Builder, node: Node) -> None:
    # An optional value is the value itself, or nothing.
    builder.emit(kernels.Identity(node.input(0)), node.outputs)


@lowers("If")
def _if(builder: Builder, node: Node) -> None:
    then_branch, else_branch = node.attributes["then_branch"], node.attributes["else_branch"]
    branch = kernels.If(
        required(node, 0),
        (*then_branch.captures, *else_branch.captures),
        then_branch=builder.body(then_branch),
        else_branch=builder.body(else_branch),
    )
    builder.emit(branch, node.outputs)


@lowers("Loop")
def _loop(builder: Builder, node: Node) -> None:
    loop = kernels.Loop.from_node(node, (node.input(0), node.input(1), *node.inputs[2:]))
    # Exporters declare these as scalars or as lists of one.
    shapes = [(1,) * (value.rank or 0) for value in node.attributes["body"].inputs[:2]]
    loop.counter_shape, loop.condition_shape = (*shapes, (), ())[:2]
    _emit_with_body(builder, loop, node)


@lowers("Scan")
def _scan(builder: Builder, node: Node) -> None:
    kind = kernels.Scan if node.version >= _FIRST_SCAN_WITHOUT_BATCHES else kernels.BatchedScan
    _emit_with_body(builder, kind.from_node(node), node)


@lowers("SequenceMap")
def _sequence_map(builder: Builder, node: Node) -> None:
    _emit_with_body(builder, kernels.SequenceMap.from_node(node), node)


def _emit_with_body(builder: Builder, kernel: kernels.WithBody, node: Node) -> None:
    body: Graph = node.attributes["body"]
    kernel.body = builder.body(body)
    kernel.arguments = (*kernel.arguments, *body.captures)
    kernel.captures = len(body.captures)
    if isinstance(kernel, kernels.Stacking):
        shapes = [output.shape or () for output in body.outputs]
        sizes = (size for shape in shapes for size in shape)
        kernel.output_types = [int(output.dtype or 0) for output in body.outputs]
        kernel.output_ranks = [len(shape) for shape in shapes]
        kernel.output_sizes = [size if isinstance(size, int) else 0 for size in sizes]
    builder.emit(kernel, node.outputs)
