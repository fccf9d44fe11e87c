"""Matrix products."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from epkit_toolkit._decompositions.builder import Builder, Size, Tensor, is_float, product, require
from epkit_toolkit._decompositions.rules import rewrites


@rewrites("MatMul", widens=False)
def _matmul_of_vectors(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    require(min(a.rank, b.rank) == 1)
    y = (a.unsqueeze(0) if a.rank == 1 else a) @ (b.unsqueeze(1) if b.rank == 1 else b)
    return y.op("Squeeze", [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])


@rewrites("Gemm")
def _gemm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    trans_a: int,
    trans_b: int,
    broadcast: int = 1,  # Without it, `c` already has the result's shape.
) -> Tensor:
    require(is_float(a.dtype) or (alpha.is_integer() and beta.is_integer()))
    require({a.value.rank, b.value.rank} <= {2, None})
    y = (a.transpose(1, 0) if trans_a else a) @ (b.transpose(1, 0) if trans_b else b)
    y = y if alpha == 1 else y * alpha
    return y + (c if beta == 1 else c * beta) if c and beta else y


class _Term(NamedTuple):
    """An operand of Einsum, with a label for each axis."""

    x: Tensor
    labels: str

    def sizes(self, labels: Sequence[str]) -> list[Size]:
        return [self.x.size(self.labels.index(label)) for label in labels]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return self.x.transpose(*map(self.labels.index, labels))

    def spread(self, labels: str) -> Tensor:
        """With an axis for each of `labels`, of size 1 for those that are not its own."""
        x = self.arranged([label for label in labels if label in self.labels])
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return x.unsqueeze(*missing) if missing else x

    def without_repeats(self) -> _Term:
        """A label that comes twice takes a diagonal."""
        label = next((each for each in self.labels if self.labels.count(each) > 1), None)
        if label is None:
            return self
        first, last = self.labels.index(label), self.labels.rindex(label)
        others = [axis for axis in range(len(self.labels)) if axis not in (first, last)]
        x = self.x.transpose(*others, first, last)
        *leading, rows, columns = x.sizes
        diagonal = x.reshape(*leading, rows * columns).take(
            x.builder.positions(rows) * (rows + 1), -1
        )
        return _Term(diagonal, "".join(self.labels[i] for i in others) + label).without_repeats()

    def keeping(self, needed: str) -> _Term:
        summed = [axis for axis, label in enumerate(self.labels) if label not in needed]
        x = self.x.reduce("Sum", *summed, keep=False) if summed else self.x
        return _Term(x, "".join(label for label in self.labels if label in needed))


@rewrites("Einsum", widens=False)
def _einsum(g: Builder, *inputs: Tensor, equation: str) -> Tensor:
    terms, result = _parse(equation, inputs)
    everywhere = result + "".join(label for term in terms for label in set(term.labels))
    # One product rounds halves once. Only what has more steps must be widened.
    if len(terms) != 2 or any(everywhere.count(label) == 1 for label in everywhere):
        terms = [term._replace(x=term.x.widened()) for term in terms]
    so_far, *rest = (term.without_repeats() for term in terms)
    for index, term in enumerate(rest):
        needed = result + "".join(later.labels for later in rest[index + 1 :])
        left, right = so_far.keeping(needed + term.labels), term.keeping(needed + so_far.labels)
        so_far = _contract(left, right, needed)
    return so_far.keeping(result).arranged(result)


def _parse(equation: str, inputs: Sequence[Tensor]) -> tuple[list[_Term], str]:
    """The axes under an ellipsis get digits as labels, counted from the last."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    texts, terms, widest = left.split(","), [], ""
    require(len(texts) == len(inputs))
    for text, x in zip(texts, inputs, strict=True):
        require(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text))
        spare = "0123456789"[: max(x.rank - len(text.replace(".", "")), 0)][::-1]
        terms.append(_Term(x, text.replace("...", spare)))
        require(len(terms[-1].labels) == x.rank)
        widest = max(widest, spare, key=len)
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", widest)
    known = {label for term in terms for label in term.labels}
    require(len(set(result)) == len(result) and known.issuperset(result))
    return terms, result


def _contract(a: _Term, b: _Term, needed: str) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = ([c for c in shared if (c in needed) is kept] for kept in (True, False))
    rows, columns = ([c for c in term.labels if c not in shared] for term in (a, b))
    if not summed:
        labels = "".join(sorted([*batch, *rows, *columns], key=needed.index))
        return _Term(a.spread(labels) * b.spread(labels), labels)
    # A summed axis of size 1 broadcasts too, which MatMul would not do.
    pairs = zip(a.sizes(summed), b.sizes(summed), strict=True)
    depths = [_broadcast(a.x.builder, *pair) for pair in pairs]

    def as_matrices(term: _Term, own: list[str]) -> Tensor:
        x = term.arranged([*batch, *own, *summed])
        x = x if term.sizes(summed) == depths else x.op("Expand", depths)
        return x.reshape(*term.sizes(batch), product(term.sizes(own)), product(depths))

    y = as_matrices(a, rows) @ as_matrices(b, columns).move_axis(-1, -2)
    y = y.reshape(*y.sizes[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(y, "".join([*batch, *rows, *columns]))


def _broadcast(g: Builder, a: Size, b: Size) -> Size:
    if isinstance(a, int):
        return b if a == 1 else a
    return a.equals(1).where(g.tensor([b]), a)
