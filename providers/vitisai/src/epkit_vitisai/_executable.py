"""Calling an xmodel as a partition."""

from __future__ import annotations

from collections.abc import Sequence

from epkit.sdk import Array, CompileError, RunContext
from epkit_vitisai._compiled import Compiled
from epkit_vitisai._edges import Edge
from epkit_vitisai._host_ops import dequantize, quantize
from epkit_vitisai._program import Program, Values
from epkit_vitisai._xmodel import Op, fix_attributes


class DpuExecutable:
    def __init__(self, compiled: Compiled, library: str | None) -> None:
        self._compiled = compiled
        self._program = Program(compiled.xmodel, library)
        self._inputs = [(edge, _find(edge, self._program.inputs)) for edge in compiled.inputs]
        self._outputs = [(edge, _find(edge, self._program.outputs)) for edge in compiled.outputs]
        if len(self._inputs) != len(self._program.inputs):
            raise CompileError("the xmodel has more inputs than the partition")

    def __call__(self, inputs: Sequence[Array], context: RunContext, /) -> list[Array]:
        batch = len(inputs[self._inputs[0][0].position])
        values: Values = {}
        # The compiler decides whether an xmodel's edges are codes or floats.
        for edge, op in self._inputs:
            codes = edge.to_codes(inputs[edge.position]).reshape(batch, *edge.shape)
            values[op.name] = dequantize(codes, edge.fix_point) if op.type == "data" else codes
        self._program.run(values, batch, context)
        outputs = []
        for edge, op in self._outputs:
            result = values[op.name].reshape(batch, *edge.shape[1:])
            if result.dtype.kind == "f":
                result = quantize(result, fix_attributes(edge.fix_point))
            outputs.append(edge.from_codes(result))
        return outputs

    def close(self) -> None:
        self._program.close()


class CacheableExecutable(DpuExecutable):
    def serialize(self) -> list[bytes]:
        return self._compiled.pack()


def _find(edge: Edge, ops: Sequence[Op]) -> Op:
    matches = [op for op in ops if edge.label in op.name]
    if len(matches) != 1:
        raise CompileError(
            f"the xmodel has no tensor {edge.label}, so it was not compiled from this partition's "
            "export (see the option `export_dir`)"
        )
    (op,) = matches
    fix_point = op.tensor_attributes.get("fix_point", edge.fix_point)
    if (op.shape, fix_point) != (edge.shape, edge.fix_point):
        raise CompileError(f"the xmodel has another shape or scale for {edge.label}")
    return op
