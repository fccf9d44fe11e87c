"""Turning a partition into a finalized QNN graph."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from epkit.sdk import CompileError, Partition, Value
from epkit_qnn._axes import MAX_RANK
from epkit_qnn._builder import Builder
from epkit_qnn._encoding import Encoder
from epkit_qnn._executable import QnnExecutable
from epkit_qnn._floats import Floats
from epkit_qnn._fusions import find_groups
from epkit_qnn._interface import Check, Interface, Port, Result
from epkit_qnn._masks import Masks
from epkit_qnn._program import Operation, Tensor, Unsupported, needed_for
from epkit_qnn._session import Session
from epkit_qnn._translation import Translation


def compile_partition(partition: Partition, session: Session) -> QnnExecutable:
    translation = _translate(partition, session)
    builder, feeds = translation.builder, translation.values.feeds
    computed = {value: translation.values.computed(value) for value in partition.outputs}
    constants = {value: x.contents for value, x in computed.items() if x.contents is not None}
    results = {
        value: _as_output(builder, tensor)
        for value, tensor in computed.items()
        if value not in constants
    }
    checked = [tensor for tensor, _ in builder.guards]
    outputs = list(dict.fromkeys([*results.values(), *(x for x in checked if x.producer)]))
    operations = needed_for(outputs, builder.operations)
    read = {tensor for operation in operations for tensor in operation.inputs}
    inputs = [tensor for tensor in feeds if tensor in read]
    for tensor in inputs:
        _flatten_if_only_reshaped(tensor, operations)

    encoder = Encoder(session.floats, outputs)
    steps = {f"op{index}_": operation for index, operation in enumerate(operations)}
    context = session.compile(encoder, steps, inputs, outputs) if steps else None

    def port(tensor: Tensor) -> Port:
        tensor_id = encoder.tensor(tensor).id
        return Port(
            encoder.names[tensor], tensor_id, tensor.dtype.name, tensor.shape, tensor.quantization
        )

    def result(value: Value) -> Result:
        assert value.dtype is not None
        source = outputs.index(results[value]) if value in results else None
        return Result(value.dtype.numpy.name, computed[value].shape, source)

    position = {value: index for index, value in enumerate(partition.inputs)}
    interface = Interface(
        inputs=tuple(map(port, inputs)),
        sources=tuple(position[feeds[tensor]] for tensor in inputs),
        outputs=tuple(map(port, outputs)),
        results=tuple(map(result, partition.outputs)),
        constants=tuple(constants.values()),
        input_checks=tuple(
            Check(position[feeds[x]], guard) for x, guard in builder.guards if x in feeds
        ),
        output_checks=tuple(
            Check(outputs.index(x), guard) for x, guard in builder.guards if x.producer
        ),
        steps={name: (operation.type, operation.nodes) for name, operation in steps.items()},
    )
    if session.floats:
        interface = _with_exceptions(interface, partition, session.floats)
    return QnnExecutable(session, context, interface)


def _translate(partition: Partition, session: Session) -> Translation:
    """Fusions are looked for again, since the partition's edge may cut one off from an input."""
    translation = Translation(session)
    fusions = find_groups(partition, quantized=session.backend.is_htp) if session.fuse else ()
    fusion_of = {node: match for match in fusions for node in match.nodes}
    order = {node: index for index, node in enumerate(partition.nodes)}
    for node in partition.nodes:
        match = fusion_of.get(node)
        if match is not None:
            if node is not partition.producer(match.output):
                continue
            with contextlib.suppress(Unsupported):
                translation.add_group(match)
                continue
        for member in sorted(match.nodes, key=order.__getitem__) if match else [node]:
            try:
                translation.add_node(member)
            except Unsupported as reason:
                raise CompileError(str(reason), node=member.name) from None
    return translation


def _with_exceptions(interface: Interface, partition: Partition, floats: Floats) -> Interface:
    """Add the places where numbers beyond HTP's range may come in and go out."""
    found = Masks(partition, floats)
    inputs, outputs = dict(enumerate(partition.inputs)), dict(enumerate(partition.outputs))
    fed = {at: x for at, x in inputs.items() if x.dtype and x.dtype.numpy.kind == "f"}
    return replace(
        interface,
        masks={at: ceiling for at, x in fed.items() if (ceiling := found.ceiling_as_mask(x))},
        switches=tuple(at for at, x in inputs.items() if x in found.switches),
        caches={
            at: sorted((partition.outputs.index(y), is_used) for y, is_used in results.items())
            for at, x in fed.items()
            if (results := found.picked_into(x))
        },
        restored={at: found.restored[x] for at, x in outputs.items() if x in found.restored},
    )


def _as_output(builder: Builder, tensor: Tensor) -> Tensor:
    """The host can give any shape to a buffer, but an operation must write it."""
    if reshape := tensor.made_by("Reshape"):
        tensor = reshape.inputs[0]
    if tensor.producer:
        return tensor
    return builder.op("Reshape", [tensor], [tensor.size])


def _flatten_if_only_reshaped(tensor: Tensor, operations: list[Operation]) -> None:
    readers = (operation for operation in operations if tensor in operation.inputs)
    if tensor.rank > MAX_RANK and all(reader.type == "Reshape" for reader in readers):
        tensor.shape = (tensor.size,)
