"""What the families of cases are written with."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from epkit_tools.conformance._graphs.generator import Generated
from epkit_tools.conformance._graphs.graph import FLOAT, DType, Shape, Tensor
from epkit_tools.conformance._graphs.plain_builder import COMMUTATIVE, PlainBuilder

SIDE = 8
"""The size of the axes that a provider might confuse."""

Step: TypeAlias = Callable[["Sketch", Tensor], Tensor]
"""Adds some nodes after a tensor, and gives their result."""

_Use: TypeAlias = Literal["is_output", "has_reader", "has_earlier_reader"]


@dataclass(frozen=True)
class Recipe:
    """One case: `spell` adds the pattern's nodes, and gives its result.

    Attributes:
        commuted: The operands of every Add, Mul, Max and Min are the other way round.
        observed: The label of an inner value that is used outside the pattern too, and how.
    """

    spell: Callable[[Sketch], Tensor]
    opset: int = 17
    dtype: DType = FLOAT
    commuted: bool = False
    observed: tuple[str, _Use] | None = None

    def using(self, **changes: Any) -> Recipe:
        return replace(self, **changes)

    def generate(self, name: str) -> Generated:
        sketch = Sketch(self, seed=zlib.crc32(name.encode()))
        sketch.finish(self.spell(sketch))
        summary = " ".join(node.op for node, _ in sketch.graph.nodes)
        return Generated(summary, sketch.graph, sketch.evaluations)


def recipe(spell: Callable[..., Tensor], *steps: Any, **fields: Any) -> Recipe:
    return Recipe(lambda b: spell(b, *steps, **fields))


def step(function: Callable[..., Tensor], /, **fields: Any) -> Step:
    return functools.partial(function, **fields)


def observed(name: str, usual: Recipe, *labels: str) -> Mapping[str, Recipe]:
    """The near misses in which one of the inner values must survive.

    The other reader comes after the pattern's own. For the first label it also comes before, since
    a matcher may look only at a value's first reader, or only at its last.
    """
    uses: list[tuple[str, _Use]] = [(labels[0], "has_earlier_reader")]
    for label in labels:
        uses += [(label, "is_output"), (label, "has_reader")]
    return {"_".join(filter(None, (name, *use))): usual.using(observed=use) for use in uses}


class Sketch(PlainBuilder):
    """Builds a recipe's graph. `values` is the only randomness, and gives the same each time."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        super().__init__(recipe.opset, recipe.dtype)
        self.values = np.random.default_rng(seed)
        self._recipe = recipe
        self._inner: dict[str, Tensor] = {}

    def data(self, shape: Shape, spread: float = 1, mean: float = 0) -> Tensor:
        return self.feed(shape, lambda sizes: self.values.normal(mean, spread, sizes))

    def weights(
        self, shape: Shape, spread: float = 1, mean: float = 0, *, fed: bool = False
    ) -> Tensor:
        """Normally distributed: a constant, or with `fed` an input of the graph."""
        if fed:
            return self.data(shape, spread, mean)
        sizes = [size for size in shape if isinstance(size, int)]
        return self.constant(self.values.normal(mean, spread, sizes), self.dtype)

    def number(self, value: float, beside: Tensor, rank: int = 0) -> Tensor:
        return self.constant(np.full((1,) * rank, value), beside.dtype, meant=value)

    def by_number(self, op: str, x: Tensor, value: float) -> Tensor:
        return self.op(op, x, self.number(value, x))

    def op(self, op: str, *inputs: Tensor | None, dtype: Any = None, **attributes: Any) -> Tensor:
        if self._recipe.commuted and op in COMMUTATIVE:
            inputs = inputs[::-1]
        return super().op(op, *inputs, dtype=dtype, **attributes)

    def then(self, x: Tensor, *steps: Step) -> Tensor:
        for each in steps:
            x = each(self, x)
        return x

    def inner(self, label: str, x: Tensor) -> Tensor:
        """Give a value the label by which a recipe can have it observed."""
        is_first = self._inner.setdefault(label, x) is x
        if is_first and self._recipe.observed == (label, "has_earlier_reader"):
            self._read(x)
        return x

    def finish(self, result: Tensor) -> None:
        self.output(result)
        match self._recipe.observed:
            case label, "is_output":
                self.output(self._inner[label])
            case label, "has_reader":
                self._read(self._inner[label])
        self.graph.drop_unread_inputs()

    def _read(self, x: Tensor) -> None:
        """With an operator that nearly every provider has, so the reader is in its partition."""
        if x.is_float:
            self.output(self.op("Add", x, x))
        else:
            self.output(self.op("DequantizeLinear", x, self.constant(0.5, FLOAT), dtype=FLOAT))
