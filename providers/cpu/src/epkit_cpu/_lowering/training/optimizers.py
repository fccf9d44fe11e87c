"""The optimisers of the training domain, as elementwise steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._kernel import Binary
from epkit_cpu._lowering.elementwise import activate
from epkit_cpu._registry import lowers

_DOMAIN = "ai.onnx.preview.training"


@dataclass(frozen=True, slots=True)
class _Term:
    """A tensor of doubles. Python's arithmetic operators on it add steps to the builder."""

    builder: Builder
    value: Value

    def apply(self, kind: type[Binary], other: _Term | float) -> _Term:
        return _Term(self.builder, self.builder.op(kind(self.value, self.like(other).value)))

    def like(self, other: _Term | float) -> _Term:
        if isinstance(other, _Term):
            return other
        return _Term(self.builder, constant(other, DataType.DOUBLE))

    def root(self) -> _Term:
        return _Term(self.builder, activate(self.builder, self.value, "Sqrt"))

    def after_first(self, then: _Term | float) -> _Term:
        """For an update count: `then` if it is positive, else one."""
        zero, one = self.like(0).value, self.like(1).value
        later = self.builder.op(kernels.Greater(self.value, zero), dtype=DataType.BOOL)
        choice = kernels.Where(later, self.like(then).value, one)
        return _Term(self.builder, self.builder.op(choice, dtype=DataType.DOUBLE))

    def __add__(self, other: _Term | float) -> _Term:
        return self.apply(kernels.Add, other)

    def __sub__(self, other: _Term | float) -> _Term:
        return self.apply(kernels.Sub, other)

    def __mul__(self, other: _Term | float) -> _Term:
        return self.apply(kernels.Mul, other)

    def __truediv__(self, other: _Term | float) -> _Term:
        return self.apply(kernels.Div, other)


_Settings = Mapping[str, Any]


def _momentum(
    settings: _Settings, rate: _Term, count: _Term, x: _Term, gradient: _Term, velocity: _Term
) -> tuple[_Term, ...]:
    velocity = velocity * settings["alpha"] + gradient * count.after_first(settings["beta"])
    step = velocity if settings["mode"] == "standard" else gradient + velocity * settings["alpha"]
    return x - rate * step, velocity


def _adagrad(
    settings: _Settings, rate: _Term, count: _Term, x: _Term, gradient: _Term, squares: _Term
) -> tuple[_Term, ...]:
    rate = rate / (count * settings["decay_factor"] + 1)
    squares = squares + gradient * gradient
    return x - rate * gradient / (squares.root() + settings["epsilon"]), squares


def _adam(
    settings: _Settings, rate: _Term, count: _Term, x: _Term, gradient: _Term, *moments: _Term
) -> tuple[_Term, ...]:
    alpha, beta = settings["alpha"], settings["beta"]
    mean = moments[0] * alpha + gradient * (1 - alpha)
    square = moments[1] * beta + gradient * gradient * (1 - beta)
    mean_bias, square_bias = (
        x.like(1) - x.like(d).apply(kernels.Pow, count) for d in (alpha, beta)
    )
    rate = rate * count.after_first(square_bias.root() / mean_bias)
    x = x - rate * mean / (square.root() + settings["epsilon"])
    return x * (1 - settings["norm_coefficient_post"]), mean, square


# Each rule, and how many tensors it updates per parameter.
_RULES: dict[str, tuple[Callable[..., tuple[_Term, ...]], int]] = {
    "Momentum": (_momentum, 2),
    "Adagrad": (_adagrad, 2),
    "Adam": (_adam, 3),
}


@lowers(*(f"{_DOMAIN}.{name}" for name in _RULES))
def _optimiser(builder: Builder, node: Node) -> None:
    rule, updated = _RULES[node.op_type]
    parameters = len(node.outputs) // updated
    if (len(node.inputs), len(node.outputs)) != (
        2 + parameters * (updated + 1),
        parameters * updated,
    ):
        raise InvalidModel("the inputs and outputs do not pair up", node=node.name)
    if node.attributes.get("mode", "standard") not in ("standard", "nesterov"):
        raise InvalidModel("the mode is neither 'standard' nor 'nesterov'", node=node.name)
    inputs = [required(node, index) for index in range(len(node.inputs))]
    inputs[:2] = (builder.reshape(scalar, []) for scalar in inputs[:2])
    rate, count, *tensors = (_Term(builder, builder.cast(v, DataType.DOUBLE)) for v in inputs)
    for index in range(parameters):
        x, gradient, *state = tensors[index::parameters]
        gradient = gradient + x * node.attributes["norm_coefficient"]
        results = rule(node.attributes, rate, count, x, gradient, *state)
        originals = inputs[2 + index :: parameters]
        del originals[1]  # The gradient has no new value.
        for result, old, new in zip(
            results, originals, node.outputs[index::parameters], strict=True
        ):
            if new is not None:
                # Whatever was broadcast on the way, a tensor must keep its shape.
                shape = builder.op(kernels.Shape(old), dtype=DataType.INT64)
                fitted = builder.op(kernels.Reshape(result.value, shape, allowzero=True))
                builder.cast(fitted, new.dtype or old.dtype or DataType.FLOAT, into=new)
