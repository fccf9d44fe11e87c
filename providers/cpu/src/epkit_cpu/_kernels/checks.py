"""Kernels that pass their input on, or fail with an error that calls it by its `label`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit_cpu._kernel import Unary


class Check(Unary):
    _: KW_ONLY
    label: str


class CheckShape(Check):
    """A size of -1 stands for any. With `any_leading`, the sizes are those of the last axes."""

    _: KW_ONLY
    sizes: Sequence[int]
    any_leading: bool = False


class CheckNotNegative(Check):
    """For a few integers."""
