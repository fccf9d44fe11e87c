"""The suite `fusion`: named graphs of what providers fuse, each with one field changed.

A module for each family has a function that spells its pattern out, and a table of `recipes` that
vary the function's arguments. They are judged like the generated graphs, by `_graphs`.

The data make each field count. Axes have equal sizes, so that a wrong one gives the right shape,
and a changed constant is far enough from the usual one to show at reduced precision too.
"""

from __future__ import annotations

import functools

from epkit_tools.conformance._fusions import (
    activations,
    attention,
    convolutions,
    dense,
    normalization,
    quantized,
)
from epkit_tools.conformance._graphs.case import GraphCase

PREFIX = "fusion_"
TYPICAL = (
    "fusion_attention_mask",
    "fusion_norm_layer_plain",
    "fusion_activation_gelu_erf_plain",
    "fusion_dense_relu",
    "fusion_conv_batch_norm_relu",
    "fusion_qdq_conv",
    "fusion_qdq_power_of_two_conv",
)
"""The cases on which the contract's rules may be tried, so that they reach fused kernels too."""

_FAMILIES = {
    "attention": attention.RECIPES,
    "norm": normalization.RECIPES,
    "activation": activations.RECIPES,
    "dense": dense.RECIPES,
    "conv": convolutions.RECIPES,
    "qdq": quantized.RECIPES,
}


@functools.cache
def fusion_cases() -> tuple[GraphCase, ...]:
    return tuple(
        GraphCase.of(f"{PREFIX}{family}_{name}", "fusion", functools.partial(recipe.generate, name))
        for family, recipes in _FAMILIES.items()
        for name, recipe in recipes.items()
    )
