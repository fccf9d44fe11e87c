"""What a native program was built from: enough to build it again, without a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from epkit.sdk import Array, Span, TensorType, Value
from epkit_cpu import _native
from epkit_cpu._python_steps import PythonStep

Operand: TypeAlias = int | Value | TensorType | None
"""A slot; a constant; the type of a constant that its packed form replaces; or nothing."""


class RecipeStep(NamedTuple):
    """One call of a kernel.

    Attributes:
        attributes: As the kernel got them, but with a `Recipe` in place of each nested program.
        packed: The arrays that the kernel packed. They are the kernel's own memory, not copies.
    """

    kernel: str
    attributes: dict[str, Any]
    inputs: list[Operand]
    output_count: int
    nodes: tuple[str, ...]
    packed: Sequence[Array]


class Recipe:
    __slots__ = ("input_count", "outputs", "steps")

    def __init__(self, input_count: int) -> None:
        self.input_count = input_count
        self.steps: list[RecipeStep] = []
        self.outputs: list[Operand] = []


def add_step(
    program: _native.Program,
    kernel: str,
    attributes: dict[str, Any],
    inputs: list[int | Array | None],
    output_count: int,
    nodes: tuple[str, ...],
    packed: list[Array] | None = None,
) -> tuple[Sequence[Array], Sequence[int]]:
    """Gives the arrays that the kernel packed, and the positions of the inputs they replace."""
    if isinstance(python := attributes.get("function"), PythonStep):
        attributes = {"function": python.make_function()}
    node = nodes[0].encode(errors="backslashreplace")
    label = Span(kernel, 0, 0, nodes)
    recorded = program.add(kernel, attributes, inputs, output_count, node, label, packed)
    return recorded or ((), ())
