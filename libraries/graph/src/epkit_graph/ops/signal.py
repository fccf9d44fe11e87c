"""Fourier transforms, window functions and filter banks."""

from __future__ import annotations

from epkit_graph.ir.graph import Node
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    Size,
    dims_of,
)
from epkit_graph.ops.rule import Rule, Rules


def _spectrogram_shape(node: Node, inputs: Inputs) -> Dims | None:
    signal = dims_of(inputs)
    return (signal[0] if signal else Size(), Size(), Size(), 2)


RULES: Rules = {
    "BlackmanWindow": Rule(shaping_inputs=(0,)),
    "DFT": Rule(shaping_inputs=(1, 2)),
    "HammingWindow": Rule(shaping_inputs=(0,)),
    "HannWindow": Rule(shaping_inputs=(0,)),
    "MelWeightMatrix": Rule(shaping_inputs=(0, 1)),
    "STFT": Rule(fallback_shape=_spectrogram_shape, shaping_inputs=(1, 3)),
}
