"""Lowering the toolkit's patterns, each as one operator."""

from __future__ import annotations

from epkit.sdk import Value
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.attend import Attention, EmptyRows, attend
from epkit_cuda._lowering.elementwise import activate, gelu
from epkit_cuda._lowering.normalization import normalize
from epkit_cuda._tracing.products import ActivationKind
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import (
    AttentionMatch,
    GeluMatch,
    LayerNormMatch,
    Match,
    SwishMatch,
    broadcast_shape,
)


def inputs_of(match: Match) -> tuple[Value | None, ...]:
    """What `lower_pattern` takes, or nothing if the pattern is to be left as it is."""
    if match.output.dtype not in FLOATS:
        return ()
    match match:
        case LayerNormMatch():
            return match.x, match.scale, match.bias
        case GeluMatch() | SwishMatch():
            return (match.x,)
        case AttentionMatch():
            return match.query, match.transposed_key, match.value, match.mask
    return ()


def lower_pattern(match: Match, tracer: Tracer, x: Term, *others: Term | None) -> Term:
    match match, others:
        case LayerNormMatch(axis=axis, epsilon=epsilon, centered=centered), (scale, bias):
            return normalize(tracer, x, scale, bias, axis=axis, epsilon=epsilon, centered=centered)[
                0
            ]
        case GeluMatch(approximate=approximate), _:
            return gelu(tracer, x, approximate)
        case SwishMatch(alpha=alpha), _:
            return activate(tracer, x, ActivationKind.SWISH, alpha)
        case AttentionMatch() as attention, (key, value, mask) if key and value:
            return _attention(tracer, attention, x, key, value, mask)
    raise TypeError(f"no lowering for {type(match).__name__}")


def _attention(
    tracer: Tracer, match: AttentionMatch, query: Term, key: Term, value: Term, mask: Term | None
) -> Term:
    scores = (*broadcast_shape(query.shape[:2], key.shape[:2]), query.shape[2], key.shape[3])
    *outer, queries, keys = broadcast_shape(scores, mask.shape if mask else ())
    batch = broadcast_shape(outer, value.shape[:2])
    attention = Attention(
        query=tracer.realize(query).broadcast((*batch, queries, query.shape[3])),
        key=tracer.realize(key).moved(2, 3).broadcast((*batch, keys, key.shape[2])),
        value=tracer.realize(value).broadcast((*batch, *value.shape[2:])),
        scale=match.scale,
        mask=mask,
        empty_rows=EmptyRows.ZERO_EVEN_IF_NAN if match.zero_nans else EmptyRows.NAN,
    )
    return attend(tracer, attention)
