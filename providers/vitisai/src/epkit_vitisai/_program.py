"""Running an xmodel: DPU subgraphs through VART, and the rest on the host."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable

import numpy as np

from epkit.sdk import Array, Cancelled, CompileError, DeviceError, RunContext, Span
from epkit_vitisai import _native
from epkit_vitisai._host_ops import HOST_OPS
from epkit_vitisai._messages import forward_messages
from epkit_vitisai._xmodel import Op, Subgraph, find_tails, read_subgraphs

Values = dict[str, Array]
"""Tensors by the name of their op. Each has one more axis than the op, in front, for the batch."""

Step = Callable[[Values, int, RunContext], None]


class Program:
    """An xmodel that is known not to abort. Without a `library` it cannot be run."""

    def __init__(self, data: bytes, library: str | None) -> None:
        model = _native.Model(data)
        subgraphs = read_subgraphs(model)
        if not any(each.device == "DPU" for each in subgraphs):
            raise CompileError("the xmodel has no DPU subgraph, so it is not a compiled one")
        ops = {op.name: op for each in subgraphs for op in each.ops}
        self.inputs = [op for each in subgraphs if each.device == "USER" for op in each.ops]
        self.outputs = find_tails(list(ops.values()))
        self._steps: list[Step] = []
        for index, subgraph in enumerate(subgraphs):
            if subgraph.device not in ("USER", "DPU"):
                self._steps.append(HostStep(subgraph))
            elif subgraph.device == "DPU" and library:
                self._steps.append(DpuStep(_native.Runner(model, index, library), subgraph, ops))

    def run(self, values: Values, batch: int, context: RunContext) -> None:
        """Add every subgraph's results to `values`, which holds the inputs."""
        for step in self._steps:
            step(values, batch, context)

    def close(self) -> None:
        self._steps.clear()


class HostStep:
    def __init__(self, subgraph: Subgraph) -> None:
        for op in subgraph.ops:
            if op.type not in HOST_OPS:
                raise CompileError(f"the xmodel leaves the unsupported op {op.type!r} to the host")
        self._subgraph = subgraph

    def __call__(self, values: Values, batch: int, context: RunContext) -> None:
        start = time.perf_counter_ns()
        for op in self._subgraph.ops:
            sources = [values[name] for name in op.sources()]
            try:
                items = [
                    HOST_OPS[op.type](op, *(each[n] for each in sources)) for n in range(batch)
                ]
                values[op.name] = np.array(items).reshape(batch, *op.shape)
            except (KeyError, TypeError, ValueError) as error:
                raise DeviceError(f"the xmodel's op {op.name!r} is malformed: {error}") from error
        details = {"subgraph": self._subgraph.name}
        context.record(Span("host", start, time.perf_counter_ns() - start, details=details))


class DpuStep:
    def __init__(self, runner: _native.Runner, subgraph: Subgraph, ops: dict[str, Op]) -> None:
        self._runner = runner
        self._subgraph = subgraph
        self._capacity = runner.batch()
        self._inputs = runner.inputs()
        self._outputs = [ops[name] for name in runner.outputs()]
        transfers = [op for op in subgraph.ops if op.type == "upload"]
        transfers += [
            ops[name] for op in self._outputs if op.type == "download" for name in op.sources()
        ]
        for op in (*transfers, *self._outputs, *(ops[name] for name in self._inputs)):
            dense = [math.prod(op.shape[axis + 1 :]) for axis in range(len(op.shape))]
            if op.shape[:1] != (1,) or op.tensor_attributes.get("stride", dense)[1:] != dense[1:]:
                raise CompileError(f"the xmodel's tensor {op.name!r} is not one dense item")

    def __call__(self, values: Values, batch: int, context: RunContext) -> None:
        inputs = [np.ascontiguousarray(values[name]) for name in self._inputs]
        outputs = [np.empty((batch, *op.shape), np.int8) for op in self._outputs]
        for first in range(0, batch, self._capacity):
            if context.cancelled:
                raise Cancelled("the run was cancelled")
            count = min(self._capacity, batch - first)
            items = slice(first, first + count)
            try:
                times = self._runner.run(
                    [each[items] for each in inputs], [each[items] for each in outputs], count
                )
            except (RuntimeError, ValueError) as error:
                raise DeviceError(f"{self._subgraph.name} failed: {error}") from error
            finally:
                forward_messages()
            if context.profiling:
                self._record(times, count, context)
        values.update(zip((op.name for op in self._outputs), outputs, strict=True))

    def _record(self, times: list[int], count: int, context: RunContext) -> None:
        phases = ("upload", "execute", "download")
        for phase, (start, end) in zip(phases, itertools.pairwise(times), strict=True):
            details: dict[str, object] = {"subgraph": self._subgraph.name, "batch": count}
            if phase == "execute":
                details["workload"] = self._subgraph.attributes.get("workload")
            context.record(Span(phase, start, end - start, details=details))
