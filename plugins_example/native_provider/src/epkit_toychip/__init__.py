"""A provider for a make-believe accelerator, shaped as one for a real accelerator would be."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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


class Launch(NamedTuple):
    """What to do for one claim. It travels from capability to compile as the claim's tag."""

    kernel: str
    inputs: tuple[sdk.Value, ...]
    output: sdk.Value


@sdk.hookimpl
def epkit_describe() -> sdk.Description:
    return sdk.Description(api_version=1, static_shapes=True, concurrent=True)


@sdk.hookimpl
def epkit_open() -> _driver.Queue:
    return _driver.Queue()


@sdk.hookimpl
def epkit_memory() -> Memory:
    return Memory()


@sdk.hookimpl
def epkit_capability(
    graph: sdk.Graph, nodes: Sequence[sdk.Node]
) -> Iterator[sdk.Claim | sdk.Refusal]:
    # When claims overlap the first one wins, so claim patterns before single nodes.
    for match in toolkit.find_patterns(graph):
        if match.output.dtype is not sdk.DataType.FLOAT:
            continue
        if isinstance(match, toolkit.GeluMatch) and match.approximate == "none":
            yield sdk.Claim(*match.nodes, tag=Launch("Gelu", (match.x,), match.output))
    for node in nodes:
        if reason := _refusal(node):
            yield sdk.Refusal(node, reason)
        else:
            yield sdk.Claim(node, tag=Launch(node.op, tuple(node.reads()), next(node.writes())))


def _refusal(node: sdk.Node) -> str | None:
    if node.op not in ("Add", "Relu", "Gelu") or node.attributes.get("approximate") == "tanh":
        return "the chip only adds, and computes Relu and the exact Gelu"
    if any(value.dtype is not sdk.DataType.FLOAT for value in node.reads()):
        return "the chip holds only float tensors"
    # Equal symbolic sizes may differ in a run, but core asks again once it knows the real ones.
    if len({value.shape for value in node.reads()}) > 1:
        return "the chip cannot broadcast"
    return None


@sdk.hookimpl
def epkit_compile(partition: sdk.Partition, state: _driver.Queue) -> sdk.Executable:
    work = [
        (claim.tag, [node.name for node in claim.nodes])
        for claim in partition.claims
        if isinstance(claim.tag, Launch)
    ]
    weights = {}
    for value in {value for launch, _ in work for value in launch.inputs}:
        if (contents := value.constant) is not None:
            weights[value] = Tensor(contents.shape)
            weights[value].buffer.write(contents)

    def run(inputs: Sequence[Tensor], context: sdk.RunContext, /) -> list[Tensor]:
        tensors = weights | dict(zip(partition.inputs, inputs, strict=True))
        for launch, names in work:
            first, last = tensors[launch.inputs[0]], tensors[launch.inputs[-1]]
            result = tensors[launch.output] = Tensor(first.shape)
            if timing := state.launch(launch.kernel, first.buffer, last.buffer, result.buffer):
                context.record(sdk.Span(launch.kernel, *timing, nodes=names))
        return [tensors[value] for value in partition.outputs]

    return run


@sdk.hookimpl
def epkit_profile(level: sdk.ProfileLevel, state: _driver.Queue) -> None:
    state.set_timing(level >= sdk.ProfileLevel.KERNELS)


@sdk.hookimpl
def epkit_log(level: int) -> None:
    _driver.log_callback = _log.debug if level <= logging.DEBUG else None
