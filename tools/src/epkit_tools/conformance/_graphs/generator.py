"""From a seed to a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.chance import Chance
from epkit_tools.conformance._graphs.evaluation import Evaluation
from epkit_tools.conformance._graphs.graph import FLOAT, HALF, DType, Graph, Tensor, size_in
from epkit_tools.conformance._graphs.motifs import (
    activations,
    attention,
    convolutions,
    dense,
    layout,
    normalization,
    reshapes,
)
from epkit_tools.conformance._graphs.motifs.operands import (
    is_image,
    is_rows,
    new_image,
    new_rows,
)
from epkit_tools.conformance._graphs.quantizers import (
    DynamicQuantizer,
    StaticQuantizer,
    WeightQuantizer,
)

_MAX_ELEMENTS = 6000


class _Form(NamedTuple):
    name: str
    builder: type[Builder]
    dtype: DType
    opsets: Sequence[int]


_OPSETS = (13, 14, 17, 18, 20, 21, 23)
_FORMS = (
    *[_Form("float32", Builder, FLOAT, (12, *_OPSETS))] * 9,
    *[_Form("float16", Builder, HALF, (12, *_OPSETS))] * 5,
    *[_Form("statically quantized", StaticQuantizer, FLOAT, _OPSETS)] * 3,
    *[_Form("dynamically quantized", DynamicQuantizer, FLOAT, _OPSETS)] * 2,
    _Form("with quantized weights", WeightQuantizer, FLOAT, (13, 21, 21, 23)),
)


class _Domain(NamedTuple):
    """Motifs that can follow each other, and the tensors that they take."""

    motifs: Sequence[Callable[[Builder, Tensor], Tensor]]
    takes: Callable[[Tensor], bool]
    new_input: Callable[[Builder], Tensor]


_ROWS = _Domain(
    (
        *[attention.self_attention, attention.fed_attention] * 2,
        *[dense.layer] * 3,
        dense.gemm,
        dense.gated_layer,
        dense.transposed_product,
        dense.embedding,
        *[normalization.spelt_out] * 3,
        normalization.operator,
        *[activations.spelt_out] * 2,
        reshapes.computed_reshape,
        reshapes.transposes,
        reshapes.casts,
    ),
    is_rows,
    new_rows,
)
_IMAGES = _Domain(
    (
        *[convolutions.layer] * 3,
        convolutions.padded_layer,
        *[convolutions.wide_layer] * 2,
        *[convolutions.separable_block] * 2,
        convolutions.squeeze_and_excite,
        convolutions.pooling,
        *[layout.between_windows] * 4,
        layout.channels_last_block,
        layout.classifier,
    ),
    is_image,
    new_image,
)


class Generated(NamedTuple):
    """`evaluations` are those of each example, to the strict standard."""

    summary: str
    graph: Graph
    evaluations: Sequence[Evaluation]


def generate(seed: int) -> Generated:
    """A graph has few motifs: each one widens the bounds, which could hide faults in the others."""
    chance = Chance(seed)
    form, domain = chance.choose(*_FORMS), chance.choose(_ROWS, _ROWS, _ROWS, _IMAGES, _IMAGES)
    builder = form.builder(chance, chance.choose(*form.opsets), form.dtype)
    x, names = domain.new_input(builder), []
    for _ in range(chance.choose(1, 1, 1, 2, 2, 3)):
        motif = chance.choose(*domain.motifs)
        names.append(f"{motif.__module__.rpartition('.')[2]}.{motif.__name__}")
        x = motif(builder, x)
        if not domain.takes(x) or _elements(x) > _MAX_ELEMENTS:
            break
        if chance.happens(0.3):
            builder.output(x)
    builder.output(x)
    builder.graph.drop_unread_inputs()
    return Generated(f"{form.name}: {', '.join(names)}", builder.graph, builder.evaluations)


def _elements(x: Tensor) -> int:
    return max(math.prod(size_in(example, size) for size in x.shape) for example in (0, -1))
