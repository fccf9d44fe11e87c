"""`NodeArg`: an input or output, described as onnxruntime describes it."""

from __future__ import annotations

from epkit._planning.interface import Input
from epkit._planning.plan import Slot
from epkit.sdk import OptionalType, TensorType
from epkit_graph.support.frozen import frozen


@frozen()
class NodeArg:
    """An input or output. In `shape`, a name or `None` stands for a size that may vary."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def _of(slot: Slot | Input) -> NodeArg:
        inner = slot.type.element if isinstance(slot.type, OptionalType) else slot.type
        shape = inner.shape if isinstance(inner, TensorType) else None
        return NodeArg(slot.name, str(slot.type or "undefined"), list(shape or ()))
