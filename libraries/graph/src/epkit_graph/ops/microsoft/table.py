"""The schemas of all the families in one table."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ops.microsoft import (
    algebra,
    attention,
    experts,
    fused,
    images,
    mixing,
    movement,
    quantized,
    state,
    strings,
    tokens,
)
from epkit_graph.ops.microsoft.schema import Schema

SCHEMAS: Mapping[str, Schema] = {
    **algebra.SCHEMAS,
    **attention.SCHEMAS,
    **experts.SCHEMAS,
    **fused.SCHEMAS,
    **images.SCHEMAS,
    **mixing.SCHEMAS,
    **movement.SCHEMAS,
    **quantized.SCHEMAS,
    **state.SCHEMAS,
    **strings.SCHEMAS,
    **tokens.SCHEMAS,
}
"""By `Node.op_type`."""
