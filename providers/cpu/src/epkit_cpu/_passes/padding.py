"""Folding a Pad into the convolution after it. Models exported from TensorFlow have many."""

from __future__ import annotations

import numpy as np

from epkit_cpu._kernels import Conv, Pad
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine

# A convolution's own padding is limited, where Pad's is not.
_MAX_MARGIN = 1 << 16


def absorb_padding(routine: Routine) -> None:
    flow = Dataflow(routine)
    for step in routine.steps_of(Conv):
        conv = step.kernel
        pad = flow.producer(conv.x, Pad)
        automatic = conv.auto_pad or "NOTSET"
        if pad is None or automatic not in ("NOTSET", "VALID"):
            continue
        margins = _spatial_margins(pad.kernel)
        own = conv.pads if automatic == "NOTSET" and conv.pads else [0] * len(margins)
        if margins and len(own) == len(margins) and min(own) >= 0:
            conv.x = pad.kernel.x
            conv.auto_pad = "NOTSET"
            conv.pads = [sum(pair) for pair in zip(own, margins, strict=True)]
            step.nodes += pad.nodes


def _spatial_margins(pad: Pad) -> list[int]:
    """In the form of Conv's `pads`. Empty unless `pad` only surrounds an image with zeros."""
    rank, operands = pad.x.rank, (pad.pads, pad.value, pad.axes)
    if rank is None or pad.mode != "constant":
        return []
    if not all(operand.is_constant for operand in operands if operand):
        return []
    pads, value, listed = (operand.constant if operand else None for operand in operands)
    if pads is None or (value is not None and value.ravel().tolist() not in ([], [0])):
        return []
    axes = list(range(rank)) if listed is None else listed.ravel().tolist()
    distinct = {axis % rank for axis in axes if -rank <= axis < rank}
    if rank < 3 or len(distinct) != len(axes) or pads.size != 2 * len(axes):
        return []
    margins = np.zeros((2, rank), np.int64)
    margins[:, axes] = pads.reshape(2, -1)
    # The image is channels-last, so the batch and the channels are its outer axes.
    if margins[:, [0, -1]].any() or margins.min() < 0 or margins.max() > _MAX_MARGIN:
        return []
    return list(margins[:, 1:-1].ravel().tolist())
