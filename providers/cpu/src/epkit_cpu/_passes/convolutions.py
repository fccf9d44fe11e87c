"""Faster methods for certain convolutions."""

from __future__ import annotations

from epkit.sdk import DataType
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine, Step

_WEIGHTS, _BIAS, _RESIDUAL = 1, 2, 3

# Below this, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 16
# Tiles of 4 make the weights 4 times as large, and tiles of 2 nearly twice. Wide layers come with
# small images, where reading weights is what takes the time.
_MAX_CHANNEL_PAIRS = {4: 256 * 256, 2: 512 * 512}


def fuse_separable_blocks(routine: Routine) -> None:
    """Join a depthwise convolution with its pointwise follower, and the dense one before it."""
    flow = Dataflow(routine)
    for step in routine.steps:
        if not _is_depthwise(step) or step.input(_RESIDUAL):
            continue
        project = _next_conv(flow, step)
        if project is None or not _is_dense(project) or set(_weight_shape(project)[2:]) != {1}:
            continue
        stages = [
            step,
            Step("Conv", project.inputs, project.outputs, project.attributes, project.nodes),
        ]
        expand = flow.producer(step.inputs[0])
        if (
            expand
            and _is_dense(expand)
            and not expand.input(_RESIDUAL)
            and _next_conv(flow, expand)
        ):
            stages.insert(0, expand)
        x, residual, y = stages[0].inputs[0], project.input(_RESIDUAL), project.outputs[0]
        if x is None or y is None or x.is_constant or (residual and residual.is_constant):
            continue
        inputs = (x, residual) if residual else (x,)
        project.kernel = "SeparableBlock"
        project.inputs = list(inputs)
        project.attributes = {"stages": Routine(inputs, (y,), stages)}
        project.nodes = tuple(node for stage in stages for node in stage.nodes)


def choose_winograd(routine: Routine) -> None:
    for step in routine.steps:
        if not _is_dense(step):
            continue
        outputs, inputs, *kernel = _weight_shape(step)
        steps = (*step.attributes.get("strides", ()), *step.attributes.get("dilations", ()))
        if kernel != [3, 3] or set(steps) - {1} or min(inputs, outputs) < _MIN_WINOGRAD_CHANNELS:
            continue
        sizes = [size for size, most in _MAX_CHANNEL_PAIRS.items() if inputs * outputs <= most]
        if sizes:
            step.attributes["winograd"] = max(sizes)


def _weight_shape(step: Step) -> list[int]:
    """Empty unless the step is a convolution whose float weights and bias are constant."""
    weights, bias = step.input(_WEIGHTS), step.input(_BIAS)
    if step.kernel != "Conv" or weights is None or weights.dtype is not DataType.FLOAT:
        return []
    if not weights.is_constant or (bias and not bias.is_constant):
        return []
    shape = [size for size in weights.shape or () if isinstance(size, int)]
    return shape if len(shape) >= 3 and all(shape) else []


def _is_dense(step: Step) -> bool:
    return bool(_weight_shape(step)) and step.attributes.get("group", 1) == 1


def _is_depthwise(step: Step) -> bool:
    return _weight_shape(step)[:2] == [step.attributes.get("group", 1), 1]


def _next_conv(flow: Dataflow, step: Step) -> Step | None:
    """The convolution that takes the step's result as its input, if nothing else reads that."""
    reader = flow.sole_reader(step.outputs[0], "Conv")
    return reader if reader and reader.inputs[0] is step.outputs[0] else None
