"""com.microsoft's fusions of standard operators: GELUs, norms and products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, present, require
from epkit_toolkit._decompositions.families.normalization import standardize
from epkit_toolkit._decompositions.rules import Results, rewrites


@rewrites("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    require(not bias or g.node.op_type != "Gelu")
    approximate = "tanh" if g.node.op_type == "FastGelu" else "none"
    return (x + bias if bias else x).op("Gelu", approximate=approximate)


@rewrites("com.microsoft.QuickGelu", widens=False)
def _quick_gelu(g: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return x.op("Swish", alpha=alpha)


@rewrites("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
) -> Results:
    total = (x + bias if bias else x) + skip
    _, mean, deviation = standardize(total, [-1], epsilon)
    return total.op("LayerNormalization", gamma, beta, epsilon=epsilon), mean, 1 / deviation, total


@rewrites("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float,
) -> Results:
    total = (x + bias if bias else x) + skip
    _, _, deviation = standardize(total, [-1], epsilon, centered=False)
    return total.op("RMSNormalization", gamma, epsilon=epsilon), None, 1 / deviation, total


@rewrites("com.microsoft.EmbedLayerNormalization", widens=False)
def _embed_layer_norm(
    g: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float,
    mask_index_type: int = 0,  # It only says whether the second output is used.
) -> Results:
    require(ids.rank == 2)
    places = position_ids or g.positions(ids.size(1))
    total = words.take(ids).widened() + positions.take(places).widened()
    if segment_ids:
        total = total + present(segments).take(segment_ids).widened()
    y = total.op("LayerNormalization", gamma.widened(), beta.widened(), epsilon=epsilon)
    return y, (mask or ids * 0).cast(DataType.INT32).reduce("Sum", 1, keep=False), total


@rewrites("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float,
    trans_a: int,
    trans_b: int,
    trans_batch_a: int,
    trans_batch_b: int,
) -> Tensor:
    def arranged(x: Tensor, batch_first: int, transposed: int) -> Tensor:
        require(not batch_first or x.rank > 2)
        x = x.move_axis(0, -2) if batch_first else x
        return x.move_axis(-1, -2) if transposed and x.rank > 1 else x

    y = arranged(a, trans_batch_a, trans_a) @ arranged(b, trans_batch_b, trans_b)
    return y if alpha == 1 else y * alpha


# The activations that a product can name, each with its parameters in their order.
_PARAMETERS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@rewrites("com.microsoft.FusedGemm")
def _fused_gemm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    trans_a: int,
    trans_b: int,
    activation: str,
    **parameters: float,
) -> Tensor:
    require(not activation or activation in _PARAMETERS)
    given = {
        name: parameters.pop(f"activation_{name}", None) for name in _PARAMETERS.get(activation, ())
    }
    require(not parameters)
    y = a.op("Gemm", b, c, alpha=alpha, beta=beta, transA=trans_a, transB=trans_b)
    return y.op(activation, **given) if activation else y


@rewrites("com.microsoft.FusedConv")
def _fused_convolution(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str,
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = x.op("Conv", w, bias, **window)
    y = y + residual if residual else y
    if activation == "Clip" and len(activation_params) == 2:
        return y.op("Clip", *activation_params)
    names = _PARAMETERS.get(activation, ())
    require((not activation or activation in _PARAMETERS) and len(activation_params) == len(names))
    return y.op(activation, **dict(zip(names, activation_params, strict=True))) if activation else y
