"""Layer and RMS normalisation, spelt out and as operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from epkit.sdk import Array
from epkit_tools.conformance._fusions.recipes import (
    SIDE,
    Recipe,
    Sketch,
    Step,
    observed,
    recipe,
    step,
)
from epkit_tools.conformance._fusions.steps import bias, residual, scale
from epkit_tools.conformance._graphs.graph import FLOAT, HALF, Shape, Tensor

_SHAPE = (2, SIDE, SIDE)
_USUAL_EPSILON = 1e-5
_EPSILONS = {"1e-12": 1e-12, "1e-6": 1e-6, "1e-3": 1e-3, "4": 4.0}


def _rows(b: Sketch, shape: Shape, epsilon: float, size: float, offset: float) -> Tensor:
    """Rows whose mean is not zero. In the last half, the variance is about the epsilon."""

    def draw(sizes: list[int]) -> Array:
        rows = b.values.normal(offset, 1, sizes)
        half = sizes[0] // 2
        rows[:half] *= size
        rows[half:] *= math.sqrt(epsilon) if offset < 10 else size
        return rows

    return b.feed(shape, draw)


def _squared(b: Sketch, x: Tensor, exponent: int | None) -> Tensor:
    if exponent is None:
        return b.op("Mul", x, x)
    return b.op("Pow", x, b.constant(exponent, x.dtype))


def _divided(b: Sketch, x: Tensor, root: Tensor, how: str) -> Tensor:
    match how:
        case "Reciprocal":
            return b.op("Mul", x, b.op("Reciprocal", root))
        case "one over" | "two over":
            return b.op("Mul", x, b.op("Div", b.number(1 + (how == "two over"), root), root))
        case "swapped":
            return b.op("Div", root, x)
    return b.op(how, x, root)


def _norm(
    b: Sketch,
    *,
    centered: bool = True,
    shape: Shape = _SHAPE,
    size: float = 1,
    offset: float = 0.8,
    before: Sequence[Step] = (),
    widened: bool = False,
    axes: Sequence[int] = (-1,),
    mean_axes: Sequence[int] | None = None,
    keepdims: int = 1,
    mean_first: bool = False,
    numerator: str = "deviation",
    exponent: int | None = 2,
    reduction: str = "ReduceMean",
    epsilon: float = _USUAL_EPSILON,
    epsilon_after_root: bool = False,
    division: str = "Div",
    after: Sequence[Step] = (scale, bias),
) -> Tensor:
    x = b.then(_rows(b, shape, epsilon, size, offset), *before)
    x = deviation = dividend = b.cast(x, FLOAT) if widened else x
    if centered:
        mean = b.inner("mean", b.on_axes("ReduceMean", x, mean_axes or axes, keepdims=keepdims))
        deviation = b.inner("deviation", b.op("Sub", *((mean, x) if mean_first else (x, mean))))
        if numerator != "x":
            dividend = b.op("Sub", x, mean) if numerator == "own deviation" else deviation
    squares = b.inner("squares", _squared(b, deviation, exponent))
    variance = b.inner("variance", b.on_axes(reduction, squares, axes, keepdims=keepdims))
    if epsilon_after_root:
        root = b.by_number("Add", b.op("Sqrt", variance), epsilon)
    else:
        root = b.inner("root", b.op("Sqrt", b.by_number("Add", variance, epsilon)))
    normalized = b.inner("normalized", _divided(b, dividend, root, division))
    return b.then(b.cast(normalized, b.dtype) if widened else normalized, *after)


def _operator(
    b: Sketch,
    op: str,
    *,
    before: Sequence[Step] = (),
    axis: int | None = None,
    epsilon: float | None = None,
    has_bias: bool = False,
    after: Sequence[Step] = (),
) -> Tensor:
    x = b.then(_rows(b, _SHAPE, epsilon or _USUAL_EPSILON, size=1, offset=0.8), *before)
    shape = _SHAPE[axis or -1 :]
    parameters = (b.weights(shape, mean=1), b.weights(shape) if has_bias else None)
    return b.then(b.op(op, x, *parameters, axis=axis, epsilon=epsilon), *after)


def _one_plus_scale(b: Sketch, x: Tensor) -> Tensor:
    return b.op("Mul", x, b.by_number("Add", b.weights((SIDE,)), 1))


def _of_both_kinds(name: str, **usual: Any) -> dict[str, Recipe]:
    def norm(**fields: Any) -> Recipe:
        return recipe(_norm, **{**usual, **fields})

    recipes = {
        "plain": norm(),
        "commuted": norm().using(commuted=True),
        "axes_as_input": norm().using(opset=18),
        **{f"epsilon_{text}": norm(epsilon=value) for text, value in _EPSILONS.items()},
        "epsilon_after_root": norm(epsilon=4, epsilon_after_root=True),
        "axis_2": norm(axes=[2]),
        "two_axes": norm(axes=[-2, -1], after=[step(scale, shape=(SIDE, SIDE))]),
        "middle_axis": norm(axes=[1]),
        "without_keepdims": norm(shape=(SIDE, SIDE), keepdims=0, epsilon=0.25),
        "alone": norm(after=[]),
        "scale": norm(after=[scale]),
        "bias": norm(after=[bias]),
        "scale_fed": norm(after=[step(scale, fed=True), step(bias, fed=True)]),
        "scale_along_other_axis": norm(after=[step(scale, shape=(SIDE, 1))]),
        "square_by_mul": norm(exponent=None),
        "fourth_power": norm(exponent=4, size=3),
        "sum_for_mean": norm(reduction="ReduceSum"),
        "by_reciprocal": norm(division="Reciprocal"),
        "by_one_over": norm(division="one over"),
        "by_two_over": norm(division="two over"),
        "times_root": norm(division="Mul", size=2),
        "after_residual": norm(before=[residual]),
        "long_rows": norm(shape=(2, 3, 131), after=[step(scale, shape=(131,))]),
        "two_lengths": norm(shape=(2, (SIDE, 3), SIDE)),
        "float16": norm(epsilon=0.25).using(dtype=HALF),
        "float16_with_large_squares": norm(size=300, widened=True).using(dtype=HALF),
    }
    return {f"{name}_{variant}": each for variant, each in recipes.items()}


def _layer_operator(**fields: Any) -> Recipe:
    return recipe(_operator, "LayerNormalization", **fields)


def _rms_operator(**fields: Any) -> Recipe:
    return recipe(_operator, "RMSNormalization", **fields).using(opset=23)


_RMS = {"centered": False, "after": [scale]}

RECIPES = {
    **_of_both_kinds("layer"),
    "layer_large_mean": recipe(_norm, offset=3000),
    "layer_mean_subtracted_twice": recipe(_norm, numerator="own deviation"),
    "layer_numerator_not_centered": recipe(_norm, numerator="x"),
    "layer_sub_swapped": recipe(_norm, mean_first=True),
    "layer_mean_over_other_axis": recipe(_norm, mean_axes=[1]),
    "layer_scalar_scale": recipe(_norm, after=[step(scale, shape=()), step(bias, shape=())]),
    "layer_bias_before_scale": recipe(_norm, after=[bias, scale]),
    "layer_bias_subtracted": recipe(_norm, after=[scale, step(bias, op="Sub")]),
    "layer_bias_along_other_axis": recipe(_norm, after=[scale, step(bias, shape=(SIDE, 1))]),
    "layer_bias_adds_axis": recipe(_norm, after=[scale, step(bias, shape=(1, 1, 1, SIDE))]),
    **observed("layer", recipe(_norm), "deviation", "mean", "variance", "root", "normalized"),
    **observed("layer_affine", recipe(_norm), "scaled"),
    **_of_both_kinds("rms", **_RMS),
    "rms_scale_and_bias": recipe(_norm, centered=False),
    "rms_one_plus_scale": recipe(_norm, centered=False, after=[_one_plus_scale]),
    "rms_div_swapped": recipe(_norm, **_RMS, offset=6, division="swapped"),
    **observed("rms", recipe(_norm, **_RMS), "normalized", "squares"),
    "operator_layer_plain": _layer_operator(has_bias=True),
    **{f"operator_layer_epsilon_{t}": _layer_operator(epsilon=e) for t, e in _EPSILONS.items()},
    "operator_layer_two_axes": _layer_operator(axis=1, has_bias=True),
    "operator_layer_then_affine": _layer_operator(has_bias=True, after=[scale, bias]),
    "operator_layer_after_residual": _layer_operator(before=[bias, residual], epsilon=4.0),
    **observed("operator_layer", _layer_operator(before=[residual]), "sum"),
    "operator_rms_plain": _rms_operator(),
    **{f"operator_rms_epsilon_{t}": _rms_operator(epsilon=e) for t, e in _EPSILONS.items()},
    "operator_rms_two_axes": _rms_operator(axis=1),
    **observed("operator_rms", _rms_operator(before=[residual]), "sum"),
}
