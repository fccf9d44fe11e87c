"""Matrix products, Einsum and the determinant."""

from __future__ import annotations

import math
import re

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import direct, lower_directly, lowers

_ANY_RANK_SINCE = 29
# The search for the order of the products takes cubic time.
_MAX_OPERANDS = 256
_PRODUCT = re.compile(r"((?:\.\.\.)?[A-Za-z]+),([A-Za-z]+)->((?:\.\.\.)?[A-Za-z]+)")
_SUMMED_AS = {
    DataType.INT8: DataType.INT32,
    DataType.INT16: DataType.INT32,
    DataType.UINT8: DataType.INT32,
    DataType.UINT16: DataType.INT32,
    DataType.UINT32: DataType.INT64,
    DataType.UINT64: DataType.INT64,
}


direct("MatMul")


def _refuse_gemm(node: Node) -> str | None:
    dtype = required(node, 0).dtype
    factors = (node.attributes.get("alpha", 1.0), node.attributes.get("beta", 1.0))
    if factors == (1, 1):
        return None
    if dtype is None:
        return "the element type must be known to apply alpha and beta"
    if dtype.numpy.kind in "iu" and not all(0 <= f < 2**31 and f == int(f) for f in factors):
        return "on integers, alpha and beta must be whole and not negative"
    return None


@lowers("Gemm", refuse=_refuse_gemm)
def lower_gemm(builder: Builder, node: Node) -> None:
    """A product and an addition, which the epilogue pass puts together again."""
    a, b, c = required(node, 0), required(node, 1), node.input(2)
    vectors_too = node.version >= _ANY_RANK_SINCE and a.rank != 0
    if b.rank not in (2, None) or not (vectors_too or a.rank in (2, None)):
        raise InvalidModel(f"Gemm cannot take the ranks {a.rank} and {b.rank}", node=node.name)
    dtype = a.dtype or DataType.FLOAT
    alpha, beta = node.attributes.get("alpha", 1.0), node.attributes.get("beta", 1.0)
    transposes = {name: node.attributes.get(name, 0) for name in ("transA", "transB")}
    if dtype.numpy.kind in "iu" and alpha != 1:
        a, alpha = builder.op(kernels.Mul(a, constant(alpha, dtype))), 1
    if c is None or beta == 0:
        builder.op(kernels.MatMul(a, b, alpha=alpha, **transposes), into=node.output())
        return
    shape = (None,) * a.rank if a.rank and b.rank else None
    product = builder.op(kernels.MatMul(a, b, alpha=alpha, **transposes), shape=shape)
    if beta != 1:
        c = builder.op(kernels.Mul(c, constant(beta, dtype)), shape=c.shape)
    builder.op(kernels.Add(product, c), into=node.output())


def _refuse_einsum(node: Node) -> str | None:
    if len(node.inputs) > _MAX_OPERANDS:
        return f"Einsum takes at most {_MAX_OPERANDS} operands"
    return None


@lowers("Einsum", refuse=_refuse_einsum)
def _einsum(builder: Builder, node: Node) -> None:
    dtype = required(node, 0).dtype
    if dtype in _SUMMED_AS:
        wide = [builder.cast(required(node, i), _SUMMED_AS[dtype]) for i in range(len(node.inputs))]
        result = builder.op(kernels.Einsum.from_node(node, wide))
        builder.cast(result, dtype, into=node.output())
    elif not _lower_dense_layer(builder, node):
        lower_directly(builder, node)


def _lower_dense_layer(builder: Builder, node: Node) -> bool:
    """As a MatMul, which packs its weights once, if constants contract the input's last axes."""
    match = _PRODUCT.fullmatch(node.attributes["equation"].replace(" ", ""))
    if match is None or len(node.inputs) != 2:
        return False
    x, weights = required(node, 0), required(node, 1)
    left, right, result = (term.replace("...", ".") for term in match.groups())
    if any(len(set(term)) != len(term) for term in (left, right, result)):
        return False
    inner = "".join(label for label in left if label in right)
    outer = left.removesuffix(inner)
    columns = result.removeprefix(outer)
    if not inner or (outer + inner, outer + columns) != (left, result):
        return False
    if sorted(inner + columns) != sorted(right) or not _fits(x, left) or weights.rank != len(right):
        return False
    if x.shape is None or x.dtype is None or (contents := weights.constant) is None:
        return False
    contents = contents.transpose([right.index(label) for label in inner + columns])
    depths, widths = contents.shape[: len(inner)], contents.shape[len(inner) :]
    if x.shape[-len(inner) :] != depths or contents.size == 0:
        return False

    kept = [0] * (len(x.shape) - len(inner))
    rows = x if len(depths) == 1 else builder.reshape(x, [*kept, math.prod(depths)])
    matrix = constant(contents.reshape(math.prod(depths), -1), x.dtype)
    if len(widths) == 1:
        builder.op(kernels.MatMul(rows, matrix), into=node.output())
    else:
        product = builder.op(kernels.MatMul(rows, matrix))
        builder.reshape(product, [*kept, *widths], into=node.output())
    return True


def _fits(value: Value, term: str) -> bool:
    return (value.rank or 0) >= len(term) - 1 if "." in term else value.rank == len(term)


direct("Det")
