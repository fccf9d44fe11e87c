"""Kernels that pick or replace elements by index."""

from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel, Unary


class Gather(Unary):
    indices: Value
    _: KW_ONLY
    axis: int = 0


class GatherElements(Unary):
    indices: Value
    _: KW_ONLY
    axis: int = 0


class GatherND(Unary):
    indices: Value
    _: KW_ONLY
    batch_dims: int = 0


class Scattering(Unary):
    indices: Value
    updates: Value
    _: KW_ONLY
    reduction: str = "none"


class Scatter(Scattering):
    _: KW_ONLY
    axis: int = 0


class ScatterElements(Scattering):
    _: KW_ONLY
    axis: int = 0


class ScatterND(Scattering): ...


class TensorScatter(Kernel):
    cache: Value
    update: Value
    write_indices: Value | None = None
    _: KW_ONLY
    axis: int = -2
    mode: str = "linear"


class Compress(Unary):
    condition: Value
    _: KW_ONLY
    axis: int | None = None


class ReverseSequence(Unary):
    lengths: Value
    _: KW_ONLY
    batch_axis: int = 1
    time_axis: int = 0


class NonZero(Unary): ...
