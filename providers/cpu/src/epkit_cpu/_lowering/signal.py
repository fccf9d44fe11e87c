"""Fourier transforms, windows and filter banks."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required, result_type
from epkit_cpu._registry import direct, lowers

_COSINE_TERMS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


@lowers(*_COSINE_TERMS)
def _window(builder: Builder, node: Node) -> None:
    terms = _COSINE_TERMS[node.op]
    if "alpha" in node.attributes:
        terms = (node.attributes["alpha"], -node.attributes["beta"])
    periodic = node.attributes["periodic"]
    cosines = kernels.CosineWindow(required(node, 0), terms=terms, periodic=periodic)
    window = builder.op(cosines, dtype=DataType.DOUBLE)
    builder.cast(window, result_type(node), into=node.output())


@lowers("MelWeightMatrix")
def _mel_weight_matrix(builder: Builder, node: Node) -> None:
    filters = builder.op(kernels.MelFilters.from_inputs(node.inputs), dtype=DataType.DOUBLE)
    builder.cast(filters, result_type(node), into=node.output())


direct("DFT", "STFT")
