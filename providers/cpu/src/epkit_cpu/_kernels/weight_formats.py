"""Kernels for the less common formats of quantized weights."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel


class CodebookMatMul(Kernel):
    """Floats times an N by K matrix of 4-bit indices into `codebook`, stored as for MatMulBnb4."""

    a: Value
    codes: Value
    scales: Value
    _: KW_ONLY
    codebook: Sequence[float]
    K: int
    N: int
    block_size: int
    transB: bool = True


class DequantizeGroups(Kernel):
    """The weights of MatMulNBits as an N by K matrix. `groups` is its `g_idx`."""

    weights: Value
    scales: Value
    zeros: Value | None
    groups: Value
    _: KW_ONLY
    K: int
    N: int
    block_size: int
    bits: int = 4


class GatherPacked(Kernel):
    """Rows of K floats from a table of bytes. `format` is GGUF's, or the name of a float type."""

    table: Value
    indices: Value
    _: KW_ONLY
    format: str
    K: int
