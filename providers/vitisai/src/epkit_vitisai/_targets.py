"""What AMD's target library says that a DPU can do."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from epkit.sdk import InvalidOption
from epkit_vitisai import _native
from epkit_vitisai._isolation import ChildFailed, in_child

_ACTIVATIONS = {"relu": "relu", "relu_six": "relu6", "leaky_relu": "leaky-relu"}


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The part of a DPU that computes one kind of op.

    Attributes:
        activations: Those it can fuse, as XIR names them.
        ranges: Such as `{"kernel_size": "1-16", "stride": "1,2,4"}`.
        parallel_channels: How many channels it handles in one step.
        bank_depth: How many steps' worth of weights it holds; 0 if it has no weights.
    """

    activations: frozenset[str] = frozenset()
    ranges: Mapping[str, str] = field(default_factory=dict)
    parallel_channels: int = 0
    bank_depth: int = 0

    def allows(self, quantity: str, number: int) -> bool:
        if quantity not in self.ranges:
            return True
        spans = (part.split("-") for part in self.ranges[quantity].split(","))
        return any(int(span[0]) <= number <= int(span[-1]) for span in spans)


@dataclass(frozen=True)
class Target:
    """A DPU. `engines` has an entry for each XIR op that it can compute."""

    name: str
    fingerprint: int
    engines: Mapping[str, Engine]

    def is_called(self, name: str) -> bool:
        """AMD's library appends the fingerprint to the name of another release's DPU."""
        return self.name.upper() in (name, f"{name}_{self.fingerprint:016X}")


@functools.cache
def find_target(name: str) -> Target:
    """The target with this name, or this fingerprint in hexadecimal."""
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", name):
        fingerprint = int(name, 16)
        try:
            description = in_child("target", fingerprint)
        except ChildFailed as error:
            raise InvalidOption(f"AMD's target library has no DPU {name}: {error}") from error
    elif re.fullmatch(r"\w+", name, re.ASCII) and (fingerprint := _native.fingerprint_of(name)):
        description = json.loads(_native.describe_target(fingerprint))
    else:
        raise InvalidOption(
            f"the target {name!r} is neither a DPU's name, such as 'DPUCZDX8G_ISA1_B4096', nor its "
            "fingerprint, such as '0x101000016010407'; Ryzen AI NPUs are not covered"
        )
    return Target(description.get("name", name), fingerprint, _engines(description))


def _engines(description: Mapping[str, Any]) -> dict[str, Engine]:
    depths = {bank["name"]: bank["bank_depth"] for bank in description.get("bank_group", ())}
    conv, dwconv, pool, alu, eltwise = (
        description.get(f"{name}_engine", {})
        for name in ("conv", "dwconv", "pool", "alu", "eltwise")
    )

    def engine(part: Mapping[str, Any], limit: str = "") -> Engine:
        return Engine(
            activations=frozenset(_ACTIVATIONS[each] for each in _fused(part) & {*_ACTIVATIONS}),
            ranges=part.get(limit, {}) | part.get("pad_limit", {}),
            parallel_channels=part.get("input_channel_parallel") or part.get("channel_parallel", 0),
            bank_depth=depths.get(part.get("weight_bank"), 0),
        )

    # Newer DPUs have one ALU in place of the engines for depthwise convolution and pooling.
    in_alu = alu.get("alu_type", ())
    in_pool = pool.get("pool_type", ())
    in_eltwise = eltwise.get("elew_type", ["add"] if eltwise else ())
    candidates = [
        ("conv2d", conv, engine(conv, "conv_limit")),
        ("transposed-conv2d", conv, engine(conv, "conv_limit")),
        ("depthwise-conv2d", dwconv, engine(dwconv, "dwconv_limit")),
        ("depthwise-conv2d", "dwconv" in in_alu, engine(alu, "alu_limit")),
        ("maxpool2d", "max" in in_pool, engine(pool, "max_limit")),
        ("maxpool2d", "max_pool" in in_alu, engine(alu, "alu_limit")),
        ("avgpool2d", "avg" in in_pool, engine(pool, "avg_limit")),
        ("avgpool2d", "avg_pool" in in_alu, engine(alu, "alu_limit")),
        ("add", "add" in in_eltwise, engine(eltwise)),
        ("mul", "mult" in in_eltwise, engine(eltwise)),
        ("hard-sigmoid", "hsigmoid" in {*in_alu, *_fused(eltwise)}, Engine()),
        ("concat", True, Engine()),
        ("reshape", True, Engine()),
    ]
    return {op: its_engine for op, present, its_engine in candidates if present}


def _fused(part: Mapping[str, Any]) -> set[str]:
    return set(part.get("nonlinear", {}).get("nonlinear_type", ()))
