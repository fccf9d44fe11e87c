"""Fourier transforms, windows, filter banks and alignment."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel, Unary


class DFT(Unary):
    length: Value | None = None
    axis: Value | None = None
    _: KW_ONLY
    inverse: bool = False
    onesided: bool = False

    ignores = ("axis",)


class STFT(Unary):
    frame_step: Value
    window: Value | None = None
    frame_length: Value | None = None
    _: KW_ONLY
    onesided: bool = True


class CosineWindow(Kernel):
    """A sum of cosines whose coefficients are `terms`, as doubles."""

    size: Value
    _: KW_ONLY
    terms: Sequence[float]
    periodic: bool = True


class MelFilters(Kernel):
    """MelWeightMatrix, as doubles."""

    bins: Value
    dft_length: Value
    sample_rate: Value
    lower_edge: Value
    upper_edge: Value


class DynamicTimeWarping(Unary): ...
