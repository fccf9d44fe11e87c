"""A partition in XIR's quantized form, which is what AMD's compiler takes.

Every tensor is a float, and a `fix` op marks each place where it is rounded to 8 bits.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epkit.sdk import Array, CompileError, Partition, Value
from epkit_vitisai._edges import Edge
from epkit_vitisai._layers import Fixed, Layer, channels_last, item_shape
from epkit_vitisai._xmodel import Op, fix_attributes

_MOST_BYTES = 2**31 - 2**24
"""Protobuf's size limit, less a margin for everything that is not a weight."""


@dataclass(frozen=True)
class Export:
    """A graph for a batch of one.

    Attributes:
        name: A digest of the graph. Every op's name begins with it, so that a compiled file can be
            told from that of any other model.
    """

    name: str
    ops: Sequence[Op]
    inputs: Sequence[Edge]
    outputs: Sequence[Edge]


def export(partition: Partition) -> Export:
    builder = _Builder(partition)
    for claim in partition.claims:
        if not isinstance(claim.tag, Layer):
            raise CompileError("a DPU needs every shape to be known", node=claim.nodes[-1].name)
        builder.add_layer(claim.tag)
    outputs = builder.add_outputs()
    if sum(len(op.attributes.get("data", b"")) for op in builder.ops) > _MOST_BYTES:
        raise CompileError("its weights, as floats, exceed the 2 GiB that an xmodel can hold")

    name = _digest(builder.ops)
    names = {op.name: f"{name}_{op.name}" for op in builder.ops}
    return Export(
        name,
        [replace(op.rewired(names), name=names[op.name]) for op in builder.ops],
        [replace(edge, label=f"{name}_{edge.label}") for edge in builder.inputs],
        [replace(edge, label=f"{name}_{edge.label}") for edge in outputs],
    )


def _digest(ops: Sequence[Op]) -> str:
    digest = hashlib.sha256()
    for op in ops:
        attributes = dict(op.attributes)
        digest.update(attributes.pop("data", b""))
        digest.update(repr((op.name, op.type, op.inputs, op.shape, attributes)).encode())
    return f"epkit{digest.hexdigest()[:16]}"


