"""GELU, Swish, HardSwish and LeakyRelu, as exporters spell them out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from epkit_tools.conformance._fusions.recipes import Recipe, Sketch, Step, observed, recipe, step
from epkit_tools.conformance._fusions.steps import clip, operator
from epkit_tools.conformance._graphs.graph import HALF, Tensor

_SHAPE = (4, 37)
_ROOT_OF_HALF = math.sqrt(0.5)
_TANH_FACTOR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def _again(b: Sketch, x: Tensor, is_other: bool) -> Tensor:
    """A pattern's second use of its input, or another tensor in that place."""
    return b.data(x.shape, spread=2) if is_other else x


def _gated(
    b: Sketch,
    x: Tensor,
    function: Tensor,
    *,
    halved: str = "product",
    half: float = 0.5,
    one: float = 1,
    shift: str = "Add",
    other_x: bool = False,
    rank_of_one: int = 0,
) -> Tensor:
    """`0.5 * x * (1 + function)`, where the factor goes to the part that `halved` names."""
    constant = b.number(one, x, rank_of_one)
    gate = b.inner("gate", b.op(shift, constant, b.inner("function", function)))
    x = _again(b, x, other_x)
    if halved == "x":
        return b.op("Mul", b.by_number("Mul", x, half), gate)
    if halved == "gate":
        return b.op("Mul", x, b.by_number("Mul", gate, half))
    return b.by_number("Mul", b.inner("product", b.op("Mul", x, gate)), half)


def gelu_by_erf(
    b: Sketch,
    x: Tensor,
    *,
    op: str = "Div",
    constant: float = math.sqrt(2),
    constant_first: bool = False,
    function: str = "Erf",
    **gating: Any,
) -> Tensor:
    operands = (x, b.number(constant, x))
    argument = b.inner("argument", b.op(op, *(operands[::-1] if constant_first else operands)))
    return _gated(b, x, b.op(function, argument), **gating)


def gelu_by_tanh(
    b: Sketch,
    x: Tensor,
    *,
    factor: float = _TANH_FACTOR,
    cubic: float = _CUBIC,
    exponent: int | None = 3,
    factored: bool = False,
    function: str = "Tanh",
    **gating: Any,
) -> Tensor:
    if factored:
        square = b.op("Mul", b.by_number("Mul", x, cubic), x)
        argument = b.op("Mul", b.by_number("Mul", x, factor), b.by_number("Add", square, 1))
    else:
        if exponent is None:
            cube = b.op("Mul", b.op("Mul", x, x), x)
        else:
            cube = b.op("Pow", x, b.constant(exponent, x.dtype))
        term = b.by_number("Mul", b.inner("cube", cube), cubic)
        argument = b.by_number("Mul", b.op("Add", x, term), factor)
    return _gated(b, x, b.op(function, argument), **gating)


def swish(
    b: Sketch,
    x: Tensor,
    *,
    alpha: float | None = None,
    op: str = "Mul",
    gate: str = "Sigmoid",
    joined_by: str = "Mul",
    other_x: bool = False,
) -> Tensor:
    argument = x if alpha is None else b.inner("argument", b.by_number(op, x, alpha))
    return b.op(joined_by, _again(b, x, other_x), b.inner("gate", b.op(gate, argument)))


def _by_hard_sigmoid(
    b: Sketch, x: Tensor, *, alpha: float | None = 1 / 6, beta: float = 0.5, other_x: bool = False
) -> Tensor:
    gate = b.inner("gate", b.op("HardSigmoid", x, alpha=alpha, beta=beta))
    return b.op("Mul", _again(b, x, other_x), gate)


def hard_swish(
    b: Sketch,
    x: Tensor,
    *,
    shift: float = 3,
    shift_op: str = "Add",
    low: float = 0,
    high: float | None = 6,
    divisor: float = 6,
    divides_gate: bool = False,
    other_x: bool = False,
) -> Tensor:
    gate = b.inner("gate", clip(b, b.inner("shifted", b.by_number(shift_op, x, shift)), low, high))
    x = _again(b, x, other_x)
    if divides_gate:
        return b.op("Mul", x, b.by_number("Div", gate, divisor))
    return b.by_number("Div", b.inner("product", b.op("Mul", x, gate)), divisor)


def _leaky(b: Sketch, x: Tensor, *, alpha: float = 0.3, op: str = "Max") -> Tensor:
    return b.op(op, x, b.inner("scaled", b.by_number("Mul", x, alpha)))


def _spread_out(b: Sketch, activation: Step) -> Tensor:
    """On values that cover both bends and both flat ends of every function here."""

    def draw(sizes: list[int]) -> Any:
        evenly = np.linspace(-1, 1, math.prod(sizes))
        return b.values.permutation(3.5 * evenly + 4.5 * evenly**5).reshape(sizes)

    return activation(b, b.feed(_SHAPE, draw))


def _of(spell: Callable[..., Tensor], **fields: Any) -> Recipe:
    return recipe(_spread_out, step(spell, **fields))


