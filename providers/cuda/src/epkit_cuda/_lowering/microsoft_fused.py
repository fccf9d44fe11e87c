"""com.microsoft's fusions of standard operators."""

from __future__ import annotations

from epkit.sdk import Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.elementwise import activate, add, gelu
from epkit_cuda._lowering.normalization import normalize, refuse_statistics
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.products import ActivationKind
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import attributes_of


@lowers("com.microsoft.QuickGelu", types=FLOATS)
def _quick_gelu(tracer: Tracer, node: Node, x: Term) -> Term:
    return activate(tracer, x, ActivationKind.SWISH, attributes_of(node)["alpha"])


@lowers("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", types=FLOATS)
def _biased_gelu(tracer: Tracer, node: Node, x: Term, bias: Term | None = None) -> Term:
    biased = x if bias is None else add(tracer, x, bias)
    return gelu(tracer, biased, "tanh" if node.op_type == "FastGelu" else "none")


@lowers("com.microsoft.SkipLayerNormalization", types=FLOATS, refuse=refuse_statistics)
def _skip_layer_norm(
    tracer: Tracer,
    node: Node,
    x: Term,
    skip: Term,
    scale: Term,
    shift: Term | None = None,
    bias: Term | None = None,
) -> list[Term | None]:
    total = tracer.dense(add(tracer, x if bias is None else add(tracer, x, bias), skip))
    epsilon = attributes_of(node)["epsilon"]
    centered = node.op_type == "SkipLayerNormalization"
    normalized = normalize(tracer, total, scale, shift, axis=-1, epsilon=epsilon, centered=centered)
    return [normalized.result, None, None, total]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization", types=FLOATS, refuse=refuse_statistics)
def _skip_rms_norm(
    tracer: Tracer, node: Node, x: Term, skip: Term, scale: Term, bias: Term | None = None
) -> list[Term | None]:
    return _skip_layer_norm(tracer, node, x, skip, scale, None, bias)
