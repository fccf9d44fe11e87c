"""A compiled partition: its program, and the plans for the sizes that it has met."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from epkit.sdk import (
    Array,
    CompileError,
    DataType,
    DeviceError,
    DeviceLost,
    InvalidInput,
    Partition,
    RunContext,
)
from epkit_cuda._compiler.kernels import PACK_BYTES
from epkit_cuda._device.memory import CudaMemory, CudaTensor
from epkit_cuda._device.workspace import Workspace
from epkit_cuda._options import Options
from epkit_cuda._placement import SMALL
from epkit_cuda._plan import Plan
from epkit_cuda._plan_cache import PlanCache, Signature
from epkit_cuda._program import Program
from epkit_cuda._tracing.symbols import Tape
from epkit_cuda._tracing.tensors import Tensor
from epkit_cuda._tracing.tracer import Tracer


class _Kind(NamedTuple):
    """A signature's first entry. The inputs' shapes follow, and then the host inputs' contents.

    Attributes:
        in_place: The positions of the outputs that are written over their inputs.
    """

    dtypes: tuple[Any, ...]
    ranks: tuple[int, ...]
    in_place: tuple[int, ...]


class CudaExecutable:
    def __init__(
        self, partition: Partition, workspace: Workspace, options: Options, optimize: bool
    ) -> None:
        self._program = Program(partition, optimize)
        self._workspace = workspace
        self._options = options
        self._plans = PlanCache()
        self.host_inputs = self._program.host_inputs
        self.host_outputs = self._program.host_outputs
        self.direct_outputs = set(range(len(partition.outputs))).difference(self.host_outputs)
        self.in_place_outputs = self._program.caches
        self.append_only_outputs = set(self.in_place_outputs)
        self._plan_ahead(partition)

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> list[Any]:
        # Kernels count on aligned memory, which another library's tensors need not be.
        buffers = {
            position: buffer
            for position, buffer in context.output_buffers.items()
            if buffer.data_ptr() % PACK_BYTES == 0
        }
        on_device = [
            self._aligned(each) if each.address % PACK_BYTES else each
            for each in inputs
            if type(each) is CudaTensor
        ]
        caches = self.in_place_outputs.items() if buffers else ()
        in_place = [output for output, source in caches if buffers.get(output) is inputs[source]]
        plan, numbers = self._plans.fit(self._signature(inputs, in_place), self._trace)
        return plan.run(numbers, on_device, buffers, context)

    def close(self) -> None:
        del self._plans, self._program

    def _signature(self, inputs: Sequence[Any], in_place: Sequence[int]) -> Signature:
        shapes = [each.shape for each in inputs]
        kind = _Kind(tuple([each.dtype for each in inputs]), tuple(map(len, shapes)), (*in_place,))
        contents = (_entries(inputs[position]) for position in self.host_inputs)
        return kind, *itertools.chain(*shapes, *contents)

    def _trace(self, signature: Signature, tape: Tape) -> Callable[[], Plan]:
        kind, entries = signature[0], iter(signature[1:])
        shapes = [tuple(itertools.islice(entries, rank)) for rank in kind.ranks]
        inputs = [
            _host_input(dtype, shape, entries)
            if at in self.host_inputs
            else Tensor.new(dtype, shape)
            for at, (dtype, shape) in enumerate(zip(kind.dtypes, shapes, strict=True))
        ]
        tracer = Tracer(self._workspace.gpu.multiprocessors, self._options.use_tf32)
        outputs = self._program.trace(tracer, inputs, kind.in_place)
        caches, use_graphs = self.in_place_outputs, self._options.enable_cuda_graph
        return lambda: Plan(self._workspace, tape, tracer, inputs, outputs, caches, use_graphs)

    def _plan_ahead(self, partition: Partition) -> None:
        """With fixed shapes, kernels are compiled and weights uploaded before the first run."""
        inputs = []
        for value in partition.inputs:
            sizes = [size for size in value.shape or () if isinstance(size, int)]
            if self.host_inputs or value.dtype is None or len(sizes) != value.rank:
                return
            inputs.append(Tensor.new(value.dtype, sizes))
        try:
            self._plans.fit(self._signature(inputs, ()), self._trace)
        except InvalidInput:
            pass  # The partition may be in a branch that never runs. A run reports the error.
        except DeviceLost:
            raise
        except DeviceError as error:
            raise CompileError(error.cause, node=error.node) from error

    def _aligned(self, given: CudaTensor) -> CudaTensor:
        memory = CudaMemory(self._workspace)
        copy = memory.allocate(given.dtype, given.shape)
        memory.copy(given, copy)
        return copy


def _may_be_sizes(dtype: np.dtype[Any], count: int) -> bool:
    return dtype.kind == "i" and count <= SMALL


def _entries(array: Array) -> list[Any]:
    is_listed = _may_be_sizes(array.dtype, array.size)
    return array.ravel().tolist() if is_listed else [array.tobytes()]


def _host_input(dtype: np.dtype[Any], sizes: Sequence[int], entries: Iterator[Any]) -> Tensor:
    """The array for which `_entries` gave the next of `entries`."""
    shape = tuple(map(int, sizes))
    if _may_be_sizes(dtype, count := math.prod(shape)):
        flat = np.array(list(itertools.islice(entries, count)), object)
    else:
        flat = np.frombuffer(next(entries), dtype)
    return Tensor.of(flat.reshape(shape), DataType.of(dtype))
