"""A provider for a make-believe accelerator, shaped as one for a real accelerator would be."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import epkit_toolkit as toolkit
from epkit import sdk
from epkit_toychip import _driver

_log = sdk.get_logger("toychip")


class Tensor(sdk.DeviceTensor):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.dtype = sdk.DataType.FLOAT
        self.shape = shape
        self.buffer = _driver.Buffer(math.prod(shape))


class Memory(sdk.DeviceMemory):
    """Core copies through this where a tensor enters or leaves the chip, and nowhere else."""

    def allocate(self, dtype: sdk.DataType, shape: tuple[int, ...]) -> Tensor:
        if dtype is not sdk.DataType.FLOAT:
            raise sdk.InvalidInput(f"the chip holds only float tensors, not {dtype}")
        return Tensor(shape)

    def upload(self, source: sdk.Array, target: Any) -> None:
        target.buffer.write(source)

    def download(self, source: Any, target: sdk.Array) -> None:
        source.buffer.read(target)


MEMORY = Memory()  # Step lists on the same memory share their weights, whatever their shapes.


def launch(
    *operands: Tensor, node: sdk.Node, state: _driver.Queue, context: sdk.RunContext
) -> Tensor:
    first, last = operands[0], operands[-1]
    result = Tensor(first.shape)
    if timing := state.launch(node.op, first.buffer, last.buffer, result.buffer):
        context.record(sdk.Span(node.op, *timing))
    return result


def broadcasts(node: sdk.Node) -> str | None:
    """Both operands have the same shape."""
    # Equal symbolic sizes may differ in a run, but core asks again once it knows the real ones.
    shapes = {value.shape for value in node.reads()}
    return "the chip cannot broadcast" if len(shapes) > 1 else None


# A spelt-out GELU is claimed too, as one node. No kernel mentions `approximate`, so its tanh form
# is refused.
TABLE = toolkit.SupportTable({"Gelu": launch, "Relu": launch}, opset=29)
TABLE.add("Add", launch, refuse=broadcasts)


@sdk.hookimpl
def epkit_describe() -> sdk.Description:
    return sdk.Description(api_version=1, static_shapes=True, concurrent=True)


@sdk.hookimpl
def epkit_open() -> _driver.Queue:
    return _driver.Queue()


@sdk.hookimpl
def epkit_memory() -> Memory:
    return MEMORY


@sdk.hookimpl
def epkit_capability(
    graph: sdk.Graph, nodes: Sequence[sdk.Node], settings: sdk.Settings
) -> Iterator[sdk.Claim | sdk.Refusal]:
    return TABLE.claims(graph, nodes, fuse=settings.optimize)


@sdk.hookimpl
def epkit_compile(partition: sdk.Partition, state: _driver.Queue) -> sdk.Executable:
    return toolkit.StepList(partition, TABLE, memory=MEMORY, state=state)


@sdk.hookimpl
def epkit_load(data: memoryview, state: _driver.Queue) -> sdk.Executable:
    return toolkit.StepList.load(data, TABLE, memory=MEMORY, state=state)


@sdk.hookimpl
def epkit_profile(level: sdk.ProfileLevel, state: _driver.Queue) -> None:
    state.set_timing(level >= sdk.ProfileLevel.KERNELS)


@sdk.hookimpl
def epkit_log(level: int) -> None:
    _driver.log_callback = _log.debug if level <= logging.DEBUG else None
