"""com.microsoft's operators on channels-last images, which optimised diffusion models use."""

from __future__ import annotations

from epkit.sdk import Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.convolution import convolution
from epkit_cuda._lowering.elementwise import activate, add
from epkit_cuda._lowering.movement import transpose
from epkit_cuda._lowering.normalization import normalize_groups
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.products import ActivationKind
from epkit_cuda._tracing.tensors import expect, expect_broadcast
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import attributes_of, channels_first, channels_last


def _with_channels_first(tracer: Tracer, x: Term) -> Term:
    expect(len(x.shape) >= 3, f"shape {x.shape} is not of images")
    return transpose(tracer, x, channels_first(len(x.shape)))


def _with_channels_last(tracer: Tracer, x: Term) -> Term:
    return transpose(tracer, x, channels_last(len(x.shape)))


@lowers("com.microsoft.NhwcConv", types=FLOATS)
def _convolution(
    tracer: Tracer, node: Node, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    """The weights have their channels last too."""
    x, weights = (_with_channels_first(tracer, each) for each in (x, weights))
    return _with_channels_last(tracer, convolution(tracer, node, x, weights, bias))


def _unknown_activation(node: Node) -> str | None:
    activation = node.attributes["activation"]
    return None if activation in (0, 1) else f"the activation {activation} is not known"


@lowers("com.microsoft.GroupNorm", types=FLOATS, refuse=_unknown_activation)
def _group_norm(tracer: Tracer, node: Node, x: Term, scale: Term, shift: Term) -> Term:
    attributes = attributes_of(node)
    if attributes["channels_last"]:
        x = _with_channels_first(tracer, x)
    y = normalize_groups(tracer, x, scale, shift, attributes["groups"], attributes["epsilon"])
    if attributes["activation"]:
        y = activate(tracer, y, ActivationKind.SWISH, 1.0)
    return _with_channels_last(tracer, y) if attributes["channels_last"] else y


def _unusual_skip(node: Node) -> str | None:
    if not attributes_of(node)["channels_last"]:
        return "the channels must come last"
    return _unknown_activation(node)


@lowers("com.microsoft.SkipGroupNorm", types=FLOATS, refuse=_unusual_skip)
def _skip_group_norm(
    tracer: Tracer,
    node: Node,
    x: Term,
    scale: Term,
    shift: Term,
    skip: Term,
    bias: Term | None = None,
) -> list[Term]:
    if len(skip.shape) == 2:
        skip = tracer.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]))
    total = add(tracer, x if bias is None else add(tracer, x, bias), skip)
    expect_broadcast(total.shape, x.shape)
    total = tracer.dense(total)
    return [_group_norm(tracer, node, total, scale, shift), total]
