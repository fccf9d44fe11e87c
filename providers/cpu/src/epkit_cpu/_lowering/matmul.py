"""Matrix products."""

from __future__ import annotations

from epkit.sdk import DataType, InvalidModel, Node
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import direct, lowers

_ANY_RANK_SINCE = 29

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
        a, alpha = builder.op("Mul", a, constant(alpha, dtype)), 1
    if c is None or beta == 0:
        builder.op("MatMul", a, b, into=node.output(), alpha=alpha, **transposes)
        return
    shape = (None,) * a.rank if a.rank and b.rank else None
    product = builder.op("MatMul", a, b, shape=shape, alpha=alpha, **transposes)
    if beta != 1:
        c = builder.op("Mul", c, constant(beta, dtype), shape=c.shape)
    builder.op("Add", product, c, into=node.output())
