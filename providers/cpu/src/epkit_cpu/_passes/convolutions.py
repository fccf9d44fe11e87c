"""Faster methods for certain convolutions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from epkit.sdk import DataType
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import Conv, SeparableBlock
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine, Step

# Below this, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 16
# Tiles of 4 make the weights 4 times as large, and tiles of 2 nearly twice. Wide layers come with
# small images, where reading weights is what takes the time.
_MAX_CHANNEL_PAIRS = {4: 256 * 256, 2: 512 * 512}
_LINE_TILE = 4
# Along one axis, narrow results leave too little to save, and the weights take twice the memory.
_MIN_LINE_CHANNELS = 32
_MAX_LINE_WEIGHTS = 256 << 10
# The larger ones get the method too if they are this few in all, and so add only about 8 MB.
_MAX_TOTAL_OF_LARGER_LINES = 1 << 20


def fuse_separable_blocks(routine: Routine) -> None:
    """Join a depthwise convolution with a dense one before it and a pointwise one after it."""
    flow = Dataflow(routine)
    for depthwise in routine.steps_of(Conv):
        if not _is_depthwise(depthwise.kernel) or depthwise.kernel.residual:
            continue
        project = _next_conv(flow, depthwise)
        if project and not _is_pointwise(project.kernel):
            project = None
        expand = _expansion(flow, depthwise)
        if not project and (not expand or _winograd_size(expand.kernel)):
            continue
        last = project or depthwise
        stages = [
            Step(step.kernel, step.outputs, step.nodes)
            for step in (expand, depthwise, project)
            if step
        ]
        x, residual, y = stages[0].kernel.x, last.kernel.residual, last.output
        if y is None or x.is_constant or (residual and residual.is_constant):
            continue
        inputs = (x, residual) if residual else (x,)
        block: Step[Kernel] = last
        block.kernel = SeparableBlock.from_inputs(
            inputs, stages=Routine(inputs, (y,), [*stages]), expands=expand is not None
        )
        block.nodes = tuple(node for stage in stages for node in stage.nodes)


def _expansion(flow: Dataflow, depthwise: Step[Conv]) -> Step[Conv] | None:
    step = flow.producer(depthwise.kernel.x, Conv)
    can_join = step and _is_dense(step.kernel) and not step.kernel.residual
    return step if step and can_join and _next_conv(flow, step) else None


def choose_winograd(routine: Routine) -> None:
    convs = [step.kernel for step in routine.steps_of(Conv)]
    for conv in convs:
        conv.winograd = _winograd_size(conv)
    larger = [conv for conv in convs if not conv.winograd and _suits_lines(conv)]
    if sum(math.prod(_weight_shape(conv)) for conv in larger) <= _MAX_TOTAL_OF_LARGER_LINES:
        for conv in larger:
            conv.winograd = _LINE_TILE


def _may_use_winograd(conv: Conv) -> bool:
    return _is_dense(conv) and conv.bfloat16 is None


def _winograd_size(conv: Conv) -> int:
    return winograd_size(_weight_shape(conv), conv.attributes()) if _may_use_winograd(conv) else 0


def _suits_lines(conv: Conv) -> bool:
    return _may_use_winograd(conv) and _has_lines(_weight_shape(conv), conv.attributes())


def winograd_size(weights: list[int], attributes: Mapping[str, Any]) -> int:
    """The size of tile that is best for dense weights of this shape, or 0 for the direct method."""
    if weights[2:] == [3, 3]:
        return _square_tile(weights, attributes)
    pays = _has_lines(weights, attributes) and math.prod(weights) <= _MAX_LINE_WEIGHTS
    return _LINE_TILE if pays else 0


def _has_lines(weights: list[int], attributes: Mapping[str, Any]) -> bool:
    """Whether the method would save time along the kernel's rows, or down its only column."""
    kernel, strides = weights[2:], attributes.get("strides", ())
    if kernel == [3, 3] or len(kernel) > 2 or min(weights[:2]) < _MIN_LINE_CHANNELS:
        return False
    if kernel[1:] == [1]:
        pads_at_sides = attributes.get("pads", ())[1::2]
        return kernel[0] >= 3 and set(strides) <= {1} and not any(pads_at_sides)
    return kernel[-1] >= 3 and set(strides[-1:]) <= {1}


def _square_tile(weights: Sequence[int], attributes: Mapping[str, Any]) -> int:
    """The side of the best square tile for dense weights of this shape, or 0 if there is none."""
    if not {*attributes.get("strides", ()), *attributes.get("dilations", ())} <= {1}:
        return 0
    outputs, inputs = weights[:2]
    if min(inputs, outputs) < _MIN_WINOGRAD_CHANNELS:
        return 0
    sizes = [size for size, most in _MAX_CHANNEL_PAIRS.items() if inputs * outputs <= most]
    return max(sizes, default=0)


def _weight_shape(conv: Conv) -> list[int]:
    """Empty unless the weights are floats, and they and the bias are constant."""
    weights, bias = conv.weights, conv.bias
    if weights.dtype is not DataType.FLOAT or not weights.is_constant:
        return []
    if bias and not bias.is_constant:
        return []
    shape = [size for size in weights.shape or () if isinstance(size, int)]
    return shape if len(shape) >= 3 and all(shape) else []


def _is_dense(conv: Conv) -> bool:
    return bool(_weight_shape(conv)) and conv.group == 1


def _is_pointwise(conv: Conv) -> bool:
    return _is_dense(conv) and set(_weight_shape(conv)[2:]) == {1}


def _is_depthwise(conv: Conv) -> bool:
    return _weight_shape(conv)[:2] == [conv.group, 1]


def _next_conv(flow: Dataflow, step: Step[Conv]) -> Step[Conv] | None:
    """The convolution that takes the step's result as its image, if nothing else reads that."""
    reader = flow.sole_reader(step.output, Conv)
    return reader if reader and reader.kernel.x is step.output else None
