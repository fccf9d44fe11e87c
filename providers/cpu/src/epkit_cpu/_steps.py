"""The compiler's own form of a graph: a list of kernel calls that passes may rewrite."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from epkit.sdk import Value


@dataclass(slots=True, eq=False)
class Step:
    """One call of a native kernel.

    A kernel that is named after an ONNX operator has that operator's newest signature.

    Attributes:
        attributes: Numbers, text, lists of those, arrays, `Routine`s, or a `PythonStep`.
        nodes: The names of the source nodes that the step computes, or helps to.
    """

    kernel: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any]
    nodes: tuple[str, ...]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None


@dataclass(slots=True, eq=False)
class Routine:
    """The steps of a partition, or of the body of a loop or a branch."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    steps: list[Step]
