"""Operators that are a formula of single elements."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from epkit.sdk import DataType, Node
from epkit_cuda._compiler.kernels import FLOATS, HALVES
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.products import Activation, ActivationKind, Product
from epkit_cuda._tracing.tensors import Tensor, expect
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import broadcast_shape, operand, scalar

_FORMULAS = {
    "Abs": "absolute({0})",
    "And": "{0} && {1}",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseNot": "~{0}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    "Ceil": "ceil({0})",
    "Div": "divide({0}, {1})",
    "Exp": "exp({0})",
    "Expm1": "expm1({0})",
    "Floor": "floor({0})",
    "Log": "log({0})",
    "Log1p": "log1p({0})",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Not": "!{0}",
    "Or": "{0} || {1}",
    "PRelu": "{0} < 0 ? {0} * {1} : {0}",
    "Reciprocal": "1 / {0}",
    "Round": "rint({0})",
    "Sign": "sign({0})",
    "Sqrt": "sqrt({0})",
    "Sub": "{0} - {1}",
    "Xor": "{0} != {1}",
}
_TESTS = {
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "IsNaN": "{0} != {0}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
}
_TRIGONOMETRY = ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")

# Each operator with the attributes that its formula takes as further operands.
_FLOAT_FORMULAS: dict[str, tuple[str, ...]] = {
    **{name: (f"{name.lower()}f({{0}})",) for name in _TRIGONOMETRY},
    **{f"A{name.lower()}": (f"a{name.lower()}f({{0}})",) for name in _TRIGONOMETRY},
    "Celu": ("{0} > 0 ? {0} : {1} * expm1f({0} / {1})", "alpha"),
    "Elu": ("{0} > 0 ? {0} : {1} * expm1f({0})", "alpha"),
    "Erf": ("erff({0})",),
    "HardSigmoid": ("minimum(maximum({1} * {0} + {2}, 0.0f), 1.0f)", "alpha", "beta"),
    "Mish": ("{0} * tanhf(softplus({0}))",),
    "Selu": ("{2} * ({0} > 0 ? {0} : {1} * expm1f({0}))", "alpha", "gamma"),
    "Shrink": ("{0} < -{2} ? {0} + {1} : {0} > {2} ? {0} - {1} : 0", "bias", "lambd"),
    "Sigmoid": ("sigmoid({0})",),
    "Softplus": ("softplus({0})",),
    "Softsign": ("{0} / (1 + fabsf({0}))",),
    "ThresholdedRelu": ("{0} > {1} ? {0} : 0", "alpha"),
}
_ACTIVATIONS = {
    ActivationKind.CLAMP: "minimum(maximum({0}, {1}), {2})",
    ActivationKind.LEAKY: "{0} < 0 ? {1} * {0} : {0}",
    ActivationKind.GELU: "gelu({0})",
    ActivationKind.GELU_TANH: "gelu_tanh({0})",
    ActivationKind.SWISH: "{0} * sigmoid({1} * {0})",
    ActivationKind.HARD_SWISH: "hard_swish({0})",
}


def add(tracer: Tracer, left: Term, right: Term) -> Term:
    """The sum, as part of a product's epilogue if it can be."""
    for product, other in ((left, right), (right, left)):
        if isinstance(product, Product) and (taken := _with_addend(tracer, product, other)):
            return taken
    return tracer.apply("{0} + {1}", left, right)


def _with_addend(tracer: Tracer, product: Product, addend: Term) -> Product | None:
    fits = broadcast_shape(product.shape, addend.shape) == product.shape
    if not (fits and product.is_open and addend.dtype is product.dtype) or addend is product:
        return None
    axis = product.order[-1]
    row = tuple(size if at == axis else 1 for at, size in enumerate(product.shape))
    if product.bias is None and (1,) * (len(row) - len(addend.shape)) + addend.shape == row:
        return replace(product, bias=tracer.dense(addend))
    if product.residual is None and addend.shape == product.shape:
        return replace(product, residual=tracer.dense(addend, product.order))
    return None


def activate(tracer: Tracer, x: Term, kind: ActivationKind, *parameters: float) -> Term:
    if isinstance(x, Product) and x.is_open:
        return replace(x, activation=Activation(kind, *parameters))
    return tracer.apply(_ACTIVATIONS[kind], x, *map(float, parameters))


def gelu(tracer: Tracer, x: Term, approximate: str) -> Term:
    kind = ActivationKind.GELU_TANH if approximate == "tanh" else ActivationKind.GELU
    return activate(tracer, x, kind)


def _old_broadcasting(node: Node) -> str | None:
    return "broadcasting by axis is not supported" if "axis" in node.attributes else None


@lowers(*_FORMULAS, refuse=_old_broadcasting)
def _formula(tracer: Tracer, node: Node, *inputs: Term) -> Term:
    return tracer.apply(_FORMULAS[node.op], *inputs)


@lowers(*_TESTS, refuse=_old_broadcasting)
def _test(tracer: Tracer, node: Node, *inputs: Term) -> Term:
    # A half that is not yet stored has more precision than it would have in memory.
    rounded = (
        tracer.rounded(x, x.dtype) if x.dtype in HALVES and not isinstance(x, Tensor) else x
        for x in inputs
    )
    return tracer.apply(_TESTS[node.op], *rounded, dtype=DataType.BOOL)


@lowers(*_FLOAT_FORMULAS, types=FLOATS)
def _float_formula(tracer: Tracer, node: Node, x: Term) -> Term:
    formula, *names = _FLOAT_FORMULAS[node.op]
    return tracer.apply(formula, x, *(float(node.attributes[name]) for name in names))


