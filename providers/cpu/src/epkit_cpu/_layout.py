"""Channels-last layout, which the kernels with sliding windows work in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from epkit.sdk import Value
from epkit_cpu._builder import Builder, temporary
from epkit_toolkit import channels_first, channels_last


def to_channels_last(builder: Builder, value: Value, rank: int | None) -> Value:
    """`rank` is the rank that the value must have, if that is known."""
    if rank is None or rank < 3:
        return builder.op("ChannelsLast", value)
    return builder.transpose(value, channels_last(rank))


def to_channels_first(builder: Builder, value: Value, into: Value | None) -> Value:
    if value.rank is None or value.rank < 3:
        return builder.op("ChannelsFirst", value, into=into)
    result = builder.transpose(value, channels_first(value.rank), into)
    builder.steps[-1].attributes["restores_layout"] = True
    return result


def emit_channels_last(
    builder: Builder,
    kernel: str,
    inputs: Sequence[Value | None],
    outputs: Sequence[Value | None],
    rank: int | None,
    /,
    **attributes: Any,
) -> None:
    """Add a step whose first input and outputs are channels-last, between ONNX's layouts.

    The layout pass cancels the transposes between neighbouring steps of this kind.
    """

    def inner(output: Value) -> Value:
        if rank is None or rank < 3:
            return temporary(output.dtype)
        shape = output.shape if output.shape and output.rank == rank else (None,) * rank
        return temporary(output.dtype, (shape[0], *shape[2:], shape[1]))

    x = inputs[0] and to_channels_last(builder, inputs[0], rank)
    results = [output and inner(output) for output in outputs]
    builder.emit(kernel, [x, *inputs[1:]], results, **attributes)
    for result, output in zip(results, outputs, strict=True):
        if result:
            to_channels_first(builder, result, output)
