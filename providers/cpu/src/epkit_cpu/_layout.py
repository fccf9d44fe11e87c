"""Lowering to the kernels with sliding windows, which work on channels-last images."""

from __future__ import annotations

from collections.abc import Sequence

from epkit.sdk import Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, temporary
from epkit_cpu._kernel import Kernel
from epkit_toolkit import channels_first, channels_last


def emit_channels_last(
    builder: Builder, kernel: Kernel, outputs: Sequence[Value | None], rank: int | None
) -> None:
    """Add a channels-last step, with transposes that take its first input and its outputs.

    The layout pass cancels the transposes between neighbouring steps of this kind.

    Args:
        kernel: Its first input is in ONNX's layout, and is replaced with the transposed one.
        rank: The rank of the images, if that is known.
    """
    if image := kernel.inputs[0]:
        kernel.inputs[0] = _to_channels_last(builder, image, rank)
    results = [output and _channels_last_twin(output, rank) for output in outputs]
    builder.emit(kernel, results)
    for result, output in zip(results, outputs, strict=True):
        if result:
            _to_channels_first(builder, result, output)


def _channels_last_twin(output: Value, rank: int | None) -> Value:
    if rank is None or rank < 3:
        return temporary(output.dtype)
    shape = output.shape if output.shape and output.rank == rank else (None,) * rank
    return temporary(output.dtype, (shape[0], *shape[2:], shape[1]))


def _to_channels_last(builder: Builder, value: Value, rank: int | None) -> Value:
    if rank is None or rank < 3:
        return builder.op(kernels.ChannelsLast(value))
    return builder.transpose(value, channels_last(rank))


def _to_channels_first(builder: Builder, value: Value, into: Value | None) -> None:
    if value.rank is None or value.rank < 3:
        builder.op(kernels.ChannelsFirst(value), into=into)
    else:
        builder.transpose(value, channels_first(value.rank), into)
        builder.steps[-1].restores_layout = True
