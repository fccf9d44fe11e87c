"""The compiler's own form of a graph: a list of kernel calls that passes may rewrite."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel

K = TypeVar("K", bound=Kernel)
_K_co = TypeVar("_K_co", bound=Kernel, covariant=True)


@dataclass(slots=True, eq=False)
class Step(Generic[_K_co]):
    """One call of a native kernel.

    Attributes:
        nodes: The names of the model's nodes that the step computes, in whole or in part.
        restores_layout: The step is a Transpose that the lowering added after a channels-last
            kernel, rather than one of the model's. The layout pass moves only these.
        packing: Steps that have the same object here pack the same constants in the same way. Only
            the first of them does so, and the others use its result.
    """

    kernel: _K_co
    outputs: list[Value | None]
    nodes: tuple[str, ...]
    restores_layout: bool = False
    packing: object = None

    @property
    def output(self) -> Value | None:
        return self.outputs[0]


@dataclass(slots=True, eq=False)
class Routine:
    """The steps of a partition, or of the body of a loop or a branch."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    steps: list[Step[Kernel]]

    def calls(self, *kinds: type[Kernel]) -> bool:
        """Whether any step calls a kernel of one of these kinds."""
        used = {type(step.kernel) for step in self.steps}
        return any(issubclass(kind, kinds) for kind in used)

    def steps_of(self, kind: type[K]) -> Iterator[Step[K]]:
        """The steps that call a kernel of this kind. Each is looked at when its turn comes."""
        steps: list[Step[Any]] = self.steps
        return (step for step in steps if isinstance(step.kernel, kind))
