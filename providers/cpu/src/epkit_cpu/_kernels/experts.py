"""The mixture of experts."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Unary, Variadic
from epkit_cpu._kernels.matmul import Reducible


class MixtureOfExperts(Unary, Reducible):
    """`layers` has the weights, bias, scales and zero points of fc1, of fc2, and perhaps of fc3.

    Attributes:
        bits: For each layer. Without them, the weights are floats.
        variable_zeros: Some zero points are not constant.
    """

    logits: Value
    route_weights: Value | None
    layers: Variadic
    _: KW_ONLY
    k: int = 1
    normalize_routing_weights: bool = False
    use_sparse_mixer: bool = False
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    bits: Sequence[int] = ()
    block_size: int = 0
    variable_zeros: bool = False
    accuracy_level: int = 0