def _gelus(name: str, gelu: Callable[..., Tensor]) -> dict[str, Recipe]:
    recipes = {
        "plain": _of(gelu),
        "commuted": _of(gelu).using(commuted=True),
        "half_on_x": _of(gelu, halved="x"),
        "half_on_gate": _of(gelu, halved="gate"),
        "other_half": _of(gelu, half=0.8),
        "other_one": _of(gelu, one=2),
        "one_minus": _of(gelu, shift="Sub"),
        "one_adds_axis": _of(gelu, rank_of_one=3),
        "other_x": _of(gelu, other_x=True),
        "float16": _of(gelu).using(dtype=HALF),
    }
    return {f"{name}_{variant}": each for variant, each in recipes.items()}


RECIPES = {
    **_gelus("gelu_erf", gelu_by_erf),
    "gelu_erf_by_mul": _of(gelu_by_erf, op="Mul", constant=_ROOT_OF_HALF),
    "gelu_erf_times_root_2": _of(gelu_by_erf, op="Mul"),
    "gelu_erf_other_divisor": _of(gelu_by_erf, constant=4),
    "gelu_erf_rounded_divisor": _of(gelu_by_erf, constant=1.41),
    "gelu_erf_div_swapped": _of(gelu_by_erf, constant_first=True),
    "gelu_erf_with_tanh": _of(gelu_by_erf, function="Tanh"),
    **observed("gelu_erf", _of(gelu_by_erf), "function", "argument", "gate", "product"),
    **_gelus("gelu_tanh", gelu_by_tanh),
    "gelu_tanh_cube_by_mul": _of(gelu_by_tanh, exponent=None),
    "gelu_tanh_factored": _of(gelu_by_tanh, factored=True),
    "gelu_tanh_other_factor": _of(gelu_by_tanh, factor=0.2),
    "gelu_tanh_other_cubic": _of(gelu_by_tanh, cubic=-_CUBIC),
    "gelu_tanh_square_for_cube": _of(gelu_by_tanh, exponent=2),
    "gelu_tanh_with_erf": _of(gelu_by_tanh, function="Erf"),
    **observed("gelu_tanh", _of(gelu_by_tanh), "function", "cube"),
    "gelu_operator_default": _of(operator, op="Gelu").using(opset=20),
    "gelu_operator_none": _of(operator, op="Gelu", approximate="none").using(opset=20),
    "gelu_operator_tanh": _of(operator, op="Gelu", approximate="tanh").using(opset=20),
    "swish_plain": _of(swish),
    "swish_commuted": _of(swish, alpha=1.702).using(commuted=True),
    "swish_quick_gelu": _of(swish, alpha=1.702),
    "swish_small_alpha": _of(swish, alpha=0.2),
    "swish_negative_alpha": _of(swish, alpha=-1),
    "swish_by_div": _of(swish, alpha=4, op="Div"),
    "swish_shifted": _of(swish, alpha=3, op="Add"),
    "swish_with_tanh": _of(swish, gate="Tanh"),
    "swish_added": _of(swish, joined_by="Add"),
    "swish_other_x": _of(swish, other_x=True),
    "swish_float16": _of(swish).using(dtype=HALF),
    **observed("swish", _of(swish, alpha=1.702), "gate", "argument"),
    "hard_swish_by_hard_sigmoid": _of(_by_hard_sigmoid),
    "hard_swish_default_alpha": _of(_by_hard_sigmoid, alpha=None),
    "hard_swish_other_alpha": _of(_by_hard_sigmoid, alpha=0.05),
    "hard_swish_other_beta": _of(_by_hard_sigmoid, beta=0.9),
    "hard_swish_gate_of_other_x": _of(_by_hard_sigmoid, other_x=True),
    **observed("hard_swish_hard_sigmoid", _of(_by_hard_sigmoid), "gate"),
    "hard_swish_by_clip": _of(hard_swish),
    "hard_swish_commuted": _of(hard_swish).using(commuted=True),
    "hard_swish_divides_gate": _of(hard_swish, divides_gate=True),
    "hard_swish_other_shift": _of(hard_swish, shift=1),
    "hard_swish_shift_subtracted": _of(hard_swish, shift_op="Sub"),
    "hard_swish_other_low": _of(hard_swish, low=-2),
    "hard_swish_other_high": _of(hard_swish, high=3),
    "hard_swish_no_high": _of(hard_swish, high=None),
    "hard_swish_other_divisor": _of(hard_swish, divisor=3),
    "hard_swish_other_x": _of(hard_swish, other_x=True),
    **observed("hard_swish", _of(hard_swish), "gate", "shifted", "product"),
    "leaky_relu_by_max": _of(_leaky),
    "leaky_relu_alpha_above_one": _of(_leaky, alpha=2),
    "leaky_relu_by_min": _of(_leaky, op="Min"),
    **observed("leaky_relu", _of(_leaky), "scaled"),
}
