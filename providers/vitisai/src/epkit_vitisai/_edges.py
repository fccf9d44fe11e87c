"""Converting between a partition's tensors and a DPU's: signed codes, with channels last."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from epkit.sdk import Array


@dataclass(frozen=True, kw_only=True)
class Edge:
    """Ties an input or an output of a partition to an op of its xmodel.

    Attributes:
        position: Among the partition's inputs, or its outputs.
        label: Part of the op's name. AMD's compiler extends names, so only a part is known.
        shape: The op's, for a batch of one.
        dtype: The partition's: `int8`, `uint8`, or `float32` for numbers that codes hold exactly.
    """

    position: int
    label: str
    shape: tuple[int, ...]
    dtype: str
    fix_point: int

    def to_codes(self, array: Array) -> Array:
        if self.dtype == "float32":
            array = np.ldexp(array, self.fix_point).astype(np.int8)
        elif self.dtype == "uint8":
            array = (array ^ 128).view(np.int8)
        return array.transpose(0, 2, 3, 1) if array.ndim == 4 else array

    def from_codes(self, codes: Array) -> Array:
        codes = (codes.transpose(0, 3, 1, 2) if codes.ndim == 4 else codes).copy()
        if self.dtype == "float32":
            codes = np.ldexp(codes.astype(np.float32), -self.fix_point)
        elif self.dtype == "uint8":
            codes = codes.view(np.uint8) ^ 128
        return codes