class _Builder:
    """Op number n is named `n_type`, and a `fix` after the op that it rounds."""

    def __init__(self, partition: Partition) -> None:
        self.ops: list[Op] = []
        self.inputs: list[Edge] = []
        self._partition = partition
        self._fixes: dict[Value, Op] = {}
        self._batches: set[object] = set()

    def add_layer(self, layer: Layer) -> None:
        sources = [self._read(each) for each in layer.inputs]
        shape = item_shape(layer.output.codes)
        if layer.type == "reshape":
            result = self._reshape(sources[0], shape, layer.output.fix_point)
        elif layer.weights and len(shape) == 2:
            pixel = self._view(sources[0], (1, 1, *sources[0].shape))
            result = self._view(self._compute(layer, [pixel], (1, 1, *shape)), shape)
        else:
            result = self._compute(layer, sources, channels_last(shape))
        self._fixes[layer.output.codes] = result

    def add_outputs(self) -> list[Edge]:
        """XIR has no list of outputs: each must be an op of its own, which nothing reads."""
        fixes = [self._result(value) for value in self._partition.outputs]
        uses = Counter(name for op in self.ops for name in op.sources())
        uses.update(fix.name for fix in fixes)
        tails = [fix if uses[fix.name] == 1 else self._view(fix, fix.shape) for fix in fixes]
        return [self._edge(n, self._partition.outputs[n], tail) for n, tail in enumerate(tails)]

    def _result(self, value: Value) -> Op:
        producer = self._partition.producer(value)
        assert producer is not None
        return self._fixes.get(value) or self._read(Fixed.of(producer))

    def _read(self, source: Fixed) -> Op:
        if source.real not in self._fixes:
            self._fixes[source.real] = self._fixes.get(source.codes) or self._add_input(source)
        return self._fixes[source.real]

    def _add_input(self, source: Fixed) -> Op:
        value = source.codes if self._partition.producer(source.real) else source.real
        self._batches.add(value.shape and value.shape[0])
        if len(self._batches) > 1:
            raise CompileError(
                "its inputs differ in their first axis, which a DPU takes for the batch"
            )
        shape = channels_last(item_shape(value))
        data = self._add("data", {}, shape, {"shape": shape, "data_type": "FLOAT32"})
        fix = self._fix(data, source.fix_point)
        self.inputs.append(self._edge(self._partition.inputs.index(value), value, fix))
        return fix

    def _compute(self, layer: Layer, sources: Sequence[Op], shape: tuple[int, ...]) -> Op:
        inputs = {"input": sources}
        if layer.weights:
            inputs["weights"] = [self._constant(layer.weights, _arranged(layer, layer.weights))]
        if layer.bias:
            inputs["bias"] = [self._constant(layer.bias, _numbers(layer.bias).ravel())]
        op = self._add(layer.type, inputs, shape, layer.attributes)
        if layer.activation:
            slope = {"alpha": 26 / 256} if layer.activation == "leaky-relu" else {}
            op = self._add(layer.activation, {"input": [op]}, shape, slope)
        return self._fix(op, layer.output.fix_point)

    def _reshape(self, source: Op, shape: tuple[int, ...], fix_point: int) -> Op:
        """ONNX reshapes with channels first. That matters unless there is one pixel or channel."""
        if len(source.shape) == 4 and 1 < source.shape[3] < math.prod(source.shape):
            source = self._transpose(source, (0, 3, 1, 2))
        if len(shape) == 4 and 1 < shape[1] < math.prod(shape):
            return self._transpose(self._view(source, shape, fix_point), (0, 2, 3, 1))
        return self._view(source, channels_last(shape), fix_point)

    def _view(self, source: Op, shape: tuple[int, ...], fix_point: int | None = None) -> Op:
        op = self._add("reshape", {"input": [source]}, shape, {"shape": shape})
        return self._fix(op, source.attributes["fix_point"] if fix_point is None else fix_point)

    def _transpose(self, source: Op, order: tuple[int, ...]) -> Op:
        shape = tuple(source.shape[axis] for axis in order)
        op = self._add("transpose", {"input": [source]}, shape, {"order": order})
        return self._fix(op, source.attributes["fix_point"])

    def _constant(self, source: Fixed, numbers: Array) -> Op:
        attributes = {"shape": numbers.shape, "data_type": "FLOAT32", "data": numbers.tobytes()}
        return self._fix(self._add("const", {}, numbers.shape, attributes), source.fix_point)

    def _add(
        self,
        kind: str,
        inputs: Mapping[str, Sequence[Op]],
        shape: tuple[int, ...],
        attributes: Mapping[str, Any],
    ) -> Op:
        names = {argument: [op.name for op in ops] for argument, ops in inputs.items()}
        self.ops.append(Op(f"{len(self.ops)}_{kind}", kind, names, shape, attributes))
        return self.ops[-1]

    def _fix(self, op: Op, fix_point: int) -> Op:
        inputs = {"input": [op.name]}
        self.ops.append(Op(f"{op.name}_fix", "fix", inputs, op.shape, fix_attributes(fix_point)))
        return self.ops[-1]

    @staticmethod
    def _edge(position: int, value: Value, fix: Op) -> Edge:
        assert value.dtype is not None
        return Edge(
            position=position,
            label=fix.name.removesuffix("_fix"),
            shape=fix.shape,
            dtype=value.dtype.numpy.name,
            fix_point=fix.attributes["fix_point"],
        )


def _numbers(constant: Fixed) -> Array:
    codes = np.asarray(constant.codes.constant, np.float32)
    numbers: Array = np.ldexp(codes - constant.offset, -constant.fix_point)
    return numbers


def _arranged(layer: Layer, weights: Fixed) -> Array:
    """The weights as output channels, height, width, input channels."""
    numbers = _numbers(weights)
    if numbers.ndim == 2:
        rows = numbers if layer.operator.attributes.get("transB") else numbers.T
        return rows[:, None, None, :]
    if layer.type == "conv2d":
        return numbers.transpose(0, 2, 3, 1)
    swapped = numbers.transpose(1, 2, 3, 0)
    # XIR's transposed convolution is a plain one over a spread input, so its kernel is mirrored.
    return swapped[:, ::-1, ::-1] if layer.type == "transposed-conv2d" else swapped