@lowers("Add", "Sum", "Mean", refuse=_old_broadcasting)
def _sum(tracer: Tracer, node: Node, *inputs: Term) -> Term:
    total = functools.reduce(functools.partial(add, tracer), inputs)
    return tracer.apply("{0} / {1}", total, len(inputs)) if node.op == "Mean" else total


@lowers("Max", "Min")
def _extreme(tracer: Tracer, node: Node, *inputs: Term) -> Term:
    formula = "maximum({0}, {1})" if node.op == "Max" else "minimum({0}, {1})"
    return functools.reduce(lambda a, b: tracer.apply(formula, a, b), inputs)


@lowers("Mod")
def _mod(tracer: Tracer, node: Node, a: Term, b: Term) -> Term:
    rounding = "truncated" if node.attributes["fmod"] else "floored"
    return tracer.apply(f"{rounding}_remainder({{0}}, {{1}})", a, b)


@lowers("BitShift")
def _shift(tracer: Tracer, node: Node, x: Term, count: Term) -> Term:
    direction = "left" if node.attributes["direction"] == "LEFT" else "right"
    return tracer.apply(f"shift_{direction}({{0}}, {{1}})", x, count)


def _inexact_power(node: Node) -> str | None:
    base, exponent = (value.dtype for value in node.reads())
    if base not in FLOATS and exponent is DataType.DOUBLE:
        return "no kernel for powers in double precision"
    return _old_broadcasting(node)


@lowers("Pow", types=(*FLOATS, DataType.INT32, DataType.INT64), refuse=_inexact_power)
def _power(tracer: Tracer, node: Node, base: Term, exponent: Term) -> Term:
    known = exponent.number if isinstance(exponent, Tensor) else None
    if known in (2, 3):
        return tracer.apply(" * ".join(["{0}"] * int(known)), base, shape=exponent.shape)
    formula = "powf({0}, {1})"
    if base.dtype not in FLOATS:
        whole = "integer_power({0}, static_cast<i64>({1}))"
        inexact = f"static_cast<i64>({formula})"
        formula = (
            f"{{1}} == rintf({{1}}) ? {whole} : {inexact}" if exponent.dtype in FLOATS else whole
        )
    return tracer.apply(formula, base, exponent)


@lowers("IsInf")
def _is_infinite(tracer: Tracer, node: Node, x: Term) -> Term:
    tests = ["false"]
    if node.attributes["detect_positive"]:
        tests.append("{0} == infinity()")
    if node.attributes["detect_negative"]:
        tests.append("{0} == -infinity()")
    return tracer.apply(" || ".join(tests), tracer.realize(x), dtype=DataType.BOOL)


@lowers("Where")
def _where(tracer: Tracer, node: Node, condition: Term, chosen: Term, otherwise: Term) -> Term:
    return tracer.apply("{0} ? {1} : {2}", condition, chosen, otherwise, dtype=chosen.dtype)


@lowers("Cast", "CastLike")
def _cast(tracer: Tracer, node: Node, x: Term, like: Term | None = None) -> Term:
    return tracer.cast(x, _output_type(node))


@lowers("BitCast")
def _bit_cast(tracer: Tracer, node: Node, x: Term) -> Term:
    dtype = _output_type(node)
    expect(dtype.numpy.itemsize == x.dtype.numpy.itemsize, f"{x.dtype} and {dtype} differ in size")
    return tracer.realize(x).as_type(dtype)


def _output_type(node: Node) -> DataType:
    (output,) = node.writes()
    assert output.dtype is not None
    return output.dtype


@lowers("Relu")
def _relu(tracer: Tracer, node: Node, x: Term) -> Term:
    return _clip(tracer, node, x, Tensor.of(0, x.dtype))


@lowers("Clip")
def _clip(
    tracer: Tracer, node: Node, x: Term, low: Term | None = None, high: Term | None = None
) -> Term:
    bounds = [_number(low, -math.inf), _number(high, math.inf)]
    if isinstance(x, Product) and None not in bounds:
        return activate(tracer, x, ActivationKind.CLAMP, *bounds)
    for formula, bound in (("maximum({0}, {1})", low), ("minimum({0}, {1})", high)):
        if bound is not None:
            x = tracer.apply(formula, x, tracer.reshape(bound, ()))
    return x


def _number(term: Term | None, default: float) -> Any:
    if term is None:
        return default
    return term.number if isinstance(term, Tensor) else None


@lowers("LeakyRelu", types=FLOATS)
def _leaky_relu(tracer: Tracer, node: Node, x: Term) -> Term:
    return activate(tracer, x, ActivationKind.LEAKY, node.attributes["alpha"])


@lowers("Swish", types=FLOATS)
def _swish(tracer: Tracer, node: Node, x: Term) -> Term:
    return activate(tracer, x, ActivationKind.SWISH, node.attributes["alpha"])


@lowers("HardSwish", types=FLOATS)
def _hard_swish(tracer: Tracer, node: Node, x: Term) -> Term:
    return activate(tracer, x, ActivationKind.HARD_SWISH)


@lowers("Gelu", types=FLOATS)
def _gelu(tracer: Tracer, node: Node, x: Term) -> Term:
    return gelu(tracer, x, node.attributes["approximate"])


def _may_train(node: Node) -> str | None:
    training = operand(node, 2)
    is_off = training is None or scalar(training) is False
    return None if is_off and node.version >= 7 else "no kernel for training"


@lowers("Dropout", refuse=_may_train)
def _dropout(tracer: Tracer, node: Node, x: Term, *_: Term | None) -> list[Term]:
    mask = node.output(1)
    return [x, tracer.full(1, (mask and mask.dtype) or DataType.BOOL, x.shape)]
