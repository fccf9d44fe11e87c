"""A partition, made ready to be traced for any shapes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from epkit.sdk import Error, Node, Partition, Value
from epkit_cuda._placement import SMALL, measurements, needed_on_host
from epkit_cuda._registry import operators, present_operands, refusal_of
from epkit_cuda._siblings import join_siblings
from epkit_cuda._tracing.arithmetic import compute_for_any_sizes, compute_known
from epkit_cuda._tracing.products import Product
from epkit_cuda._tracing.symbols import varies
from epkit_cuda._tracing.tensors import Buffer, Tensor
from epkit_cuda._tracing.tracer import Term, Tracer, check_size
from epkit_toolkit import find_fusions, is_shape_arithmetic, operand, reads_only_a_shape

_ENLARGING = frozenset({"ConstantOfShape", "Expand", "Range"})


class _Step(NamedTuple):
    """A node or a fusion. `lower` takes a tracer and a term for each input."""

    names: tuple[str, ...]
    lower: Callable[..., Term | Sequence[Term | None]]
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    reads_elements: bool = True


class Program:
    """Owns the weights, on the host and, once they have been needed, on the device.

    Attributes:
        host_inputs: The positions of the inputs that decide shapes. Likewise `host_outputs`.
        caches: The position of each output that can be written over an input, with that input's.
    """

    def __init__(self, partition: Partition, optimize: bool) -> None:
        # Sizes that a partition gives are mostly for another's Reshape, so they stay on the host.
        sizes = measurements(partition.nodes).intersection(partition.outputs)
        needed = needed_on_host(partition.nodes, sizes)
        self.host_inputs = [at for at, value in enumerate(partition.inputs) if value in needed]
        self.host_outputs = [at for at, value in enumerate(partition.outputs) if value in needed]
        self.caches = dict(_caches(partition))
        self._inputs, self._outputs = partition.inputs, partition.outputs
        self._steps = list(_steps(partition, needed, optimize))
        self._optimize = optimize

        readings = Counter(
            value for step in self._steps if step.reads_elements for value in set(step.inputs)
        )
        readings.update(partition.outputs)
        self._shared = {value for value, count in readings.items() if count > 1}
        used = {value for step in self._steps for value in step.inputs if value}
        self._constants = {value: Tensor.of(value.constant) for value in used if value.is_constant}

    def trace(
        self, tracer: Tracer, inputs: Sequence[Tensor], in_place: Collection[int]
    ) -> list[Tensor]:
        """The outputs. Each that is on the device fills a buffer of its own, in row-major order.

        For one of `caches` that is `in_place`, that may be its input's.
        """
        updated = {position: inputs[self.caches[position]] for position in in_place}
        tracer.overwritable = {tensor.buffer for tensor in updated.values()}
        for tensor in inputs:
            check_size(tensor.shape)
        terms: dict[Value | None, Term] = dict(zip(self._inputs, inputs, strict=True))
        terms.update(self._constants.items())
        origins = {}
        for step in self._steps:
            tracer.nodes = step.names
            try:
                results = step.lower(tracer, *map(terms.get, step.inputs))
                results = results if isinstance(results, Sequence) else [results]
                for value, term in zip(step.outputs, results, strict=False):
                    if value is not None and term is not None:
                        terms[value] = self._settled(tracer, value, term)
                        origins[value] = step.names
            except Error as error:
                error.node = error.node or step.names[0]
                raise

        taken = {tensor.buffer for tensor in inputs}
        outputs = []
        for position, value in enumerate(self._outputs):
            tracer.nodes = origins[value]
            term = terms[value]
            is_done = position in self.host_outputs or term is updated.get(position)
            outputs.append(tracer.realize(term) if is_done else _in_own_buffer(tracer, term, taken))
        return outputs

    def _settled(self, tracer: Tracer, value: Value, term: Term) -> Term:
        """Keep a result lazy if it has only one reader, which may fuse it. Otherwise compute it."""
        if isinstance(term, Tensor):
            return term
        term.nodes = tuple(dict.fromkeys((*term.nodes, *tracer.nodes)))
        return term if self._optimize and value not in self._shared else tracer.realize(term)


def _caches(partition: Partition) -> Iterator[tuple[int, int]]:
    """An input may be overwritten only if nothing else in the partition reads its elements."""
    readings = Counter(
        value for node in partition.nodes if not reads_only_a_shape(node) for value in node.inputs
    )
    inputs = {value: at for at, value in enumerate(partition.inputs) if readings[value] == 1}
    outputs = {value: at for at, value in enumerate(partition.outputs)}
    for node in partition.nodes:
        for output, source in operators.entries[node.op].caches.items():
            present, past = node.output(output), operand(node, source)
            if present in outputs and past in inputs:
                yield outputs[present], inputs[past]


def _in_own_buffer(tracer: Tracer, term: Term, taken: set[Buffer]) -> Tensor:
    tensor = tracer.realize(term) if isinstance(term, Product) else term
    if not (
        isinstance(tensor, Tensor)
        and tensor.is_dense()
        and tensor.size * tensor.dtype.numpy.itemsize == tensor.buffer.nbytes
        and tensor.buffer.contents is None
        and tensor.buffer not in taken
    ):
        tensor = tracer.assign(Tensor.new(tensor.dtype, tensor.shape), tensor)
    taken.add(tensor.buffer)
    return tensor


def _steps(partition: Partition, needed: set[Value], optimize: bool) -> Iterator[_Step]:
    fusions = find_fusions(partition, lambda node: refusal_of(node) is None) if optimize else ()
    fusion_of = {node: fusion for fusion in fusions for node in fusion.nodes}
    families = join_siblings(partition, fusion_of) if optimize else ()
    family_of = {node: family for family in families for node in family.sources}
    for node in partition.nodes:
        if fusion := fusion_of.get(node):
            if node.output() is fusion.output:
                yield _step(fusion.replacement, fusion.nodes, needed)
        elif family := family_of.get(node):
            if node is family.sources[0]:
                yield from (_step(each, family.sources, needed) for each in family.nodes)
        else:
            yield _step(node, [node], needed)


def _step(node: Node, sources: Sequence[Node], needed: set[Value]) -> _Step:
    """`sources` are the model's own nodes, which profiles and errors name."""
    names = tuple(source.name for source in sources)
    lower = functools.partial(_lower_node, node, node.output() in needed)
    return _Step(names, lower, present_operands(node), node.outputs, not reads_only_a_shape(node))


def _lower_node(
    node: Node, is_needed: bool, tracer: Tracer, *inputs: Term | None
) -> Term | Sequence[Term | None]:
    if is_shape_arithmetic(node) and (is_needed or _is_small_and_known(node, inputs)):
        known = [_on_host(term) if term else None for term in inputs]
        if result := compute_for_any_sizes(node, known):
            return result
        if is_needed:
            return compute_known(node, known)
    operator = operators.entries[node.op]
    arguments: list[Any] = [
        _on_host(term).entries if term and position in operator.on_host else term
        for position, term in enumerate(inputs)
    ]
    return operator.lower(tracer, node, *arguments)


def _is_small_and_known(node: Node, inputs: Sequence[Term | None]) -> bool:
    return node.op not in _ENLARGING and all(
        isinstance(term, Tensor)
        and term.buffer.contents is not None
        and not varies(term.shape)
        and term.size <= SMALL
        for term in inputs
        if term is not None
    )


def _on_host(term: Term) -> Tensor:
    assert isinstance(term, Tensor)
    assert term.buffer.contents is not None
    return term
