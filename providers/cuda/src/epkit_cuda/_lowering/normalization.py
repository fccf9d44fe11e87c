"""Softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from epkit.sdk import DataType, Node
from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import FLOATS, STRIP_PIXELS, WARP_SIZE, pack_width
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._lowering.reduce import reduce
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.tensors import Tensor, count_pieces, expect, expect_broadcast
from epkit_cuda._tracing.tracer import Term, Tracer, natural_order
from epkit_toolkit import channels_last, normalized_axes

_ROWS_PER_BLOCK = 4
_LONGEST_ROW_FOR_A_WARP = 8 * WARP_SIZE  # In loads.


class Normalized(NamedTuple):
    result: Term
    means: Tensor | None
    inverse_deviations: Tensor | None


def softmax(tracer: Tracer, x: Term, axis: int, logarithmic: bool = False) -> Tensor:
    order = (*(each for each in range(len(x.shape)) if each != axis), axis)
    source, result = tracer.dense(x, order), Tensor.new(x.dtype, x.shape, order)
    return _launch_rows(tracer, "softmax", source, result, x.shape[axis], logarithmic)


def normalize(
    tracer: Tracer,
    x: Term,
    scale: Term | None,
    bias: Term | None,
    *,
    axis: int,
    epsilon: float,
    centered: bool = True,
    with_statistics: bool = False,
) -> Normalized:
    """Over the axes from `axis` on. `scale` and `bias` broadcast into `x`."""
    (axis,) = normalized_axes([axis], len(x.shape))
    row = x.shape[axis:]
    given = [each for each in (scale, bias) if each is not None]
    for each in given:
        expect_broadcast(each.shape, x.shape)
    in_kernel = all(each.shape == row and each.dtype is x.dtype for each in given)
    rows = [tracer.dense(each) if each and in_kernel else None for each in (scale, bias)]
    statistics = [
        Tensor.new(DataType.FLOAT, (*x.shape[:axis], *[1] * len(row))) if with_statistics else None
        for _ in range(2)
    ]
    expect(not with_statistics or 0 not in row, "an empty axis has no mean")
    source, output = tracer.dense(x), Tensor.new(x.dtype, x.shape)
    arguments = (float(epsilon), centered, *rows, *statistics)
    result: Term = _launch_rows(tracer, "normalize", source, output, math.prod(row), *arguments)
    if scale is not None and not in_kernel:
        result = tracer.apply("{0} * {1}", result, scale)
    if bias is not None and not in_kernel:
        result = add(tracer, result, bias)
    return Normalized(result, *statistics)


def _launch_rows(
    tracer: Tracer,
    name: Literal["softmax", "normalize"],
    source: Tensor,
    result: Tensor,
    length: int,
    *arguments: Argument,
) -> Tensor:
    width = pack_width(source.dtype, length)
    kernel = kernels.rows(name, source.dtype, width)
    count = source.size // max(length, 1)
    is_short = length // width <= _LONGEST_ROW_FOR_A_WARP
    block = (WARP_SIZE, _ROWS_PER_BLOCK) if is_short else (kernel.threads, 1)
    arguments = (source, result, count, length, *arguments)
    return tracer.launch(kernel, count_pieces(count, block[1]), arguments, result, block=block)


def _per_channel(tracer: Tracer, x: Term, parameter: Term) -> Term:
    expect(len(x.shape) >= 2, f"shape {x.shape} has no channels")
    return tracer.reshape(parameter, (x.shape[1], *[1] * (len(x.shape) - 2)))


def normalize_groups(
    tracer: Tracer, x: Term, scale: Term, bias: Term, groups: int | None, epsilon: float
) -> Term:
    """Over each group of channels of each image. Without `groups`, over each channel."""
    affine = [_per_channel(tracer, x, each) for each in (scale, bias)]
    if 0 in x.shape:
        return x
    batch, channels, *sizes = x.shape
    groups = channels if groups is None else groups
    expect(groups > 0 and channels % groups == 0, f"{channels} channels are not {groups} groups")
    if sizes and natural_order(x) == channels_last(len(x.shape)):
        x = tracer.dense(x, channels_last(len(x.shape)))
        statistics = _group_statistics(tracer, x, groups, epsilon)
        return tracer.apply("({0} - {1}) * {2} * {3} + {4}", x, *statistics, *affine)
    rows = tracer.reshape(x, (batch, groups, channels // groups * math.prod(sizes)))
    normalized = normalize(tracer, rows, None, None, axis=2, epsilon=epsilon)
    return tracer.apply("{0} * {1} + {2}", tracer.reshape(normalized.result, x.shape), *affine)


def _group_statistics(tracer: Tracer, x: Tensor, groups: int, epsilon: float) -> list[Tensor]:
    """For each channel of a channels-last tensor, its group's mean and inverse deviation."""
    batch, channels, *sizes = x.shape
    strips = count_pieces(math.prod(sizes), STRIP_PIXELS)
    images = (batch, math.prod(sizes), channels, strips)
    moments = Tensor.new(DataType.FLOAT, (batch, strips, channels, 2))
    kernel = kernels.moments("strip_moments", x.dtype)
    blocks = count_pieces(batch * strips * channels, kernel.threads)
    tracer.launch(kernel, blocks, (x, images, moments), moments)

    results = [Tensor.new(DataType.FLOAT, (batch, channels, *[1] * len(sizes))) for _ in range(2)]
    arguments: Sequence[Argument] = (moments, images, channels // groups, float(epsilon), *results)
    tracer.launch(kernels.moments("group_moments", x.dtype), batch * groups, arguments, results[0])
    return results


def _softmax_of_doubles(tracer: Tracer, x: Term, axis: int, logarithmic: bool) -> Term:
    """Softmax from elementwise steps and reductions, since the kernel takes no doubles."""
    x = tracer.realize(x)
    shifted = tracer.realize(tracer.apply("{0} - {1}", x, reduce(tracer, "Max", x, [axis])))
    ones, rest = (
        reduce(tracer, "Sum", tracer.apply(term, shifted), [axis])
        for term in ("{0} == 0", "{0} == 0 ? 0 : exp({0})")
    )
    formula = "{0} - log1p({1} - 1 + {2})" if logarithmic else "exp({0}) / ({1} + {2})"
    return tracer.apply(formula, shifted, ones, rest)


@lowers("Softmax", "LogSoftmax")
def _softmax(tracer: Tracer, node: Node, x: Term) -> Term:
    shape, dtype, x = x.shape, x.dtype, tracer.unrounded(x)
    (axis,) = normalized_axes([node.attributes["axis"]], len(shape))
    if node.version < 13:
        x = tracer.reshape(x, (*shape[:axis], math.prod(shape[axis:])))
    lower = softmax if x.dtype in FLOATS else _softmax_of_doubles
    result = lower(tracer, x, axis, node.op == "LogSoftmax")
    return tracer.declared_as(tracer.reshape(result, shape), dtype)


def _wide_stash(node: Node) -> str | None:
    is_float = node.attributes.get("stash_type", DataType.FLOAT) == DataType.FLOAT
    return None if is_float else "statistics are kept in float32 only"


@lowers("LayerNormalization", types=FLOATS, refuse=_wide_stash)
def _layer_norm(
    tracer: Tracer, node: Node, x: Term, scale: Term, bias: Term | None = None
) -> Normalized:
    axis, epsilon = node.attributes["axis"], node.attributes["epsilon"]
    wanted = any(node.outputs[1:])
    # Before opset 17 the scale may have a type of its own, which is then the result's.
    x = x if x.dtype is scale.dtype else tracer.cast(x, DataType.FLOAT)
    parts = normalize(tracer, x, scale, bias, axis=axis, epsilon=epsilon, with_statistics=wanted)
    return parts._replace(result=tracer.cast(parts.result, scale.dtype))


def refuse_statistics(node: Node) -> str | None:
    return "no kernel gives its statistics" if any(node.outputs[1:3]) else _wide_stash(node)


@lowers("RMSNormalization", "SimplifiedLayerNormalization", types=FLOATS, refuse=refuse_statistics)
def _rms_norm(tracer: Tracer, node: Node, x: Term, scale: Term) -> Term:
    axis, epsilon = node.attributes["axis"], node.attributes["epsilon"]
    normalized = normalize(tracer, x, scale, None, axis=axis, epsilon=epsilon, centered=False)
    return tracer.cast(normalized.result, scale.dtype)


@lowers("epkit.fused.Normalization", types=FLOATS)
def _fused_norm(
    tracer: Tracer, node: Node, x: Term, scale: Term | None = None, bias: Term | None = None
) -> Term:
    axis, epsilon = node.attributes["axis"], node.attributes["epsilon"]
    centered = bool(node.attributes["centered"])
    return normalize(tracer, x, scale, bias, axis=axis, epsilon=epsilon, centered=centered).result


def _scales_groups(node: Node) -> str | None:
    is_old = node.op == "GroupNormalization" and node.version < 21
    return "no kernel for one scale to a group" if is_old else _wide_stash(node)


@lowers("InstanceNormalization", "GroupNormalization", types=FLOATS, refuse=_scales_groups)
def _group_norm(tracer: Tracer, node: Node, x: Term, scale: Term, bias: Term) -> Term:
    groups = node.attributes.get("num_groups")
    return normalize_groups(tracer, x, scale, bias, groups, node.attributes["epsilon"])


def _trains(node: Node) -> str | None:
    attributes = node.attributes
    if attributes.get("training_mode") or any(node.outputs[1:]) or attributes.get("spatial") == 0:
        return "no kernel for training, or for statistics of single elements"
    return None


@lowers("BatchNormalization", types=FLOATS, refuse=_trains)
def _batch_norm(
    tracer: Tracer, node: Node, x: Term, scale: Term, bias: Term, mean: Term, variance: Term
) -> Term:
    parameters = (
        each if len(x.shape) == 1 else _per_channel(tracer, x, each)
        for each in (scale, bias, mean, variance)
    )
    formula = "({0} - {3}) * rsqrtf({4} + {5}) * {1} + {2}"
    return tracer.apply(formula, x, *parameters, float(node.attributes["epsilon"]))


@lowers("LpNormalization", types=FLOATS)
def _lp_norm(tracer: Tracer, node: Node, x: Term) -> Term:
    axes, x = normalized_axes([node.attributes["axis"]], len(x.shape)), tracer.realize(x)
    expect(node.attributes["p"] in (1, 2), "p must be 1 or 2")
    term, root = ("fabsf({0})", "{1}") if node.attributes["p"] == 1 else ("{0} * {0}", "sqrtf({1})")
    total = reduce(tracer, "Sum", tracer.apply(term, x, dtype=DataType.FLOAT), axes)
    return tracer.apply(f"{{1}} == 0 ? 0 : {{0}} / {root}", x, total)
