"""Fusing a product that has quantized weights with the elementwise steps after it.

Dynamic quantization writes a layer as an integer product, a Cast, a Mul by both scales and an Add
of the bias. The kernels compute `activation(sums * scales + bias + residual)`, so followers are
absorbed in that order. A product whose result is bytes can absorb their sum with other bytes.
"""

from __future__ import annotations

from typing import TypeAlias

from epkit.sdk import DataType, Value
from epkit_cpu._builder import constant
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import (
    Activate,
    Add,
    Cast,
    IntegerConv,
    IntegerProduct,
    LowBitMatMul,
    Mul,
    QuantizedAdd,
)
from epkit_cpu._passes.dataflow import Dataflow, other_operand
from epkit_cpu._passes.followers import Result, absorb_followers, take_activation
from epkit_cpu._quantized import Coded, is_single
from epkit_cpu._steps import Routine, Step

_Product: TypeAlias = IntegerProduct | LowBitMatMul


def fuse_quantized_epilogues(routine: Routine) -> None:
    absorb_followers(routine, (IntegerProduct, LowBitMatMul), _result_of, _take)


def _result_of(step: Step[_Product]) -> Result | None:
    product = step.kernel
    rank = (step.output and step.output.rank) or 1
    if isinstance(product, LowBitMatMul):
        return Result(product.N, rank)
    shape = product.b.shape or ()
    if not is_single(product.a_zero) or len(shape) < 2:
        return None
    channels = shape[0 if isinstance(product, IntegerConv) else -1]
    return Result(channels, rank) if isinstance(channels, int) else None


def _take(
    flow: Dataflow, step: Step[_Product], follower: Step[Kernel], result: Result
) -> Step[Kernel] | None:
    product, kernel = step.kernel, follower.kernel
    if isinstance(product, IntegerProduct) and product.y_scale:
        return follower if _take_sum(product, step.output, kernel) else None
    if isinstance(product, IntegerProduct) and product.b_scale is None:
        if not isinstance(kernel, Cast) or kernel.to != DataType.FLOAT:
            return None
        absorbed = _take_scales(flow, product, follower, result)
        step.nodes += tuple(node for each in absorbed[:-1] for node in each.nodes)
        return absorbed[-1]
    if isinstance(kernel, Activate):
        take_activation(product, kernel)
        return follower
    if not isinstance(kernel, Add) or product.residual is not None:
        return None
    addend = other_operand(kernel, step.output)
    if product.bias is None and result.fits(addend, result.channels):
        product.bias = addend
    else:
        product.residual = addend
    return follower if addend.dtype is DataType.FLOAT else None


def _take_sum(product: IntegerProduct, result: Value | None, add: Kernel) -> bool:
    """Absorb a QuantizedAdd that reads the product's bytes as they were meant."""
    if not isinstance(add, QuantizedAdd) or product.residual is not None:
        return False
    terms = Coded(add.a, add.a_scale, add.a_zero), Coded(add.b, add.b_scale, add.b_zero)
    own, other = terms if add.a is result else reversed(terms)
    if not (_same(own.scale, product.y_scale) and _same(own.zero, product.y_zero)):
        return False
    product.residual, product.residual_scale, product.residual_zero = other
    product.sum_scale, product.sum_zero = add.y_scale, add.y_zero
    take_activation(product, add)
    return True


def _same(a: Value | None, b: Value | None) -> bool:
    if a is None or b is None or a.constant is None or b.constant is None:
        return a is b
    return a.dtype is b.dtype and a.constant.ravel().tolist() == b.constant.ravel().tolist()


def _take_scales(
    flow: Dataflow, product: IntegerProduct, cast: Step[Kernel], result: Result
) -> list[Step[Kernel]]:
    """Absorb a Cast to float, and the Mul after it if that scales whole channels.

    Returns the absorbed steps, ending with the one whose output is now the product's.
    """
    product.b_scale = constant(1, DataType.FLOAT)
    scaling = flow.sole_reader(cast.output, Mul)
    if scaling is None:
        return [cast]
    scale = other_operand(scaling.kernel, cast.output)
    if (source := flow.producer(scale, Mul)) and flow.sole_reader(scale, Mul):
        a, b = source.kernel.a, source.kernel.b
        for single, other in ((a, b), (b, a)):
            if result.fits(single, 1) and result.fits(other, 1, result.channels):
                product.a_scale, product.b_scale = single, other
                return [source, cast, scaling]
    if not result.fits(scale, 1, result.channels):
        return [cast]
    product.b_scale = scale
    return [cast, scaling]
