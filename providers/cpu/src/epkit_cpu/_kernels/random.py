"""Kernels that draw random numbers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import DataType, Value
from epkit_cpu._kernel import Kernel, Unary


class RandomTensor(Kernel):
    """The result has the shape of `like`, and by default its type. Without it, `shape` counts."""

    like: Value | None = None
    _: KW_ONLY
    shape: Sequence[int] = ()
    dtype: int | None = None
    seed: float | None = None


class NormalTensor(RandomTensor):
    _: KW_ONLY
    mean: float = 0.0
    scale: float = 1.0


class UniformTensor(RandomTensor):
    _: KW_ONLY
    low: float = 0.0
    high: float = 1.0


class RandomNormal(NormalTensor): ...


class RandomNormalLike(NormalTensor): ...


class RandomUniform(UniformTensor): ...


class RandomUniformLike(UniformTensor): ...


class Multinomial(Unary):
    _: KW_ONLY
    dtype: int = int(DataType.INT32)
    sample_size: int = 1
    seed: float | None = None
