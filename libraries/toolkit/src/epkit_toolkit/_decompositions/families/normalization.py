"""Normalizations, and the softmax family."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, product, require
from epkit_toolkit._decompositions.rules import Results, rewrites


def standardize(
    x: Tensor, axes: Sequence[int], epsilon: float, *, centered: bool = True
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The result, the mean and the deviation. The mean goes first, so that nothing cancels."""
    mean = x.reduce("Mean", *axes) if centered else None
    x = x - mean if mean else x
    deviation = ((x * x).reduce("Mean", *axes) + epsilon).op("Sqrt")
    return x / deviation, mean, deviation


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = x * scale.cast(x.dtype)
    return scaled + bias.cast(x.dtype) if bias else scaled


def _trailing_axes(x: Tensor, axis: int) -> range:
    return range(axis, 0) if axis < 0 else range(x.axis(axis), x.rank)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """In at least the precision that the attribute asks for."""
    return x.cast(DataType.DOUBLE) if stash_type == DataType.DOUBLE else x


@rewrites("LayerNormalization")
def _layer_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int = 1,
) -> Results:
    y, mean, deviation = standardize(_stashed(x, stash_type), _trailing_axes(x, axis), epsilon)
    return affine(y, scale, bias), mean, 1 / deviation


@rewrites("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(
    g: Builder, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int = 1
) -> Results:
    axes = _trailing_axes(x, axis)
    y, _, deviation = standardize(_stashed(x, stash_type), axes, epsilon, centered=False)
    return affine(y, scale, None), 1 / deviation


def _per_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return affine(x, scale.along(1, x.rank), bias.along(1, x.rank))


@rewrites("BatchNormalization", since=7)
def _batch_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Results:
    require(spatial and x.rank >= 2)
    mean, variance, running = mean.cast(x.dtype), variance.cast(x.dtype), []
    if training_mode:
        axes = 0, *range(2, x.rank)
        own_mean = x.reduce("Mean", *axes, keep=False)
        offsets = x - own_mean.along(1, x.rank)
        own_variance = (offsets * offsets).reduce("Mean", *axes, keep=False)
        pairs = (mean, own_mean), (variance, own_variance)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
        mean, variance = own_mean, own_variance
    factor = scale.cast(x.dtype) / (variance + epsilon).op("Sqrt")
    return _per_channel(x - mean.along(1, x.rank), factor, bias), *running


@rewrites("InstanceNormalization")
def _instance_norm(g: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _per_channel(standardize(x, range(2, x.rank), epsilon)[0], scale, bias)


@rewrites("GroupNormalization")
def _group_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
) -> Tensor:
    require(num_groups > 0 and x.rank >= 2)
    batch, channels, *image = x.sizes
    groups = x.reshape(batch, num_groups, channels // num_groups * product(image))
    y, _, _ = standardize(_stashed(groups, stash_type), [2], epsilon)
    if g.node.version < 21:  # The scale and the bias are then per group.
        return _per_channel(y, scale, bias).reshape_like(x)
    return _per_channel(y.reshape_like(x), scale, bias)


@rewrites("MeanVarianceNormalization", since=9)
def _mean_variance_norm(
    g: Builder, x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9
) -> Tensor:
    chosen = [axis for axis in axes or range(x.rank) if axis < x.rank]
    require(chosen)
    offsets = x - x.reduce("Mean", *chosen)
    return offsets / ((offsets * offsets).reduce("Mean", *chosen).op("Sqrt") + epsilon)


@rewrites("LpNormalization")
def _lp_norm(g: Builder, x: Tensor, *, axis: int, p: int) -> Tensor:
    require(p in (1, 2))
    length = x.reduce(f"L{p}", axis)
    return length.equals(0).where(0, x / length)


@rewrites("LRN")
def _local_response_norm(
    g: Builder, x: Tensor, *, alpha: float, beta: float, bias: float, size: int
) -> Tensor:
    require(size > 0)
    squares = (x * x).pad(1, (size - 1) // 2, size // 2)
    taps = g.positions(size).along(0, 2) + g.positions(x.size(1))
    sums = squares.take(taps, 1).reduce("Sum", 1, keep=False)
    return x / (sums * (alpha / size) + bias).op("Pow", beta)


def log_sum_of_exps(shifted: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Of numbers less their greatest. Its term of 1 stays out of the sum, which it would swamp."""
    is_peak = shifted.equals(0)
    others = total(is_peak.where(0, shifted.op("Exp")))
    return (others + (total(is_peak.cast(shifted.dtype)) - 1)).op("Log1p")


@rewrites("Softmax", "LogSoftmax", "Hardmax")
def _softmax(g: Builder, x: Tensor, *, axis: int) -> Tensor:
    if g.node.version < 13:  # It then spans all the axes from `axis` on.
        is_last = axis == -1 or x.axis(axis) == x.rank - 1
        rows = x if is_last else x.op("Flatten", axis=axis)
        y = rows.op(g.node.op, axis=-1)
        return y if is_last else y.reshape_like(x)
    if g.node.op == "Hardmax":
        return x.positions(axis).equals(x.op("ArgMax", axis=axis))
    shifted = x - x.reduce("Max", axis)
    if g.node.op == "LogSoftmax":
        return shifted - log_sum_of_exps(shifted, lambda terms: terms.reduce("Sum", axis))
    weights = shifted.op("Exp")
    return weights / weights.reduce("Sum", axis)
