"""Running the steps, and holding their kernels to the contract of an executable."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from epkit.sdk import (
    Array,
    Cancelled,
    DataType,
    DeviceMemory,
    DeviceTensor,
    Error,
    InvalidInput,
    OutOfMemory,
    Partition,
    ProfileLevel,
    RunContext,
    Span,
    reraise_interruption,
)
from epkit_graph.errors import ProviderError
from epkit_toolkit._steps import storage
from epkit_toolkit._steps.listing import Listing, listing_of
from epkit_toolkit._steps.schedule import Schedule, Step
from epkit_toolkit._support.table import SupportTable, entries_of


class StepList:
    """The executable for a partition: a call of the table's kernel for each claim, in order.

    A claim whose tag is a `Node` or a `Fusion` is one call, for that replacement. The partition's
    `host_nodes` are computed in numpy. Several threads may call it at once, if the kernels allow.
    Step lists share their constants by contents, so one for another shape costs no weights.

    Args:
        memory: The provider's device memory. Kernels then take and give its tensors.
        state: For the kernels that have a parameter of this name.

    Attributes:
        steps: The `Step`s, in running order.
        host_inputs: As in `Executable`. Likewise `host_outputs`.
    """

    def __init__(
        self,
        partition: Partition,
        table: SupportTable,
        *,
        memory: DeviceMemory | None = None,
        state: object = None,
    ) -> None:
        self._start(listing_of(partition, entries_of(table)), table, memory, state)

    @classmethod
    def load(
        cls,
        data: bytes | memoryview,
        table: SupportTable,
        *,
        memory: DeviceMemory | None = None,
        state: object = None,
    ) -> Self:
        """The whole answer to `epkit_load`. Constants on the host stay in `data` if it is mapped.

        Raises `CompileError` if the bytes are damaged, or do not fit the table's kernels.
        """
        loaded = cls.__new__(cls)
        loaded._start(storage.read(data), table, memory, state)
        return loaded

    def serialize(self) -> list[bytes | memoryview]:
        """The nodes and the constants, for `load`."""
        return storage.write(self._listing, self._constants)

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> list[Any]:
        values = [*inputs, *self._initial[len(inputs) :]]
        views: set[int | None] = set()
        call = self._timed_call if context.profiling >= ProfileLevel.KERNELS else _call
        with np.errstate(all="ignore"):  # Overflows and NaNs are results, not warnings.
            for step in self.steps:
                if context.cancelled:
                    raise Cancelled("the run was terminated", node=_culprit(step))
                arguments = [None if slot is None else values[slot] for slot in step.inputs]
                for slot, result in zip(step.outputs, call(step, arguments, context), strict=False):
                    if slot is not None:
                        values[slot] = result
                    if step.on_device and (step.views or any(result is each for each in arguments)):
                        views.add(slot)
                for slot in step.releases:
                    values[slot] = None
        return self._owned_outputs(values, views, inputs)

    def _start(
        self, listing: Listing, table: SupportTable, memory: DeviceMemory | None, state: object
    ) -> None:
        schedule = Schedule(listing, entries_of(table), memory, state)
        self.steps = schedule.steps
        self.host_inputs, self.host_outputs = schedule.host_inputs, schedule.host_outputs
        self._initial, self._outputs = schedule.initial, schedule.outputs
        self._listing, self._constants, self._memory = listing, schedule.constants, memory
        self._uploads = schedule.uploads

    def _timed_call(self, step: Step, arguments: list[Any], context: RunContext) -> list[Any]:
        first_span, start = len(context.spans), time.perf_counter_ns()
        results = _call(step, arguments, context)
        # A kernel that takes the context may have recorded a better time, from the device's clock.
        spans = context.spans[first_span:]
        if not spans:
            if self._memory is not None:
                self._memory.synchronize()
            spans = [Span(step.name, start, time.perf_counter_ns() - start)]
        inputs, outputs = _types_and_shapes(arguments), _types_and_shapes(results)
        context.spans[first_span:] = (
            span._replace(nodes=span.nodes or step.nodes, inputs=inputs, outputs=outputs)
            for span in spans
        )
        return results

    def _owned_outputs(
        self, values: list[Any], views: set[int | None], inputs: Sequence[Any]
    ) -> list[Any]:
        """The outputs, with a copy in place of each that shares memory with something else."""
        taken = {id(_owner(each)) for each in inputs}
        outputs = []
        for slot in self._outputs:
            output = values[slot]
            if isinstance(output, np.ndarray):
                if id(_owner(output)) in taken or not _is_all_of_its_memory(output):
                    output = np.array(output, order="C")
            elif self._memory is not None and (slot in views or id(output) in taken):
                output = self._memory.allocate(output.dtype, tuple(output.shape))
                self._memory.copy(values[slot], output)
            taken.add(id(_owner(output)))
            outputs.append(output)
        return outputs


def _call(step: Step, arguments: list[Any], context: RunContext) -> list[Any]:
    try:
        given = (
            step.call(*arguments, context=context) if step.takes_context else step.call(*arguments)
        )
        return _results(step, given)
    except Error as error:
        error.node = error.node or _culprit(step)
        raise
    except Exception as error:
        reraise_interruption()
        raise _explained(error, step, arguments) from error


def _results(step: Step, given: Any) -> list[Any]:
    """What a kernel gave, as one tensor for each output. Arrays get the types that are promised."""
    results = list(given) if step.gives_several and isinstance(given, list | tuple) else [given]
    results += [None] * (len(step.outputs) - len(results))
    for at, slot in enumerate(step.outputs):
        if slot is None:
            continue
        if results[at] is None or isinstance(results[at], DeviceTensor) != step.on_device:
            kind, wanted = (
                type(results[at]).__name__,
                "a DeviceTensor" if step.on_device else "an array",
            )
            raise ProviderError(
                f"the kernel of {step.name} gave {kind} as output {at}, not {wanted}"
            )
        if not step.on_device:
            results[at] = np.asarray(results[at], step.dtypes[at])
    return results


def _explained(error: Exception, step: Step, arguments: Sequence[Any]) -> Error:
    node = _culprit(step)
    if isinstance(error, MemoryError):
        return OutOfMemory(f"{step.name} ran out of memory: {error}", node=node)
    if isinstance(error, ValueError | IndexError):  # What numpy and pybind11 raise for bad shapes.
        shapes = ", ".join(str(list(shape)) for _, shape in _types_and_shapes(arguments))
        return InvalidInput(f"{step.name} failed on inputs of shapes {shapes}: {error}", node=node)
    cause = f"the kernel of {step.name} raised {type(error).__name__}: {error}"
    return ProviderError(cause, node=node)


def _culprit(step: Step) -> str:
    return step.node.origin or step.node.name


def _owner(tensor: Any) -> Any:
    """The array that `tensor` is a view of, or else `tensor` itself."""
    while isinstance(tensor, np.ndarray) and isinstance(tensor.base, np.ndarray):
        tensor = tensor.base
    return tensor


def _is_all_of_its_memory(array: Array) -> bool:
    """Constants fail this test, since they are read-only."""
    owner = _owner(array)
    return bool(array.flags.carray and owner.flags.owndata and owner.nbytes == array.nbytes)


def _types_and_shapes(tensors: Iterable[Any]) -> list[tuple[int, tuple[int, ...]]]:
    return [
        (DataType.of(each.dtype) if isinstance(each, np.ndarray) else each.dtype, tuple(each.shape))
        for each in tensors
        if isinstance(each, np.ndarray | DeviceTensor)
    ]
