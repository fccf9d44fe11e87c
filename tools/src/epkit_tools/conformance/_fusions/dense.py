"""MatMul and Gemm, with what is folded into them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from epkit_tools.conformance._fusions.activations import gelu_by_erf, gelu_by_tanh, swish
from epkit_tools.conformance._fusions.recipes import SIDE, Sketch, Step, observed, recipe, step
from epkit_tools.conformance._fusions.steps import (
    ACTIVATIONS,
    batch_norm,
    bias,
    clip,
    divisor,
    doubled,
    operator,
    relu,
    residual,
    scale,
)
from epkit_tools.conformance._graphs.graph import HALF, Shape, Tensor

_MATRIX = (SIDE, SIDE)
_BATCH = (2, SIDE, SIDE)
_SPREAD = 1.2  # Then a few results in a hundred are beyond the 6 of a Relu6.


def _matmul(
    b: Sketch,
    *after: Step,
    shapes: tuple[Shape, Shape] = (_BATCH, _MATRIX),
    before: Sequence[Step] = (),
    fed: bool = False,
    on_weights: Sequence[Step] = (),
    weights_first: bool = False,
) -> Tensor:
    x = b.then(b.data(shapes[0]), *before)
    operands = (x, b.then(b.weights(shapes[1], _SPREAD, fed=fed), *on_weights))
    product = b.op("MatMul", *(operands[::-1] if weights_first else operands))
    return b.then(b.inner("product", product), *after)


def _gemm(b: Sketch, *after: Step, addend: Shape | None = (SIDE,), **attributes: Any) -> Tensor:
    x, weights = b.data(_MATRIX), b.weights(_MATRIX, _SPREAD)
    c = None if addend is None else b.weights(addend, spread=2, mean=1)
    return b.then(b.inner("product", b.op("Gemm", x, weights, c, **attributes)), *after)


def _gated_layer(b: Sketch) -> Tensor:
    x = b.data(_BATCH)
    gate, up = (b.op("MatMul", x, b.weights(_MATRIX, 0.5)) for _ in range(2))
    return b.op("Mul", swish(b, gate), b.inner("up", up))


def _with_shared_weights(b: Sketch) -> Tensor:
    """Folding a scale into the weights of one product must not reach the other."""
    weights = b.weights(_MATRIX)
    first, second = (scale(b, b.op("MatMul", b.data(_BATCH), weights)) for _ in range(2))
    b.output(first)
    return second


def _added_to_its_input(b: Sketch) -> Tensor:
    x = b.data(_BATCH, spread=2)
    return b.op("Add", b.op("MatMul", x, b.weights(_MATRIX, 0.3)), x)


def _transpose(*order: int) -> Step:
    return step(operator, op="Transpose", perm=list(order))


_LAYER = recipe(_matmul, bias, relu)

RECIPES = {
    "bias": recipe(_matmul, bias),
    "bias_commuted": recipe(_matmul, bias).using(commuted=True),
    "bias_of_matrix_product": recipe(_matmul, bias, shapes=(_MATRIX, _MATRIX)),
    "bias_scalar": recipe(_matmul, step(bias, shape=())),
    "bias_along_rows": recipe(_matmul, step(bias, shape=(SIDE, 1))),
    "bias_along_batch": recipe(_matmul, step(bias, shape=(2, 1, 1))),
    "bias_matrix": recipe(_matmul, step(bias, shape=_MATRIX)),
    "bias_adds_axis": recipe(_matmul, step(bias, shape=(1, 1, 1, SIDE))),
    "bias_stretches_result": recipe(_matmul, bias, shapes=(_BATCH, (SIDE, 1))),
    "bias_fed": recipe(_matmul, step(bias, fed=True)),
    "bias_subtracted": recipe(_matmul, step(bias, op="Sub")),
    "bias_sub_swapped": recipe(_matmul, step(bias, op="Sub", first=True)),
    "bias_twice": recipe(_matmul, bias, bias),
    "bias_then_scale": recipe(_matmul, bias, scale),
    "bias_after_relu": recipe(_matmul, relu, bias),
    "scale_then_bias": recipe(_matmul, scale, bias),
    "scale_along_rows": recipe(_matmul, step(scale, shape=(SIDE, 1))),
    "scale_negative_after_relu": recipe(_matmul, relu, step(scale, mean=-2)),
    "scale_on_input": recipe(_matmul, bias, before=[step(scale, shape=())]),
    "divisor": recipe(_matmul, divisor),
    "divisor_swapped": recipe(_matmul, step(clip, low=1), step(divisor, first=True)),
    **{name: recipe(_matmul, bias, activation) for name, activation in ACTIVATIONS.items()},
    "gelu": recipe(_matmul, bias, step(operator, op="Gelu")).using(opset=20),
    "gelu_approximate": recipe(_matmul, bias, step(operator, op="Gelu", approximate="tanh")).using(
        opset=20
    ),
    "gelu_by_erf": recipe(_matmul, bias, gelu_by_erf),
    "gelu_by_tanh": recipe(_matmul, bias, gelu_by_tanh),
    "swish": recipe(_matmul, bias, step(swish, alpha=0.3)),
    "two_activations": recipe(_matmul, bias, relu, ACTIVATIONS["tanh"]),
    "residual": recipe(_matmul, bias, residual),
    "residual_then_relu": recipe(_matmul, bias, residual, relu),
    "residual_after_relu": recipe(_matmul, bias, relu, residual),
    "residual_broadcast": recipe(_matmul, step(residual, shape=(2, 1, SIDE))),
    "residual_is_the_input": recipe(_added_to_its_input),
    "residual_is_the_product": recipe(_matmul, doubled),
    "result_and_its_copy": recipe(_matmul, bias, step(operator, op="Identity")).using(
        observed=("biased", "is_output")
    ),
    "gated": recipe(_gated_layer),
    "weights_shared": recipe(_with_shared_weights),
    "weights_fed": recipe(_matmul, bias, relu, fed=True),
    "weights_first": recipe(_matmul, bias, weights_first=True),
    "weights_batched": recipe(_matmul, bias, shapes=(_BATCH, _BATCH)),
    "weights_vector": recipe(_matmul, bias, shapes=(_BATCH, (SIDE,))),
    "weights_transposed": recipe(_matmul, bias, fed=True, on_weights=[_transpose(1, 0)]),
    "input_transposed": recipe(_matmul, bias, before=[_transpose(0, 2, 1)]),
    "input_transposed_across_batch": recipe(_matmul, bias, before=[_transpose(1, 0, 2)]),
    "result_transposed_before_bias": recipe(_matmul, _transpose(0, 2, 1), bias),
    "odd_sizes": recipe(_matmul, step(bias, shape=(35,)), relu, shapes=((19, 7), (7, 35))),
    "two_lengths": recipe(_matmul, bias, relu, shapes=((2, (SIDE, 1), SIDE), _MATRIX)),
    "float16": _LAYER.using(dtype=HALF),
    **observed("", _LAYER, "product", "biased"),
    "gemm_relu": recipe(_gemm, relu),
    "gemm_alpha_beta": recipe(_gemm, relu, alpha=0.4, beta=-2.0),
    "gemm_beta_zero": recipe(_gemm, relu, beta=0.0),
    "gemm_transposed_input": recipe(_gemm, relu, transA=1),
    "gemm_transposed_weights": recipe(_gemm, relu, transB=1),
    "gemm_addend_along_rows": recipe(_gemm, relu, addend=(SIDE, 1)),
    "gemm_addend_matrix": recipe(_gemm, relu, addend=_MATRIX),
    "gemm_second_bias": recipe(_gemm, bias, beta=3.0),
    "gemm_unused_beta_then_bias": recipe(_gemm, bias, addend=None, alpha=0.4, beta=3.0),
    "gemm_transposed_weights_then_scale": recipe(_gemm, scale, transB=1),
    "gemm_batch_norm": recipe(_gemm, batch_norm, alpha=0.4),
    **observed("gemm", recipe(_gemm, relu), "product"),
}
