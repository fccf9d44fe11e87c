"""Lowering the toolkit's patterns, each to one step."""

from __future__ import annotations

from collections.abc import Iterator

from epkit.sdk import DataType, Graph
from epkit_cpu._builder import Builder
from epkit_cpu._quantized_groups import fusable_groups, lower_group
from epkit_toolkit import (
    AttentionMatch,
    GeluMatch,
    LayerNormMatch,
    Match,
    QuantizedGroup,
    SwishMatch,
    find_patterns,
)

_IN_ORDER = (0, 1, 2, 3)


def fusable_patterns(graph: Graph) -> Iterator[Match]:
    """Only in float32, which halves have been widened to."""
    matches = [match for match in find_patterns(graph) if match.output.dtype is DataType.FLOAT]
    taken = {node for match in matches for node in match.nodes}
    yield from matches
    yield from (group for group in fusable_groups(graph) if taken.isdisjoint(group.nodes))


def lower_pattern(builder: Builder, match: Match) -> None:
    output = match.output
    match match:
        case LayerNormMatch():
            kernel = "LayerNormalization" if match.centered else "RMSNormalization"
            inputs = (match.x, match.scale, match.bias)
            builder.op(kernel, *inputs, into=output, axis=match.axis, epsilon=match.epsilon)
        case GeluMatch():
            name = "GeluTanh" if match.approximate == "tanh" else "Gelu"
            builder.op("Activate", match.x, into=output, activation=name)
        case SwishMatch():
            alpha = match.alpha
            builder.op("Activate", match.x, into=output, activation="Swish", activation_alpha=alpha)
        case AttentionMatch():
            builder.op(
                "Attend",
                *(match.query, match.transposed_key, match.value, match.mask),
                into=output,
                scale=match.scale,
                zero_nans=match.zero_nans,
                query_perm=_IN_ORDER,
                key_perm=(0, 1, 3, 2),
                value_perm=_IN_ORDER,
                output_perm=_IN_ORDER,
            )
        case QuantizedGroup():
            lower_group(builder, match)
        case _:
            raise TypeError(f"no lowering for {type(match).__name__}")
