"""Letting a convolution do the job of a Pad before it, as TensorFlow's models are exported with."""

from __future__ import annotations

import numpy as np

from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine, Step

_PADS, _VALUE, _AXES = 1, 2, 3
# A convolution's own padding is limited, where Pad's is not.
_MAX_MARGIN = 1 << 16


def absorb_padding(routine: Routine) -> None:
    flow = Dataflow(routine)
    for conv in routine.steps:
        pad = flow.producer(conv.inputs[0], "Pad") if conv.kernel == "Conv" else None
        automatic = conv.attributes.get("auto_pad") or "NOTSET"
        if pad is None or automatic not in ("NOTSET", "VALID"):
            continue
        margins = _spatial_margins(pad)
        own = (automatic == "NOTSET" and conv.attributes.get("pads")) or [0] * len(margins)
        if margins and len(own) == len(margins) and min(own) >= 0:
            conv.inputs[0] = pad.inputs[0]
            conv.attributes["auto_pad"] = "NOTSET"
            conv.attributes["pads"] = [sum(pair) for pair in zip(own, margins, strict=True)]
            conv.nodes += pad.nodes


def _spatial_margins(pad: Step) -> list[int]:
    """As Conv's `pads`. Empty unless the step only puts zeros around a channels-last image."""
    x, operands = pad.inputs[0], [pad.input(index) for index in (_PADS, _VALUE, _AXES)]
    if x is None or x.rank is None or pad.attributes.get("mode", "constant") != "constant":
        return []
    if not all(operand.is_constant for operand in operands if operand):
        return []
    pads, value, listed = (operand.constant if operand else None for operand in operands)
    if pads is None or (value is not None and value.ravel().tolist() not in ([], [0])):
        return []
    axes = list(range(x.rank)) if listed is None else listed.ravel().tolist()
    distinct = {axis % x.rank for axis in axes if -x.rank <= axis < x.rank}
    if x.rank < 3 or len(distinct) != len(axes) or pads.size != 2 * len(axes):
        return []
    margins = np.zeros((2, x.rank), np.int64)
    margins[:, axes] = pads.reshape(2, -1)
    if margins[:, [0, -1]].any() or margins.min() < 0 or margins.max() > _MAX_MARGIN:
        return []
    return list(margins[:, 1:-1].ravel().tolist())
