"""A provider that behaves as an NPU does: it needs static shapes, and has a memory of its own.

Its kernels are those of the example provider for the primitives.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import epkit
import epkit_primitive
import epkit_toolkit as toolkit
from epkit import sdk

NAME = "static_chip"


class Tensor(sdk.DeviceTensor):
    def __init__(self, array: sdk.Array) -> None:
        self.array, self.dtype, self.shape = array, sdk.DataType.of(array.dtype), array.shape


class Memory(sdk.DeviceMemory):
    def allocate(self, dtype: sdk.DataType, shape: tuple[int, ...]) -> Tensor:
        return Tensor(np.empty(shape, dtype.numpy))

    def upload(self, source: sdk.Array, target: Any) -> None:
        target.array[...] = source

    def download(self, source: Any, target: sdk.Array) -> None:
        target[...] = source.array


def _add(table: toolkit.SupportTable, op: str, kernel: Callable[..., object]) -> None:
    parameters = inspect.signature(kernel).parameters if inspect.isfunction(kernel) else {}
    names = [name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY]

    def on_tensors(*tensors: Tensor, node: sdk.Node) -> Tensor:
        attributes = {name: node.attributes.get(name) for name in names}
        result = kernel(*(tensor.array for tensor in tensors), **attributes)
        dtype = next(node.writes()).dtype
        return Tensor(np.array(result, dtype.numpy if dtype else None))

    table.add(op, on_tensors, attributes=names, refuse=toolkit.why_not_primitive)


class StaticChip:
    """`plans` counts the executables that were compiled or loaded."""

    def __init__(self) -> None:
        self.plans = 0
        self._memory = Memory()
        self._table = toolkit.SupportTable(opset=29, types=set(sdk.DataType))
        for op, kernel in epkit_primitive.KERNELS.items():
            _add(self._table, op, kernel)

    @sdk.hookimpl
    def epkit_describe(self) -> sdk.Description:
        return sdk.Description(api_version=1, static_shapes=True, host_shape_arithmetic=True)

    @sdk.hookimpl
    def epkit_memory(self) -> Memory:
        return self._memory

    @sdk.hookimpl
    def epkit_capability(
        self, graph: sdk.Graph, nodes: Sequence[sdk.Node]
    ) -> Iterator[sdk.Claim | sdk.Refusal]:
        return self._table.claims(graph, nodes, fuse=False, static_shapes=True)

    @sdk.hookimpl
    def epkit_decompose(self, node: sdk.Node) -> sdk.Graph | None:
        return toolkit.decompose(node)

    @sdk.hookimpl
    def epkit_compile(self, partition: sdk.Partition) -> sdk.Executable:
        self.plans += 1
        return toolkit.StepList(partition, self._table, memory=self._memory)

    @sdk.hookimpl
    def epkit_load(self, data: memoryview) -> sdk.Executable:
        self.plans += 1
        return toolkit.StepList.load(data, self._table, memory=self._memory)


@contextlib.contextmanager
def registered() -> Iterator[StaticChip]:
    chip = StaticChip()
    epkit.register_provider(NAME, chip)
    try:
        yield chip
    finally:
        epkit.unregister_provider(NAME)
