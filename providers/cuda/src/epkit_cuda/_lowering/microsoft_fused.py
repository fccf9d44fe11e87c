"""com.microsoft's fusions of standard operators."""

from __future__ import annotations

from epkit.sdk import DataType, InvalidInput, Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.elementwise import activate, add, gelu
from epkit_cuda._lowering.indexing import take
from epkit_cuda._lowering.matmul import matmul
from epkit_cuda._lowering.normalization import normalize, refuse_statistics
from epkit_cuda._lowering.reduce import reduce
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.products import ActivationKind
from epkit_cuda._tracing.tensors import expect, expect_broadcast
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import attributes_of


@lowers("com.microsoft.QuickGelu", types=FLOATS)
def _quick_gelu(tracer: Tracer, node: Node, x: Term) -> Term:
    return activate(tracer, x, ActivationKind.SWISH, attributes_of(node)["alpha"])


@lowers("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", types=FLOATS)
def _biased_gelu(tracer: Tracer, node: Node, x: Term, bias: Term | None = None) -> Term:
    biased = x if bias is None else add(tracer, x, bias)
    return gelu(tracer, biased, "tanh" if node.op_type == "FastGelu" else "none")


@lowers("com.microsoft.BiasSplitGelu", types=FLOATS)
def _gated_gelu(tracer: Tracer, node: Node, x: Term, bias: Term) -> Term:
    fits = len(bias.shape) == 1 and x.shape[-1:] == bias.shape and bias.shape[0] % 2 == 0
    expect(fits, f"shapes {x.shape} and {bias.shape} do not end in the same even size")
    width, operands = bias.shape[0] // 2, [tracer.realize(x), tracer.realize(bias)]
    halves = (range(width), range(width, 2 * width))
    parts = (operand.along(-1, half) for half in halves for operand in operands)
    return tracer.apply("({0} + {1}) * gelu({2} + {3})", *parts)


@lowers("com.microsoft.BiasAdd", types=FLOATS)
def _bias_add(tracer: Tracer, node: Node, x: Term, bias: Term, skip: Term) -> Term:
    total = add(tracer, add(tracer, x, bias), skip)
    expect_broadcast(total.shape, x.shape)
    return total


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", types=FLOATS)
def _fused_matmul(tracer: Tracer, node: Node, a: Term, b: Term) -> Term:
    attributes = attributes_of(node)

    def arranged(x: Term, name: str) -> Term:
        if attributes[f"transBatch{name}"]:
            expect(len(x.shape) > 2, f"shape {x.shape} has no batch to transpose")
            x = tracer.realize(x).moved(0, -2)
        is_transposed = attributes[f"trans{name}"] and len(x.shape) > 1
        return tracer.realize(x).moved(-1, -2) if is_transposed else x

    return matmul(tracer, arranged(a, "A"), arranged(b, "B"), attributes["alpha"])


def _not_of_floats(node: Node) -> str | None:
    words = node.input(2)
    return None if words and words.dtype in FLOATS else "the tables must be of floats"


@lowers("com.microsoft.EmbedLayerNormalization", types=(DataType.INT32,), refuse=_not_of_floats)
def _embed_layer_norm(
    tracer: Tracer,
    node: Node,
    ids: Term,
    segment_ids: Term | None = None,
    words: Term | None = None,
    positions: Term | None = None,
    segments: Term | None = None,
    scale: Term | None = None,
    shift: Term | None = None,
    mask: Term | None = None,
    position_ids: Term | None = None,
) -> list[Term | None]:
    """Gives the result, each sequence's length, and the sum that was normalized."""

    def rows(table: Term | None, indices: Term | None) -> Term:
        if table is None or len(table.shape) != 2 or len(ids.shape) != 2:
            raise InvalidInput("the ids, and a table for each kind of them, must be matrices")
        if indices is not None:
            expect_broadcast(indices.shape, ids.shape)
            return take(tracer, table, indices, 0)
        expect(ids.shape[1] <= table.shape[0], f"there are only {table.shape[0]} positions")
        return tracer.realize(table).between(0, 0, ids.shape[1])

    total = add(tracer, rows(words, ids), rows(positions, position_ids))
    if segment_ids is not None:
        total = add(tracer, total, rows(segments, segment_ids))
    total = tracer.dense(total)
    epsilon = attributes_of(node)["epsilon"]
    normalized = normalize(tracer, total, scale, shift, axis=-1, epsilon=epsilon)
    lengths: Term = tracer.full(0, DataType.INT32, ids.shape[:1])
    if mask is not None and node.output(1):
        expect(len(mask.shape) == 2, f"a mask of shape {mask.shape} is not a matrix")
        sums = reduce(tracer, "Sum", tracer.cast(mask, DataType.INT32), [1])
        lengths = tracer.reshape(sums, ids.shape[:1])
    return [normalized.result, lengths, total]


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
