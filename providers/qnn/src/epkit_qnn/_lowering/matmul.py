"""Matrix products."""

from __future__ import annotations

import math
import string

from epkit_qnn._axes import MAX_RANK
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.movement import as_matrix, expand
from epkit_qnn._lowering.reduce import reduce
from epkit_qnn._program import Tensor, require
from epkit_qnn._registry import lowers
from epkit_toolkit import broadcast_shape


def linear(b: Builder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weights.T + bias`, for matrices and a vector."""
    require(x.shape[1] == weights.shape[1], "its matrices do not fit each other")
    shape = x.shape[0], weights.shape[0]
    if weights.contents is not None and (bias is None or bias.contents is not None):
        return b.op("FullyConnected", [x, weights, bias] if bias else [x, weights], shape)
    product = b.op("MatMul", [x, weights], shape, transpose_in1=True)
    return b.add(product, bias) if bias else product


def matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    """The product of tensors with two axes or more."""
    require(left.shape[-1] == right.shape[-2], "its matrices do not fit each other")
    rows, columns = left.shape[-2], right.shape[-1]
    if right.rank == 2:
        product = linear(b, as_matrix(b, left, left.rank - 1), b.transpose(right, (1, 0)))
        return b.reshape(product, (*left.shape[:-1], columns))
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    merged = batch if len(batch) + 2 <= MAX_RANK else (math.prod(batch),)
    stacks = [
        b.reshape(expand(b, x, (*batch, *x.shape[-2:])), (*merged, *x.shape[-2:]))
        for x in (left, right)
    ]
    return b.reshape(b.op("MatMul", stacks, (*merged, rows, columns)), (*batch, rows, columns))


@lowers("MatMul", floats_only=True, on_codes=True)
def _matmul(b: Builder, call: Call) -> Tensor:
    left, right = call[0], call[1]
    require(left.rank and right.rank, "it cannot multiply scalars")
    columns = b.reshape(right, (right.size, 1)) if right.rank == 1 else right
    product = matmul(b, b.with_rank(left, max(left.rank, 2)), columns)
    # A vector's axis of size 1 is dropped again.
    kept = (*left.shape[-2:-1], *(right.shape[-1:] if right.rank > 1 else ()))
    return b.reshape(product, (*product.shape[:-2], *kept))


@lowers("Gemm", floats_only=True, on_codes=True, since=7)
def _gemm(b: Builder, call: Call) -> Tensor:
    require(call[0].rank == call[1].rank == 2, "it takes matrices")
    x = b.transpose(call[0], (1, 0)) if call.attribute("transA") else call[0]
    weights = call[1] if call.attribute("transB") else b.transpose(call[1], (1, 0))
    alpha, beta, bias = call.attribute("alpha"), call.attribute("beta"), call.get(2)
    if bias is None or beta == 0:
        return b.scale(linear(b, x, weights), alpha)
    columns = weights.shape[0]
    if alpha == 1 and bias.shape in ((columns,), (1, columns)):
        return linear(b, x, weights, b.reshape(b.scale(bias, beta), [columns]))
    return b.add(b.scale(linear(b, x, weights), alpha), b.scale(bias, beta))


@lowers("Einsum", floats_only=True)
def _einsum(b: Builder, call: Call) -> Tensor:
    left, arrow, wanted = call.attribute("equation").replace(" ", "").partition("->")
    terms, tensors = left.split(","), call.all()
    letters = "".join(terms)
    require(len(terms) == len(tensors) <= 2, "QNN takes an Einsum of one or two operands")
    require(set(letters) <= set(string.ascii_letters), "QNN takes no ellipsis in an Einsum")
    if not arrow:
        wanted = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    sizes: dict[str, int] = {}
    for term, x in zip(terms, tensors, strict=True):
        require(len(set(term)) == len(term) == x.rank, "QNN takes no diagonals in an Einsum")
        for letter, size in zip(term, x.shape, strict=True):
            require(sizes.setdefault(letter, size) == size, "QNN does not broadcast in an Einsum")

    def arranged(index: int, *groups: list[str]) -> Tensor:
        """An operand with one axis for each group of letters, summed over its other letters."""
        term, listed = terms[index], [letter for group in groups for letter in group]
        summed = [axis for axis, letter in enumerate(term) if letter not in listed]
        x = reduce(b, "Sum", tensors[index], summed)
        x = b.transpose(x, [*map(term.index, listed), *summed])
        return b.reshape(x, [math.prod(sizes[letter] for letter in group) for group in groups])

    if len(terms) == 1:
        return arranged(0, *([letter] for letter in wanted))
    shared = [letter for letter in terms[0] if letter in terms[1]]
    batch = [letter for letter in shared if letter in wanted]
    inner = [letter for letter in shared if letter not in wanted]
    rows, columns = ([c for c in term if c in wanted and c not in shared] for term in terms)
    product = matmul(b, arranged(0, batch, rows, inner), arranged(1, batch, inner, columns))
    order = [*batch, *rows, *columns]
    product = b.reshape(product, [sizes[letter] for letter in order])
    return b.transpose(product, map(order.index, wanted))
