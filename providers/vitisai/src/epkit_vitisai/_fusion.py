"""From XIR's quantized form to its fixed form, for the emulator.

This is the part of a compiler's work that decides results: tensors become codes, activations join
their layers, and the ops are shared out between the DPU and the host. No machine code is made.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from epkit_vitisai._targets import Target
from epkit_vitisai._xmodel import Op, Subgraph, find_tails

_NONLINEAR = {"relu": "RELU", "relu6": "RELU6", "leaky-relu": "LEAKYRELU"}
_SHARED_TYPES = {
    "maxpool2d": ("pool-fix", "MAX"),
    "avgpool2d": ("pool-fix", "AVG"),
    "add": ("eltwise-fix", "ADD"),
    "mul": ("eltwise-fix", "MUL"),
}


def fuse(ops: Sequence[Op], target: Target) -> list[Subgraph]:
    by_name = {op.name: op for op in ops}
    fixed = {op.name: _fixed_op(op, by_name) for op in ops if op.type == "fix"}
    tails = {op.name for op in find_tails(ops)}
    inputs = [op for op in fixed.values() if op.type == "data-fix"]
    steps = [op for op in fixed.values() if op.inputs]
    stages = [list(run) for _, run in itertools.groupby(steps, lambda op: op.type == "transpose")]

    subgraphs = [Subgraph(f"input_{n}", [op], {"device": "USER"}) for n, op in enumerate(inputs)]
    downloads: dict[str, str] = {}
    for number, stage in enumerate(stages):
        if stage[0].type == "transpose":
            members = [op.rewired(downloads) for op in stage]
            subgraphs.append(Subgraph(f"cpu_{number}", members, {"device": "CPU"}))
            continue
        later = {name for each in stages[number + 1 :] for op in each for name in op.sources()}
        attributes = {
            "device": "DPU",
            # VART requires this entry, but the provider overrides its value.
            "runner": {"run": "libvart-dpu-runner.so"},
            "dpu_name": target.name,
            "dpu_fingerprint": target.fingerprint,
            "workload": sum(_workload(op, fixed) for op in stage),
        }
        members = _with_transfers(number, stage, fixed, tails | later, downloads)
        subgraphs.append(Subgraph(f"dpu_{number}", members, attributes))
    return subgraphs


def _fixed_op(fix: Op, ops: Mapping[str, Op]) -> Op:
    """One op that replaces `fix` and the ops that feed it, and takes the name of `fix`."""
    op = ops[fix.inputs["input"][0]]
    fix_point = fix.attributes["fix_point"]
    attributes: dict[str, Any] = {}
    if op.type in _NONLINEAR:
        attributes["nonlinear"] = _NONLINEAR[op.type]
        if op.type == "leaky-relu":
            attributes["LEAKYRELU_alpha"] = op.attributes["alpha"]
        op = ops[op.inputs["input"][0]]
    attributes |= op.attributes

    kind = op.type if op.type == "transpose" else f"{op.type}-fix"
    if op.type in _SHARED_TYPES:
        kind, attributes["type"] = _SHARED_TYPES[op.type]
    elif op.type in ("data", "const"):
        attributes["data_type"] = "XINT8"
        if op.type == "const":
            numbers = np.frombuffer(op.attributes["data"], np.float32)
            attributes["data"] = np.ldexp(numbers, fix_point).astype(np.int8).tobytes()
    elif op.type == "hard-sigmoid":
        source = ops[op.inputs["input"][0]].attributes["fix_point"]
        attributes |= {"hsigmoid_in": source, "shift_hsigmoid": 14 + source - fix_point}
    return Op(fix.name, kind, op.inputs, fix.shape, attributes, fix.attributes)


def _with_transfers(
    number: int,
    stage: Sequence[Op],
    ops: Mapping[str, Op],
    wanted: set[str],
    downloads: dict[str, str],
) -> list[Op]:
    """The stage with its constants, its uploads, and downloads of what is `wanted` elsewhere."""

    def copy(kind: str, op: Op, source: str) -> Op:
        name = f"{op.name}_{kind}_{number}"
        return Op(name, kind, {"input": [source]}, op.shape, {}, op.tensor_attributes)

    own = {op.name for op in stage}
    needed = {name: ops[name] for op in stage for name in op.sources() if name not in own}
    constants = [op for op in needed.values() if op.type == "const-fix"]
    uploads = {
        name: copy("upload", op, downloads.get(name, name))
        for name, op in needed.items()
        if op.type != "const-fix"
    }
    uploaded = {name: upload.name for name, upload in uploads.items()}
    results = {op.name: copy("download", op, op.name) for op in stage if op.name in wanted}
    downloads.update((name, download.name) for name, download in results.items())
    return [
        *constants,
        *uploads.values(),
        *(op.rewired(uploaded) for op in stage),
        *results.values(),
    ]


def _workload(op: Op, ops: Mapping[str, Op]) -> int:
    """Arithmetic operations, with a multiplication and an addition as two."""
    size = math.prod(op.shape)
    if "weights" in op.inputs:
        if op.type == "transposed-conv2d-fix":
            size = math.prod(ops[op.inputs["input"][0]].shape[:3]) * op.shape[3]
        return 2 * size * math.prod(ops[op.inputs["weights"][0]].shape) // op.shape[3]
    if op.type in ("reshape-fix", "concat-fix"):
        return 0
    return size * int(math.prod(op.attributes.get("kernel", ())))
