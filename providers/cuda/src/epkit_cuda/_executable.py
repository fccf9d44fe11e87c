"""A compiled partition: its program, and the plans for the shapes that it has met."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from epkit.sdk import (
    CompileError,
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
from epkit_cuda._plan import Plan
from epkit_cuda._program import Program
from epkit_cuda._tracing.tensors import Tensor
from epkit_cuda._tracing.tracer import Tracer

_MAX_PLANS = 128


class CudaExecutable:
    def __init__(
        self, partition: Partition, workspace: Workspace, options: Options, optimize: bool
    ) -> None:
        self._program = Program(partition, optimize)
        self._workspace = workspace
        self._options = options
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._planning = threading.Lock()
        self.host_inputs = self._program.host_inputs
        self.host_outputs = self._program.host_outputs
        self._plan_ahead(partition)

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> list[Any]:
        key = tuple(map(_signature, inputs))
        plan = self._plans.get(key) or self._plan(key, [_described(each) for each in inputs])
        with contextlib.suppress(KeyError):  # Another thread has just evicted it.
            self._plans.move_to_end(key)
        aligned = [self._aligned(each) for each in inputs]
        return plan.run([each.data_ptr() if each else 0 for each in aligned], context)

    def close(self) -> None:
        self._plans.clear()
        del self._program

    def _plan(self, key: Hashable, inputs: Sequence[Tensor]) -> Plan:
        with self._planning:
            if key not in self._plans:
                tracer = Tracer(self._workspace.gpu.multiprocessors, self._options.use_tf32)
                outputs = self._program.trace(tracer, inputs)
                use_graphs = self._options.enable_cuda_graph
                self._plans[key] = Plan(self._workspace, tracer, inputs, outputs, use_graphs)
                if len(self._plans) > _MAX_PLANS:
                    self._plans.popitem(last=False)
            return self._plans[key]

    def _plan_ahead(self, partition: Partition) -> None:
        """With fixed shapes, kernels are compiled and weights uploaded before the first run."""
        inputs = []
        for value in partition.inputs:
            sizes = [size for size in value.shape or () if isinstance(size, int)]
            if self.host_inputs or value.dtype is None or len(sizes) != value.rank:
                return
            inputs.append(Tensor.new(value.dtype, sizes))
        try:
            self._plan(tuple((each.dtype, each.shape) for each in inputs), inputs)
        except InvalidInput:
            pass  # The partition may be in a branch that never runs. A run reports the error.
        except DeviceLost:
            raise
        except DeviceError as error:
            raise CompileError(error.cause, node=error.node) from error

    def _aligned(self, given: object) -> CudaTensor | None:
        """Kernels count on aligned inputs, which another library's tensors need not be."""
        if not isinstance(given, CudaTensor):
            return None
        if given.data_ptr() % PACK_BYTES == 0:
            return given
        memory = CudaMemory(self._workspace)
        copy = memory.allocate(given.dtype, given.shape)
        memory.copy(given, copy)
        return copy


def _signature(given: Any) -> Hashable:
    if isinstance(given, CudaTensor):
        return given.dtype, given.shape
    return given.dtype, given.shape, given.tobytes()


def _described(given: Any) -> Tensor:
    if isinstance(given, CudaTensor):
        return Tensor.new(given.dtype, given.shape)
    return Tensor.of(given.copy())
