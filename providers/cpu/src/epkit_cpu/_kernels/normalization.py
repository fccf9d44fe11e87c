"""Softmax and the normalisations."""

from dataclasses import KW_ONLY

import numpy as np

from epkit.sdk import Value
from epkit_cpu._kernel import Unary

_EPSILON = float(np.float32(1e-5))  # ONNX's attributes are float32.


class AlongAxis(Unary):
    """Before `version` 13, all axes from `axis` on count as one."""

    _: KW_ONLY
    axis: int = -1
    version: int = 13


class Softmax(AlongAxis): ...


class LogSoftmax(AlongAxis): ...


class Hardmax(AlongAxis): ...


class RowNormalization(Unary):
    scale: Value | None
    bias: Value | None = None
    _: KW_ONLY
    axis: int = -1
    epsilon: float = _EPSILON

    ignores = ("stash_type",)


class LayerNormalization(RowNormalization): ...


class RMSNormalization(RowNormalization): ...


class InstanceNormalization(Unary):
    scale: Value
    bias: Value
    _: KW_ONLY
    epsilon: float = _EPSILON


class GroupNormalization(Unary):
    scale: Value
    bias: Value
    _: KW_ONLY
    num_groups: int
    epsilon: float = _EPSILON
    version: int = 21

    ignores = ("stash_type",)


class ChannelAffine(Unary):
    """`x * factor + shift`, where both are vectors that run along `axis`."""

    factor: Value
    shift: Value
    _: KW_ONLY
    axis: int
