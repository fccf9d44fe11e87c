"""Kernels that make a tensor from a few numbers."""

from dataclasses import KW_ONLY

from epkit.sdk import Array, Value
from epkit_cpu._kernel import Kernel, Unary


class ConstantOfShape(Kernel):
    shape: Value
    _: KW_ONLY
    value: Array | None = None


class EyeLike(Unary):
    _: KW_ONLY
    dtype: int | None = None
    k: int = 0


class OneHot(Kernel):
    indices: Value
    depth: Value
    values: Value
    _: KW_ONLY
    axis: int = -1
    version: int = 11


class Range(Kernel):
    start: Value
    limit: Value
    delta: Value

    ignores = ("stash_type",)
